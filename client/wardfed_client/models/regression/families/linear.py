"""Least squares, on a standardised label."""

import numpy as np
import polars as pl

from wardfed_client.algorithms.blocks import Blocks
from wardfed_client.algorithms.tasks import Numbers, Task
from wardfed_client.data.tables.rows import Columns
from wardfed_client.models.regression.families.family import Sample
from wardfed_client.models.regression.families.glm import BoundedGlm, Pointwise
from wardfed_common.crypto.fixed_point import Vector


class Linear(BoundedGlm):
    title = "Linear"
    has_dispersion = label_is_amount = True
    largest_residual = 2.0  # standard deviations of the label: Huber's loss

    def pointwise(self, sample: Sample, eta: Vector) -> Pointwise:
        errors = self.residuals(sample.y, eta)
        return Pointwise(np.square(errors).sum() / 2, errors, lambda a, b: np.ones(len(sample)))

    def residuals(self, y: Vector, eta: Vector) -> Vector:
        return eta - y

    def curvature(self, first: Blocks) -> float:
        return 1.0

    def own_intercepts(self, sample: Sample, offset: Vector) -> Vector:
        return np.asarray(sample.y.mean() - offset.mean(axis=1))

    def task(self, label_deviation: float = 1.0) -> Task:
        return Numbers(label_deviation)

    def predictions(self, eta: Vector, columns: Columns) -> pl.DataFrame:
        return pl.DataFrame({"prediction": eta[0]})

    @property
    def description(self) -> str:
        return f"a linear regression of {self.data.label}"
