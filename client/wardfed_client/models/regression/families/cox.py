"""Cox's partial likelihood for one hospital, which is one stratum, with Efron's rule for ties."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

from wardfed_client.algorithms.blocks import Blocks
from wardfed_client.algorithms.derivatives import Derivatives, weighted_square
from wardfed_client.algorithms.tasks import Ranking, Task
from wardfed_client.data.tables.rows import Columns
from wardfed_client.models.regression.families.family import Family, Sample
from wardfed_client.models.regression.families.survival import survival_sums
from wardfed_common.crypto.fixed_point import Vector

_LOWEST = -600.0  # of a log risk, against the highest: its exp and the inverse stay finite
_TIED_WITHIN = 2.0**-26  # the square root of a double's precision


class Cox(Family):
    title, ratio = "Cox", "Hazard ratio"
    has_intercept, compares_rows = False, True
    corrects_clusters = False  # nor do R's survival and lifelines

    def order(self, columns: Columns) -> NDArray[np.intp]:
        """The longest follow-up first, so that a risk set is a running sum."""
        return np.argsort(-columns[str(self.data.time)], kind="stable")

    def time(self, columns: Columns) -> Vector:
        """Times that differ by rounding error take the earliest of them, as in R's `aeqSurv`."""
        times = columns[str(self.data.time)]
        if not len(distinct := np.unique(times)):
            return times
        is_new = np.diff(distinct, prepend=-np.inf) > _TIED_WITHIN * max(1.0, distinct.mean())
        firsts = distinct[is_new]
        return times if is_new.all() else firsts[np.searchsorted(firsts, times, side="right") - 1]

    def derivatives(self, sample: Sample, coefficients: Vector) -> Derivatives:
        risks = _risks(sample, coefficients)
        hessian = weighted_square(sample.x, risks.expected) - risks.means.T @ risks.means
        return Derivatives(risks.loss, (risks.expected - sample.y) @ sample.x, hessian)

    def row_scores(self, sample: Sample, coefficients: Vector) -> Vector:
        """With the pull that each row has on others' risk sets."""
        return _risks(sample, coefficients).scores()

    def extra_sums(
        self, columns: Columns, sample: Sample, coefficients: Vector, first: Blocks, least: int
    ) -> Blocks:
        schoenfeld = sample.x[sample.y == 1] - _risks(sample, coefficients).means
        return survival_sums(self.data, first, least, columns, sample, schoenfeld)

    def task(self, label_deviation: float = 1.0) -> Task:
        return Ranking()

    def predictions(self, eta: Vector, columns: Columns) -> pl.DataFrame:
        return pl.DataFrame({"prediction": np.exp(eta[0])})

    @property
    def description(self) -> str:
        return (
            "a Cox model, stratified by hospital and with Efron's rule for ties, of the time "
            f"{self.data.time} to {self.data.label}={self.classes[1]}"
        )

    @property
    def contrast(self) -> str:
        censored, event = (f"{self.data.label}={name}" for name in self.classes)
        return f"Hazard of {event}, with {censored} as censored."


@dataclass(frozen=True)
class _Risks:
    loss: float
    expected: Vector
    """Each row's expected number of events."""
    means: Vector
    """For each event, the risk-weighted mean of x among those at risk."""
    scores: Callable[[], Vector]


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
