"""A report as plain values, and the files that show it. All text is escaped."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from wardfed_client.program import Provenance
from wardfed_client.results.figures.svg import Figure

_NOT_TO_SHARE = "This page describes one hospital's patients, with small counts. Keep it here."


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    """The first cell names the row; the others are numbers."""
    note: str = ""


@dataclass(frozen=True)
class Section:
    title: str
    parts: Sequence[str | Table | Figure]
    is_private: bool = False
    """It describes one hospital, so it goes into a file of its own."""


@dataclass(frozen=True)
class Report:
    title: str
    summary: str
    warnings: Sequence[str]
    sections: Sequence[Section]
    provenance: Provenance


def write_page(folder: Path, report: Report) -> None:
    """report.html, which needs no other file, and each of its figures again by itself."""
    shared = replace(report, sections=[each for each in report.sections if not each.is_private])
    (folder / "report.html").write_text(_template().render(report=shared), "utf-8")
    if own := [each for each in report.sections if each.is_private]:
        page = _template().render(report=Report(report.title, _NOT_TO_SHARE, [], own, {}))
        (folder / "only-for-this-hospital.html").write_text(page, "utf-8")
    (folder / "figures").mkdir()  # even if empty, so that it replaces an earlier edition's
    for part in (part for section in shared.sections for part in section.parts):
        if isinstance(part, Figure):
            (folder / "figures" / f"{part.name}.svg").write_text(part.svg, "utf-8")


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
