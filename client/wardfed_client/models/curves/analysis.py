"""Kaplan-Meier curves; or where events compete, the cumulative incidence of each."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from wardfed_client.contract import Census, Site
from wardfed_client.models.analysis import Analysis, Cases, Chapter, Findings
from wardfed_client.models.curves import report
from wardfed_client.models.curves.follow_up import Layout
from wardfed_client.models.curves.shown import Shown, shown_groups
from wardfed_client.models.curves.sums import Totals, checked_shape, summed
from wardfed_client.models.curves.weighted_sums import weighted
from wardfed_client.models.regression.specification import Weighting, weighting_of
from wardfed_client.models.regression.weighting.balance import Balance
from wardfed_client.models.regression.weighting.guards import Weighted
from wardfed_client.models.regression.weighting.report import supplement
from wardfed_client.models.regression.weighting.source import with_weights
from wardfed_client.program import Outcome, Program
from wardfed_client.results.page import Section
from wardfed_client.results.small_counts import ShownCounts
from wardfed_client.results.spreadsheet import as_csv
from wardfed_client.settings import analyses

_WEIGHTED = (
    "Curves were estimated on grouped times, with robust 95% intervals (the infinitesimal "
    "jackknife) on the log scale. Numbers of patients, of events and at risk are not weighted."
)


@dataclass(frozen=True)
class Curves(Analysis):
    site: Site
    layout: Layout

    @property
    def needs(self) -> tuple[str, ...]:
        layout = self.layout
        own = filter(None, (layout.event, layout.start, layout.time, *layout.by))
        return (*dict.fromkeys([*own, *(layout.weights.columns if layout.weights else ())]),)

    @property
    def rests_on(self) -> str | None:
        return self.layout.weights.source if self.layout.weights else None

    @property
    def cells(self) -> Sequence[tuple[str, ...]]:
        by, weights = self.layout.by, self.layout.weights
        return [by] * (len(by) > 1) + (weights.cells(self.layout.event, *by) if weights else [])

    def program(self, cases: Cases, census: Census) -> Program[Findings]:
        layout = self.layout
        totals, balance = yield from self._summed(cases, census)

        def write(folder: Path, outcome: Outcome, counts: ShownCounts) -> Chapter:
            groups = shown_groups(layout, totals, counts)
            text = as_csv(report.as_frame(layout, totals, groups))
            (folder / "curve.csv").write_text(text, "utf-8")
            sections = [Section("Survival", report.parts(layout, totals, groups))]
            summary, warnings = self._summary(totals), self._warnings(totals, groups)
            if balance:
                more = supplement(layout.data, balance, folder, counts)
                sections += [*more.sections, Section("Methods", [f"{more.methods} {_WEIGHTED}"])]
                summary, warnings = f"{summary} {more.caveat}".strip(), [*warnings, *more.warnings]
            return Chapter(summary, sections, warnings)

        return Findings(write)

    def _summed(self, cases: Cases, census: Census) -> Program[tuple[Totals, Balance | None]]:
        layout, counted = self.layout, summed(self.layout, cases)
        if layout.weights is None:
            return (yield from counted), None

        def banded(weighting: Weighting) -> Program[Weighted]:
            own = yield from with_weights(self.site, weighting, cases, census)
            return (yield from Weighted(weighting, own, layout.data.smallest_count).banded())

        both = yield {"totals": counted, "cases": banded(layout.weights)}
        return (yield from weighted(layout, both["totals"], both["cases"]))

    def _summary(self, totals: Totals) -> str:
        layout, title = self.layout, self.layout.data.title
        rows = f"{totals.rows:,.0f} rows of " * (totals.patients < totals.rows)
        events = " or ".join(report.event_names(layout))
        how = "weighted " * bool(layout.weights)
        text = f"Time to {events}, in {rows}{totals.patients:,.0f} {how}patients"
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
    weights = weighting_of(site.study, settings)
    layout = Layout(data, *follow_up, by, settings.times, settings.condition, weights)
    checked_shape(layout, f"the analysis {settings.name!r}")
    return Curves(site, layout)


def model_curves(site: Site) -> Analysis:
    """Of a Cox `[model]`."""
    data = site.study.table
    assert data and data.time, "a Cox model has a time"
    by = (data.split_by,) if data.split_by and data.split_by != data.label else ()
    return Curves(site, Layout(data, data.time, data.label, None, by, data.time_grid))
