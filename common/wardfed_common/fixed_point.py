"""Real numbers as integers that can be added exactly.

Two formats share a vector. A *wide* value takes five coefficients and needs no scale: it suits
statistics, residuals and small models. A *narrow* value has been scaled so that the total lies
within ±1: a float64 takes one coefficient, and a float32 half of one.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

Vector = NDArray[np.float64]
Floats = NDArray[Any]
"""Of float64, or of float32 for a large model that is itself float32."""
Integers = NDArray[np.int64]

COEFFICIENT_BITS = 48
HEADROOM_BITS = 12  # 4,096 limbs add up without wrapping
LIMB_BITS = COEFFICIENT_BITS - 1 - HEADROOM_BITS
LIMBS = 5
FRACTION_BITS = 80
WIDE_LIMIT = 2.0 ** (LIMBS * LIMB_BITS - FRACTION_BITS)
_HALF_BITS = COEFFICIENT_BITS // 2


@dataclass(frozen=True)
class Values:
    """A hospital's part of a sealed sum, or the total of all parts."""

    wide: Vector
    narrow: Floats = field(default_factory=lambda: np.zeros(0))

    @property
    def paired(self) -> bool:
        return self.narrow.dtype == np.float32


def narrow_steps(paired: bool) -> int:
    """The integer that stands for 1. It leaves room for every hospital to round upward."""
    bits = _HALF_BITS if paired else COEFFICIENT_BITS
    return (1 << (bits - 1)) - (1 << HEADROOM_BITS)


def fits(values: Values) -> bool:
    """False for NaN, infinity, or a value beyond its format."""
    wide, narrow = values.wide, values.narrow
    return bool(
        np.all(np.abs(wide) < WIDE_LIMIT)
        and -1 <= narrow.min(initial=0) <= narrow.max(initial=0) <= 1
    )


def wide_integers(wide: Vector) -> Integers:
    rest = np.rint(np.ldexp(wide, FRACTION_BITS))
    limbs = np.empty((len(rest), LIMBS))
    for limb in reversed(range(LIMBS)):  # exact: each step only removes leading bits
        limbs[:, limb] = np.trunc(np.ldexp(rest, -limb * LIMB_BITS))
        rest -= np.ldexp(limbs[:, limb], limb * LIMB_BITS)
    return limbs.ravel().astype(np.int64)


def wide_values(integers: Integers) -> Vector:
    limbs = integers.reshape(-1, LIMBS)
    wide = np.zeros(len(limbs))
    for limb in reversed(range(LIMBS)):  # from the top, so that limbs which cancel do so exactly
        wide += np.ldexp(limbs[:, limb].astype(np.float64), limb * LIMB_BITS - FRACTION_BITS)
    return wide


def encode(values: Values) -> Integers:
    if not fits(values):
        raise OverflowError("a value is not finite, or is too large for its format")
    wide, count = wide_integers(values.wide), len(values.narrow)
    integers = np.empty(coefficients(len(values.wide), count, values.paired), np.int64)
    integers[: len(wide)] = wide
    steps = values.narrow * narrow_steps(values.paired)
    narrow = integers[len(wide) :]
    narrow[:] = np.rint(steps, out=steps)[: len(narrow)]
    if values.paired:  # the first half of the values lie low, and the second half high
        narrow[: count // 2] += steps[len(narrow) :].astype(np.int64) << _HALF_BITS
    return integers


def decode(integers: Integers, wide: int, narrow: int, paired: bool) -> Values:
    whole = integers[wide * LIMBS :]
    steps: Floats = np.empty(narrow, np.float32 if paired else np.float64)
    if paired:
        high = (whole + (1 << (_HALF_BITS - 1))) >> _HALF_BITS
        steps[len(whole) :] = high[: narrow // 2]
        whole = whole - (high << _HALF_BITS)
    steps[: len(whole)] = whole
    steps /= narrow_steps(paired)
    return Values(wide_values(integers[: wide * LIMBS]), steps)


def coefficients(wide: int, narrow: int, paired: bool) -> int:
    return wide * LIMBS + ((narrow + 1) // 2 if paired else narrow)
