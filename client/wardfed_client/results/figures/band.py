"""A curve with its confidence band."""

from wardfed_client.results.figures.axes import Axis
from wardfed_client.results.figures.lines import COLOURS
from wardfed_client.results.figures.svg import Figure, draw, journal_theme
from wardfed_common.crypto.fixed_point import Vector


def band_chart(
    name: str, caption: str, axes: tuple[Axis, Axis], x: Vector, y: Vector, neutral: float
) -> Figure:
    """`y` has rows of estimates, lower bounds and upper bounds. A bound may be NaN."""
    import lets_plot as lp

    plot = (
        lp.ggplot(mapping=lp.aes(x=x))
        + lp.geom_ribbon(
            lp.aes(ymin=y[1], ymax=y[2]), fill=COLOURS[0], alpha=0.2, size=0, na_rm=True
        )
        + lp.geom_hline(yintercept=neutral, color="grey", size=0.4)
        + lp.geom_line(lp.aes(y=y[0]), color=COLOURS[0], size=0.9)
        + lp.scale_x_continuous(**axes[0].scale(x))
        + lp.scale_y_continuous(**axes[1].scale(y))
        + journal_theme()
    )
    return draw(name, caption, plot, 420, 340)
