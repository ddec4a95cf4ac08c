"""Means, variances and counts from a set-up sum, and the standardisation that they give."""

from dataclasses import dataclass

import numpy as np

from wardfed_client.algorithms.blocks import Blocks
from wardfed_common.crypto.fixed_point import Vector


@dataclass(frozen=True)
class Scaling:
    """Of each term, channel, lead or numeric column, and of a label that is an amount."""

    mean: tuple[float, ...]
    deviation: tuple[float, ...]
    label_mean: float = 0.0
    label_deviation: float = 1.0


def scaling_of(mean: Vector, deviation: Vector) -> Scaling:
    """The label's are the last of each."""
    *means, label_mean = mean.tolist()
    *deviations, label_deviation = deviation.tolist()
    return Scaling(tuple(means), tuple(deviations), label_mean, label_deviation)


def moments(values: Vector) -> Vector:
    return np.array([values.sum(), np.square(values).sum()])


def pooled(sums: Vector, rows: float) -> tuple[Vector, Vector]:
    """The mean and the variance, from the `moments` of one column or of several side by side."""
    mean, square = sums / rows
    return mean, np.maximum(square - mean * mean, 0)


def mean_and_variance(total: Blocks, column: str) -> tuple[float, float]:
    mean, variance = pooled(total[f"moments {column}"], total["rows"][0])
    return float(mean), float(variance)


def level_counts(total: Blocks, column: str) -> Vector:
    return np.asarray(total[f"levels {column}"][0])


def two_codes(sums: Vector, rows: float) -> Vector:
    """From a column's `moments`, how many rows have each of two neighbouring whole numbers.

    Those may be levels in disguise, such as 1 and 2. Empty if the column has any other value.
    """
    total, squares = sums
    low = np.floor(total / rows)
    upper = total - low * rows
    # The sum of (x − low)(x − low − 1), which no whole number makes negative.
    is_coded = upper % 1 == 0 and squares == (2 * low + 1) * total - low * (low + 1) * rows
    return np.array([rows - upper, upper] if is_coded else [])
