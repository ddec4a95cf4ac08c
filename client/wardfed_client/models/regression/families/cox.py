"""Cox's partial likelihood for one hospital, which is one stratum, with Efron's rule for ties.

Rows must be in order of falling time, so that a risk set is a running sum.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from wardfed_client.models.regression.families.glm import Derivatives, Sample, weighted_square
from wardfed_common.crypto.fixed_point import Vector

_LOWEST = -600.0  # of a log risk, against the highest: its exp and the inverse stay finite
_TIED_WITHIN = 2.0**-26  # the square root of a double's precision


@dataclass(frozen=True)
class _Risks:
    loss: float
    expected: Vector
    """Each row's expected number of events."""
    means: Vector
    """For each event, the risk-weighted mean of x among those at risk."""
    scores: Callable[[], Vector]


def with_near_ties_joined(times: Vector) -> Vector:
    """Times that differ by rounding error take the earliest of them, as in R's `aeqSurv`."""
    if not len(distinct := np.unique(times)):
        return times
    is_new = np.diff(distinct, prepend=-np.inf) > _TIED_WITHIN * max(1.0, distinct.mean())
    firsts = distinct[is_new]
    return times if is_new.all() else firsts[np.searchsorted(firsts, times, side="right") - 1]


def derivatives(sample: Sample, coefficients: Vector) -> Derivatives:
    risks = _risks(sample, coefficients)
    hessian = weighted_square(sample.x, risks.expected) - risks.means.T @ risks.means
    return Derivatives(risks.loss, (risks.expected - sample.y) @ sample.x, hessian)


def schoenfeld_residuals(sample: Sample, coefficients: Vector) -> Vector:
    """A row for each event."""
    return np.asarray(sample.x[sample.y == 1] - _risks(sample, coefficients).means)


def score_residuals(sample: Sample, coefficients: Vector) -> Vector:
    """Each row's part of the gradient, with the pull that it has on others' risk sets."""
    return _risks(sample, coefficients).scores()


def _risks(sample: Sample, coefficients: Vector) -> _Risks:
    x, events = sample.x, np.flatnonzero(sample.y)
    if not len(events):
        return _Risks(0.0, np.zeros(len(sample)), x[:0], lambda: 0 * x)
    eta = x @ coefficients
    eta = np.maximum(eta - eta.max(), _LOWEST)
    risk = np.exp(eta)
    is_new = np.r_[True, np.diff(sample.time) != 0]
    starts, moment = np.flatnonzero(is_new), np.cumsum(is_new) - 1
    at = moment[events]
    # The l-th of m tied events sees the tied rows' risk reduced by the fraction l/m.
    fraction = (np.arange(len(at)) - np.searchsorted(at, at)) / np.bincount(at)[at]

    def among_those_at_risk(values: Vector) -> Vector:
        everyone = np.cumsum(np.add.reduceat(values, starts))
        tied = np.bincount(at, values[events])
        return np.asarray(everyone[at] - fraction * tied[at])

    total = among_those_at_risk(risk)
    means = np.array([among_those_at_risk(risk * column) / total for column in x.T]).T

    def while_at_risk(values: Vector) -> Vector:
        """For each row, its risk times the sum of the events' values that it was at risk for."""
        seen = np.cumsum(np.bincount(at, values, len(starts))[::-1])[::-1]
        spared = np.bincount(at, fraction * values, len(starts))
        return np.asarray(risk * (seen[moment] - sample.y * spared[moment]))

    def scores() -> Vector:
        pulls = np.array([while_at_risk(mean / total) for mean in means.T]).T
        tied = np.array([np.bincount(at, mean)[at] for mean in means.T]) / np.bincount(at)[at]
        pulls[events] += x[events] - tied.T
        return np.asarray(expected[:, None] * x - pulls)

    expected = while_at_risk(1 / total)
    return _Risks(np.sum(np.log(total) - eta[events]), expected, means, scores)
