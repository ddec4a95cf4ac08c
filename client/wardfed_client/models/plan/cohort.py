"""A plan: analyses side by side, on one reading of a hospital's table."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from wardfed_client.contract import Census, Site
from wardfed_client.models.analysis import Analysis, Cases, Findings
from wardfed_client.models.regression.analysis import RegressionAnalysis
from wardfed_client.models.regression.cohort import read_regression
from wardfed_client.models.table import TableCohort
from wardfed_client.program import Outcome, Program, Result
from wardfed_client.results.page import Report, write_page
from wardfed_client.results.small_counts import ShownCounts


@dataclass(frozen=True)
class Plan(TableCohort):
    @cached_property
    def analyses(self) -> Mapping[str, Analysis]:
        return {"model": RegressionAnalysis(self.site, self.data)}

    @property
    def width(self) -> int:
        return sum(each.width for each in self.analyses.values())

    def program(self, census: Census) -> Program[Result]:
        cases = Cases(self.rows, self.keys)
        found: dict[str, Findings] = yield {
            name: each.program(cases, census) for name, each in self.analyses.items()
        }

        def save(folder: Path, outcome: Outcome) -> None:
            chapter = found["model"].write(folder, outcome, ShownCounts(self.data.smallest_count))
            parts = chapter.summary, chapter.warnings, chapter.sections
            write_page(folder, Report(self.site.study.name, *parts, outcome.provenance))

        return Result(found["model"].metrics, save)


def read_plan(site: Site) -> Plan:
    table = read_regression(site)
    return Plan(site, table.data, table.rows, table.keys)
