"""From the overlaps of some sets of patients, the sums and differences of them that are small.

A set is a vector of ones and zeros over the patients, and two sets' overlap is their inner product.
So a sum of sets with the signs v, such as all − men − women, covers vᵀGv patients, where G holds
the overlaps: a small difference is a short vector of a lattice. Overlaps are whole numbers, so
every hospital finds the same ones.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from wardfed_client.data.tables.rows import Mask
from wardfed_common.crypto.fixed_point import Vector

PATIENT = 720_720  # the weight of one, which up to 16 rows share evenly
_MOST_PAIRS = 2000  # the shortest, which are compared with each other


@dataclass(frozen=True)
class Sets:
    """Today's come first."""

    today: int
    uses: NDArray[np.bool_]
    """Which of today's columns each set's sums are made of."""
    least: Vector
    fold: Vector
    is_summed: Mask
    """A set that is itself too small never is."""


@dataclass(frozen=True)
class Difference:
    signs: tuple[int, ...]
    """Of each set."""
    columns: Mask
    """Those that can be subtracted."""
    least: float
    """The weight that hides a patient."""


def sizes(signs: Vector, overlaps: Vector) -> Vector:
    return np.asarray(((signs @ overlaps) * signs).sum(axis=-1))


def twins(overlaps: Vector, fold: Vector) -> NDArray[np.bool_]:
    """Which sets are the same."""
    size = overlaps.diagonal()
    return np.asarray((size[:, None] + size == 2 * overlaps) & (fold[:, None] == fold))


def differences(overlaps: Vector, sets: Sets, is_number: Mask) -> list[Difference]:
    """Every pair with one of today's sets, and the shortest longer sums that can be found.

    One with just a column of levels in common gives a count, and no record.
    """
    same = twins(overlaps, sets.fold)
    uses, least = same @ sets.uses, (same * sets.least).max(axis=1) * PATIENT
    counts = (same.argmax(axis=1) == np.arange(len(same))) & sets.is_summed
    sharing = {
        (*np.flatnonzero(column & counts & (sets.fold == fold)),)
        for column in uses.T
        for fold in {*sets.fold[: sets.today]}
    }
    found = set[tuple[int, ...]]()
    for places in (np.array(each) for each in sharing if len(each) > 1 and each[0] < sets.today):
        among = _short(overlaps[np.ix_(places, places)], places < sets.today, least[places].max())
        signs = np.zeros((len(among), len(overlaps)), int)
        signs[:, places] = among
        found |= {*map(tuple, signs.tolist())}
    made = [(each, np.flatnonzero(each)) for each in sorted(found)]
    every = [Difference(each, np.all(uses[of], axis=0), least[of].min()) for each, of in made]
    return [each for each in every if each.columns.sum() + (each.columns & is_number).sum() > 1]


def _short(overlaps: Vector, is_today: Mask, small: float) -> Vector:
    each = np.eye(len(overlaps))
    first, second = np.triu_indices(len(overlaps), 1)
    pairs = (each[first] - each[second])[is_today[first]]
    longer = _shortened(pairs, overlaps)
    longer = np.vstack([longer, _of_two(pairs, overlaps, small)])
    found = np.vstack([pairs, _shortened(each, overlaps), longer[sizes(longer, overlaps) < small]])
    found = found[found[:, is_today].any(axis=1) & (np.count_nonzero(found, axis=1) > 1)]
    found = found[sizes(found, overlaps) > 0]
    first_signs = found[np.arange(len(found)), (found != 0).argmax(axis=1)]
    return np.asarray(found * first_signs[:, None])


def _of_two(pairs: Vector, overlaps: Vector, small: float) -> Vector:
    """Small differences of two that are not: the new rows of one analysis, less another's."""
    size = sizes(pairs, overlaps)
    places = np.argsort(size, kind="stable")
    places = places[size[places] >= small][:_MOST_PAIRS]
    pairs, size = pairs[places], size[places]
    pull = pairs @ overlaps @ pairs.T
    apart = size[:, None] + size - 2 * np.abs(pull)
    first, second = np.nonzero(np.triu((apart > 0) & (apart < small)))
    both = pairs[first] - np.sign(pull[first, second])[:, None] * pairs[second]
    return np.asarray(both[np.count_nonzero(both, axis=1) == 4])


def _shortened(signs: Vector, overlaps: Vector) -> Vector:
    """Adds or takes away the set that shortens each the most, until none does."""
    signs, rows = signs.copy(), np.arange(len(signs))
    while len(rows):
        pull = signs[rows] @ overlaps
        gain = np.where(signs[rows] == 0, 2 * np.abs(pull) - overlaps.diagonal(), 0)
        best, gains = gain.argmax(axis=1), gain.max(axis=1) > 0
        rows, best = rows[gains], best[gains]
        signs[rows, best] = -np.sign(pull[gains, best])
    return signs
