"""A forest plot: a row for each estimate, with its interval drawn and then written out."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from wardfed_client.results.figures.axes import Axis
from wardfed_client.results.figures.svg import LETTER, Figure, draw, journal_theme, literal

INDENT = "\u2003"
_WIDEST_RATIO = 1e4  # an interval that reaches further is cut at the plot's edge
_MOST_ROWS = 50  # fill a printed page


@dataclass(frozen=True)
class Estimate:
    name: str
    value: float
    low: float
    high: float
    text: str
    count: str = ""
    test: str = ""


def forest_plots(
    caption: str, title: str, estimates: Sequence[Estimate], ratios: bool
) -> list[Figure]:
    """Ratios go on a log scale around 1, and differences on a plain one around 0."""
    import lets_plot as lp

    figures = []
    for name, page in _pages("forest", estimates):
        names, texts = [literal(each.name) for each in page], [each.text for each in page]
        panels = [_intervals(_rows(names), title, page, ratios), _written(_rows(names), texts)]
        widths = [420 + LETTER * max(map(len, names)), 50 + LETTER * max(map(len, texts))]
        plot = lp.gggrid(panels, widths=widths, align=True)
        figures.append(draw(name, caption, plot, sum(widths), 22 * len(page) + 90))
    return figures


def subgroup_plots(
    name: str, caption: str, header: Sequence[str], estimates: Sequence[Estimate], ratios: bool
) -> list[Figure]:
    """The first estimate is the overall one. `header` is over names, counts, texts and tests."""
    import lets_plot as lp

    figures, overall = [], _ends(estimates[:1], ratios)[0, 0]
    for page_name, page in _pages(name, estimates):
        cells = ([literal(e.name), e.count, e.text, e.test] for e in page)
        columns = [*zip(header, *cells, strict=True)]
        base = _rows([""] * (1 + len(page)))
        bold = [not text.startswith(INDENT) for text in columns[0]]
        panels = [
            _written(base, columns[0], bold),
            *(_written(base, c, [True]) for c in columns[1:]),
        ]
        widths = [20 + LETTER * max(map(len, column)) for column in columns]
        blank = Estimate("", np.nan, np.nan, np.nan, "")
        drawn = _intervals(base, header[2], [blank, *page], ratios)
        panels.insert(2, drawn + lp.geom_vline(xintercept=overall, linetype="dashed", size=0.4))
        widths.insert(2, 320)
        plot = lp.gggrid(panels, widths=widths, align=True, hspace=0)
        text = f"{caption} The dashed line is the overall effect."
        figures.append(draw(page_name, text, plot, sum(widths), 22 * len(page) + 112))
    return figures


def _pages(name: str, estimates: Sequence[Estimate]) -> Iterator[tuple[str, Sequence[Estimate]]]:
    for place, at in enumerate(range(0, len(estimates), _MOST_ROWS)):
        yield f"{name}-{place + 1}" if place else name, estimates[at : at + _MOST_ROWS]


def _rows(names: Sequence[str]) -> Any:
    import lets_plot as lp

    rows = -np.arange(len(names))
    scale = lp.scale_y_continuous(
        breaks=rows, labels=names, limits=[rows[-1] - 0.6, 0.6], expand=[0]
    )
    return lp.ggplot(mapping=lp.aes(y=rows)) + journal_theme() + scale


def _ends(estimates: Sequence[Estimate], ratios: bool) -> Any:
    ends = np.array([(each.value, each.low, each.high) for each in estimates]).T
    return ends.clip(1 / _WIDEST_RATIO, _WIDEST_RATIO) if ratios else ends


def _intervals(rows: Any, title: str, estimates: Sequence[Estimate], ratios: bool) -> Any:
    import lets_plot as lp

    ends = _ends(estimates, ratios)
    axis = Axis(title, "log" if ratios else "linear", includes=(float(ratios),))
    return (
        rows
        + lp.geom_vline(xintercept=float(ratios), color="grey", size=0.4)
        + lp.geom_linerange(lp.aes(xmin=ends[1], xmax=ends[2]), color="black", na_rm=True)
        + lp.geom_point(lp.aes(x=ends[0]), color="black", shape=15, size=3, na_rm=True)
        + lp.scale_x_continuous(**axis.scale(ends))
        + lp.theme(axis_title_y="blank", axis_line_y="blank", axis_ticks_y="blank")
    )


def _written(rows: Any, texts: Sequence[str], bold: Sequence[bool] = ()) -> Any:
    """`bold` is for the first texts."""
    import lets_plot as lp

    faces = ["bold" if is_bold else "plain" for is_bold in bold] + ["plain"] * len(texts)
    return (
        rows
        + lp.geom_text(
            lp.aes(label=texts, fontface=faces[: len(texts)]), x=0, hjust=0, color="black"
        )
        + lp.xlim(0, 1)
        + lp.theme(axis="blank", axis_title="blank", axis_text="blank", legend_position="none")
    )
