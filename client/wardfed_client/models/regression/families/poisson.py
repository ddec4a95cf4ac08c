"""Poisson regression of a count, with the log of its exposure as an offset."""

from dataclasses import dataclass, replace
from math import inf, log
from typing import Self

import numpy as np
import polars as pl

from wardfed_client.algorithms.blocks import Blocks
from wardfed_client.algorithms.tasks import Counts, Task
from wardfed_client.data.tables.rows import Columns
from wardfed_client.models.regression.families.family import Sample
from wardfed_client.models.regression.families.glm import NEVER, Glm, Pointwise
from wardfed_common.crypto.fixed_point import Vector


@dataclass(frozen=True)
class Poisson(Glm):
    ceiling: float = inf
    """A log count above any that a fit can give. Past it exp is continued as a parabola, which
    leaves the optimum where it is and keeps an overshoot finite."""

    title, ratio = "Poisson", "Rate ratio"
    label_is_count = True

    def given(self, latest: Blocks) -> Self:
        """At the optimum, expected counts add up to the observed ones."""
        events = latest[f"moments {self.data.label}"][0]
        return replace(self, ceiling=1 + log(events * latest["rows"][0]))

    def pointwise(self, sample: Sample, eta: Vector) -> Pointwise:
        y, eta = sample.y, eta + np.log(sample.time)
        over = np.maximum(eta - self.ceiling, 0)
        mean = np.exp(eta - over)
        # Half the deviance, which unlike the likelihood stays small for large counts.
        loss = mean * (1 + over + over * over / 2) - y - y * (eta - np.log(np.maximum(y, 1)))
        return Pointwise(loss.sum(), mean * (1 + over) - y, lambda a, b: mean[0])

    def null_intercepts(self, first: Blocks) -> Vector:
        exposure = first[f"moments {self.data.exposure}" if self.data.exposure else "rows"][0]
        return np.array([round(log(first[f"moments {self.data.label}"][0] / exposure), 6)])

    def own_intercepts(self, sample: Sample, offset: Vector) -> Vector:
        expected = np.logaddexp.reduce(offset + np.log(sample.time), axis=1)
        return np.asarray(np.log(max(sample.y.sum(), NEVER)) - expected)

    def rarest_outcome(self, y: Vector) -> int:
        return int(np.count_nonzero(y))

    def task(self, label_deviation: float = 1.0) -> Task:
        return Counts()

    def predictions(self, eta: Vector, columns: Columns) -> pl.DataFrame:
        return pl.DataFrame({"prediction": np.exp(eta[0]) * self.time(columns)})

    @property
    def description(self) -> str:
        offset = f", with log({self.data.exposure}) as an offset," if self.data.exposure else ""
        return f"a Poisson regression of {self.data.label}{offset}"
