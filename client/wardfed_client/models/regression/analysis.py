"""A regression as one analysis of a plan."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from wardfed_client.contract import Census, Site
from wardfed_client.data.tables.rows import no_rows
from wardfed_client.models.analysis import Analysis, Cases, Chapter, Findings
from wardfed_client.models.regression.cohort import Regression
from wardfed_client.privacy.subsets import Subset
from wardfed_client.program import Kept, Outcome, Program, Rounds, Sum, unless_ended
from wardfed_client.results.small_counts import ShownCounts
from wardfed_client.settings.sections import Data
from wardfed_common.wire_pb2 import MEANS, PRODUCTS


@dataclass(frozen=True)
class RegressionAnalysis(Analysis):
    site: Site
    data: Data

    @property
    def needs(self) -> tuple[str, ...]:
        return self.data.used

    @property
    def width(self) -> int:
        return self._of(Cases(no_rows(self.data), np.zeros(0, np.uint64))).width

    @property
    def cells(self) -> list[tuple[str, ...]]:
        pairs = self.site.study.model.interactions
        return [pair for pair in pairs if set(pair) <= set(self.data.levels)]

    def subsets(self, cases: Cases) -> list[Subset]:
        (everyone,) = super().subsets(cases)
        if not self.data.holdout:
            return [everyone]
        held = self._of(cases).held
        return [everyone, replace(everyone, rows=held), replace(everyone, rows=~held)]

    def program(self, cases: Cases, census: Census) -> Program[Findings]:
        table = self._of(cases)
        latest = yield Sum(table.statistics)
        census = Census((yield Kept(latest)), latest, round(latest[0]), census.hospitals)
        problem, by_gradient = table.problem(census), self.site.study.training.by_gradient
        if self.site.data:
            table.check_others(census)
        progress = yield Rounds(problem.method, MEANS if by_gradient else PRODUCTS)
        total = yield from unless_ended(Sum(lambda: problem.evaluation(progress)))

        def write(folder: Path, outcome: Outcome, counts: ShownCounts) -> Chapter:
            outcome = replace(outcome, evaluation=total, history=progress.history)
            return problem.save(folder, progress, outcome)

        return Findings(write, {} if total is None else problem.metrics(progress, total))

    def _of(self, cases: Cases) -> Regression:
        return Regression(self.site, self.data, cases.rows, cases.keys)
