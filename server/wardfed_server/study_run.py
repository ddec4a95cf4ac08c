"""One study on the central server, from its saved state to the last hospital's confirmation."""

import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from wardfed_common import store
from wardfed_common.consent import check_unchanged, digests, fingerprints
from wardfed_common.errors import WardfedError
from wardfed_common.farewell import Farewell
from wardfed_common.kit import Kit, Roster
from wardfed_common.logs import log, log_ending
from wardfed_common.names import listed
from wardfed_common.parcel import Parcel
from wardfed_common.study import Study, check_hospitals, read_study
from wardfed_common.tree import Tree
from wardfed_common.wire_pb2 import FINISH, Ask, Member
from wardfed_server import course as courses
from wardfed_server import summary
from wardfed_server.course import Course
from wardfed_server.strategy import FedPD


@dataclass(frozen=True)
class Plan:
    """A study that has been checked against the kit and the state folder."""

    kit: Kit
    study: Study
    digests: Mapping[str, bytes]
    folder: Path
    course: Course


def plan_study(kit: Kit, study_file: Path, state: Path) -> Plan:
    study, roster = read_study(study_file), kit.roster()
    check_roster(study, roster)
    settings, folder = fingerprints(study, study_file), state / study.name
    saved = store.load_first(courses.record_in(folder))
    if saved is None and (folder / summary.FILE).exists():
        raise store.Damaged(courses.record_in(folder), "is missing")
    course = Course.of(saved) if saved else None
    if course is None or (course.ask.exchange == 0 and not _is_of(course, study, settings, roster)):
        course = courses.begin(study, settings, roster.key_id)
    check_unchanged(study.name, course.state.terms.settings, settings)
    if study.edition != course.ask.edition:
        course = _next_edition(course, study, roster, folder)
    return Plan(kit, study, digests(kit, study, study_file), folder, course)


def check_roster(study: Study, roster: Roster) -> None:
    check_hospitals(study, roster.hospitals)
    if study.analyst and study.analyst not in roster.analysts | roster.hospitals:
        raise WardfedError(f"analyst: {study.analyst} is not in the federation")
    count = len(roster.hospitals.keys() - {study.analyst})
    if count < study.waiting.quorum:
        raise WardfedError(
            f"this study needs {study.waiting.quorum} hospitals, and the federation has {count}. "
            "With fewer than three, each could work out the other's update from the total"
        )


def run_study(tree: Tree, plan: Plan) -> str:
    """Returns why there is no model, or nothing if there is one."""
    study = plan.study
    if plan.course.ask.step == FINISH:
        log.info(f"the study {study.name} has already finished: serving its result again")
    else:
        log.info(f"{'resuming' if plan.course.state.sums else 'starting'} the study {study.name}")
    strategy = FedPD(tree, plan.kit, study, plan.digests, plan.course, plan.folder)
    strategy.train()

    log_ending(strategy.course.ask.ending)
    farewell = _say_farewell(tree, plan, strategy)
    if missing := farewell.missing():
        log.warning(f"gave up waiting for {listed(missing)} to save the result")
    log.info(f"wrote {plan.folder / summary.FILE}")
    return _failure(farewell)


def _failure(farewell: Farewell) -> str:
    """Servers cannot open the model, so there is none until a hospital has saved it."""
    if farewell.failure or farewell.answer.confirmed:
        return farewell.failure
    return f"no hospital saved the result, after the study had ended: {farewell.ask.ending.cause}"


def _say_farewell(tree: Tree, plan: Plan, strategy: FedPD) -> Farewell:
    study, course, roster = plan.study, strategy.course, strategy.roster.now()
    ask = Ask.FromString(course.ask.SerializeToString())
    routes = roster.analysts | roster.hospitals
    if study.analyst in routes:
        ask.members.append(Member(name=study.analyst, route=routes[study.analyst]))
    parcel = Parcel(ask.SerializeToString(), course.totals)
    farewell = Farewell(tree, strategy.folder, parcel, study.waiting.drop_after)
    written = None
    while True:
        terms = strategy.terms()
        terms.ended = terms.provisional = True
        terms.ended_with.extend(member.name for member in ask.members)
        tree.announce(terms)
        farewell.poll()
        over, answer, failure = farewell.over(), farewell.answer, _failure(farewell)
        # The metrics come with the first confirmation.
        if (answer.confirmed or ask.ending.failed or over) and written != failure:
            summary.write_summary(plan.folder, study, course.state, answer.report, failure)
            written = failure
        if over:
            return farewell
        tree.wait()


def _is_of(course: Course, study: Study, settings: Mapping[str, bytes], roster: Roster) -> bool:
    terms = course.state.terms
    return (dict(terms.settings), terms.edition, terms.key_id) == (
        settings,
        study.edition,
        roster.key_id,
    )


def _next_edition(course: Course, study: Study, roster: Roster, folder: Path) -> Course:
    ask = course.ask
    if study.edition < ask.edition or ask.step != FINISH:
        raise WardfedError(
            f"the study {study.name} is at edition {ask.edition}; "
            "a higher edition can follow once that one has finished"
        )
    if ask.ending.failed or ask.key_id != roster.key_id:
        why = "it failed" if ask.ending.failed else "a revoked hospital holds its decryption key"
        raise WardfedError(f"the study {study.name} cannot be continued: {why}. Give it a new name")
    if (folder / summary.FILE).exists():
        kept = folder / f"edition-{ask.edition}"
        kept.mkdir(exist_ok=True)
        shutil.move(folder / summary.FILE, kept / summary.FILE)
    return courses.continued(course, study.edition)
