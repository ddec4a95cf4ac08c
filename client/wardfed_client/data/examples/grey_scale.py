"""The one scale of all pictures, on which 0 is black and 255 is white."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

WHITE = 255
_DEPTHS = (12, 14, 16)  # of scanners, whose files often claim all 16 bits


def ends_of(values: NDArray[Any], bits: int) -> tuple[float, float]:
    """The values for black and white where no window says: the ends of the depth in use.

    Below 16, a file's `bits` are believed. Fractions run from 0 to 1, or as far as they reach.
    """
    if values.dtype.kind == "f":
        values = values[np.isfinite(values)]
    low, high = float(values.min(initial=0)), float(values.max(initial=0))
    if values.dtype.kind == "f" and ((low == 0 and high <= 1) or (values % 1).any()):
        return low, max(high, 1)
    for depth in (bits,) if bits < 16 else _DEPTHS if bits == 16 else (8, *_DEPTHS, 32):
        is_signed = low < -(1 << min(depth, _DEPTHS[0])) / 16  # and not just noise about 0
        black = -(1 << depth - 1) if is_signed else low
        if black <= low and high < black + (1 << depth):
            return black, black + (1 << depth) - 1
    return low, high


def shown(values: NDArray[Any], black: float, white: float) -> NDArray[np.float64]:
    """With the higher value for black, the picture is inverted."""
    terms = (values, black) if black < white else (black, values)
    levels: NDArray[np.float64] = np.subtract(*terms, dtype=np.float64)
    levels *= WHITE
    levels /= abs(white - black)
    return np.clip(levels, 0, WHITE, out=levels)
