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
from wardfed_client.data.tables.rows import Columns, Mask, Rows, no_rows, read_rows
from wardfed_client.models.analysis import Cases
from wardfed_client.models.private import descent, scales
from wardfed_client.models.private.descent import Descent
from wardfed_client.models.private.report import write_report
from wardfed_client.models.private.scoring import Score, score_of, score_sums
from wardfed_client.models.private.stage import Stage, opened, released
from wardfed_client.models.regression import set_up
from wardfed_client.models.regression.analysis import check_size
from wardfed_client.models.regression.design import Design
from wardfed_client.models.regression.families import family_of
from wardfed_client.models.regression.families.family import Sample
from wardfed_client.models.regression.families.glm import BoundedGlm
from wardfed_client.models.regression.inference import coefficient_table
from wardfed_client.models.regression.model_file import write_model
from wardfed_client.models.regression.problem import holdout_of
from wardfed_client.models.regression.report.coefficients import coefficient_section
from wardfed_client.models.regression.report.files import write_coefficients
from wardfed_client.models.regression.specification import Specification, of_model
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
    site: Site
    spec: Specification
    cases: Cases
    releases: Releases

    @cached_property
    def held(self) -> Mask:
        return holdout_of(self.site, self.spec, self.cases)

    @property
    def row_keys(self) -> Keys:
        return self.cases.keys

    @property
    def width(self) -> int:
        return self._family.width

    @property
    def numbers(self) -> Columns:
        return self.cases.rows.columns

    def usual(self, census: Census) -> Bounds:
        ranges = opened(self.releases.noise, "ranges", census.first)
        return scales.usual_ranges(self.spec.data, self._bounds, *ranges)

    def statistics(self) -> Vector:
        unbounded = [name for name in numbers_of(self.spec.data) if name not in self._bounds]
        if not unbounded:
            return np.ones(1)
        sums = scales.range_sums(self._training, unbounded)
        return released(self.releases.noise, "ranges", 0, sums)

    def program(self, census: Census) -> Program[Result]:
        design = yield from self._moments(census)
        sample = _sample(design, self._training)
        begun = yield from self._curvature(design, sample)
        end = Descent(**(yield from self._gradients(design, sample, begun)))
        fit = PrivateFit(
            self.cases.rows, self.held, self.releases, design, end.standardised(end.mean)
        )
        return (yield from evaluated(fit, Progress()))

    def _moments(self, census: Census) -> Program[Design]:
        study, data = self.site.study, self.spec.data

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
        scaling = set_up.scaling(known, self.spec)
        return Design(study, self.spec, scaling, known, known, census.hospitals)

    def _curvature(self, design: Design, sample: Sample) -> Program[Blocks]:
        def sums(at: Blocks, number: int) -> Vector:
            return descent.curvature_sums(sample.x)

        def after(at: Blocks, number: int, total: Vector, deviation: float) -> Blocks:
            curvature, intercepts = self._family.curvature(design.first), design.null_intercepts()
            return vars(descent.begun(total, deviation, curvature, design.spec.l2, intercepts))

        first = vars(descent.at_rest(self._family.outputs, 1 + len(design.terms)))
        return self._stage("curvature", MOMENT_ROUNDS + 1, first, sums, after).run()

    def _gradients(self, design: Design, sample: Sample, first: Blocks) -> Program[Blocks]:
        skipped = int(_WARM_UP * self.releases.noise.schedule["gradients"].times)

        def sums(at: Blocks, number: int) -> Vector:
            return descent.gradient_sums(Descent(**at), self._family, sample)

        def after(at: Blocks, number: int, total: Vector, deviation: float) -> Blocks:
            averaged, l2 = max(number + 1 - skipped, 1), design.spec.l2
            return vars(
                descent.stepped(Descent(**at), self._family, total, deviation, l2, averaged)
            )

        return self._stage("gradients", MOMENT_ROUNDS + 2, first, sums, after).run()

    @property
    def _stage(self) -> Callable[..., Stage]:
        return partial(Stage, self.releases.noise, self.site.study.edition)

    @property
    def _bounds(self) -> Bounds:
        assert self.site.study.privacy
        return self.site.study.privacy.bounds

    @cached_property
    def _training(self) -> Rows:
        return self.cases.rows.only(~self.held)

    @property
    def _family(self) -> BoundedGlm:
        family = family_of(self.spec)
        assert isinstance(family, BoundedGlm), "the settings refuse [privacy] for any other"
        return family


@dataclass(frozen=True)
class PrivateFit:
    rows: Rows
    held: Mask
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
        odds = float(self.design.null_intercepts()[0])
        sample = _sample(self.design, self.rows.only(self.held | (not self.design.spec.holdout)))
        eta = sample.predictors(self.coefficients)
        clean = score_sums(eta, sample.y, len(self.design.family.classes), odds)
        return released(self.releases.noise, "evaluation", 0, clean)

    def _agreement(self) -> Vector:
        sample = _sample(self.design, self.rows)
        eta = sample.predictors(self.coefficients)
        truth = sample.y == len(eta) if self.design.family.classes else sample.y
        return checks.agreement_sums(eta[-1] - self.design.null_intercepts()[-1], truth)

    def _score(self, evaluation: Vector) -> Score | None:
        classes, spread = len(self.design.family.classes), self.design.scaling.label_deviation
        return score_of(*opened(self.releases.noise, "evaluation", evaluation), classes, spread)


def read_private_regression(site: Site, releases: Releases) -> PrivateRegression:
    """The noise covers one row of a patient, so the others are not used."""
    data = site.study.data
    assert data, "the settings refuse a regression without [data]"
    spec, rows = of_model(data, site.study.model), no_rows(data)
    if site.data:
        rows = read_rows(site.data, data, site.columns, training=True, private=True)
    check_size(site, spec, len(rows))
    if rows.patients is not None and not (is_first := first_rows(rows.patients)).all():
        log.info(f"using each patient's first row, and leaving out {np.sum(~is_first):,} others")
        rows = rows.only(is_first)
    return PrivateRegression(site, spec, Cases(rows, row_keys(rows)), releases)


def _sample(design: Design, rows: Rows) -> Sample:
    """No value is so large that it could overflow, and so show itself by ending the study."""
    sample = design.sample(rows)
    x, y = (np.clip(each, -_FARTHEST, _FARTHEST) for each in (sample.x, sample.y))
    return replace(sample, x=x, y=y)
