"""The course of a study: from what has been summed so far to what is asked next.

    set-up → train → train → … → evaluate → finish

A change of members or rows leads back to set-up, and so does a new edition of a finished study.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from math import ceil
from pathlib import Path
from typing import Self

from wardfed_common import store
from wardfed_common.answers import fresh
from wardfed_common.parcel import Blob, Parcel
from wardfed_common.study import Study, Training
from wardfed_common.wire_pb2 import (
    EVALUATE,
    FINISH,
    SET_UP,
    TRAIN,
    Answer,
    Ask,
    Ending,
    Member,
    Members,
    ServerState,
    Step,
    Sum,
    Terms,
)


@dataclass(frozen=True)
class Course:
    """All that the central server must remember. It is saved before any of it is sent."""

    state: ServerState
    totals: tuple[Blob, ...] = ()
    """The ciphertexts of `state.ask.totals`."""
    dropped: Mapping[str, str] = field(default_factory=dict)
    """Why members were dropped on the way to it. That is saved as entries of the ledger."""

    @classmethod
    def of(cls, parcel: Parcel) -> Self:
        return cls(ServerState.FromString(parcel.body), parcel.blobs)

    @property
    def parcel(self) -> Parcel:
        return Parcel(self.state.SerializeToString(), self.totals)

    @property
    def ask(self) -> Ask:
        return self.state.ask


def record_in(study_folder: Path) -> Path:
    return store.records_of(study_folder) / "server"


def begin(study: Study, settings: Mapping[str, bytes], key_id: str) -> Course:
    run, edition = os.urandom(16), study.edition
    terms = Terms(study=study.name, edition=edition, run=run, settings=settings, key_id=key_id)
    # A held candidate has the same noise in every total, while the others' would average away.
    omit = study.training.absent == "omit" or study.shares_noise
    ask = Ask(run=run, key_id=key_id, edition=edition, omit_absent=omit)
    return Course(ServerState(terms=terms, ask=ask))


def with_left(course: Course, left: Iterable[str]) -> Course:
    state = _copy(course)
    state.left[:] = sorted(left)
    return Course(state, course.totals)


def set_up(course: Course, members: Sequence[Member], width: int) -> Course:
    state = _asking(course, SET_UP)
    state.width = width
    del state.ask.members[:]
    state.ask.members.extend(members)
    return _with_totals(
        state, [pair for pair in _totals(course) if pair[0].layout.step != EVALUATE]
    )


def continued(course: Course, edition: int) -> Course:
    """The next edition: the same centre and members, with a new count of rounds."""
    members = course.state.counted[-1].members
    course = set_up(course, members, course.state.width)
    state = course.state
    state.terms.edition = state.ask.edition = edition
    state.ask.after = state.sums = 0
    state.trained[:] = _trained(course)
    state.last_fresh.clear()
    state.ask.ClearField("ending")
    return course


def after_sum(
    course: Course, training: Training, coins: Sequence[bool], answer: Answer, blob: Blob
) -> Course:
    asked, total = course.ask, answer.sum
    state, totals = _asking(course, TRAIN), _totals(course)
    state.sums += 1
    if total.layout.step == EVALUATE:
        return _evaluated(_with_totals(state, [*totals, (total, blob)]), asked, answer)
    if total.layout.step == SET_UP:
        # The first total leads to the basis: the last round's, or else the first set-up's.
        totals = [*totals[:1], (total, blob)]
        state.counted.append(Members(members=asked.members))
        state.settled, state.fresh_rounds = False, 0
    else:
        totals = [(total, blob)]
        state.ask.after = asked.after if total.repeat else asked.round
        state.settled = 0 < training.tolerance >= answer.report.distance
        state.last_fresh.update(dict.fromkeys(fresh(total), state.ask.after))
        whole = len(fresh(total)) == len(asked.members) and not total.repeat
        state.fresh_rounds = state.fresh_rounds + 1 if whole else 0
        # Hospitals can sit still around a centre that is about to move, if it was averaged from
        # other members or older candidates. After a second whole round they cannot.
        if state.fresh_rounds >= 2 and training.skip_probability == 0:
            state.ask.stop_below = training.tolerance
    coming = (k for k in range(state.ask.after + 1, len(coins) + 1) if coins[k - 1])
    if (round_ := next(coming, None)) is None:
        state.ask.step = EVALUATE
    state.ask.round = round_ or len(coins)
    return _with_totals(state, totals)


def indispensable(course: Course, training: Training) -> set[str]:
    """The members whose held candidate will not do, however long they take."""
    ask, state = course.ask, course.state
    everyone = ask.step != TRAIN or state.settled or ask.totals[-1].layout.step == SET_UP
    # Half of the rounds that were left are kept back, so that the rest can still reach their own
    # fit if the absent hospital is dropped.
    last = {member.name: state.last_fresh.get(member.name, 0) for member in ask.members}
    return {
        name
        for name, seen in last.items()
        if everyone or ask.round > seen + ceil((training.rounds - seen) / 2)
    }


def ended(course: Course, members: Sequence[Member], cause: str, *, failed: bool) -> Course:
    """Ends the study early. `members` are those left to hear of it."""
    state = _asking(course, FINISH)
    del state.ask.members[:]
    state.ask.members.extend(members)
    failed = failed or not any(total.layout.step == TRAIN for total in course.ask.totals)
    state.ask.ending.CopyFrom(Ending(failed=failed, cause=cause, rounds=course.ask.after))
    state.ask.ending.hospitals.extend([] if failed else _trained(course))
    return _with_totals(state, [] if failed else _totals(course))


def _evaluated(course: Course, asked: Ask, answer: Answer) -> Course:
    converged = 0 < asked.stop_below >= answer.report.distance
    rounds = asked.round if asked.step == EVALUATE else asked.after
    cause = "the hospitals agree to within the tolerance" if converged else "it ran all its rounds"
    course.ask.step = FINISH
    # A model that has converged is its members' own fit, and keeps nothing of anyone else.
    hospitals = _latest(course) if converged else _trained(course)
    ending = Ending(converged=converged, cause=cause, rounds=rounds, hospitals=hospitals)
    course.ask.ending.CopyFrom(ending)
    return course


def _latest(course: Course) -> list[str]:
    return sorted(each.hospital for each in course.ask.totals[0].contributions)


def _trained(course: Course) -> list[str]:
    return sorted({*_latest(course), *course.state.last_fresh, *course.state.trained})


def _copy(course: Course) -> ServerState:
    state = ServerState()
    state.CopyFrom(course.state)
    return state


def _asking(course: Course, step: "Step.ValueType") -> ServerState:
    state = _copy(course)
    state.ask.exchange += 1
    state.ask.step, state.ask.stop_below = step, 0
    return state


def _totals(course: Course) -> list[tuple[Sum, Blob]]:
    return list(zip(course.ask.totals, course.totals, strict=True))


def _with_totals(state: ServerState, totals: Sequence[tuple[Sum, Blob]]) -> Course:
    del state.ask.totals[:]
    state.ask.totals.extend(described for described, _ in totals)
    return Course(state, tuple(blob for _, blob in totals))
