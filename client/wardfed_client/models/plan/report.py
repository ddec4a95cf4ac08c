"""Writes a plan's results: a folder for each analysis, and one report."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import polars as pl

from wardfed_client.contract import Site
from wardfed_client.data.tables.rows import Mask, Rows
from wardfed_client.models.analysis import Chapter, Findings
from wardfed_client.models.plan import flow
from wardfed_client.models.plan.analyses import MODEL, Planned
from wardfed_client.program import Outcome
from wardfed_client.results.page import Report, Section, write_page
from wardfed_client.results.small_counts import ShownCounts
from wardfed_client.results.spreadsheet import as_csv
from wardfed_client.settings.data import Data

FORMAT = 1


@dataclass(frozen=True)
class Ending:
    site: Site
    analyses: Mapping[str, Planned]
    found: Mapping[str, Findings]
    failures: Mapping[str, str]
    flow: flow.Flow
    rows: Rows
    used: Mapping[str, Mask]

    @property
    def metrics(self) -> Mapping[str, float]:
        if not self.site.study.analysis:
            return self.found[MODEL].metrics
        return {"analyses": len(self.analyses), "failed_analyses": len(self.failures)}


def write_results(ending: Ending, folder: Path, outcome: Outcome) -> None:
    study, data = ending.site.study, ending.site.study.table or Data()
    counts, names = ShownCounts(data.smallest_count), [*ending.analyses]
    named = names if study.analysis else [MODEL]
    sections = [flow.flow_section(ending.flow, data, not study.takes_whole_rows, counts)]
    warnings, chapters = flow.warnings(ending.flow, data, not study.takes_whole_rows), {}
    for name in names:
        own = folder if name == MODEL and not study.analysis else folder / "analyses" / name
        own.mkdir(parents=True, exist_ok=True)
        chapter = chapters[name] = _chapter(ending, name, own, outcome, counts)
        if ending.flow.set_aside:
            chapter = replace(chapter, sections=[*map(_with_set_aside, chapter.sections)])
        warnings += [f"{name}: {each}" if study.analysis else each for each in chapter.warnings]
        if study.analysis:
            sections.append(Section(name, [chapter.summary], chapter=name))
            sections += [replace(each, chapter=name, level=3) for each in chapter.sections]
        else:
            sections += chapter.sections
    summary = f"{len(names)} analyses, on the patients of {len(outcome.hospitals)} hospitals."
    summary = summary if study.analysis else chapters[MODEL].summary
    write_page(folder, Report(study.name, summary, warnings, sections, outcome.provenance))
    if ending.site.data:
        _write_rows(folder, ending, named)
    if study.analysis:
        _write_index(folder, ending, outcome)


def _chapter(
    ending: Ending, name: str, folder: Path, outcome: Outcome, counts: ShownCounts
) -> Chapter:
    if name in ending.found:
        return ending.found[name].write(folder, outcome, counts)
    (folder / "failure.txt").write_text(ending.failures[name] + "\n", "utf-8")
    cause = f"No result: {ending.failures[name]}."
    return Chapter(cause, [], [cause])


def _with_set_aside(section: Section) -> Section:
    """A methods paragraph is copied without the flow of patients, so it must say this too."""
    if section.title != "Methods":
        return section
    *before, last = section.parts
    return replace(section, parts=[*before, f"{last} {flow.SET_ASIDE}"])


def _write_rows(folder: Path, ending: Ending, names: list[str]) -> None:
    used = {name: ending.used[name].astype(np.int8) for name in names}
    frame = pl.DataFrame({"row of the file": ending.rows.numbers, **used})
    (folder / "rows-of-this-hospital.csv").write_text(as_csv(frame), "utf-8")


def _write_index(folder: Path, ending: Ending, outcome: Outcome) -> None:
    analyses = {
        name: {"kind": each.kind, "failure": ending.failures.get(name)}
        for name, each in ending.analyses.items()
    }
    index = {"format": FORMAT, "study": ending.site.study.name, "analyses": analyses}
    text = json.dumps(index | {"provenance": outcome.provenance}, indent=2, ensure_ascii=False)
    (folder / "plan.json").write_text(text + "\n", "utf-8")
