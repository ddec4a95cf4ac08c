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

from wardfed_client.settings.study import Study, Training
from wardfed_common.payload import Blob, Payload
from wardfed_common.protocol.answers import fresh
from wardfed_common.storage import store
from wardfed_common.wire_pb2 import (
    EVALUATE,
    FINISH,
    SET_UP,
    TRAIN,
    Answer,
    Ending,
    Member,
    Members,
    Request,
    ServerState,
    Step,
    Sum,
    Terms,
)


@dataclass(frozen=True)
class Schedule:
    """All that the central server must remember. It is saved before any of it is sent."""

    state: ServerState
    totals: tuple[Blob, ...] = ()
    """The ciphertexts of `state.ask.totals`."""
    dropped: Mapping[str, str] = field(default_factory=dict)
    """Why members were dropped on the way to it. That is saved as entries of the ledger."""

    @classmethod
    def of(cls, payload: Payload) -> Self:
        return cls(ServerState.FromString(payload.body), payload.blobs)

    @property
    def payload(self) -> Payload:
        return Payload(self.state.SerializeToString(), self.totals)

    @property
    def request(self) -> Request:
        return self.state.request


def record_in(study_folder: Path) -> Path:
    return store.records_of(study_folder) / "server"


def begin(study: Study, settings: Mapping[str, bytes], key_id: str) -> Schedule:
    run, edition = os.urandom(16), study.edition
    terms = Terms(study=study.name, edition=edition, run=run, settings=settings, key_id=key_id)
    # A held candidate has the same noise in every total, while the others' would average away.
    omit = study.training.absent == "omit" or study.shares_noise
    request = Request(run=run, key_id=key_id, edition=edition, omit_absent=omit)
    return Schedule(ServerState(terms=terms, request=request))


def with_left(schedule: Schedule, left: Iterable[str]) -> Schedule:
    state = _copy(schedule)
    state.left[:] = sorted(left)
    return Schedule(state, schedule.totals)


def set_up(schedule: Schedule, members: Sequence[Member], width: int) -> Schedule:
    state = _asking(schedule, SET_UP)
    state.width = width
    del state.request.members[:]
    state.request.members.extend(members)
    return _with_totals(
        state, [pair for pair in _totals(schedule) if pair[0].layout.step != EVALUATE]
    )


def continued(schedule: Schedule, edition: int) -> Schedule:
    """The next edition: the same centre and members, with a new count of rounds."""
    members = schedule.state.counted[-1].members
    schedule = set_up(schedule, members, schedule.state.width)
    state = schedule.state
    state.terms.edition = state.request.edition = edition
    state.request.after = state.sums = 0
    state.trained[:] = _trained(schedule)
    state.last_fresh.clear()
    state.request.ClearField("ending")
    return schedule


def after_sum(
    schedule: Schedule, training: Training, coins: Sequence[bool], answer: Answer, blob: Blob
) -> Schedule:
    asked, total = schedule.request, answer.sum
    state, totals = _asking(schedule, TRAIN), _totals(schedule)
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
        state.request.after = asked.after if total.repeat else asked.round
        state.settled = 0 < training.tolerance >= answer.report.distance
        state.last_fresh.update(dict.fromkeys(fresh(total), state.request.after))
        whole = len(fresh(total)) == len(asked.members) and not total.repeat
        state.fresh_rounds = state.fresh_rounds + 1 if whole else 0
        # Hospitals can sit still around a centre that is about to move, if it was averaged from
        # other members or older candidates. After a second whole round they cannot.
        if state.fresh_rounds >= 2 and training.skip_probability == 0:
            state.request.stop_below = training.tolerance
    coming = (k for k in range(state.request.after + 1, len(coins) + 1) if coins[k - 1])
    if (round_ := next(coming, None)) is None:
        state.request.step = EVALUATE
    state.request.round = round_ or len(coins)
    return _with_totals(state, totals)


def indispensable(schedule: Schedule, training: Training) -> set[str]:
    """The members whose held candidate will not do, however long they take."""
    request, state = schedule.request, schedule.state
    everyone = request.step != TRAIN or state.settled or request.totals[-1].layout.step == SET_UP
    # Half of the rounds that were left are kept back, so that the rest can still reach their own
    # fit if the absent hospital is dropped.
    last = {member.name: state.last_fresh.get(member.name, 0) for member in request.members}
    return {
        name
        for name, seen in last.items()
        if everyone or request.round > seen + ceil((training.rounds - seen) / 2)
    }


def ended(schedule: Schedule, members: Sequence[Member], cause: str, *, failed: bool) -> Schedule:
    """Ends the study early. `members` are those left to hear of it."""
    state = _asking(schedule, FINISH)
    del state.request.members[:]
    state.request.members.extend(members)
    failed = failed or not any(total.layout.step == TRAIN for total in schedule.request.totals)
    state.request.ending.CopyFrom(Ending(failed=failed, cause=cause, rounds=schedule.request.after))
    state.request.ending.hospitals.extend([] if failed else _trained(schedule))
    return _with_totals(state, [] if failed else _totals(schedule))


def _evaluated(schedule: Schedule, asked: Request, answer: Answer) -> Schedule:
    converged = 0 < asked.stop_below >= answer.report.distance
    rounds = asked.round if asked.step == EVALUATE else asked.after
    cause = "the hospitals agree to within the tolerance" if converged else "it ran all its rounds"
    schedule.request.step = FINISH
    # A model that has converged is its members' own fit, and keeps nothing of anyone else.
    hospitals = _latest(schedule) if converged else _trained(schedule)
    ending = Ending(converged=converged, cause=cause, rounds=rounds, hospitals=hospitals)
    schedule.request.ending.CopyFrom(ending)
    return schedule


def _latest(schedule: Schedule) -> list[str]:
    return sorted(each.hospital for each in schedule.request.totals[0].contributions)


def _trained(schedule: Schedule) -> list[str]:
    return sorted({*_latest(schedule), *schedule.state.last_fresh, *schedule.state.trained})


def _copy(schedule: Schedule) -> ServerState:
    state = ServerState()
    state.CopyFrom(schedule.state)
    return state


def _asking(schedule: Schedule, step: "Step.ValueType") -> ServerState:
    state = _copy(schedule)
    state.request.exchange += 1
    state.request.step, state.request.stop_below = step, 0
    return state


def _totals(schedule: Schedule) -> list[tuple[Sum, Blob]]:
    return list(zip(schedule.request.totals, schedule.totals, strict=True))


def _with_totals(state: ServerState, totals: Sequence[tuple[Sum, Blob]]) -> Schedule:
    del state.request.totals[:]
    state.request.totals.extend(described for described, _ in totals)
    return Schedule(state, tuple(blob for _, blob in totals))
