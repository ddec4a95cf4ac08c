"""From a plot to an SVG that stands alone, is the same each time, and shows text as it is."""

import re
from dataclasses import dataclass
from typing import Any

LETTER = 8  # pixels to leave for each
_LARGEST_SIDE = 10_000  # that Lets-Plot draws

# Lets-Plot reads links and LaTeX in any label, and cannot be told not to. So the characters that
# open them pass through it as two that Unicode keeps for such use. XML allows no control codes.
_HIDE = str.maketrans({"<": "\ufdd0", "\\": "\ufdd1"} | dict.fromkeys(map(chr, range(32)), " "))
_SHOW = str.maketrans({"\ufdd0": "&lt;", "\ufdd1": "\\"})
_LONG_NUMBER = re.compile(r"\d+\.\d{3,}(E-?\d+)?")


@dataclass(frozen=True)
class Figure:
    name: str
    """Of its file. No two in a report have the same."""
    caption: str
    width: int
    svg: str


def literal(text: str) -> str:
    """All of a user's text goes into a plot through this."""
    return text.translate(_HIDE)


def draw(name: str, caption: str, plot: Any, width: int, height: int) -> Figure:
    import lets_plot as lp

    width, height = min(width, _LARGEST_SIDE), min(height, _LARGEST_SIDE)
    svg: str = (plot + lp.ggsize(width, height)).to_svg()
    if "plt-container" not in svg:  # it draws its exceptions
        raise ValueError(f"the figure {name} could not be drawn: {svg}")
    for place, random_id in enumerate(re.findall(r'<\w+ id="(\w+)"', svg)):
        svg = svg.replace(random_id, f"{name}_{place}")
    svg = re.sub("<[^>]+>", lambda tag: _LONG_NUMBER.sub(_rounded, tag[0]), svg)
    svg = svg.replace("<svg ", f'<svg viewBox="0 0 {width} {height}" ', 1)
    return Figure(name, caption, width, svg.translate(_SHOW))


def _rounded(number: re.Match[str]) -> str:
    """To a tenth of a pixel. All the digits of a mean could give away the counts behind it."""
    return f"{float(number[0]):.1f}"


def journal_theme() -> Any:
    import lets_plot as lp

    return lp.theme_classic() + lp.theme(
        text=lp.element_text(family="Arial, Helvetica, sans-serif", color="black"),
        axis_title=lp.element_text(size=14, margin=6),
        legend_position="top",
        legend_title="blank",
        exponent_format=("e", -5, 6),
    )
