"""Kaplan-Meier counts on a time grid, and Grambsch and Therneau's test of proportional hazards."""

from dataclasses import dataclass
from math import ceil, sqrt

import numpy as np
from scipy.special import chdtrc

from wardfed_client.algorithms.blocks import Blocks
from wardfed_client.data.tables.rows import Rows
from wardfed_client.models.regression.design import Plan
from wardfed_client.models.regression.families import cox
from wardfed_client.models.regression.families.glm import Sample
from wardfed_client.models.regression.summary import level_counts, mean_and_variance
from wardfed_client.results.formats import round_step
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


def time_grid(plan: Plan) -> Vector:
    """The study's; or round steps to two deviations past the mean, with events enough in each."""
    data = plan.data
    if data.time_grid:
        return np.array(data.time_grid)
    mean, variance = mean_and_variance(plan.first, str(data.time))
    end = mean + 2 * sqrt(variance) or 1.0
    events = level_counts(plan.first, data.label)[1] / len(group_names(plan))
    step = round_step(end / min(_MOST_INTERVALS, max(2, events // (2 * plan.smallest_rows))))
    return step * np.arange(1.0, ceil(end / step) + 1)


def group_names(plan: Plan) -> list[str]:
    column = plan.data.split_by
    if column not in plan.data.categorical:
        return ["All patients"]
    return [f"{column}={level}" for level in plan.data.categorical[column]]


def survival_sums(plan: Plan, rows: Rows, sample: Sample, coefficients: Vector) -> Blocks:
    grid, column = time_grid(plan), plan.data.split_by
    groups = rows.columns[column] if column in plan.data.categorical else np.zeros(len(rows))
    exits = np.zeros((len(group_names(plan)), 2, len(grid) + 1))
    interval = np.searchsorted(grid, sample.time)
    # Past the grid, an event and a censoring both mean "still at risk at its end".
    is_event = (sample.y == 1) & (interval < len(grid))
    np.add.at(exits, (groups.astype(int), is_event.astype(int), interval), 1)
    residuals = cox.schoenfeld_residuals(sample, coefficients)
    times = sample.time[sample.y == 1] - mean_and_variance(plan.first, str(plan.data.time))[0]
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


def proportional_hazards(plan: Plan, sums: Blocks, covariance: Vector) -> list[Test]:
    """Whether each coefficient drifts in a line with time, and then whether any does."""
    events, total, squares = sums["event times"]
    spread = squares - total * total / events
    if spread <= 1e-12 * squares:
        return []
    drift = sums["schoenfeld"][1] - sums["schoenfeld"][0] * total / events
    scaled = covariance @ drift
    each = events * np.square(scaled) / (covariance.diagonal() * spread)
    tests = [Test(term.name, value, 1) for term, value in zip(plan.terms, each, strict=True)]
    return [*tests, Test("All terms together", events * (drift @ scaled) / spread, len(drift))]
