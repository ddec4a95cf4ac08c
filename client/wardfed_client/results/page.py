"""A report as plain values, and the one HTML file that shows it. All text is escaped."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from wardfed_client.results.plots import Plot


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    """The first cell names the row; the others are figures."""
    note: str = ""


@dataclass(frozen=True)
class Section:
    title: str
    parts: Sequence[str | Table | Plot]
    is_private: bool = False
    """It describes one hospital, and is left out when the page is printed."""


@dataclass(frozen=True)
class Report:
    title: str
    summary: str
    warnings: Sequence[str]
    sections: Sequence[Section]


def render(report: Report) -> str:
    return _template().render(report=report)


def with_section(page: str, section: Section) -> str:
    """A rendered page, with one more section at its end."""
    template = _template()
    context = template.new_context({"report": Report("", "", [], [section])})
    body, end, rest = page.rpartition("</body>")
    return "".join([body, *template.blocks["sections"](context), end, rest])


@cache
def _template() -> Template:
    pages = Environment(
        loader=PackageLoader("wardfed_client.results", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return pages.get_template("page.html")
