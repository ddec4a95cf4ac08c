"""A regression from its first round to its saved results."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from wardfed_client.algorithms.blocks import Blocks, symmetric, unpack
from wardfed_client.algorithms.gradient_method import GradientMethod
from wardfed_client.algorithms.newton import NewtonMethod
from wardfed_client.algorithms.sweep import sweep
from wardfed_client.algorithms.tasks import pack_evenly
from wardfed_client.contract import Census
from wardfed_client.data.tables.rows import Mask, Rows, no_rows
from wardfed_client.models.regression import inference
from wardfed_client.models.regression.design import Design
from wardfed_client.models.regression.evaluation import (
    LocalFits,
    evaluation_sums,
    local_fits,
    private_comparison,
    shared_bins,
)
from wardfed_client.models.regression.fits import MeanLoss
from wardfed_client.models.regression.model_file import write_model
from wardfed_client.models.regression.report.sections import Findings, write_report
from wardfed_client.program import Method, Outcome, Progress
from wardfed_client.results.performance import shown_figures
from wardfed_common.crypto.fixed_point import Vector


@dataclass(frozen=True)
class TableProblem:
    plan: Design
    hospital: str
    census: Census
    rows: Rows
    held: Mask

    @cached_property
    def part(self) -> LocalFits:
        return local_fits(self.plan, self.hospital, self.rows, self.held)

    @property
    def method(self) -> Method:
        plan, training = self.plan, self.plan.study.training
        if not training.by_gradient:
            return self._newton
        objective = MeanLoss(self.part.fits, self.held, plan.data.holdout, plan.initial())
        return GradientMethod(objective, training, self.hospital, self.census)

    def evaluation(self, progress: Progress) -> Vector:
        centre, inverse = self._centre(progress), self._inverse(progress)
        return pack_evenly(evaluation_sums(self.plan, self.part, centre, inverse))

    def metrics(self, progress: Progress, evaluation: Vector) -> dict[str, float]:
        sums = self._opened(progress, evaluation)
        if self.plan.study.training.by_gradient:  # it has met no Hessian before this one
            flat = sweep(symmetric(sums["hessian"])).flat
            if flat is not None:
                raise self._newton.collinear(flat)
        shown = shown_figures(self.plan.task.figures(sums), sums, self.plan.smallest_rows)
        return shown | {"held_out": float(self.plan.data.holdout > 0)}

    def save(self, folder: Path, progress: Progress, outcome: Outcome) -> None:
        plan, centre = self.plan, self._centre(progress)
        reported = centre[: len(plan.shared_terms)]
        sums = None if outcome.evaluation is None else self._opened(progress, outcome.evaluation)
        write_model(folder / "model", plan, reported, sums, outcome)
        findings = Findings(
            plan,
            outcome,
            sums,
            inference.coefficient_table(plan, reported, sums, "inverse" in progress.notes),
            shared_bins(plan, centre).edges(len(plan.task.classes)),
            self.hospital,
            private_comparison(plan, self.part, centre),
            self._own_intercepts(progress, sums),
        )
        write_report(folder, findings)

    @property
    def _newton(self) -> NewtonMethod:
        plan = self.plan
        return NewtonMethod(
            lambda: self.part.fits,
            plan.initial(),
            plan.shared_terms,
            plan.weight(len(self.rows)),
            plan.rows,
            notes_inverse=plan.is_clustered or plan.model.hospital_intercepts,
            within_hospitals=not plan.has_intercept,
        )

    def _centre(self, progress: Progress) -> Vector:
        return self.plan.initial() if progress.centre is None else progress.centre

    def _inverse(self, progress: Progress) -> Vector:
        if "inverse" in progress.notes:
            return symmetric(progress.notes["inverse"])
        return np.zeros((len(self.plan.shared_terms),) * 2)

    def _opened(self, progress: Progress, total: Vector) -> Blocks:
        nobody = local_fits(self.plan, "", no_rows(self.plan.data), np.zeros(0, dtype=bool))
        like = evaluation_sums(self.plan, nobody, self._centre(progress), self._inverse(progress))
        return unpack(total, like)

    def _own_intercepts(
        self, progress: Progress, sums: Blocks | None
    ) -> list[inference.Coefficient]:
        plan, fit = self.plan, self.part.fits[0]
        if not plan.model.hospital_intercepts or not plan.family.rarest_outcome(fit.sample.y):
            return []
        centre = self._centre(progress)[: len(plan.shared_terms)]
        slot = inference.own_intercepts(plan, fit, centre, self._inverse(progress))
        known = sums if "inverse" in progress.notes else None
        return inference.intercept_rows(plan, self.hospital, slot, known)
