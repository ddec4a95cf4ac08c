"""Royston and Parmar's (2002) flexible parametric survival model, with proportional hazards.

    log H(t) = η + s(log t)        h(t) = H(t) s'(log t) / t

The coefficients of the spline s are ancillary. A row's loss is H(stop) − H(start), less log h(stop)
if it ends in an event, so no risk set is needed and hospitals share one baseline.

An event before the time `early` is left-censored there, at a loss of H/2 − log H. That is
−log(1 − exp(−H)) to within H²/24. With the exact one, a gradient less the Hessian's first row would
change from round to round by those few patients' records alone.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import polars as pl

from wardfed_client.algorithms.blocks import Blocks
from wardfed_client.algorithms.sweep import times
from wardfed_client.algorithms.tasks import Bins, Ranking, Task
from wardfed_client.data.tables.rows import Columns
from wardfed_client.models.regression.baseline import CEILING
from wardfed_client.models.regression.families.family import INTERCEPT, Reported, Sample
from wardfed_client.models.regression.families.glm import NEVER, Glm, Pointwise
from wardfed_client.models.regression.families.survival import hazard_contrast
from wardfed_common.crypto.fixed_point import Vector

_FLOOR = 1e-4  # of the spline's slope, against that at the start


@dataclass(frozen=True, kw_only=True)
class _FollowUp(Sample):
    """With the baseline's basis, which no round changes."""

    at_stop: Vector
    slopes: Vector
    at_start: Vector | None
    share: Vector
    """Of H(stop) in the loss: none at time 0, and half for a left-censored event."""
    is_timed: Vector
    """1 for an event that is not left-censored."""


