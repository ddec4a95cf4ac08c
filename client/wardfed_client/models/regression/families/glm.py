"""Families whose loss is a sum over rows, and sees each row through its linear predictors."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from itertools import combinations_with_replacement

import numpy as np

from wardfed_client.algorithms.blocks import Blocks
from wardfed_client.algorithms.derivatives import Derivatives, weighted_square
from wardfed_client.models.regression.families.family import Family, Sample
from wardfed_common.crypto.fixed_point import Vector

NEVER = 1e-30  # stands for the count of an outcome that a hospital never saw


@dataclass(frozen=True)
class Pointwise:
    """The loss, and each row's derivatives of it by one output and by a pair of them."""

    loss: float
    residual: Vector
    weight: Callable[[int, int], Vector]


class Glm(Family):
    @abstractmethod
    def pointwise(self, sample: Sample, eta: Vector) -> Pointwise: ...

    def derivatives(self, sample: Sample, coefficients: Vector) -> Derivatives:
        at = self.pointwise(sample, sample.predictors(coefficients))
        outputs, width = self.outputs, sample.x.shape[1]
        hessian = np.empty((outputs, width, outputs, width))
        for a, b in combinations_with_replacement(range(outputs), 2):
            hessian[a, :, b] = hessian[b, :, a] = weighted_square(sample.x, at.weight(a, b))
        size = outputs * width
        return Derivatives(at.loss, (at.residual @ sample.x).ravel(), hessian.reshape(size, size))

    def slope(self, sample: Sample, coefficients: Vector) -> tuple[float, Vector]:
        at = self.pointwise(sample, sample.predictors(coefficients))
        return at.loss, (at.residual @ sample.x).ravel()

    def row_scores(self, sample: Sample, coefficients: Vector) -> Vector:
        at = self.pointwise(sample, sample.predictors(coefficients))
        return np.hstack([residual[:, None] * sample.x for residual in at.residual])


class BoundedGlm(Glm):
    """One that can be fitted under [privacy]."""

    @abstractmethod
    def residuals(self, y: Vector, eta: Vector) -> Vector: ...

    @property
    @abstractmethod
    def largest_residual(self) -> float:
        """The length that a row's residuals are cut to."""

    @abstractmethod
    def curvature(self, first: Blocks) -> float:
        """Of the loss in one row. Steps stay stable where it is up to three times as much."""
