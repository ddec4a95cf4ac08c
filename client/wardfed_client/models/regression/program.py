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
from wardfed_client.models.analysis import Chapter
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
from wardfed_client.results.performance import shown_metrics
from wardfed_common.crypto.fixed_point import Vector


@dataclass(frozen=True)
class TableProblem:
    design: Design
    hospital: str
    census: Census
    rows: Rows
    held: Mask

    @cached_property
    def local(self) -> LocalFits:
        return local_fits(self.design, self.hospital, self.rows, self.held)

    @property
    def method(self) -> Method:
        design, training = self.design, self.design.study.training
        if not training.by_gradient:
            return self._newton
        objective = MeanLoss(self.local.fits, self.held, design.data.holdout, design.initial())
        return GradientMethod(objective, training, self.hospital, self.census)

    def evaluation(self, progress: Progress) -> Vector:
        centre, inverse = self._centre(progress), self._inverse(progress)
        return pack_evenly(evaluation_sums(self.design, self.local, centre, inverse))

    def metrics(self, progress: Progress, evaluation: Vector) -> dict[str, float]:
        sums = self._opened(progress, evaluation)
        if self.design.study.training.by_gradient:  # it has met no Hessian before this one
            flat = sweep(symmetric(sums["hessian"])).flat
            if flat is not None:
                raise self._newton.collinear(flat)
        shown = shown_metrics(self.design.task.figures(sums), sums, self.design.smallest_rows)
        return shown | {"held_out": float(self.design.data.holdout > 0)}

    def save(self, folder: Path, progress: Progress, outcome: Outcome) -> Chapter:
        design, centre = self.design, self._centre(progress)
        reported = centre[: len(design.shared_terms)]
        sums = None if outcome.evaluation is None else self._opened(progress, outcome.evaluation)
        write_model(folder / "model", design, reported, sums, outcome)
        findings = Findings(
            design,
            outcome,
            sums,
            inference.coefficient_table(design, reported, sums, "inverse" in progress.notes),
            shared_bins(design, centre).edges(len(design.task.classes)),
            self.hospital,
            private_comparison(design, self.local, centre),
            self._own_intercepts(progress, sums),
        )
        return write_report(folder, findings)

    @property
    def _newton(self) -> NewtonMethod:
        design = self.design
        return NewtonMethod(
            lambda: self.local.fits,
            design.initial(),
            design.shared_terms,
            design.weight(len(self.rows)),
            design.rows,
            notes_inverse=design.is_clustered or design.model.hospital_intercepts,
            within_hospitals=not design.has_intercept,
        )

    def _centre(self, progress: Progress) -> Vector:
        return self.design.initial() if progress.centre is None else progress.centre

    def _inverse(self, progress: Progress) -> Vector:
        if "inverse" in progress.notes:
            return symmetric(progress.notes["inverse"])
        return np.zeros((len(self.design.shared_terms),) * 2)

    def _opened(self, progress: Progress, total: Vector) -> Blocks:
        nobody = local_fits(self.design, "", no_rows(self.design.data), np.zeros(0, dtype=bool))
        like = evaluation_sums(self.design, nobody, self._centre(progress), self._inverse(progress))
        return unpack(total, like)

    def _own_intercepts(
        self, progress: Progress, sums: Blocks | None
    ) -> list[inference.Coefficient]:
        design, fit = self.design, self.local.fits[0]
        if not design.model.hospital_intercepts or not design.family.rarest_outcome(fit.sample.y):
            return []
        centre = self._centre(progress)[: len(design.shared_terms)]
        slot = inference.own_intercepts(design, fit, centre, self._inverse(progress))
        known = sums if "inverse" in progress.notes else None
        return inference.intercept_rows(design, self.hospital, slot, known)
