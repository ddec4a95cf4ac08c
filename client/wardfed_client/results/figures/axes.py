"""An axis, and its ticks where the library's own would mislead."""

from dataclasses import dataclass
from math import ceil, floor, isclose, log10
from typing import Any, Literal

import numpy as np

from wardfed_client.algorithms.round_numbers import round_step
from wardfed_client.results.figures.svg import literal
from wardfed_common.crypto.fixed_point import Vector

_TICKS = 6


@dataclass(frozen=True)
class Axis:
    title: str
    kind: Literal["linear", "whole", "log"] = "linear"
    includes: tuple[float, ...] = ()
    """Values that it reaches, whatever the data."""

    def scale(self, values: Vector) -> dict[str, Any]:
        """The arguments of `scale_x_continuous` or `scale_y_continuous`."""
        values = np.concatenate([values[np.isfinite(values)], self.includes])
        low, high = values.min(), values.max()
        slack = abs(high) / 10 if isclose(low, high) else 0  # or the library fails on a huge value
        scale = {"name": literal(self.title), "limits": [low - slack, high + slack]}
        if self.kind == "log":
            margin = (high / low) ** 0.04  # the library's own vanishes over a wide range
            scale |= {"trans": "log10", "format": "~g", "limits": [low / margin, high * margin]}
            return scale | {"breaks": _log_ticks(low, high)}
        if self.kind == "whole":
            return scale | {"breaks": _even_ticks(low, high, finest=1)}
        return scale


def _even_ticks(low: float, high: float, finest: float) -> list[float]:
    step = round_step(max((high - low) / _TICKS, finest))
    return [step * k for k in range(ceil(low / step), floor(high / step) + 1)]


def _log_ticks(low: float, high: float) -> list[float]:
    """Lets-Plot rounds the label and not the place: its tick for 0.6 stands at 0.63."""
    if high / low < 2:
        return _even_ticks(low, high, finest=high / 1e4)
    first, last = floor(log10(low)), ceil(log10(high))
    if high / low < 300:
        multiples = (1, 1.5, 2, 3, 4, 6, 8) if high / low < 8 else (1, 2, 5)
        return [m * 10.0**k for k in range(first, last + 1) for m in multiples]
    stride = ceil((last - first) / _TICKS)
    return [10.0**k for k in range(first, last + 1) if k % stride == 0]
