"""Curves that move in steps, with their bands, above a table of numbers at risk."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle
from math import ceil
from typing import Any

import numpy as np

from wardfed_client.results.figures.axes import Axis
from wardfed_client.results.figures.lines import COLOURS
from wardfed_client.results.figures.svg import LETTER, Figure, draw, journal_theme, literal
from wardfed_common.crypto.fixed_point import Vector

_WIDTH, _HEIGHT, _LINE = 640, 400, 20
_MOST_BANDS = 6  # more would hide the curves
_NEAREST_TICKS = 1 / 15  # of the axis


@dataclass(frozen=True)
class Steps:
    name: str
    edges: Vector
    values: Vector
    """The estimate and its bounds, between each edge and the next."""
    at_risk: Mapping[float, str]


def step_chart(
    name: str, caption: str, time: str, ticks: Vector, y: Axis, curves: Sequence[Steps]
) -> Figure:
    import lets_plot as lp

    end = max(ticks[-1], *(curve.edges[-1] for curve in curves))
    breaks = [0.0]
    for tick in ticks.tolist():
        if tick - breaks[-1] >= _NEAREST_TICKS * end:
            breaks.append(tick)
    labels = [f"{tick:,.10g}" for tick in breaks]
    x = lp.scale_x_continuous(
        literal(time), breaks=breaks, labels=labels, limits=[0, end], expand=[0.05]
    )
    names = [literal(curve.name) for curve in curves]
    colours = [colour for colour, _ in zip(cycle(COLOURS), curves)]
    estimate, low, high = np.hstack([curve.values for curve in curves]).repeat(2, axis=1)
    table: dict[str, Any] = {
        "x": np.concatenate([curve.edges.repeat(2)[1:-1] for curve in curves]),
        "curve": np.repeat(names, [2 * curve.values.shape[1] for curve in curves]).tolist(),
    }
    plot = lp.ggplot(table | {"y": estimate}, lp.aes("x", "y")) + journal_theme() + x
    for curve, colour in zip(curves, colours, strict=True) if len(curves) <= _MOST_BANDS else ():
        along, (_, lower, upper) = curve.edges.repeat(2)[1:-1], curve.values.repeat(2, axis=1)
        outline = {"x": np.r_[along, along[::-1]], "y": np.r_[lower, upper[::-1]]}
        plot += lp.geom_polygon(data=outline, fill=colour, alpha=0.14, size=0, sampling="none")
    plot += lp.geom_path(lp.aes(color="curve", linetype="curve"), size=0.8, sampling="none")
    plot += lp.scale_y_continuous(**y.scale(np.r_[low, high]), expand=[0.02])
    across = max(1, _WIDTH // (60 + LETTER * max(map(len, names))))
    legend = lp.guide_legend(nrow=(down := ceil(len(curves) / across)))
    plot += lp.scale_color_manual(colours) + lp.guides(color=legend, linetype=legend)
    if len(curves) == 1:
        plot += lp.theme(legend_position="none")
    heights = [_HEIGHT + 24 * down, _LINE * len(curves) + 40]
    both = lp.gggrid([plot, _at_risk(curves, breaks, colours) + x], 1, heights=heights, align=True)
    return draw(name, caption, both, _WIDTH + LETTER * max(map(len, names)), sum(heights))


def _at_risk(curves: Sequence[Steps], times: Sequence[float], colours: Sequence[str]) -> Any:
    import lets_plot as lp

    rows, names = -np.arange(len(curves)), [literal(curve.name) for curve in curves]
    plot = lp.ggplot() + journal_theme() + lp.ggtitle("Number at risk")
    for row, curve, colour in zip(rows, curves, colours, strict=True):
        texts = [curve.at_risk.get(time, "") for time in times]
        plot += lp.geom_text(lp.aes(x=times, label=texts), y=int(row), color=colour, size=6.5)
    limits = [rows[-1] - 0.5, 0.5]
    plot += lp.scale_y_continuous(breaks=rows, labels=names, limits=limits, expand=[0])
    blank = dict.fromkeys(("axis_title", "axis_line", "axis_ticks", "axis_text_x"), "blank")
    return plot + lp.theme(
        **blank, plot_title=lp.element_text(size=13, face="bold"), plot_title_position="plot"
    )