@dataclass(frozen=True)
class Flexible(Glm):
    is_mixed: bool = False
    """Whether its coefficients are of the uncorrelated basis, as in a fit."""

    title, ratio = "Flexible survival", "Hazard ratio"
    corrects_clusters = False  # as for Cox

    def given(self, latest: Blocks) -> Self:
        return replace(self, is_mixed=True)

    @property
    def ancillary_names(self) -> tuple[str, ...]:
        return tuple("(log time)" + "'" * k for k in range(self.spec.baseline.df))

    @property
    def mixing(self) -> Vector:
        return self.spec.baseline.mixing if self.is_mixed else np.eye(self.spec.baseline.df)

    @property
    def saved_ancillary(self) -> Vector:
        return times(self.mixing.T, self.ancillary)

    def reported(self, intercept: float) -> list[Reported]:
        by = np.eye(1 + len(self.ancillary))
        by[1:, 1:] = self.mixing.T
        names, values = (INTERCEPT, *self.ancillary_names), (intercept, *self.saved_ancillary)
        return [*map(Reported, names, values, by)]

    def null_intercepts(self, first: Blocks) -> Vector:
        return np.array([self.spec.baseline.level])

    def null_ancillary(self, first: Blocks) -> Vector:
        baseline = self.spec.baseline
        return np.append(baseline.shape / self.mixing[0, 0], np.zeros(baseline.df - 1))

    def sample(self, x: Vector, y: Vector, columns: Columns) -> Sample:
        baseline, formula = self.spec.baseline, self.spec.formula
        time, start = columns[str(formula.time)], columns[formula.start] if formula.start else None
        is_event = self.spec.is_event(columns)
        is_early = is_event & (time < (baseline.early or np.finfo(float).tiny))
        stop = np.where(is_early | (time == 0), baseline.early or baseline.span[0], time)

        def mixed(basis: Vector) -> Vector:
            return np.asarray((self.mixing @ basis.T).T)

        entry = None if start is None else mixed(baseline.basis(np.where(start > 0, start, stop)))
        return _FollowUp(
            *(x, is_event.astype(float), time, start),
            at_stop=mixed(baseline.basis(stop)),
            slopes=mixed(baseline.slopes(stop)),
            at_start=entry,
            share=np.where(is_early, 0.5, time > 0),
            is_timed=(is_event & ~is_early).astype(float),
        )

    def pointwise(self, sample: Sample, eta: Vector) -> Pointwise:
        assert isinstance(sample, _FollowUp)
        ends = [
            ([1.0, *basis.T], share * _exp(eta[0] + basis @ self.ancillary))
            for basis, share in self._ends(sample)
        ]
        if len(ends) > 1:  # a spline that falls during a row's follow-up must not gain by it
            sign = np.where(sum(h[0] for _, h in ends) < 0, -1.0, 1.0)
            ends = [(z, sign * h) for z, h in ends]
        floor = _FLOOR * self.spec.baseline.shape
        barrier = sample.is_timed * _minus_log(sample.slopes @ self.ancillary, floor)
        at_stop, slopes = ends[0][0], [0.0, *sample.slopes.T]
        loss = barrier[0] - sample.y * (eta[0] + sample.at_stop @ self.ancillary)
        loss += sum(h[0] for _, h in ends) + np.log(np.where(sample.is_timed, sample.time, 1))
        residual = [
            sum(h[1] * z[a] for z, h in ends) - sample.y * at_stop[a] + barrier[1] * slopes[a]
            for a in range(len(slopes))
        ]

        def curvature(a: int, b: int) -> Vector:
            total = barrier[2] * slopes[a] * slopes[b]
            return np.asarray(sum((h[2] * z[a] * z[b] for z, h in ends), total))

        return Pointwise(loss, np.array(residual), curvature)

    def _ends(self, sample: _FollowUp) -> list[tuple[Vector, Vector]]:
        """The basis at each end of follow-up, and the share of H there in the loss."""
        ends = [(sample.at_stop, sample.share)]
        if sample.start is not None and sample.at_start is not None:
            ends.append((sample.at_start, np.where(sample.start > 0, -1.0, 0.0)))
        return ends

    def own_intercepts(self, sample: Sample, eta: Vector) -> Vector:
        assert isinstance(sample, _FollowUp)
        bases, shares = map(np.array, zip(*self._ends(sample), strict=True))
        logs, weight = eta + bases @ self.ancillary, 1 if sample.weight is None else sample.weight
        each = np.abs((shares * np.exp(logs - logs.max())).sum(axis=0))
        events, expected = (max((weight * part).sum(), NEVER) for part in (sample.y, each))
        return np.array([np.log(events / expected) - logs.max()])

    def rarest_outcome(self, y: Vector) -> int:
        return int(np.count_nonzero(y))

    def extra_sums(
        self, columns: Columns, sample: Sample, coefficients: Vector, first: Blocks
    ) -> Blocks:
        """For each column, whether this hospital has more than one value of it."""
        each = (columns[column] for column in self.spec.features)
        return {"varies": np.array([(values != values[:1]).any() for values in each], float)}

    def task_sums(self, sample: Sample, eta: Vector, bins: Bins) -> Blocks:
        return Ranking(sample.start).sums(eta, sample.y, sample.time, bins)

    def task(self, label_deviation: float = 1.0) -> Task:
        return Ranking()

    @property
    def fault(self) -> str:
        """Why this is no survival curve, if it is not."""
        if not (falling := self.spec.baseline.falling(self.saved_ancillary)):
            return ""
        return (
            f"the fitted hazard is negative for {self.spec.formula.time} between {falling[0]:.3g} "
            f"and {falling[1]:.3g}, where there are few events. Lower df, or move the knots"
        )

    def cumulative_hazard(self, eta: Vector, time: Vector) -> Vector:
        """For each patient, by a time of their own."""
        spline = self.spec.baseline.basis(np.where(time > 0, time, 1.0)) @ self.saved_ancillary
        return np.asarray(np.exp(np.minimum(eta + spline, CEILING)) * (time > 0))

    def risk(self, eta: Vector, time: float) -> Vector:
        """Each patient's chance of the event between time 0 and this one."""
        return -np.expm1(-self.cumulative_hazard(eta[0], np.array([time], float)))

    def predictions(self, eta: Vector) -> pl.DataFrame:
        return pl.DataFrame({"prediction": np.exp(eta[0] - self.spec.baseline.level)})

    @property
    def description(self) -> str:
        formula, title = self.spec.formula, self.spec.data.title
        name = "Weibull" if self.spec.baseline.df == 1 else "Royston-Parmar"
        entry = f", with entry at {title(formula.start)}," if formula.start else ""
        return (
            f"a {name} proportional hazards model of the time to "
            f"{self.outcome_titles[-1]} ({title(str(formula.time))}){entry}"
        )

    @property
    def contrast(self) -> str:
        return hazard_contrast(self)


def _exp(x: Vector) -> Vector:
    """With two derivatives. It goes on as a parabola, so that an overshoot stays finite."""
    over = np.maximum(x - CEILING, 0)
    value = np.exp(x - over)
    return np.array([value * (1 + over + over * over / 2), value * (1 + over), value])


def _minus_log(x: Vector, floor: float) -> Vector:
    """With two derivatives. It goes on as a parabola below the floor."""
    at = np.maximum(x, floor)
    under = 1 - x / at
    return np.array([under + under * under / 2 - np.log(at), -(1 + under) / at, 1 / (at * at)])
