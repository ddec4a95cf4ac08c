"""From a plot to an SVG that stands alone, is the same each time, and shows text as it is."""

import re
from dataclasses import dataclass
from typing import Any

# Lets-Plot reads links and LaTeX in any label, and cannot be told not to. So the characters that
# open them pass through it as two that Unicode keeps for such use. XML allows no control codes.
_HIDE = str.maketrans({"<": "\ufdd0", "\\": "\ufdd1"} | dict.fromkeys(map(chr, range(32)), " "))
_SHOW = str.maketrans({"\ufdd0": "&lt;", "\ufdd1": "\\"})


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

    svg: str = (plot + lp.ggsize(width, height)).to_svg()
    if "plt-container" not in svg:  # it draws its exceptions
        raise ValueError(f"the figure {name} could not be drawn: {svg}")
    for place, random_id in enumerate(re.findall(r'<\w+ id="(\w+)"', svg)):
        svg = svg.replace(random_id, f"{name}-{place}")
    svg = svg.replace("<svg ", f'<svg viewBox="0 0 {width} {height}" ', 1)
    return Figure(name, caption, width, svg.translate(_SHOW))


def journal_theme() -> Any:
    import lets_plot as lp

    text = lp.element_text(family="Arial, Helvetica, sans-serif", color="black")
    return lp.theme_classic() + lp.theme(
        text=text, axis_title=lp.element_text(size=13), legend_position="top", exponent_format="e"
    )
