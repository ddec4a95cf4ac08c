"""A regression by noisy gradients at a centre that every hospital knows.

One noisy Gram matrix G of the standardised terms gives the whitening W, with W(cG + λ)Wᵀ = 1, where
c bounds the loss's curvature and λ the noise. With z = Wx, and θ the coefficients of z, a round is

    g = mean of  weight(z) · residual · z  + noise          v ← ½v − g          θ ← θ + v

and the model is the mean of θ over the later rounds. A patient's gradient is bounded by a weight
that looks at the terms alone. Clipping the whole gradient would cut the large residuals only, and
so miscalibrate every risk; such a weight leaves a correct model's coefficients where they are.

What follows from totals uses elementwise arithmetic only, and is the same on every machine.
"""

from dataclasses import dataclass, replace
from math import fsum, sqrt

import numpy as np

from wardfed_client.algorithms.blocks import symmetric, upper
from wardfed_client.algorithms.derivatives import weighted_square
from wardfed_client.algorithms.sweep import times
from wardfed_client.models.regression.families.family import Sample
from wardfed_client.models.regression.families.glm import BoundedGlm
from wardfed_client.privacy.noise import shrinking
from wardfed_common.crypto.fixed_point import Vector

_MOMENTUM = 0.5
_COUNT = 0.25  # of a patient's vector goes to counting that patient
_REST = sqrt(1 - _COUNT**2)
_USUAL = 1.2  # times the root mean square length of a row: longer ones get less weight
_LEAST_DAMPING = 1e-4


@dataclass(frozen=True)
class Descent:
    whitening: Vector
    radius: Vector
    """One value: the length of z up to which a row has full weight."""
    theta: Vector
    """A row for each output."""
    velocity: Vector
    mean: Vector
    """Of θ: the model so far."""

    def standardised(self, theta: Vector) -> Vector:
        return np.array([times(self.whitening.T, row) for row in theta])


def at_rest(outputs: int, width: int) -> Descent:
    zeros = np.zeros((outputs, width))
    return Descent(np.eye(width), np.ones(1), zeros, zeros, zeros)


def curvature_sums(x: Vector) -> Vector:
    """The upper triangle of xxᵀ, with √2 off the diagonal, has the length |x|²."""
    width = x.shape[1]
    radius = _USUAL * sqrt(width)
    weights = np.square(shrinking(np.linalg.norm(x, axis=1) / radius) / radius)
    gram = upper(weighted_square(x, weights)) * _doubling(width)
    return np.concatenate([[_COUNT * len(x)], _REST * gram])


def begun(
    total: Vector, deviation: float, curvature: float, l2: float, intercepts: Vector
) -> Descent:
    """From the total of `curvature_sums`, whose noise has this deviation."""
    gram = symmetric(total[1:])
    width = len(gram)
    unit = _USUAL * _USUAL * width / _REST / _rows(total, deviation)
    gram = symmetric(total[1:] / _doubling(width)) * unit
    # Wigner's law: the noise moves no eigenvalue by much more than this.
    damping = max(sqrt(2 * width) * deviation * unit, _LEAST_DAMPING)
    ridge = l2 * (np.arange(width) > 0)
    while (found := _whitening(curvature * gram + np.diag(ridge), curvature * damping)) is None:
        damping *= 1.5
    seen = fsum(fsum(row * times(gram, row)) for row in found)
    # Noise can make that sum anything, so it may not fall far below what unrelated terms give.
    squares = max(seen, width / (curvature * (1 + 1.5 * damping) + l2) / 2)
    theta = np.zeros((len(intercepts), width))
    theta[:, 0] = intercepts / found[0, 0]
    return Descent(found, np.array([_USUAL * sqrt(squares)]), theta, 0 * theta, theta)


def gradient_sums(descent: Descent, family: BoundedGlm, sample: Sample) -> Vector:
    z, bound = sample.x @ descent.whitening.T, family.largest_residual
    residuals = family.residuals(sample.y, descent.theta @ z.T)
    residuals *= shrinking(np.linalg.norm(residuals, axis=0) / bound) / bound
    residuals *= shrinking(np.linalg.norm(z, axis=1) / descent.radius) / descent.radius
    return np.concatenate([[_COUNT * len(z)], _REST * (residuals @ z).ravel()])


def stepped(
    descent: Descent, family: BoundedGlm, total: Vector, deviation: float, l2: float, averaged: int
) -> Descent:
    """`averaged` is the number of centres in the mean, this one included."""
    theta = descent.theta
    unit = family.largest_residual * descent.radius / _REST / _rows(total, deviation)
    gradient = total[1:].reshape(theta.shape) * unit
    if l2:
        pull = l2 * descent.standardised(theta) * (np.arange(theta.shape[1]) > 0)
        gradient += np.array([times(descent.whitening, row) for row in pull])
    velocity = _MOMENTUM * descent.velocity - gradient
    theta = theta + velocity
    mean = descent.mean + (theta - descent.mean) / averaged
    return replace(descent, theta=theta, velocity=velocity, mean=mean)


def _rows(total: Vector, deviation: float) -> float:
    return max(float(total[0]), 3 * deviation) / _COUNT


def _doubling(width: int) -> Vector:
    return upper(np.where(np.eye(width), 1.0, sqrt(2)))


def _whitening(matrix: Vector, damping: float) -> Vector | None:
    """The inverse Cholesky factor of the damped matrix; None if it needs more damping."""
    width = len(matrix)
    # Half as much again keeps the smallest eigenvalue clear of zero.
    both = np.hstack([matrix + 1.5 * damping * np.eye(width), np.eye(width)])
    for k in range(width):
        if both[k, k] < damping / 2:
            return None
        both[k] /= sqrt(both[k, k])
        both[k + 1 :] -= np.outer(both[k, k + 1 : width], both[k])
    return both[:, width:]
