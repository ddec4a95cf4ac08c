"""Kaplan-Meier counts on a time grid, and Grambsch and Therneau's test of proportional hazards."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil, sqrt

import numpy as np
from scipy.special import chdtrc

from wardfed_client.algorithms.blocks import Blocks
from wardfed_client.algorithms.moments import level_counts, mean_and_variance
from wardfed_client.data.tables.rows import Columns
from wardfed_client.models.regression.families.family import Sample
from wardfed_client.results.formats import round_step
from wardfed_client.settings.sections import Data
from wardfed_common.crypto.fixed_point import Vector

_MOST_INTERVALS = 24


@dataclass(frozen=True)
class Test:
    name: str
    statistic: float
    degrees: int

    @property
    def p_value(self) -> float:
        return float(chdtrc(self.degrees, self.statistic))


def time_grid(data: Data, first: Blocks, least: int) -> Vector:
    """The study's; or round steps to two deviations past the mean, with events enough in each."""
    if data.time_grid:
        return np.array(data.time_grid)
    mean, variance = mean_and_variance(first, str(data.time))
    end = mean + 2 * sqrt(variance) or 1.0
    events = level_counts(first, data.label)[1] / len(group_names(data))
    step = round_step(end / min(_MOST_INTERVALS, max(2, events // (2 * least))))
    return step * np.arange(1.0, ceil(end / step) + 1)


def group_names(data: Data) -> list[str]:
    column = data.split_by
    if column not in data.categorical:
        return ["All patients"]
    return [f"{column}={level}" for level in data.categorical[column]]


def survival_sums(
    data: Data, first: Blocks, least: int, columns: Columns, sample: Sample, residuals: Vector
) -> Blocks:
    """`residuals` are Schoenfeld's, a row for each event."""
    grid, column = time_grid(data, first, least), data.split_by
    groups = columns[column] if column in data.categorical else np.zeros(len(sample))
    exits = np.zeros((len(group_names(data)), 2, len(grid) + 1))
    interval = np.searchsorted(grid, sample.time)
    # Past the grid, an event and a censoring both mean "still at risk at its end".
    is_event = (sample.y == 1) & (interval < len(grid))
    np.add.at(exits, (groups.astype(int), is_event.astype(int), interval), 1)
    times = sample.time[sample.y == 1] - mean_and_variance(first, str(data.time))[0]
    return {
        "exits": exits,
        "event times": np.array([len(times), times.sum(), times @ times]),
        "schoenfeld": np.array([residuals.sum(axis=0), times @ residuals]),
    }


def kaplan_meier(exits: Vector) -> tuple[Vector, Vector]:
    """Survival, and the number still at risk, at time 0 and after each time of the grid."""
    at_risk = np.cumsum(exits.sum(axis=0)[::-1])[::-1]
    survival = np.cumprod(1 - exits[1] / np.maximum(at_risk, 1))[:-1]
    return np.concatenate([[1.0], survival]), at_risk


def proportional_hazards(terms: Sequence[str], sums: Blocks, covariance: Vector) -> list[Test]:
    """Whether each coefficient drifts in a line with time, and then whether any does."""
    events, total, squares = sums["event times"]
    spread = squares - total * total / events
    if spread <= 1e-12 * squares:
        return []
    drift = sums["schoenfeld"][1] - sums["schoenfeld"][0] * total / events
    scaled = covariance @ drift
    each = events * np.square(scaled) / (covariance.diagonal() * spread)
    tests = [Test(term, value, 1) for term, value in zip(terms, each, strict=True)]
    return [*tests, Test("All terms together", events * (drift @ scaled) / spread, len(drift))]
