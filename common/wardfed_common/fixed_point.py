"""Real numbers as integers that can be added exactly.

Two formats share a vector. A *wide* value takes five coefficients and needs no scale: it suits
statistics, residuals and small models. A *narrow* value takes one, under a scale that the
hospitals agree on: it suits the weights of a large model.
"""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

Vector = NDArray[np.float64]
Integers = NDArray[np.int64]

COEFFICIENT_BITS = 48
HEADROOM_BITS = 12  # 4,096 limbs add up without wrapping
LIMB_BITS = COEFFICIENT_BITS - 1 - HEADROOM_BITS
LIMBS = 5
FRACTION_BITS = 80
WIDE_LIMIT = 2.0 ** (LIMBS * LIMB_BITS - FRACTION_BITS)
NARROW_BITS = COEFFICIENT_BITS - 2  # a sign, and a bit for rounding and for shares that add to 1


@dataclass(frozen=True)
class Values:
    """A hospital's part of a sealed sum, or the total of all parts."""

    wide: Vector
    narrow: Vector = field(default_factory=lambda: np.zeros(0))
    scale: int = 0
    """The narrow total stays within ±2**scale."""


def narrow_step(scale: int) -> float:
    return 2.0 ** (scale - NARROW_BITS)


def fits(values: Values) -> bool:
    """False for NaN, infinity, or a value beyond its format."""
    return bool(
        np.all(np.abs(values.wide) < WIDE_LIMIT)
        and np.all(np.abs(values.narrow) <= 2.0**values.scale)
    )


def encode(values: Values) -> Integers:
    if not fits(values):
        raise OverflowError("a value is not finite, or is too large for its format")
    rest = np.rint(np.ldexp(values.wide, FRACTION_BITS))
    limbs = np.empty((len(rest), LIMBS))
    for limb in reversed(range(LIMBS)):  # exact: each step only removes leading bits
        limbs[:, limb] = np.trunc(np.ldexp(rest, -limb * LIMB_BITS))
        rest -= np.ldexp(limbs[:, limb], limb * LIMB_BITS)
    narrow = np.rint(values.narrow / narrow_step(values.scale))
    return np.concatenate([limbs.ravel(), narrow], dtype=np.int64, casting="unsafe")


def decode(integers: Integers, wide_count: int, scale: int) -> Values:
    limbs = integers[: wide_count * LIMBS].reshape(wide_count, LIMBS)
    wide = np.zeros(wide_count)
    for limb in reversed(range(LIMBS)):  # from the top, so that limbs which cancel do so exactly
        wide += np.ldexp(limbs[:, limb].astype(np.float64), limb * LIMB_BITS - FRACTION_BITS)
    return Values(wide, integers[wide_count * LIMBS :] * narrow_step(scale), scale)
