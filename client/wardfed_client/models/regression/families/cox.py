"""Cox's partial likelihood within one hospital's strata, with late entry and Efron's ties."""

from functools import cached_property

import numpy as np
import polars as pl
from numpy.typing import NDArray

from wardfed_client.algorithms.blocks import Blocks, upper
from wardfed_client.algorithms.derivatives import Derivatives, weighted_square
from wardfed_client.algorithms.moments import mean_and_variance
from wardfed_client.algorithms.tasks import Bins, Ranking, Task
from wardfed_client.data.tables.rows import Columns
from wardfed_client.models.regression.families.family import Family, Sample
from wardfed_client.models.regression.families.survival import hazard_contrast
from wardfed_common.crypto.fixed_point import Vector

_LOWEST = -600.0  # of a log risk, against the highest: its exp and the inverse stay finite
_TIED_WITHIN = 2.0**-26  # the square root of a double's precision


class Cox(Family):
    title, ratio = "Cox", "Hazard ratio"
    has_intercept, compares_rows = False, True
    corrects_clusters = False  # nor do R's survival and lifelines

    @property
    def ties(self) -> str:
        """A lasso takes glmnet's rule."""
        return "Breslow" if self.spec.l1 else "Efron"

    def order(self, columns: Columns) -> NDArray[np.intp]:
        """By stratum, and the longest follow-up first: risk sets are then summed fastest."""
        formula = self.spec.formula
        return np.lexsort([-columns[str(formula.time)], *(columns[c] for c in formula.strata)])

    def sample(self, x: Vector, y: Vector, columns: Columns) -> Sample:
        """The last class is the event, and any other censors."""
        formula, strata = self.spec.formula, None
        times = [columns[name] for name in (formula.time, formula.start) if name]
        time, *starts = np.split(_tied(np.concatenate(times)), len(times))
        # A row whose start has been tied to its own end is still at risk there.
        start = np.minimum(starts[0], np.nextafter(time, -np.inf)) if starts else None
        for column in formula.strata:
            joined = columns[column] if strata is None else strata + 1j * columns[column]
            strata = np.unique(joined, return_inverse=True)[1].astype(float)
        return Sample(x, (y == len(self.classes) - 1).astype(float), time, start, strata)

    def derivatives(self, sample: Sample, coefficients: Vector) -> Derivatives:
        risks = _Risks(sample, coefficients, self.ties)
        return Derivatives(risks.loss, *risks.slopes())

    def slope(self, sample: Sample, coefficients: Vector) -> tuple[float, Vector]:
        risks = _Risks(sample, coefficients, self.ties)
        return risks.loss, risks.gradient()

    def row_scores(self, sample: Sample, coefficients: Vector) -> Vector:
        """With the pull that each row has on others' risk sets."""
        return _Risks(sample, coefficients, self.ties).scores()

    def extra_sums(
        self, columns: Columns, sample: Sample, coefficients: Vector, first: Blocks
    ) -> Blocks:
        """For the test of proportional hazards."""
        risks = _Risks(sample, coefficients, self.ties)
        times = self._centred(sample.time[risks.events], first)
        gradients, hessians = zip(*(risks.slopes(times**power) for power in range(3)), strict=True)
        return {
            "gradients by time": np.array(gradients[:2]),
            "hessians by time": np.array([upper(hessian) for hessian in hessians]),
        }

    def check_scores(self, sample: Sample, coefficients: Vector, first: Blocks) -> Vector:
        """Of the terms x, and then of x·t."""
        risks = _Risks(sample, coefficients, self.ties)
        times = self._centred(sample.time[risks.events], first)
        return np.hstack([risks.scores(), risks.scores(times)])

    def _centred(self, times: Vector, first: Blocks) -> Vector:
        """So that less cancels."""
        return times - mean_and_variance(first, str(self.spec.formula.time))[0]

    def task_sums(self, sample: Sample, eta: Vector, bins: Bins) -> Blocks:
        return Ranking(sample.start, sample.strata).sums(eta, sample.y, sample.time, bins)

    def task(self, label_deviation: float = 1.0) -> Task:
        return Ranking()

    def predictions(self, eta: Vector) -> pl.DataFrame:
        return pl.DataFrame({"prediction": np.exp(eta[0])})

    @property
    def description(self) -> str:
        formula, title = self.spec.formula, self.spec.data.title
        strata = " and ".join(["hospital", *map(title, formula.strata)])
        entry = f", with entry at {title(formula.start)}" if formula.start else ""
        return (
            f"a Cox model, stratified by {strata} and with {self.ties}'s rule for ties, of the "
            f"time to {self.outcome_titles[-1]} ({title(str(formula.time))})"
            f"{entry}"
        )

    @property
    def contrast(self) -> str:
        return hazard_contrast(self)


