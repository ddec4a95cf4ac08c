"""A regression with shared noise, in stages.

    set-up: ranges  →  moments, twice  →  curvature  →  gradients  →  evaluation

Each is a sum of bounded vectors, taken at a point that follows from earlier totals alone.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from wardfed_client.algorithms.blocks import Blocks
from wardfed_client.algorithms.training import evaluated
from wardfed_client.contract import Census, Cohort, Keys, Site
from wardfed_client.data.repeats import first_rows
from wardfed_client.data.row_keys import row_keys
from wardfed_client.data.tables.rows import Columns, Rows
from wardfed_client.models.private import descent, scales
from wardfed_client.models.private.descent import Descent
from wardfed_client.models.private.report import write_report
from wardfed_client.models.private.scoring import Score, score_of, score_sums
from wardfed_client.models.private.stage import Stage, opened, released
from wardfed_client.models.regression import set_up
from wardfed_client.models.regression.cohort import Regression, read_regression
from wardfed_client.models.regression.design import Design
from wardfed_client.models.regression.families import family_of
from wardfed_client.models.regression.families.family import Sample, predictors
from wardfed_client.models.regression.families.glm import BoundedGlm
from wardfed_client.models.regression.inference import coefficient_table
from wardfed_client.models.regression.model_file import write_model
from wardfed_client.models.regression.report.coefficients import (
    coefficient_section,
    write_coefficients,
)
from wardfed_client.privacy import checks
from wardfed_client.privacy.budget import MOMENT_ROUNDS
from wardfed_client.privacy.releases import Releases
from wardfed_client.program import Outcome, Program, Progress, Result
from wardfed_client.settings.privacy import Bounds, numbers_of
from wardfed_common.crypto.fixed_point import Vector
from wardfed_common.logs import log

_WARM_UP = 0.3  # of the gradient rounds, which the model's mean leaves out
_FARTHEST = 1e6  # standard deviations: beyond it a row has no weight, and its square could overflow


@dataclass(frozen=True)
class PrivateRegression(Cohort):
    table: Regression
    releases: Releases

    @property
    def row_keys(self) -> Keys:
        return self.table.row_keys

    @property
    def width(self) -> int:
        return self.table.width

    @property
    def numbers(self) -> Columns:
        return self.table.rows.columns

    def usual(self, census: Census) -> Bounds:
        ranges = opened(self.releases.noise, "ranges", census.first)
        return scales.usual_ranges(self.table.data, self._bounds, *ranges)

    def statistics(self) -> Vector:
        unbounded = [name for name in numbers_of(self.table.data) if name not in self._bounds]
        if not unbounded:
            return np.ones(1)
        sums = scales.range_sums(self._training, unbounded)
        return released(self.releases.noise, "ranges", 0, sums)

    def program(self, census: Census) -> Program[Result]:
        design = yield from self._moments(census)
        sample = _sample(design, self._training)
        begun = yield from self._curvature(design, sample)
        end = Descent(**(yield from self._gradients(design, sample, begun)))
        fit = PrivateFit(self.table, self.releases, design, end.standardised(end.mean))
        return (yield from evaluated(fit, Progress()))

    def _moments(self, census: Census) -> Program[Design]:
        study, data, terms = self.table.site.study, self.table.data, self.table.terms

        def window(at: Blocks) -> scales.Window:
            return scales.Window(at["middle"], at["reach"])

        def sums(at: Blocks, number: int) -> Vector:
            return scales.moment_sums(self._training, data, window(at), number + 1 == MOMENT_ROUNDS)

        def after(at: Blocks, number: int, total: Vector, deviation: float) -> Blocks:
            is_last = number + 1 == MOMENT_ROUNDS
            shares = scales.level_shares(data, total, deviation) if is_last else at["shares"]
            return {"shares": shares, **vars(scales.narrowed(window(at), total, deviation))}

        ranges = opened(self.releases.noise, "ranges", census.first)
        first = {"shares": np.zeros(sum(map(len, data.levels.values())))}
        first |= vars(scales.first_window(data, self._bounds, *ranges))
        found = yield from self._stage("moments", 1, first, sums, after).run()
        known = scales.as_set_up_sum(data, window(found), found["shares"])
        scaling = set_up.scaling(known, terms, data, study.model)
        return Design(study, data, terms, scaling, known, known, census.hospitals)

    def _curvature(self, design: Design, sample: Sample) -> Program[Blocks]:
        def sums(at: Blocks, number: int) -> Vector:
            return descent.curvature_sums(sample.x)

        def after(at: Blocks, number: int, total: Vector, deviation: float) -> Blocks:
            curvature, intercepts = self._family.curvature(design.first), design.null_intercepts()
            return vars(descent.begun(total, deviation, curvature, design.model.l2, intercepts))

        first = vars(descent.at_rest(self._family.outputs, 1 + len(design.terms)))
        return self._stage("curvature", MOMENT_ROUNDS + 1, first, sums, after).run()

    def _gradients(self, design: Design, sample: Sample, first: Blocks) -> Program[Blocks]:
        skipped = int(_WARM_UP * self.releases.noise.schedule["gradients"].times)

        def sums(at: Blocks, number: int) -> Vector:
            return descent.gradient_sums(Descent(**at), self._family, sample)

        def after(at: Blocks, number: int, total: Vector, deviation: float) -> Blocks:
            averaged, l2 = max(number + 1 - skipped, 1), design.model.l2
            return vars(
                descent.stepped(Descent(**at), self._family, total, deviation, l2, averaged)
            )

        return self._stage("gradients", MOMENT_ROUNDS + 2, first, sums, after).run()

    @property
    def _stage(self) -> Callable[..., Stage]:
        return partial(Stage, self.releases.noise, self.table.site.study.edition)

    @property
    def _bounds(self) -> Bounds:
        assert self.table.site.study.privacy
        return self.table.site.study.privacy.bounds

    @cached_property
    def _training(self) -> Rows:
        return self.table.rows.only(~self.table.held)

    @property
    def _family(self) -> BoundedGlm:
        family = family_of(self.table.data, self.table.site.study.model)
        assert isinstance(family, BoundedGlm), "the settings refuse [privacy] for any other"
        return family


@dataclass(frozen=True)
class PrivateFit:
    table: Regression
    releases: Releases
    design: Design
    coefficients: Vector

    def evaluation(self, progress: Progress) -> Vector:
        return self.releases.evaluation(self._agreement, self._noisy_scores)

    def metrics(self, progress: Progress, evaluation: Vector) -> dict[str, float]:
        score = self._score(evaluation)
        return score.metrics() if score else {}

    def save(self, folder: Path, progress: Progress, outcome: Outcome) -> None:
        design, coefficients = self.design, self.coefficients.ravel()
        write_model(folder / "model", design, coefficients, None, outcome)
        score = None if outcome.evaluation is None else self._score(outcome.evaluation)
        table = coefficient_table(design, coefficients, None, has_inverse=False)
        write_coefficients(folder, design, table, outcome.converged)
        write_report(folder, design.study, outcome, score, [coefficient_section(design, table)])

    def _noisy_scores(self) -> Vector:
        table, odds = self.table, float(self.design.null_intercepts()[0])
        sample = _sample(self.design, table.rows.only(table.held | (not table.data.holdout)))
        eta = predictors(sample.x, self.coefficients)
        clean = score_sums(eta, sample.y, len(self.design.family.classes), odds)
        return released(self.releases.noise, "evaluation", 0, clean)

    def _agreement(self) -> Vector:
        sample = _sample(self.design, self.table.rows)
        eta = predictors(sample.x, self.coefficients)
        truth = sample.y == len(eta) if self.design.family.classes else sample.y
        return checks.agreement_sums(eta[-1] - self.design.null_intercepts()[-1], truth)

    def _score(self, evaluation: Vector) -> Score | None:
        classes, spread = len(self.design.family.classes), self.design.scaling.label_deviation
        return score_of(*opened(self.releases.noise, "evaluation", evaluation), classes, spread)


def read_private_regression(site: Site, releases: Releases) -> PrivateRegression:
    """The noise covers one row of a patient, so the others are not used."""
    table = read_regression(site)
    if not (is_first := first_rows(table.patients)).all():
        log.info(f"using each patient's first row, and leaving out {np.sum(~is_first):,} others")
        rows = table.rows.only(is_first)
        table = replace(table, rows=rows, keys=row_keys(rows))
    return PrivateRegression(table, releases)


def _sample(design: Design, rows: Rows) -> Sample:
    """No value is so large that it could overflow, and so show itself by ending the study."""
    sample = design.sample(rows)
    x, y = (np.clip(each, -_FARTHEST, _FARTHEST) for each in (sample.x, sample.y))
    return replace(sample, x=x, y=y)
