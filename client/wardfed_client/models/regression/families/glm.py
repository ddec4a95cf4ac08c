"""Linear, logistic and Poisson losses with their derivatives, summed over one hospital's rows.

Coefficients lie output by output, each with its intercept first. Only a logistic model of three
or more classes has several outputs.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import combinations_with_replacement
from math import inf

import numpy as np
from numpy.typing import NDArray

from wardfed_client.algorithms.sweep import sweep
from wardfed_common.crypto.fixed_point import Vector

_BLOCK = 1 << 14  # rows at a time, so that curvature needs no second copy of the table
_NEVER = 1e-30  # stands for the count of an outcome that a hospital never saw


@dataclass(frozen=True)
class Sample:
    x: Vector
    """Standardised terms, after a column of ones except in a Cox model."""
    y: Vector
    time: Vector
    """A Cox model's follow-up, a Poisson model's exposure, and otherwise 1."""

    def __len__(self) -> int:
        return len(self.y)

    def only(self, keep: NDArray[np.bool_] | NDArray[np.intp]) -> "Sample":
        return Sample(self.x[keep], self.y[keep], self.time[keep])


@dataclass(frozen=True)
class Derivatives:
    loss: float
    gradient: Vector
    hessian: Vector


@dataclass(frozen=True)
class Family:
    kind: str
    outputs: int = 1
    ceiling: float = inf
    """A log count above any that a fit can give. Past it exp is continued as a parabola, which
    leaves the optimum where it is and keeps an overshoot finite."""


@dataclass(frozen=True)
class _Pointwise:
    loss: float
    residual: Vector
    weight: Callable[[int, int], Vector]


def predictors(x: Vector, coefficients: Vector) -> Vector:
    """A row for each output, a column for each patient."""
    return coefficients.reshape(-1, x.shape[1]) @ x.T


def log_probabilities(eta: Vector) -> Vector:
    """A row for each class, the reference first."""
    logits = np.vstack([np.zeros(eta.shape[1]), eta])
    return np.asarray(logits - np.logaddexp.reduce(logits, axis=0))


def slope(family: Family, sample: Sample, coefficients: Vector) -> tuple[float, Vector]:
    """The loss and its gradient."""
    at = _pointwise(family, sample, predictors(sample.x, coefficients))
    return at.loss, (at.residual @ sample.x).ravel()


def row_scores(family: Family, sample: Sample, coefficients: Vector) -> Vector:
    """Each row's part of the gradient."""
    at = _pointwise(family, sample, predictors(sample.x, coefficients))
    return np.hstack([residual[:, None] * sample.x for residual in at.residual])


def derivatives(
    family: Family, sample: Sample, coefficients: Vector, offset: Vector | float = 0.0
) -> Derivatives:
    at = _pointwise(family, sample, predictors(sample.x, coefficients) + offset)
    outputs, width = family.outputs, sample.x.shape[1]
    hessian = np.empty((outputs, width, outputs, width))
    for a, b in combinations_with_replacement(range(outputs), 2):
        hessian[a, :, b] = hessian[b, :, a] = weighted_square(sample.x, at.weight(a, b))
    size = outputs * width
    return Derivatives(at.loss, (at.residual @ sample.x).ravel(), hessian.reshape(size, size))


def weighted_square(x: Vector, weight: Vector) -> Vector:
    """xᵀ diag(weight) x"""
    total = np.zeros((x.shape[1], x.shape[1]))
    for start in range(0, len(x), _BLOCK):
        block = x[start : start + _BLOCK]
        total += block.T @ (block * weight[start : start + _BLOCK, None])
    return total


def with_own_intercepts(family: Family, sample: Sample, slopes: Vector) -> Vector:
    """The slopes, with the intercepts that fit these rows best.

    Where a class never occurs, or no event does, the intercept is so extreme that those rows add
    nothing: the limit that a pooled fit with one dummy a hospital runs towards.
    """
    slopes = slopes.reshape(family.outputs, -1)
    offset = predictors(sample.x[:, 1:], slopes)
    if not len(sample):
        return np.column_stack([np.zeros(family.outputs), slopes]).ravel()
    if family.kind == "linear":
        intercepts = sample.y.mean() - offset.mean(axis=1)
    elif family.kind == "poisson":
        expected = np.logaddexp.reduce(offset + np.log(sample.time), axis=1)
        intercepts = np.log(max(sample.y.sum(), _NEVER)) - expected
    else:
        counts = np.bincount(sample.y.astype(int), minlength=family.outputs + 1)
        logs = np.log(np.maximum(counts, _NEVER))
        ones = replace(sample, x=sample.x[:, :1])
        start = logs[1:] - logs[0] - offset.mean(axis=1)
        intercepts = minimise(lambda a: derivatives(family, ones, a, offset), start)
    return np.column_stack([intercepts, slopes]).ravel()


def minimise(function: Callable[[Vector], Derivatives], x: Vector) -> Vector:
    """Damped Newton steps on a convex function that needs nobody else's rows."""
    at = function(x)
    for _ in range(100):
        step = -sweep(at.hessian).inverse @ at.gradient
        step /= max(1.0, np.abs(step).max() / 10)
        if -step @ at.gradient < 1e-13 * (1 + abs(at.loss)):
            return x + step
        while (ahead := function(x + step)).loss > at.loss and np.abs(step).max() > 1e-12:
            step /= 2
        x, at = x + step, ahead
    return x


def _pointwise(family: Family, sample: Sample, eta: Vector) -> _Pointwise:
    y = sample.y
    if family.kind == "linear":
        return _Pointwise(np.square(eta - y).sum() / 2, eta - y, lambda a, b: np.ones(len(y)))
    if family.kind == "poisson":
        eta = eta + np.log(sample.time)
        over = np.maximum(eta - family.ceiling, 0)
        mean = np.exp(eta - over)
        # Half the deviance, which unlike the likelihood stays small for large counts.
        loss = mean * (1 + over + over * over / 2) - y - y * (eta - np.log(np.maximum(y, 1)))
        return _Pointwise(loss.sum(), mean * (1 + over) - y, lambda a, b: mean[0])
    logs = log_probabilities(eta)
    is_class = y == np.arange(len(logs))[:, None]
    p, q = np.exp(logs[1:]), -np.expm1(logs[1:])
    return _Pointwise(
        -logs[is_class].sum(),
        np.where(is_class[1:], -q, p),
        lambda a, b: p[a] * (q[a] if a == b else -p[b]),
    )
