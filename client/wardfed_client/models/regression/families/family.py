"""All that differs between regressions, so that nothing else asks which one it has.

Coefficients lie output by output, each with its intercept first. Last come any ancillary ones, such
as thresholds or a variance, which multiply no term. Losses are summed over one hospital's rows.
`first` and `latest` are totals of the set-up sum.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import ClassVar, Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from wardfed_client.algorithms.blocks import Blocks
from wardfed_client.algorithms.derivatives import Derivatives
from wardfed_client.algorithms.risk_sets import RiskSets
from wardfed_client.algorithms.tasks import Bins, Task
from wardfed_client.data.tables.rows import Columns
from wardfed_client.models.regression.specification import Specification
from wardfed_client.results.formats import level_name
from wardfed_common.crypto.fixed_point import Vector

INTERCEPT = "(intercept)"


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
    offset: Vector | None = None
    weight: Vector | None = None

    def __len__(self) -> int:
        return len(self.y)

    @property
    def mass(self) -> float:
        """Its rows, each counted by its weight."""
        return len(self) if self.weight is None else float(self.weight.sum())

    def weighted(self, values: Vector) -> Vector:
        return values if self.weight is None else self.weight * values

    def only(self, keep: NDArray[np.bool_] | NDArray[np.intp]) -> "Sample":
        parts = {each.name: getattr(self, each.name) for each in fields(self)}
        return replace(self, **{k: part[keep] for k, part in parts.items() if part is not None})

    @cached_property
    def risk_sets(self) -> RiskSets:
        return RiskSets(self.y, self.time, self.start, self.strata)

    def predictors(self, linear: Vector) -> Vector:
        """A row for each output, a column for each patient."""
        eta = linear.reshape(-1, self.x.shape[1]) @ self.x.T
        return eta if self.offset is None else eta + self.offset


@dataclass(frozen=True)
class Reported:
    """An intercept or an ancillary coefficient, as a paper gives it."""

    name: str
    value: float
    gradient: Vector
    """By the intercept, and then by each ancillary coefficient."""
    is_positive: bool = False
    """Its interval is made on the log scale, and it has no p-value."""


@dataclass(frozen=True)
class Family(ABC):
    spec: Specification
    ancillary: Vector = field(default_factory=lambda: np.zeros(0), kw_only=True)
    """Their values, once `split` has set them. Methods that take `eta` need them."""

    title: ClassVar[str]
    ratio = ""  # what the exp of a slope is called; empty where a slope is a difference
    has_intercept = True
    has_dispersion = False  # it is estimated from the loss, and intervals use Student's t
    dispersions = 0  # ancillary coefficients that take no residual degree of freedom
    label_is_amount = False  # it is standardised, and guarded as a numeric column is
    label_is_count = False  # it is a whole number, and its total a count that may be too small
    compares_rows = False  # the loss is no sum of each row's own, so it has no batches
    corrects_clusters = True  # clustered errors are widened for there being few clusters
    usual_errors = "model"
    information = "the observed information"  # what the model's errors come from

    @property
    def classes(self) -> tuple[str, ...]:
        return self.spec.levels.get(self.spec.label, ())

    @property
    def outcomes(self) -> tuple[str, ...]:
        """A name for each output, which is a linear predictor."""
        return (self.spec.label,)

    @property
    def outputs(self) -> int:
        return len(self.outcomes)

    @property
    def width(self) -> int:
        """The number of coefficients, with one intercept for each output that has any."""
        linear = (len(self.spec.terms) + self.has_intercept) * self.outputs
        return linear + len(self.ancillary_names)

    @property
    def ancillary_names(self) -> tuple[str, ...]:
        """Only a family with one output may have any."""
        return ()

    @property
    def thresholds(self) -> tuple[str, ...]:
        """The names of the intercept and the ancillary ones, where they lie between levels."""
        return ()

    def split(self, coefficients: Vector) -> tuple[Self, Vector]:
        """The family at the ancillary ones among these, and the linear ones."""
        linear, ancillary = np.split(coefficients, [len(coefficients) - len(self.ancillary_names)])
        return replace(self, ancillary=ancillary), linear

    @property
    def saved_ancillary(self) -> Vector:
        """As the family takes them before it is `given` any patients."""
        return self.ancillary

    def null_ancillary(self, first: Blocks) -> Vector:
        """Where the rounds start. It must be the same, bit for bit, on every machine."""
        return np.zeros(len(self.ancillary_names))

    def reported(self, intercept: float) -> list[Reported]:
        """The intercept, which is in the columns' own units, and then each ancillary one."""
        named = zip((INTERCEPT, *self.ancillary_names), (intercept, *self.ancillary), strict=True)
        units = np.eye(1 + len(self.ancillary))
        return [Reported(name, value, units[k]) for k, (name, value) in enumerate(named)]

    @property
    def label_title(self) -> str:
        return self.spec.data.title(self.spec.label)

    @property
    def class_titles(self) -> list[str]:
        return [self.spec.data.level_title(self.spec.label, name) for name in self.classes]

    @property
    def outcome_titles(self) -> list[str]:
        """Each class with its column."""
        return [level_name(self.spec.data, self.spec.label, name) for name in self.classes]

    def given(self, latest: Blocks) -> Self:
        """Ready to fit these patients."""
        return self

    def concave(self, shared_terms: list[str | None]) -> int | None:
        """The place among these of a coefficient in which the loss is not convex everywhere."""
        return None

    @property
    def plain(self) -> "Family":
        """Without any random intercept."""
        return self

    def for_errors(self) -> Self:
        """With the curvature that errors come from, where that is not the loss's own."""
        return self

    def order(self, columns: Columns) -> NDArray[np.intp] | slice:
        """The one that a sample's rows must be in."""
        return slice(None)

    def sample(self, x: Vector, y: Vector, columns: Columns) -> Sample:
        """With no offset yet."""
        return Sample(x, y, np.ones(len(y)))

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

    def own_intercepts(self, sample: Sample, eta: Vector) -> Vector:
        """Those that fit these rows best, where the slopes and the offset give `eta`.

        Where a class never occurs, or no event does, the intercept is so extreme that those rows
        add nothing: the limit that a pooled fit with one dummy a hospital runs towards.
        """
        raise NotImplementedError(f"a {self.title} model has no intercept")

    def rarest_outcome(self, y: Vector) -> int:
        """How many of these rows an intercept rests on."""
        return len(y)

    def extra_sums(
        self, columns: Columns, sample: Sample, coefficients: Vector, first: Blocks
    ) -> Blocks:
        """For the end of the evaluation sum."""
        return {}

    def check_scores(self, sample: Sample, coefficients: Vector, first: Blocks) -> Vector | None:
        """Each row's scores in a wider model, where the test of an assumption can be robust."""
        return None

    def log_likelihood(self, sums: Blocks, rows: int, label_deviation: float) -> float:
        """From the total of the evaluation sum."""
        return -float(sums["loss"][0])

    def task_sums(self, sample: Sample, eta: Vector, bins: Bins) -> Blocks:
        return self.task().sums(eta, sample.y, sample.time, bins)

    @abstractmethod
    def task(self, label_deviation: float = 1.0) -> Task: ...

    @abstractmethod
    def predictions(self, eta: Vector) -> pl.DataFrame: ...

    @property
    @abstractmethod
    def description(self) -> str:
        """For a methods paragraph, after "We fitted"."""

    @property
    def contrast(self) -> str:
        """Which class is set against which: the other way round, every ratio is inverted."""
        return ""
