"""Standardised mean differences, as R's tableone gives them: the mean over all pairs of groups."""

from itertools import combinations
from math import nan, sqrt

import numpy as np

from wardfed_common.crypto.fixed_point import Vector


def of_numbers(mean: Vector, deviation: Vector) -> float:
    return _over_pairs(mean[:, None], np.square(deviation)[:, None, None])


def of_rounded(mean: Vector, deviation: Vector, step: float) -> tuple[float, float] | None:
    """The least and the most that it can be, where both were rounded to this step."""
    if len(mean) < 2 or not (deviation > step / 2).all():
        return None
    first, second = np.triu_indices(len(mean), 1)

    def moved(by: float) -> float:
        gaps = (np.abs(mean[first] - mean[second]) + by).clip(0)
        variances = np.square(deviation - by / 2)
        return float(np.mean(gaps / np.sqrt((variances[first] + variances[second]) / 2)))

    return moved(-step), moved(step)


def of_levels(counts: Vector) -> float:
    """Yang and Dalton's (2012), from counts by group and level."""
    counts = counts[counts.sum(axis=1) != 0]
    shares = (counts / counts.sum(axis=1, keepdims=True))[:, 1:]
    return _over_pairs(shares, np.array([np.diag(each) - np.outer(each, each) for each in shares]))


def _over_pairs(means: Vector, covariances: Vector) -> float:
    if len(means) < 2 or np.isnan(means).any() or np.isnan(covariances).any():
        return nan
    each = []
    for a, b in combinations(range(len(means)), 2):
        gap, spread = means[a] - means[b], (covariances[a] + covariances[b]) / 2
        scaled = np.linalg.pinv(spread, rcond=1e-10, hermitian=True) @ gap
        # Groups that share no value are infinitely far apart.
        is_finite = np.allclose(spread @ scaled, gap, atol=1e-9 * np.abs(gap).max())
        each.append(sqrt(max(gap @ scaled, 0)) if is_finite else nan)
    return round(float(np.mean(each)), 10)  # hospitals' libraries may differ in the last digits
