"""A forest plot: a row for each estimate, with its interval drawn and then written out."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from wardfed_client.results.figures.axes import Axis
from wardfed_client.results.figures.svg import LETTER, Figure, draw, journal_theme, literal

_WIDEST_RATIO = 1e4  # an interval that reaches further is cut at the plot's edge
_MOST_ROWS = 50  # fill a printed page


@dataclass(frozen=True)
class Estimate:
    name: str
    value: float
    low: float
    high: float
    text: str


def forest_plots(
    caption: str, title: str, estimates: Sequence[Estimate], ratios: bool
) -> list[Figure]:
    """Ratios go on a log scale around 1, and differences on a plain one around 0."""
    pages = [estimates[at : at + _MOST_ROWS] for at in range(0, len(estimates), _MOST_ROWS)]
    return [
        _forest(f"forest-{place + 1}" if place else "forest", caption, title, page, ratios)
        for place, page in enumerate(pages)
    ]


def _forest(
    name: str, caption: str, title: str, estimates: Sequence[Estimate], ratios: bool
) -> Figure:
    import lets_plot as lp

    ends = np.array([(each.value, each.low, each.high) for each in estimates]).T
    ends = ends.clip(1 / _WIDEST_RATIO, _WIDEST_RATIO) if ratios else ends
    axis = Axis(title, "log" if ratios else "linear", includes=(float(ratios),))
    names, texts = [literal(each.name) for each in estimates], [each.text for each in estimates]
    rows = -np.arange(len(estimates))
    base = lp.ggplot(mapping=lp.aes(y=rows)) + journal_theme()
    base += lp.scale_y_continuous(
        breaks=rows, labels=names, limits=[rows[-1] - 0.6, 0.6], expand=[0]
    )
    drawn = (
        base
        + lp.geom_vline(xintercept=float(ratios), color="grey", size=0.4)
        + lp.geom_linerange(lp.aes(xmin=ends[1], xmax=ends[2]), color="black", na_rm=True)
        + lp.geom_point(lp.aes(x=ends[0]), color="black", shape=15, size=3, na_rm=True)
        + lp.scale_x_continuous(**axis.scale(ends))
        + lp.theme(axis_title_y="blank", axis_line_y="blank", axis_ticks_y="blank")
    )
    written = (
        base
        + lp.geom_text(lp.aes(label=texts), x=0, hjust=0, color="black")
        + lp.xlim(0, 1)
        + lp.theme(axis="blank", axis_title="blank", axis_text="blank")
    )
    widths = [420 + LETTER * max(map(len, names)), 50 + LETTER * max(map(len, texts))]
    plot = lp.gggrid([drawn, written], widths=widths, align=True)
    return draw(name, caption, plot, sum(widths), 22 * len(rows) + 90)
