"""The sealed counts that settle which rows are used, before any of their values is summed.

Every difference must be nothing, or hide a patient: in all, in each group, and also from a hospital
that takes its own part away. One that does not is closed if it can be, and widened otherwise.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import ceil, sqrt

import numpy as np
from numpy.typing import NDArray

from wardfed_client.algorithms.blocks import Blocks, summed, symmetric, upper
from wardfed_client.contract import Census
from wardfed_client.data.repeats import patient_count
from wardfed_client.data.tables.rows import Mask
from wardfed_client.privacy.differences import lattice
from wardfed_client.privacy.differences.lattice import PATIENT, Difference, Sets
from wardfed_client.privacy.differences.offer import Offer
from wardfed_client.privacy.differences.released import FOLDER, Release, Summed
from wardfed_client.privacy.differences.remedies import Fault, OwnRows
from wardfed_client.program import Program, Sum
from wardfed_common.crypto.fixed_point import Vector
from wardfed_common.errors import StudyError, WardfedError
from wardfed_common.study import HANDFUL

MOST_PASSES = 30
_OWN_TRIES = 2  # by the hospitals that have the few patients, before the others help
_BLUR = 1000


@dataclass(frozen=True)
class Settled:
    aside: Mask
    is_whole: bool
    """Whether no hospital had to set any row aside."""
    too_few: Mask
    """Of each subset: whether it would not hide a patient by itself."""
    remembering: Program[None]
    """To be run beside the first sums of values."""


@dataclass(frozen=True)
class _View:
    """The total of one pass."""

    overlaps: Vector
    sets: Sets
    away: Vector
    """Each set's patients at hospitals that have left, or have lost their record of it."""
    totals: Vector
    """Each earlier set's patients by group, as they were."""
    differences: Sequence[Difference]
    has_changed: Mask
    """Of each earlier set: whether some hospital now has other values for its patients."""


def statistics(offer: Offer) -> Vector:
    """For the set-up sum. That of format 1 began with a count of rows, and not with −1."""
    number = offer.released.next_number()
    return np.concatenate([[-1, number, number**2], offer.fingerprints(), _patients(offer)])


def _patients(offer: Offer) -> Vector:
    return np.array([patient_count(offer.patients[each.rows]) for each in offer.subsets], float)


def settled(offer: Offer, census: Census, guards_groups: bool) -> Program[Settled]:
    set_up = census.latest if census.latest[0] < 0 else (yield Sum(lambda: statistics(offer)))
    number = yield from _next_number(offer, set_up[1], set_up[2], len(census.hospitals))
    prints, patients = np.split(set_up[3:], 2)
    _, firsts, set_of = np.unique(prints, return_index=True, return_inverse=True)
    own, known = offer.among(np.array([offer.subsets[k].rows for k in firsts]), number)
    before, today = own.sets[: own.today, : len(offer.keys)], _today(offer, set_of, patients)
    is_number = np.array([not each.levels for each in offer.columns.values()])
    named = [np.isin([*offer.columns], [*g.values]) for g in offer.groups]
    groups = np.array(named, bool).reshape(-1, len(offer.columns))
    tries, view = Counter[tuple[tuple[int, ...], int | None]](), None
    objected, outside = np.zeros(own.today, bool), (patients - _patients(offer))[firsts]
    for pass_ in range(MOST_PASSES if len(own.sets) > len({*today.fold}) else 0):
        ours = {**known, "own": known["own"][:, 0], "overlaps": upper(own.overlaps)}
        seed = offer.released.tag(f"blur {pass_}".encode() + set_up.tobytes())
        ours["marks"] = _marks(offer, own, census.hospitals, seed)
        total = yield from summed(ours)
        if [*(total["marks"] == ours["marks"])[ours["marks"] > 0]] == [True, False]:
            raise WardfedError(
                "this hospital set rows aside for this study, and has lost the record that says "
                f"which. Restore STATE/{FOLDER}, or take it out with `wardfed leave`"
            )
        view = _view(total, today, is_number)
        if not (faults := _small(view)):
            faults, objected = yield from _objections(own, view, outside)
        if not faults:  # only now would no hospital read a few patients' levels in the counts
            counted = _counted(view, groups) & guards_groups
            is_lone = yield from _lone(own, known["own"], view, counted, seed)
            faults = yield from _lone_faults(view, counted, is_lone)
        if not faults:
            break
        own = own.without(_aside(own, faults, tries, offer.hospital, census.hospitals))
        tries.update((each.signs, each.group) for each in faults)
    else:
        if view:
            raise StudyError(
                "these patients differ too little from those of an earlier sum, and setting others "
                "aside did not hide the difference. Bring back the hospital or the rows that "
                "left, or group rare levels"
            )
    after = own.sets[: own.today, : len(offer.keys)]
    is_new = _is_new(view) if view else np.ones(own.today, bool)
    too_few = objected[set_of] | (patients < HANDFUL)
    # A later study learns from these what a hospital that has left took with it.
    each = np.eye(len(own.sets))[: own.today]
    sizes = np.column_stack([lattice.sizes(each, own.overlaps), own.by_group(each)])
    is_opened = np.column_stack([np.ones(own.today), ~(~today.uses @ groups.T)])
    sizes = (sizes * is_opened * ~too_few[firsts, None])[is_new]
    rows, made_of = offer.hashed_rows(after[is_new]), _made_of(offer, today, is_new)
    release = Release(number, rows, made_of, offer.named(sizes))
    remembering = _remembering(offer, release, sizes)
    return Settled(np.any(before & ~after, axis=0), not tries, too_few, remembering)


