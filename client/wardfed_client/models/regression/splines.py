"""Restricted cubic splines, with the basis and the default knots of R's `rms::rcs`.

The first basis function is the column itself. The others bend between the knots, and are straight
beyond the outer two.
"""

from collections.abc import Sequence
from math import inf

import numpy as np

from wardfed_common.crypto.fixed_point import Vector


def knot_shares(count: int) -> Vector:
    """Harrell's quantiles."""
    outer = 0.1 if count == 3 else 0.05 if count < 7 else 0.025
    return np.linspace(outer, 1 - outer, count)


def bend(x: Vector, knots: Sequence[float], index: int) -> Vector:
    """The basis function that begins at one of the knots but the last two, in the units of x."""
    own, before, last = knots[index], knots[-2], knots[-1]

    def cube(knot: float) -> Vector:
        # Past the last knot the cubes cancel, and would take the line's digits with them.
        past = np.maximum(np.minimum(x, last) - knot, 0)
        return past * past * past

    curve = cube(own) - cube(before) * ((last - own) / (last - before))
    line = 3 * (last - own) * (before - own) * np.maximum(x - last, 0)
    return np.asarray((curve + line) / ((last - knots[0]) * (last - knots[0])))


def stretches(knots: Sequence[float]) -> list[tuple[float, float]]:
    """The shortest ones outside which some spline is zero, so that its sums leave others out."""
    ends = [-inf, -inf, *knots, inf, inf]
    return [pair for pair in zip(ends, ends[4:], strict=False) if pair != (-inf, inf)]
