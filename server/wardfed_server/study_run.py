"""One study on the central server, from its saved state to the last hospital's confirmation."""

import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from wardfed_client.settings.study import Study, check_hospitals, read_study
from wardfed_common.crypto.kit import Kit, Roster
from wardfed_common.errors import WardfedError
from wardfed_common.logs import log, log_ending
from wardfed_common.names import listed
from wardfed_common.payload import Payload
from wardfed_common.protocol.admission import check_unchanged, digests, fingerprints
from wardfed_common.protocol.delivery import Delivery
from wardfed_common.protocol.tree import Tree
from wardfed_common.storage import store
from wardfed_common.wire_pb2 import FINISH, Member, Request
from wardfed_server import schedule as schedules
from wardfed_server import summary
from wardfed_server.schedule import Schedule
from wardfed_server.strategy import FedPD


@dataclass(frozen=True)
class Plan:
    """A study that has been checked against the kit and the state folder."""

    kit: Kit
    study: Study
    digests: Mapping[str, bytes]
    folder: Path
    schedule: Schedule


def plan_study(kit: Kit, study_file: Path, state: Path) -> Plan:
    study, roster = read_study(study_file), kit.roster()
    check_roster(study, roster)
    settings, folder = fingerprints(study, study_file), state / study.name
    saved = store.load_first(schedules.record_in(folder))
    if saved is None and (folder / summary.FILE).exists():
        raise store.Damaged(schedules.record_in(folder), "is missing")
    schedule = Schedule.of(saved) if saved else None
    if schedule is None or (
        schedule.request.exchange == 0 and not _is_of(schedule, study, settings, roster)
    ):
        schedule = schedules.begin(study, settings, roster.key_id)
    check_unchanged(study.name, schedule.state.terms.settings, settings)
    if study.edition != schedule.request.edition:
        schedule = _next_edition(schedule, study, roster, folder)
    return Plan(kit, study, digests(kit, study, study_file), folder, schedule)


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
    if plan.schedule.request.step == FINISH:
        log.info(f"the study {study.name} has already finished: serving its result again")
    else:
        log.info(f"{'resuming' if plan.schedule.state.sums else 'starting'} the study {study.name}")
    strategy = FedPD(tree, plan.kit, study, plan.digests, plan.schedule, plan.folder)
    strategy.train()

    log_ending(strategy.schedule.request.ending)
    delivery = _deliver(tree, plan, strategy)
    if missing := delivery.missing():
        log.warning(f"gave up waiting for {listed(missing)} to save the result")
    log.info(f"wrote {plan.folder / summary.FILE}")
    return _failure(delivery)


def _failure(delivery: Delivery) -> str:
    """Servers cannot open the model, so there is none until a hospital has saved it."""
    if delivery.failure or delivery.answer.confirmed:
        return delivery.failure
    return (
        f"no hospital saved the result, after the study had ended: {delivery.request.ending.cause}"
    )


def _deliver(tree: Tree, plan: Plan, strategy: FedPD) -> Delivery:
    study, schedule, roster = plan.study, strategy.schedule, strategy.roster.now()
    request = Request.FromString(schedule.request.SerializeToString())
    routes = roster.analysts | roster.hospitals
    if study.analyst in routes:
        request.members.append(Member(name=study.analyst, route=routes[study.analyst]))
    payload = Payload(request.SerializeToString(), schedule.totals)
    delivery = Delivery(tree, strategy.folder, payload, study.waiting.drop_after)
    written = None
    while True:
        terms = strategy.terms()
        terms.ended = terms.provisional = True
        terms.ended_with.extend(member.name for member in request.members)
        tree.announce(terms)
        delivery.poll()
        over, answer, failure = delivery.over(), delivery.answer, _failure(delivery)
        # The metrics come with the first confirmation.
        if (answer.confirmed or request.ending.failed or over) and written != failure:
            summary.write_summary(plan.folder, study, schedule.state, answer.report, failure)
            written = failure
        if over:
            return delivery
        tree.wait()


def _is_of(schedule: Schedule, study: Study, settings: Mapping[str, bytes], roster: Roster) -> bool:
    terms = schedule.state.terms
    return (dict(terms.settings), terms.edition, terms.key_id) == (
        settings,
        study.edition,
        roster.key_id,
    )


def _next_edition(schedule: Schedule, study: Study, roster: Roster, folder: Path) -> Schedule:
    request = schedule.request
    if study.edition < request.edition or request.step != FINISH:
        raise WardfedError(
            f"the study {study.name} is at edition {request.edition}; "
            "a higher edition can follow once that one has finished"
        )
    if request.ending.failed or request.key_id != roster.key_id:
        why = (
            "it failed" if request.ending.failed else "a revoked hospital holds its decryption key"
        )
        raise WardfedError(f"the study {study.name} cannot be continued: {why}. Give it a new name")
    if (folder / summary.FILE).exists():
        kept = folder / f"edition-{request.edition}"
        kept.mkdir(exist_ok=True)
        shutil.move(folder / summary.FILE, kept / summary.FILE)
    return schedules.continued(schedule, study.edition)
