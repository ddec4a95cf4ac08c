"""Lays out line charts and forest plots as plain shapes, which the page draws as SVG."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil, floor, isfinite, log10

import numpy as np

from wardfed_client.results.formats import round_step
from wardfed_common.crypto.fixed_point import Vector

COLOURS = 6  # the page's style has this many, each with its own dashes
_WIDEST_RATIO = 1e4  # an interval that reaches further is cut at the plot's edge


@dataclass(frozen=True)
class Stroke:
    points: Sequence[tuple[float, float]]
    style: str


@dataclass(frozen=True)
class Dot:
    x: float
    y: float
    style: str


@dataclass(frozen=True)
class Label:
    x: float
    y: float
    text: str
    anchor: str = "middle"
    upright: bool = False


@dataclass(frozen=True)
class Plot:
    caption: str
    width: int
    height: int
    strokes: Sequence[Stroke]
    dots: Sequence[Dot]
    labels: Sequence[Label]
    legend: Sequence[tuple[str, str]] = ()
    """Names, each with its style."""


@dataclass(frozen=True)
class Axis:
    title: str
    ticks: Sequence[float]
    """The first and the last are its ends."""
    is_log: bool = False

    def place(self, value: float, start: float, end: float) -> float:
        low, high = self.ticks[0], self.ticks[-1]
        value = min(max(value, low), high)
        if self.is_log:
            low, high, value = log10(low), log10(high), log10(value)
        return round(start + (end - start) * (value - low) / (high - low), 1)


@dataclass(frozen=True)
class Curve:
    name: str
    x: Vector
    y: Vector
    dotted: bool = False


@dataclass(frozen=True)
class Estimate:
    name: str
    value: float
    low: float
    high: float
    text: str


def linear_axis(title: str, low: float, high: float, finest: float = 0.0) -> Axis:
    step = round_step(max((high - low) / 6, finest) or max(abs(high) / 10, 0.1))
    first = floor(low / step)
    return Axis(title, [step * k for k in range(first, max(ceil(high / step), first + 1) + 1)])


def log_axis(title: str, low: float, high: float) -> Axis:
    first, last = floor(log10(low)), floor(log10(high)) + 1
    if high / low > 300:
        stride = ceil((last - first) / 6)
        return Axis(title, [10.0**k for k in range(first, last + stride, stride)], is_log=True)
    multiples = (1, 1.5, 2, 3, 5, 7) if high / low < 5 else (1, 2, 5)
    ticks = [m * 10.0**k for k in range(first - 1, last + 1) for m in multiples]
    start, end = int(np.searchsorted(ticks, low)) - 1, int(np.searchsorted(ticks, high, "right"))
    return Axis(title, ticks[max(start, 0) : end + 1], is_log=True)


def line_chart(
    caption: str,
    x: Axis,
    y: Axis,
    curves: Sequence[Curve],
    diagonal: bool = False,
    width: int = 420,
) -> Plot:
    left, right, top, bottom = 66, width - 18, 10, 290
    strokes, labels = _x_axis(x, left, right, top, bottom)
    for tick in y.ticks:
        level = y.place(tick, bottom, top)
        strokes.append(Stroke([(left, level), (right, level)], "grid"))
        labels.append(Label(left - 7, level + 4, _tick(tick), "end"))
    labels.append(Label(14, (top + bottom) / 2, y.title, upright=True))
    if diagonal:
        strokes.append(Stroke([(left, bottom), (right, top)], "guide"))
    dots, legend = [], []
    for index, curve in enumerate(curves):
        style = f"series-{index % COLOURS}"
        pairs = zip(curve.x, curve.y, strict=True)
        points = [(x.place(a, left, right), y.place(b, bottom, top)) for a, b in pairs]
        strokes.append(Stroke(points, style))
        dots += [Dot(*point, style) for point in points if curve.dotted]
        legend.append((curve.name, style))
    return Plot(caption, width, bottom + 46, strokes, dots, labels, legend * (len(curves) > 1))


def forest_plot(caption: str, title: str, estimates: Sequence[Estimate], ratios: bool) -> Plot:
    """Ratios go on a log scale around 1, and differences on a plain one around 0."""
    neutral = float(ratios)
    ends = [neutral, *(v for e in estimates for v in (e.value, e.low, e.high) if isfinite(v))]
    if ratios:
        axis = log_axis(title, max(min(ends), 1 / _WIDEST_RATIO), min(max(ends), _WIDEST_RATIO))
    else:
        axis = linear_axis(title, min(ends), max(ends))
    longest = min(42, max(len(estimate.name) for estimate in estimates))
    left, right, bottom = 30 + 8 * longest, 660, 22 * len(estimates) + 8
    strokes, labels = _x_axis(axis, left, right, 0, bottom)
    line = axis.place(neutral, left, right)
    strokes.append(Stroke([(line, 0), (line, bottom)], "guide"))
    dots = []
    for index, estimate in enumerate(estimates):
        y = 22 * index + 15
        name = estimate.name if len(estimate.name) <= longest else estimate.name[:41] + "…"
        labels += [Label(0, y + 4, name, "start"), Label(right + 20, y + 4, estimate.text, "start")]
        if estimate.low <= estimate.high:
            reach = [(axis.place(end, left, right), y) for end in (estimate.low, estimate.high)]
            strokes.append(Stroke(reach, "series-0"))
        dots.append(Dot(axis.place(estimate.value, left, right), y, "series-0"))
    return Plot(caption, 880, bottom + 46, strokes, dots, labels)


def _x_axis(
    axis: Axis, left: int, right: int, top: int, bottom: int
) -> tuple[list[Stroke], list[Label]]:
    places = {tick: axis.place(tick, left, right) for tick in axis.ticks}
    strokes = [Stroke([(x, top), (x, bottom)], "grid") for x in places.values()]
    labels = [Label(x, bottom + 18, _tick(tick)) for tick, x in places.items()]
    return strokes, [*labels, Label((left + right) / 2, bottom + 38, axis.title)]


def _tick(value: float) -> str:
    return f"{value:.6g}".replace("e-0", "e-").replace("-", "−")
