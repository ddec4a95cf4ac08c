"""The basis: the centre, standardisation and scale that every hospital computes from.

It follows from the totals in an ask and from nothing else. Each candidate travels with the basis
that it was computed from, encrypted for hospitals, and the total keeps one copy. So a hospital
that was away, or has just joined, works out the same basis as one that saw every round.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import safetensors.numpy
from cryptography.exceptions import InvalidTag

from wardfed_client.algorithms.history import extended
from wardfed_client.contract import Census, Problem, Progress
from wardfed_common.crypto import sealed_sum
from wardfed_common.crypto.fixed_point import Values, Vector
from wardfed_common.crypto.keys import HospitalKeys, for_hospitals, from_hospitals
from wardfed_common.errors import StudyError, WardfedError
from wardfed_common.payload import Blob
from wardfed_common.protocol.answers import fresh
from wardfed_common.study import FEWEST_HOSPITALS
from wardfed_common.wire_pb2 import SET_UP, TRAIN, Request, Sum

_NOTE = "note/"


@dataclass(frozen=True)
class Basis:
    number: int = 0
    """The exchange of the last total in it."""
    since: int = 0
    """The exchange of the total that last changed the shares or the scale."""
    census: Census | None = None
    progress: Progress = field(default_factory=Progress)
    history: Vector = field(default_factory=lambda: np.zeros((0, 3)))
    evaluation: Vector | None = None
    comparison: Vector = field(default_factory=lambda: np.zeros(0))
    """The total to check this hospital's rows against. It comes with a set-up, and is not kept."""


def flagged(values: Values, unfit: bool = False) -> Values:
    """Every sealed vector begins with a flag, set where zeros stand in for what did not fit."""
    if unfit:
        values = Values(np.zeros_like(values.wide), np.zeros_like(values.narrow))
    return replace(values, wide=np.concatenate([[float(unfit)], values.wide]))


def follow(
    request: Request,
    blobs: Sequence[Blob],
    keys: HospitalKeys,
    problem: Callable[[Census], Problem],
    quorum: int = FEWEST_HOSPITALS,
) -> Basis:
    basis = Basis()
    for total, blob in zip(request.totals, blobs, strict=True):
        try:
            if total.state:
                basis = _unpack(from_hospitals(keys, request.run, total.state))
            _check_contributors(total, basis, request.omit_absent, quorum)
            chunks = blob.pieces(sealed_sum.chunk_size(total))
            opened = sealed_sum.open_total(total, chunks, keys, request.run)
        except (ValueError, InvalidTag) as error:
            raise WardfedError(
                f"the total of exchange {total.exchange} cannot be trusted, and was not used: "
                f"{str(error) or 'its basis was sealed with another key'}"
            ) from None
        if opened.wide[0]:
            raise StudyError(
                "a hospital's update was NaN, infinite or too large (its own log says so). "
                "If training diverged, lower training.step_size"
            )
        basis = _after(basis, total, replace(opened, wide=opened.wide[1:]), problem)
    return basis


def pack(basis: Basis, keys: HospitalKeys, run: bytes) -> bytes:
    """Leaves out the centre and the figures, which the next total replaces."""
    census, progress = basis.census, basis.progress
    assert census
    arrays = {
        "numbers": np.array([basis.since, census.rows]),
        "first": census.first,
        "latest": census.latest,
        "hospitals": np.frombuffer(" ".join(census.hospitals).encode(), np.uint8),
        "history": basis.history,
        **{_NOTE + name: note for name, note in progress.notes.items()},
    }
    plain = safetensors.numpy.save({k: np.array(v, order="C") for k, v in arrays.items()})
    return for_hospitals(keys, run, plain)


def _unpack(plain: bytes) -> Basis:
    arrays = safetensors.numpy.load(plain)
    since, rows = map(int, arrays["numbers"])
    hospitals = tuple(arrays["hospitals"].tobytes().decode().split())
    notes = {k.removeprefix(_NOTE): v for k, v in arrays.items() if k.startswith(_NOTE)}
    census = Census(arrays["first"], arrays["latest"], rows, hospitals)
    return Basis(0, since, census, Progress(notes=notes), arrays["history"])


def _check_contributors(total: Sum, basis: Basis, may_omit: bool, quorum: int) -> None:
    names = {each.hospital for each in total.contributions}
    if len(fresh(total)) < quorum:
        raise ValueError(f"it has fewer than {quorum} fresh contributions")
    if total.layout.step != SET_UP:
        members = set(basis.census.hospitals if basis.census else ())
        if names != members and not (may_omit and total.layout.step == TRAIN and names < members):
            raise ValueError("its contributors are not the study's members")


def _after(basis: Basis, total: Sum, values: Values, problem: Callable[[Census], Problem]) -> Basis:
    basis = replace(basis, number=total.exchange)
    if total.layout.step == SET_UP:
        rows, latest = round(values.wide[0]), values.wide[1:]
        hospitals = tuple(sorted(each.hospital for each in total.contributions))
        census = Census(basis.census.first if basis.census else latest, latest, rows, hospitals)
        progress = problem(census).method.start(basis.progress)
        basis = replace(basis, since=total.exchange, census=census, progress=progress)
        return replace(basis, comparison=values.narrow)
    assert basis.census
    if total.layout.step != TRAIN:
        return replace(basis, evaluation=values.wide)
    all_fresh = len(fresh(total)) == len(basis.census.hospitals)
    progress = problem(basis.census).method.absorb(basis.progress.notes, values, all_fresh)
    if progress.rescaled:
        basis = replace(basis, since=total.exchange)
    if not progress.repeat:
        round_ = max(each.round for each in total.contributions)
        point = [round_, progress.loss, progress.distance]
        basis = replace(basis, history=extended(basis.history, point))
    return replace(basis, progress=progress)
