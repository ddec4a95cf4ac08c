"""Logistic regression, with an output for each class but the first, which is the reference."""

from dataclasses import replace
from math import log, sqrt

import numpy as np
import polars as pl

from wardfed_client.algorithms.blocks import Blocks
from wardfed_client.algorithms.derivatives import minimise
from wardfed_client.algorithms.moments import level_counts
from wardfed_client.algorithms.tasks import Classes, Task, log_probabilities
from wardfed_client.models.regression.families.family import Sample
from wardfed_client.models.regression.families.glm import NEVER, BoundedGlm, Pointwise
from wardfed_client.results.predictions import class_predictions
from wardfed_common.crypto.fixed_point import Vector


class Logistic(BoundedGlm):
    title, ratio = "Logistic", "Odds ratio"

    @property
    def outcomes(self) -> tuple[str, ...]:
        return self.classes[1:]

    def pointwise(self, sample: Sample, eta: Vector) -> Pointwise:
        logs = log_probabilities(eta)
        is_class = sample.y == np.arange(len(logs))[:, None]
        p, q = np.exp(logs[1:]), -np.expm1(logs[1:])
        return Pointwise(
            -logs[sample.y.astype(np.intp), np.arange(len(sample))],
            np.where(is_class[1:], -q, p),
            lambda a, b: p[a] * (q[a] if a == b else -p[b]),
        )

    def residuals(self, y: Vector, eta: Vector) -> Vector:
        is_class = y == np.arange(len(self.classes))[:, None]
        return np.asarray((np.exp(log_probabilities(eta)) - is_class)[1:])

    @property
    def largest_residual(self) -> float:
        return 1.0 if self.outputs == 1 else sqrt(2)

    def curvature(self, first: Blocks) -> float:
        rarest = float(level_counts(first, self.spec.label).min() / first["rows"][0])
        return min(max(3 * (rarest * (1 - rarest)), 0.1), 0.25) if self.outputs == 1 else 1 / 3

    def null_intercepts(self, first: Blocks) -> Vector:
        counts = level_counts(first, self.spec.label)
        return np.array([round(log(count / counts[0]), 6) for count in counts[1:]])

    def own_intercepts(self, sample: Sample, eta: Vector) -> Vector:
        counts = np.bincount(sample.y.astype(int), minlength=len(self.classes))
        logs = np.log(np.maximum(counts, NEVER))
        ones = replace(sample, x=sample.x[:, :1], offset=eta)
        start = logs[1:] - logs[0] - eta.mean(axis=1)
        return minimise(lambda intercepts: self.derivatives(ones, intercepts), start)

    def rarest_outcome(self, y: Vector) -> int:
        return int(np.bincount(y.astype(int), minlength=len(self.classes)).min())

    def task(self, label_deviation: float = 1.0) -> Task:
        return Classes(self.classes)

    def predictions(self, eta: Vector) -> pl.DataFrame:
        return class_predictions(self.classes, np.exp(log_probabilities(eta)))

    @property
    def description(self) -> str:
        return (
            f"a {'multinomial ' * (self.outputs > 1)}logistic regression of {self.label_title} "
            f"({', '.join(self.class_titles[1:])} against {self.class_titles[0]})"
        )

    @property
    def contrast(self) -> str:
        reference, *others = self.outcome_titles
        each = ", each" * (len(others) > 1)
        return f"Odds of {', and of '.join(others)}{each} against {reference}."
