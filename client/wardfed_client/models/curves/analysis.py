"""Kaplan-Meier curves; or where events compete, the cumulative incidence of each."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from wardfed_client.contract import Census, Site
from wardfed_client.models.analysis import Analysis, Cases, Chapter, Findings
from wardfed_client.models.curves import report
from wardfed_client.models.curves.follow_up import Layout
from wardfed_client.models.curves.shown import Shown, shown_groups
from wardfed_client.models.curves.sums import Totals, summed
from wardfed_client.program import Outcome, Program
from wardfed_client.results.page import Section
from wardfed_client.results.small_counts import ShownCounts
from wardfed_client.results.spreadsheet import as_csv
from wardfed_client.settings import analyses


@dataclass(frozen=True)
class Curves(Analysis):
    layout: Layout

    @property
    def needs(self) -> tuple[str, ...]:
        layout = self.layout
        return (*filter(None, (layout.event, layout.start, layout.time, *layout.by)),)

    @property
    def cells(self) -> Sequence[tuple[str, ...]]:
        return [self.layout.by] if len(self.layout.by) > 1 else []

    def program(self, cases: Cases, census: Census) -> Program[Findings]:
        layout = self.layout
        totals = yield from summed(layout, cases)

        def write(folder: Path, outcome: Outcome, counts: ShownCounts) -> Chapter:
            groups = shown_groups(layout, totals, counts)
            text = as_csv(report.as_frame(layout, totals, groups))
            (folder / "curve.csv").write_text(text, "utf-8")
            section = Section("Survival", report.parts(layout, totals, groups))
            return Chapter(self._summary(totals), [section], self._warnings(totals, groups))

        return Findings(write)

    def _summary(self, totals: Totals) -> str:
        layout, title = self.layout, self.layout.data.title
        rows = f"{totals.rows:,.0f} rows of " * (totals.patients < totals.rows)
        events = " or ".join(report.event_names(layout))
        text = f"Time to {events}, in {rows}{totals.patients:,.0f} patients"
        text += f", by {' and '.join(map(title, layout.by))}" * bool(layout.by)
        return text + (f", each at risk from {title(layout.start)}." if layout.start else ".")

    def _warnings(self, totals: Totals, groups: Sequence[Shown]) -> list[str]:
        layout = self.layout
        empty = [each.levels for each in groups if all(len(c.times) < 2 for c in each.curves)]
        causes = {
            "has too few patients for a curve, and is not in the test": totals.too_small,
            "has no curve, as each step would give away a small count": empty,
        }
        warnings = [
            f"{report.group_name(layout, levels)} {cause}."
            for cause, some in causes.items()
            for levels in some
        ]
        if totals.patients < totals.rows:
            warnings.append(
                "Some patients have several rows. The bands and the test hold only if those rows "
                "follow one another in time, with at most one event."
            )
        return warnings


def curves_analysis(site: Site, settings: analyses.Analysis) -> Analysis:
    data = site.study.table
    assert data and site.study.data, "a plan has [data]"
    formula = settings.parsed(site.study.data)
    by = (*dict.fromkeys(variable.column for term in formula.terms for variable in term),)
    follow_up = str(formula.time), formula.outcome, formula.start
    return Curves(Layout(data, *follow_up, by, settings.times, settings.condition))


def model_curves(site: Site) -> Analysis:
    """Of a Cox `[model]`."""
    data = site.study.table
    assert data and data.time, "a Cox model has a time"
    by = (data.split_by,) if data.split_by and data.split_by != data.label else ()
    return Curves(Layout(data, data.time, data.label, None, by, data.time_grid))
