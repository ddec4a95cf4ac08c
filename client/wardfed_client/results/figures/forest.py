"""A forest plot: a row for each estimate, with its interval drawn and then in figures."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from wardfed_client.results.figures.axes import Axis
from wardfed_client.results.figures.svg import Figure, draw, journal_theme, literal

_WIDEST_RATIO = 1e4  # an interval that reaches further is cut at the plot's edge
_LONGEST_NAME = 42


@dataclass(frozen=True)
class Estimate:
    name: str
    value: float
    low: float
    high: float
    text: str


def forest_plot(caption: str, title: str, estimates: Sequence[Estimate], ratios: bool) -> Figure:
    """Ratios go on a log scale around 1, and differences on a plain one around 0."""
    import lets_plot as lp

    neutral, rows = float(ratios), -np.arange(len(estimates))
    ends = np.array([(each.value, each.low, each.high) for each in estimates]).T
    value, low, high = ends = ends.clip(1 / _WIDEST_RATIO, _WIDEST_RATIO) if ratios else ends
    data = {"row": rows, "value": value, "low": low, "high": high}
    base = lp.ggplot(data | {"text": [each.text for each in estimates]}, lp.aes(y="row"))
    every_row = {"limits": [rows[-1] - 0.6, 0.6], "expand": [0, 0]}
    names = [literal(each.name) for each in estimates]
    intervals = (
        base
        + lp.geom_vline(xintercept=neutral, color="grey", size=0.4)
        + lp.geom_linerange(lp.aes(xmin="low", xmax="high"), color="black", size=0.6, na_rm=True)
        + lp.geom_point(lp.aes(x="value"), color="black", shape=15, size=3, na_rm=True)
        + lp.scale_x_continuous(
            **Axis(title, "log" if ratios else "linear", (neutral,)).scale(ends)
        )
        + lp.scale_y_continuous(breaks=rows, labels=names, lablim=_LONGEST_NAME, **every_row)
        + journal_theme()
        + lp.theme(axis_title_y="blank", axis_line_y="blank", axis_ticks_y="blank")
    )
    texts = (
        base
        + lp.geom_text(lp.aes(label="text"), x=0, hjust=0, size=6.5, color="black")
        + lp.scale_x_continuous(limits=[0, 1])
        + lp.scale_y_continuous(**every_row)
        + journal_theme()
        + lp.theme(axis="blank")
    )
    plot = lp.gggrid([intervals, texts], widths=[7, 3], align=True)
    return draw("forest", caption, plot, 880, 24 * len(estimates) + 70)
