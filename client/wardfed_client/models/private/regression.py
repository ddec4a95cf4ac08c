"""Linear and logistic regression with shared noise: which sum each round makes, and the result.

    set-up: ranges  →  rounds 1 and 2: moments  →  round 3: curvature  →  gradients  →  evaluation

Each is a sum of bounded vectors, taken at a point that follows from earlier totals alone.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from wardfed_client.algorithms.blocks import pack, unpack
from wardfed_client.contract import Census, Keys, Site
from wardfed_client.data.repeats import first_rows
from wardfed_client.data.row_keys import row_keys
from wardfed_client.data.tables.rows import Columns, Mask, Rows
from wardfed_client.models.private import descent, scales
from wardfed_client.models.private.descent import Descent
from wardfed_client.models.private.report import write_report
from wardfed_client.models.private.scoring import Score, score_of, score_sums
from wardfed_client.models.regression import set_up
from wardfed_client.models.regression.cohort import TableCohort, read_table_cohort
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
from wardfed_client.privacy.noise import Noise
from wardfed_client.program import Arrays, Outcome, Progress
from wardfed_client.settings.privacy import Bounds, numbers_of
from wardfed_common.crypto.fixed_point import Values, Vector
from wardfed_common.errors import StudyError, WardfedError
from wardfed_common.logs import log

_FIRST_GRADIENT = MOMENT_ROUNDS + 2
_WARM_UP = 0.3  # of the gradient rounds, which the model's mean leaves out
_FARTHEST = 1e6  # standard deviations: beyond it a row has no weight, and its square could overflow


@dataclass(frozen=True)
class _State:
    """All that follows from the totals so far."""

    edition: int
    rounds: int
    window: scales.Window
    shares: Vector
    descent: Descent

    def blocks(self) -> dict[str, Vector]:
        head = {"head": np.array([self.edition, self.rounds], float), "shares": self.shares}
        return head | vars(self.window) | vars(self.descent)

    def progress(self) -> Progress:
        vector = pack(self.blocks())
        return Progress(vector, {"state": vector})


@dataclass(frozen=True)
class PrivateCohort:
    table: TableCohort
    noise: Noise

    smallest_change = 1

    @property
    def row_keys(self) -> Keys:
        return self.table.row_keys

    @property
    def width(self) -> int:
        return self.table.width

    @property
    def bounds(self) -> dict[str, tuple[float, float]]:
        assert self.table.site.study.privacy
        return self.table.site.study.privacy.bounds

    @cached_property
    def training(self) -> Rows:
        return self.table.rows.only(~self.table.held)

    def only(self, keep: Mask) -> None:
        return None

    def statistics(self) -> Vector:
        """Like every vector here it begins with a 1, so that a total says how many are in it."""
        unbounded = [name for name in numbers_of(self.table.data) if name not in self.bounds]
        if not unbounded:
            return np.ones(1)
        return self.released("ranges", 0, scales.range_sums(self.training, unbounded))

    def released(self, release: str, number: int, clean: Vector) -> Vector:
        return np.concatenate([[1.0], self.noise.added(release, number, clean)])

    def opened(self, release: str, total: Vector) -> tuple[Vector, float]:
        """The noisy sums, and the deviation of their noise."""
        return total[1:], self.noise.deviation(release, total[0]) if len(total) > 1 else 0.0

    def usual(self, census: Census) -> Bounds:
        ranges = self.opened("ranges", census.first)
        return scales.usual_ranges(self.table.data, self.bounds, *ranges)

    @property
    def numbers(self) -> Columns:
        return self.table.rows.columns

    def problem(self, census: Census) -> "PrivateRegression":
        return PrivateRegression(self, census)


@dataclass(frozen=True)
class PrivateRegression:
    """Both the problem and its method."""

    cohort: PrivateCohort
    census: Census

    @property
    def method(self) -> "PrivateRegression":
        return self

    def start(self, before: Progress) -> Progress:
        """A new edition begins again. A change of members leaves everything where it was."""
        if before.centre is not None and self._state(before.centre).edition == self._first.edition:
            return before
        return self._first.progress()

    def step(self, own: Arrays, centre: Vector | None, round_: int) -> Arrays:
        state = self._state(centre)
        if round_ != state.rounds + 1:
            raise WardfedError(f"round {round_} was asked for with the total of {state.rounds}")
        rows, data, (release, number) = self.cohort.training, self.cohort.table.data, _stage(round_)
        if release == "moments":
            clean = scales.moment_sums(rows, data, state.window, round_ == MOMENT_ROUNDS)
        elif release == "curvature":
            clean = descent.curvature_sums(self._sample(state, rows).x)
        else:
            clean = descent.gradient_sums(state.descent, self._family, self._sample(state, rows))
        return {"candidate": self.cohort.released(release, number, clean)}

    def candidate(self, own: Arrays, progress: Progress) -> Values:
        return Values(own["candidate"])

    def absorb(self, notes: Arrays, total: Values, all_fresh: bool) -> Progress:
        state, study = self._state(notes["state"]), self.cohort.table.site.study
        state = replace(state, rounds=state.rounds + 1)
        release, number = _stage(state.rounds)
        sums, deviation = self.cohort.opened(release, total.wide)
        if release == "moments":
            state = replace(state, window=scales.narrowed(state.window, sums, deviation))
            if state.rounds == MOMENT_ROUNDS:
                shares = scales.level_shares(self.cohort.table.data, sums, deviation)
                state = replace(state, shares=shares)
            return state.progress()
        if release == "curvature":
            plan = self._plan(state)
            after = descent.begun(
                sums,
                deviation,
                self._family.curvature(plan.first),
                study.model.l2,
                plan.null_intercepts(),
            )
        else:
            skipped = int(_WARM_UP * self.cohort.noise.schedule[release].times)
            averaged = max(number + 1 - skipped, 1)
            after = descent.stepped(
                state.descent, self._family, sums, deviation, study.model.l2, averaged
            )
        return replace(state, descent=after).progress()

    def evaluation(self, progress: Progress) -> Vector:
        state, table = self._state(progress.centre), self.cohort.table
        sample = self._sample(state, table.rows.only(table.held | (not table.data.holdout)))
        eta = predictors(sample.x, state.descent.standardised(state.descent.mean))
        odds = float(self._plan(state).null_intercepts()[0])
        clean = score_sums(eta, sample.y, len(table.data.classes or ()), odds)
        return self.cohort.released("evaluation", 0, clean)

    def agreement(self, progress: Progress) -> Vector:
        state = self._state(progress.centre)
        sample = self._sample(state, self.cohort.table.rows)
        eta = predictors(sample.x, state.descent.standardised(state.descent.mean))
        above = eta[-1] - self._plan(state).null_intercepts()[-1]
        return checks.agreement_sums(
            above, sample.y == len(eta) if self._family.classes else sample.y
        )

    def metrics(self, progress: Progress, evaluation: Vector) -> dict[str, float]:
        score = self._score(progress, evaluation)
        return score.metrics() if score else {}

    def save(self, folder: Path, progress: Progress, outcome: Outcome) -> None:
        state = self._state(progress.centre)
        if state.rounds < _FIRST_GRADIENT:
            raise StudyError(f"{outcome.cause}, before any gradient was summed")
        plan = self._plan(state)
        coefficients = state.descent.standardised(state.descent.mean).ravel()
        write_model(folder / "model", plan, coefficients, None, outcome)
        score = None if outcome.evaluation is None else self._score(progress, outcome.evaluation)
        table = coefficient_table(plan, coefficients, None, has_inverse=False)
        write_coefficients(folder, plan, table, outcome.converged)
        write_report(folder, plan.study, outcome, score, [coefficient_section(plan, table)])

    @property
    def _family(self) -> BoundedGlm:
        family = family_of(self.cohort.table.data, self.cohort.table.site.study.model)
        assert isinstance(family, BoundedGlm), "the settings refuse [privacy] for any other"
        return family

    @cached_property
    def _first(self) -> _State:
        table = self.cohort.table
        ranges = self.cohort.opened("ranges", self.census.first)
        return _State(
            table.site.study.edition,
            0,
            scales.first_window(table.data, self.cohort.bounds, *ranges),
            np.zeros(sum(map(len, table.data.levels.values()))),
            descent.at_rest(self._family.outputs, 1 + len(table.terms)),
        )

    def _state(self, vector: Vector | None) -> _State:
        assert vector is not None, "a set-up gives the first centre"
        blocks = dict(unpack(vector, self._first.blocks()))
        edition, rounds = map(int, blocks.pop("head"))
        window = scales.Window(blocks.pop("middle"), blocks.pop("reach"))
        return _State(edition, rounds, window, blocks.pop("shares"), Descent(**blocks))

    def _plan(self, state: _State) -> Design:
        table, study = self.cohort.table, self.cohort.table.site.study
        known = scales.as_set_up_sum(table.data, state.window, state.shares)
        scaling = set_up.scaling(known, table.terms, table.data, study.model)
        return Design(study, table.data, table.terms, scaling, known, known, self.census.hospitals)

    def _sample(self, state: _State, rows: Rows) -> Sample:
        """No value is so large that it could overflow, and so show itself by ending the study."""
        sample = self._plan(state).sample(rows)
        x, y = (np.clip(each, -_FARTHEST, _FARTHEST) for each in (sample.x, sample.y))
        return replace(sample, x=x, y=y)

    def _score(self, progress: Progress, evaluation: Vector) -> Score | None:
        plan = self._plan(self._state(progress.centre))
        sums, deviation = self.cohort.opened("evaluation", evaluation)
        return score_of(sums, deviation, len(plan.data.classes or ()), plan.scaling.label_deviation)


def read_regression(site: Site, noise: Noise) -> PrivateCohort:
    """The noise covers one row of a patient, so the others are not used."""
    table = read_table_cohort(site)
    if not (is_first := first_rows(table.patients)).all():
        log.info(f"using each patient's first row, and leaving out {np.sum(~is_first):,} others")
        rows = table.rows.only(is_first)
        table = replace(table, rows=rows, row_keys=row_keys(rows))
    return PrivateCohort(table, noise)


def _stage(round_: int) -> tuple[str, int]:
    """A round's release, and which of its kind it is."""
    if round_ <= MOMENT_ROUNDS:
        return "moments", round_ - 1
    return ("curvature", 0) if round_ < _FIRST_GRADIENT else ("gradients", round_ - _FIRST_GRADIENT)
