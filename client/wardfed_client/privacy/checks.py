"""A hospital's checks of itself under [privacy]: for another unit, and for a swapped label.

Whether it ends the study is seen by everyone, and so is a release. Each verdict therefore follows
from counts that carry the whole of their noise. The counts themselves never leave.
"""

from collections.abc import Iterator, Mapping
from math import sqrt

import numpy as np

from wardfed_client.checks.amounts import OLDEST, OTHER_UNIT, is_age
from wardfed_client.checks.columns import Finding
from wardfed_client.checks.directions import SWAPPED
from wardfed_client.settings.privacy import Bounds
from wardfed_common.crypto.fixed_point import Vector

_FAR = 4  # times the usual range's nearer end
_SURE = 4.0  # deviations of noise


def far_sums(numbers: Mapping[str, Vector], usual: Bounds) -> Vector:
    """By column, the patients far outside its usual range, less the others."""
    sums = []
    for name, (low, high) in usual.items():
        sizes, least, most = np.abs(numbers[name]), max(low, -high, 0), max(high, -low)
        if is_age(name) and least < OLDEST:
            is_far = sizes > max(OLDEST, most)
        else:
            is_far = (sizes > _FAR * most) | ((sizes > 0) & (sizes < least / _FAR))
        sums.append(2 * is_far.sum() - len(sizes))
    return np.array([each / sqrt(len(usual)) for each in sums], float)


def other_units(noisy: Vector, deviation: float, usual: Bounds) -> Iterator[Finding]:
    for (name, (low, high)), excess in zip(usual.items(), noisy, strict=True):
        if excess > _SURE * deviation:
            yield Finding(name, OTHER_UNIT, f"most values here are far from {low:g} to {high:g}")


def agreement_sums(predicted: Vector, truth: Vector) -> Vector:
    """Patients by whether each is above 0."""
    return np.bincount(2 * (predicted > 0) + (truth > 0), minlength=4).astype(float)


def swapped_label(noisy: Vector, deviation: float, label: str) -> Iterator[Finding]:
    a, b, c, d = counts = np.maximum(noisy, 0)
    chance = (a + b) * (c + d) * (a + c) * (b + d) / max(counts.sum(), 1)
    if a * d - b * c < -_SURE * sqrt(chance + deviation**2 * (counts @ counts + deviation**2)):
        yield Finding(label, SWAPPED, "the shared model predicts it the opposite way here")
