"""Grids of round numbers, which say nothing of any patient."""

from math import floor, log10

import numpy as np

from wardfed_common.crypto.fixed_point import Vector


def round_step(least: float) -> float:
    """The first of 1, 2 and 5 times a power of ten that is no smaller."""
    unit = 10.0 ** floor(log10(least))
    return next(unit * multiple for multiple in (1, 2, 5, 10) if unit * multiple >= least)


def multiples(step: float, first: int, last: int) -> Vector:
    """As a file's cells read: three times 0.1 is 0.3."""
    return np.array([float(f"{k * step:.15g}") for k in range(first, last + 1)])