def _marks(offer: Offer, own: OwnRows, hospitals: Sequence[str], seed: bytes) -> Vector:
    """In this hospital's place, a keyed hash of its rows, and one of those that are still used."""
    used = own.sets[: own.today, : len(offer.keys)].any(axis=0)
    tags = (
        offer.released.tag(seed + each.sum().tobytes()) for each in (own.order, own.order[used])
    )
    is_here = np.array(hospitals) == offer.hospital
    return np.outer(is_here, [1.0 + int.from_bytes(tag[:4]) for tag in tags])


def _next_number(offer: Offer, total: float, squares: float, hospitals: int) -> Program[int]:
    """The highest of the hospitals' own. They differ only where some have missed a study."""
    mean = int(total // hospitals)
    if not (spread := hospitals * squares - total * total):
        return mean
    above = np.arange(mean, mean + 2 + sqrt(spread / hospitals))
    reached = yield Sum(lambda: above <= offer.released.next_number())
    return int(above[reached > 0].max())


def _today(offer: Offer, set_of: NDArray[np.intp], patients: Vector) -> Sets:
    """Subsets that are the same at every hospital are one set."""
    count, names = set_of.max() + 1, [*offer.columns]
    uses, least, fold = np.zeros((count, len(names)), bool), np.zeros(count), np.zeros(count)
    for at, each in zip(set_of, offer.subsets, strict=True):
        uses[at] |= np.isin(names, each.columns)
        least[at], fold[at] = max(least[at], each.least), each.fold
    return Sets(count, uses, least, fold, np.bincount(set_of, patients >= HANDFUL) > 0)


def _view(total: Blocks, today: Sets, is_number: Mask) -> _View:
    held, totals = (each[:, 1:] / each[:, :1].clip(1) for each in (total["held"], total["totals"]))
    uses = np.vstack([today.uses, held[:, 2:] > 0])
    least, fold = np.r_[today.least, held[:, 0]], np.r_[today.fold, held[:, 1]]
    is_summed = np.r_[today.is_summed, (total["own"] > 0) | (totals[:, 0] > 0)]
    sets = Sets(today.today, uses, least, fold, is_summed)
    overlaps = symmetric(total["overlaps"])
    totals = np.rint(np.pad(totals, ((today.today, 0), (0, 0))))
    away = (totals[:, 0] - np.pad(total["own"], (today.today, 0))).clip(0)
    # Taken to be the same patients as far as they can be, which makes differences no larger.
    overlaps = overlaps + np.minimum(away[:, None], away)
    return _View(
        overlaps,
        sets,
        away,
        totals[:, 1:],
        lattice.differences(overlaps, sets, is_number),
        total["changed"] > 0,
    )


def _signs(view: _View) -> Vector:
    return np.reshape([each.signs for each in view.differences], (-1, len(view.overlaps)))


def _small(view: _View) -> list[Fault]:
    """In all, or to those who have left, as they may see a later result or come back."""
    signs, present = _signs(view), view.overlaps - np.minimum(view.away[:, None], view.away)
    sizes = lattice.sizes(signs, view.overlaps), lattice.sizes(signs, present)
    return [
        Fault(each.signs, None, each.least, here, to_leavers=True)
        if whole >= each.least
        else Fault(each.signs, None, each.least, whole)
        for each, whole, here in zip(view.differences, *sizes, strict=True)
        if (here or whole) < each.least
    ]


def _counted(view: _View, groups: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """For each difference, the groups that its sums set apart. `groups` has each one's columns."""
    shared = np.reshape([each.columns for each in view.differences], (-1, groups.shape[1]))
    return np.asarray(~(~shared.astype(bool) @ groups.T))


def _lone(
    own: OwnRows, earlier: Vector, view: _View, counted: NDArray[np.bool_], seed: bytes
) -> Program[Mask]:
    """Whether a group has just one patient in a difference: in all, or at the other hospitals.

    A hospital that has several seals a random number of them. True counts, of this pass and the
    next, would give the levels of a patient who was set aside between them.
    """
    if not counted.any():
        return np.zeros(0, bool)
    signs = _signs(view)
    patients = np.ceil(own.by_group(signs)[counted] / PATIENT)
    blur = np.random.default_rng([*seed]).integers(2, _BLUR, len(patients))
    # The groups of a few who have left are not opened, and any of them may have one patient.
    is_known = view.away >= view.sets.least * PATIENT
    ours = {"here": np.where(patients > 1, blur, patients)}
    total = yield from summed(ours | {"stayed": earlier[is_known[own.today :], 1:]})
    away = np.abs(signs[:, is_known] @ (view.totals[is_known] - total["stayed"]).clip(0))
    perhaps = (np.abs(signs) * (view.away > 0) * ~is_known @ view.totals > 0)[counted]
    everyone = total["here"] + np.ceil(away[counted] / PATIENT)
    counts = np.array([everyone, everyone - ours["here"]])
    is_lone = ((counts == 1) | ((counts == 0) & perhaps)).any(axis=0)
    return np.asarray(is_lone | (total["here"] == 1))


def _lone_faults(view: _View, counted: NDArray[np.bool_], is_lone: Mask) -> Program[list[Fault]]:
    if not counted.any():
        return []
    lone = np.argwhere(counted)[(yield Sum(lambda: is_lone)) > 0].tolist()
    return [Fault(view.differences[k].signs, group, 2 * PATIENT) for k, group in lone]


def _objections(own: OwnRows, view: _View, outside: Vector) -> Program[tuple[list[Fault], Mask]]:
    """What any hospital finds too small once its own part is out; and which sets are so."""
    others, least = view.overlaps - own.overlaps, [each.least for each in view.differences]
    rest = lattice.sizes(_signs(view), others)
    ours = {"sets": (outside > 0) & (outside < HANDFUL), "few": (rest > 0) & (rest < least)}
    total = yield from summed({name: each.astype(np.float64) for name, each in ours.items()})
    few = np.flatnonzero(total["few"]).tolist()
    faults = [Fault(view.differences[k].signs, None, least[k]) for k in few]
    return faults, total["sets"] > 0


def _aside(
    own: OwnRows,
    faults: Sequence[Fault],
    tries: Counter[tuple[tuple[int, ...], int | None]],
    hospital: str,
    hospitals: Sequence[str],
) -> Mask:
    """Each remedy sees those before it, so that no more rows go than are needed."""
    aside = np.zeros(len(own.patients), bool)
    for remedy in (OwnRows.closing, OwnRows.topping_up):
        for fault in faults:
            if (rows := remedy(own, fault)).any():
                aside, own = aside | rows, own.without(rows)
    for fault in faults:
        if (late := tries[fault.signs, fault.group] - _OWN_TRIES) >= 0 and hospital in hospitals:
            # Enough are set aside that no hospital can take them all away. Turns go round.
            need = ceil((fault.least - (fault.total if fault.to_leavers else 0)) / PATIENT)
            helping = min(len(hospitals), (need + 1) << late)
            if (hospitals.index(hospital) + late * (need + 1)) % len(hospitals) < helping:
                aside |= own.widening(fault, ceil(need / (helping - (not fault.to_leavers))))
    return aside


def _is_new(view: _View) -> Mask:
    """False for one of today's sets that has been summed before, with all of its columns."""
    today, uses = view.sets.today, view.sets.uses
    same = lattice.twins(view.overlaps, view.sets.fold)[:today, today:] & ~view.has_changed
    return np.asarray(~(same & ~(uses[:today] @ ~uses[today:].T)).any(axis=1))


def _made_of(offer: Offer, today: Sets, is_new: Mask) -> list[Summed]:
    names = np.array([each.own_name for each in offer.columns.values()])
    return [
        Summed(names[today.uses[k]].tolist(), int(today.least[k]), int(today.fold[k]))
        for k in np.flatnonzero(is_new)
    ]


def _remembering(offer: Offer, release: Release, sizes: Vector) -> Program[None]:
    def saved() -> Vector:
        offer.released.save(offer.study, release)
        return sizes

    totals = offer.named((yield Sum(saved)))
    offer.released.save_totals(offer.study, replace(release, totals=totals))
