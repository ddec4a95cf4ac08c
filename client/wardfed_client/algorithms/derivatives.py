"""A loss with its gradient and Hessian, and Newton's method on one hospital's rows alone."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from wardfed_client.algorithms.sweep import sweep
from wardfed_common.crypto.fixed_point import Vector

_BLOCK = 1 << 14  # rows at a time, so that curvature needs no second copy of the table


@dataclass(frozen=True)
class Derivatives:
    loss: float
    gradient: Vector
    hessian: Vector


class Differentiable(Protocol):
    def derivatives(self, shared: Vector) -> Derivatives: ...


def weighted_square(x: Vector, weight: Vector) -> Vector:
    """xᵀ diag(weight) x"""
    total = np.zeros((x.shape[1], x.shape[1]))
    for start in range(0, len(x), _BLOCK):
        block = x[start : start + _BLOCK]
        total += block.T @ (block * weight[start : start + _BLOCK, None])
    return total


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
