"""All that differs between regressions, so that nothing else asks which one it has.

Coefficients lie output by output, each with its intercept first. Losses are summed over one
hospital's rows. `first` and `latest` are totals of the set-up sum.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from wardfed_client.algorithms.blocks import Blocks
from wardfed_client.algorithms.derivatives import Derivatives
from wardfed_client.algorithms.tasks import Task
from wardfed_client.data.tables.rows import Columns
from wardfed_client.settings.sections import Data
from wardfed_common.crypto.fixed_point import Vector


@dataclass(frozen=True)
class Sample:
    x: Vector
    """Standardised terms, after a column of ones if the family has an intercept."""
    y: Vector
    time: Vector
    start: Vector | None = None
    """Where rows enter late: each is at risk after its start, and up to its time."""
    strata: Vector | None = None
    """A whole number for each row. Only rows of one stratum are compared."""

    def __len__(self) -> int:
        return len(self.y)

    def only(self, keep: NDArray[np.bool_] | NDArray[np.intp]) -> "Sample":
        return replace(
            self, **{k: part[keep] for k, part in vars(self).items() if part is not None}
        )


@dataclass(frozen=True)
class Family(ABC):
    data: Data

    title: ClassVar[str]
    ratio = ""  # what the exp of a slope is called; empty where a slope is a difference
    has_intercept = True
    has_dispersion = False  # it is estimated from the loss, and intervals use Student's t
    label_is_amount = False  # it is standardised, and guarded as a numeric column is
    label_is_count = False  # it is a whole number, and its total a count that may be too small
    compares_rows = False  # the loss is no sum of each row's own, so it has no batches
    corrects_clusters = True  # clustered errors are widened for there being few clusters

    @property
    def classes(self) -> tuple[str, ...]:
        return (*(self.data.classes or ()),)

    @property
    def outcomes(self) -> tuple[str, ...]:
        """A name for each output, which is a linear predictor."""
        return (self.data.label,)

    @property
    def outputs(self) -> int:
        return len(self.outcomes)

    def given(self, latest: Blocks) -> Self:
        """Ready to fit these patients."""
        return self

    def order(self, columns: Columns) -> NDArray[np.intp] | slice:
        """The one that a sample's rows must be in."""
        return slice(None)

    def time(self, columns: Columns) -> Vector:
        """Each row's follow-up or exposure."""
        exposure = self.data.exposure
        return columns[exposure] if exposure else np.ones(len(columns[self.data.features[0]]))

    @abstractmethod
    def derivatives(self, sample: Sample, coefficients: Vector) -> Derivatives: ...

    def slope(self, sample: Sample, coefficients: Vector) -> tuple[float, Vector]:
        """The loss and its gradient."""
        at = self.derivatives(sample, coefficients)
        return at.loss, at.gradient

    @abstractmethod
    def row_scores(self, sample: Sample, coefficients: Vector) -> Vector:
        """Each row's part of the gradient."""

    def null_intercepts(self, first: Blocks) -> Vector:
        """Of the model with no terms. A logarithm is rounded, as its last bit varies by machine."""
        return np.zeros(1)

    def own_intercepts(self, sample: Sample, offset: Vector) -> Vector:
        """Those that fit these rows best, where the slopes give `offset`.

        Where a class never occurs, or no event does, the intercept is so extreme that those rows
        add nothing: the limit that a pooled fit with one dummy a hospital runs towards.
        """
        raise NotImplementedError(f"a {self.title} model has no intercept")

    def rarest_outcome(self, y: Vector) -> int:
        """How many of these rows an intercept rests on."""
        return len(y)

    def extra_sums(
        self, columns: Columns, sample: Sample, coefficients: Vector, first: Blocks, least: int
    ) -> Blocks:
        """For the end of the evaluation sum. `least` is the smallest count that may be shown."""
        return {}

    @abstractmethod
    def task(self, label_deviation: float = 1.0) -> Task: ...

    @abstractmethod
    def predictions(self, eta: Vector, columns: Columns) -> pl.DataFrame: ...

    @property
    @abstractmethod
    def description(self) -> str:
        """For a methods paragraph, after "We fitted"."""

    @property
    def contrast(self) -> str:
        """Which class is set against which: the other way round, every ratio is inverted."""
        return ""


def predictors(x: Vector, coefficients: Vector) -> Vector:
    """A row for each output, a column for each patient."""
    return coefficients.reshape(-1, x.shape[1]) @ x.T