def _tied(times: Vector) -> Vector:
    """Times that differ by rounding error take the earliest of them, as in R's `aeqSurv`."""
    if not len(distinct := np.unique(times)):
        return times
    is_new = np.diff(distinct, prepend=-np.inf) > _TIED_WITHIN * max(1.0, distinct.mean())
    firsts = distinct[is_new]
    return times if is_new.all() else firsts[np.searchsorted(firsts, times, side="right") - 1]


class _Risks:
    """By Efron's rule, the l-th of m tied events sees the tied rows' risk reduced by l/m.

    As in R, it counts for their mean weight.
    """

    def __init__(self, sample: Sample, coefficients: Vector, rule: str):
        self._sample, self._sets = sample, sample.risk_sets
        self.events, self._at = self._sets.events, self._sets.at
        ties = np.bincount(self._at)
        self._tied = np.flatnonzero(ties[self._at] > 1)  # of the events: the others need no rule
        self._tied_rows, self._ties = self.events[self._tied], ties[ties > 1]
        self._firsts = np.cumsum(self._ties) - self._ties
        self._share = np.repeat(1 / self._ties, self._ties)
        earlier = np.arange(len(self._tied)) - self._firsts.repeat(self._ties)
        self._fraction = earlier * self._share * (rule == "Efron")

        (eta,) = sample.predictors(coefficients)
        eta = np.maximum(eta - eta.max(initial=-np.inf), _LOWEST)
        self._risk = sample.weighted(np.exp(eta))
        self._own = sample.weighted(np.ones(len(eta)))[self.events]
        self._counts = self._own.copy()
        self._counts[self._tied] = self._over_ties(self._own[self._tied]) * self._share
        self._total = self._among_those_at_risk(self._risk)
        self.loss = float(np.sum(self._counts * np.log(self._total) - self._own * eta[self.events]))

    @cached_property
    def means(self) -> Vector:
        """For each event, the risk-weighted mean of x among those at risk."""
        sums = [self._among_those_at_risk(self._risk * column) for column in self._sample.x.T]
        return np.asarray((np.array(sums) / self._total).T)

    def gradient(self) -> Vector:
        sample = self._sample
        return np.asarray((self._while_at_risk(1.0) - sample.weighted(sample.y)) @ sample.x)

    def slopes(self, weight: Vector | float = 1.0) -> tuple[Vector, Vector]:
        """The gradient and Hessian of the loss, where each event's part has a weight."""
        x, means = self._sample.x, self.means
        expected = self._while_at_risk(weight)
        hessian = weighted_square(x, expected) - weighted_square(means, self._counts * weight)
        expected[self.events] -= self._own * weight
        return expected @ x, hessian

    def scores(self, weight: Vector | float = 1.0) -> Vector:
        x, means = self._sample.x, self.means.copy()
        pulls = np.array([self._while_at_risk(weight * mean) for mean in self.means.T]).T
        means[self._tied] = self._over_ties(means[self._tied]) * self._share[:, None]
        pulls[self.events] += (self._own * weight)[:, None] * (x[self.events] - means)
        return np.asarray(self._while_at_risk(weight)[:, None] * x - pulls)

    def _over_ties(self, values: Vector) -> Vector:
        """For each tied event, the sum of the values of all at its time."""
        return np.add.reduceat(values, self._firsts).repeat(self._ties, axis=0)

    def _among_those_at_risk(self, values: Vector) -> Vector:
        sums = self._sets.over_rows(values)[self._at]
        sums[self._tied] -= self._fraction * self._over_ties(values[self._tied_rows])
        return sums

    def _while_at_risk(self, values: Vector | float) -> Vector:
        """For each row, the sum over events of their value times its share of their risk."""
        shares = values * self._counts / self._total
        seen = self._sets.over_places(np.bincount(self._at, shares, self._sets.size).astype(float))
        seen[self._tied_rows] -= self._over_ties(self._fraction * shares[self._tied])
        return np.asarray(self._risk * seen)
