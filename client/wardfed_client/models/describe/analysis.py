"""Table 1: who was studied, overall and by group, with no model."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from wardfed_client.contract import Census, Site
from wardfed_client.models.analysis import Analysis, Cases, Chapter, Findings
from wardfed_client.models.describe.entries import entries
from wardfed_client.models.describe.sums import Layout, summed
from wardfed_client.models.describe.table import as_frame, as_table
from wardfed_client.privacy.subsets import Subset
from wardfed_client.program import Outcome, Program
from wardfed_client.results.page import Section
from wardfed_client.results.small_counts import ShownCounts
from wardfed_client.results.spreadsheet import as_csv
from wardfed_client.settings import analyses


@dataclass(frozen=True)
class Description(Analysis):
    layout: Layout
    title: str

    @property
    def needs(self) -> tuple[str, ...]:
        return (self.layout.by,) if self.layout.by else ()

    def subsets(self, cases: Cases) -> list[Subset]:
        """Each column is summed over the cases that have it."""
        values = cases.rows.columns
        each = (
            Subset(
                (*self.needs, c), ~np.isnan(values[c]), is_count=bool(self.layout.data.levels_of(c))
            )
            for c in self.layout.columns
        )
        return [*super().subsets(cases), *each]

    def program(self, cases: Cases, census: Census) -> Program[Findings]:
        layout = self.layout
        totals = yield from summed(layout, cases)
        rows = float(totals.sizes[0, 0])

        def write(folder: Path, outcome: Outcome, counts: ShownCounts) -> Chapter:
            sizes, found = entries(layout, totals, counts)
            (folder / "table.csv").write_text(as_csv(as_frame(layout, sizes, found)), "utf-8")
            repeats = totals.patients < rows
            table = as_table(layout, "Rows" if repeats else "Patients", sizes, found)
            summary = f"{rows:,.0f} rows of " * repeats + f"{totals.patients:,.0f} patients"
            summary += f", by {layout.data.title(layout.by)}." if layout.by else "."
            return Chapter(summary, [Section(self.title, [table])])

        return Findings(write)


def describe_analysis(site: Site, settings: analyses.Analysis) -> Analysis:
    data = site.study.table
    assert data, "a plan has [data]"
    layout = Layout(data, settings.columns, settings.by, settings.condition)
    return Description(layout, "Characteristics")


def cohort_table(site: Site) -> Analysis:
    """Of a `[model]`. It takes two exchanges."""
    data = site.study.table
    assert data, "a regression has [data]"
    return Description(Layout(data, data.used, data.split_by, is_full=False), "Cohort")
