"""A table for a regression: its set-up sum, what hides a patient in it, and its program."""

from dataclasses import dataclass
from functools import cached_property
from math import ceil

import numpy as np

from wardfed_client.algorithms.blocks import Blocks, pack, unpack
from wardfed_client.contract import Census, Site
from wardfed_client.data import repeats
from wardfed_client.data.row_keys import held_out
from wardfed_client.data.tables.rows import Mask, no_rows
from wardfed_client.models.regression import safeguards, set_up
from wardfed_client.models.regression.design import Design
from wardfed_client.models.regression.families import family_of
from wardfed_client.models.regression.families.family import Family
from wardfed_client.models.regression.program import TableProblem
from wardfed_client.models.regression.terms import Term, terms_of
from wardfed_client.models.table import TableCohort
from wardfed_client.program import Program, Result
from wardfed_client.settings.sections import Data
from wardfed_client.settings.study import Study
from wardfed_common.crypto.fixed_point import Vector
from wardfed_common.errors import WardfedError

MOST_CELLS = 1_000_000_000  # of the design matrix, which is held in memory at 8 bytes each


@dataclass(frozen=True)
class Regression(TableCohort):
    @cached_property
    def terms(self) -> tuple[Term, ...]:
        return terms_of(self.data, self.site.study.model)

    @property
    def width(self) -> int:
        family = family_of(self.data, self.site.study.model)
        return (len(self.terms) + family.has_intercept) * family.outputs

    @property
    def smallest_change(self) -> int:
        """A holdout splits a change in two, and the smaller part must hide a patient too."""
        return ceil(max(safeguards.hiding_rows(self.terms), 2 * self.width) / self._smaller_part)

    def fewest_summed(self, patients: int) -> int:
        """The two fits give the sums of each side of a holdout."""
        return round(patients * self._smaller_part)

    @property
    def _smaller_part(self) -> float:
        return min(self.data.holdout, 1 - self.data.holdout) or 1

    @cached_property
    def held(self) -> Mask:
        share = self.data.holdout
        keys = repeats.by_least_row(self.keys, self.patients) if share else self.keys
        return held_out(keys, share, self.site.study.training.seed, self.site.name)

    def lone_patient(self, among: Mask) -> str | None:
        sums = self._sums if among.all() else self.only(among)._sums
        return safeguards.lone_patient(sums, self.data, self.site.study.model, with_label=False)

    def lone_patient_in(self, statistics: Vector) -> str | None:
        sums, model = unpack(statistics, self._sums), self.site.study.model
        return safeguards.lone_patient(sums, self.data, model, with_label=False)

    def check_others(self, census: Census) -> None:
        total, model = unpack(census.latest, self._sums), self.site.study.model
        safeguards.check_others(total, self._sums, self.terms, self.data, model)

    @cached_property
    def _sums(self) -> Blocks:
        return set_up.summarise(self.rows, self.held, self.data, self.site.study.model)

    def statistics(self) -> Vector:
        return pack(self._sums)

    def program(self, census: Census) -> Program[Result]:
        raise NotImplementedError

    def problem(self, census: Census) -> TableProblem:
        study, data, rows = self.site.study, self.data, self.rows
        like = set_up.summarise(no_rows(data), np.zeros(0, dtype=bool), data, study.model)
        first, latest = unpack(census.first, like), unpack(census.latest, like)
        safeguards.check_counts(latest, data, study.model)
        safeguards.check_holdout(first, latest, self.terms, data, study.model)
        scaling = set_up.scaling(first, self.terms, data, study.model)
        design = Design(study, data, self.terms, scaling, first, latest, census.hospitals)
        held = safeguards.without_rare_levels(self.held, rows, first, data, study.model)
        order = design.family.order(rows.columns)
        return TableProblem(design, self.site.name, census, rows.at(order), held[order])


def read_regression(site: Site) -> Regression:
    family = family_of(site.study.data or Data(), site.study.model)
    _check_training(site.study, family)
    cohort = Regression.read(site, family.label_is_count)
    if len(cohort.rows) * len(cohort.terms) > MOST_CELLS:
        raise WardfedError(f"{site.data}: rows times terms is over the limit of {MOST_CELLS:,}")
    return cohort


def _check_training(study: Study, family: Family) -> None:
    model, training = study.model, study.training
    if training.by_gradient and (model.hospital_intercepts or model.standard_errors != "model"):
        raise WardfedError(
            "hospital intercepts and clustered errors need the default training: take algorithm, "
            "step_size, penalty, local_steps, batch_size, skip_probability and absent out of "
            "[training]"
        )
    if family.compares_rows and training.batch_size:
        raise WardfedError(
            f"a {model.kind} model compares each patient with all at risk: remove batch_size"
        )
