"""A hospital's table as a cohort: read and checked, before anything is shared."""

from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil

import numpy as np

from wardfed_client.algorithms.blocks import Blocks, pack, unpack
from wardfed_client.checks.columns import Columns
from wardfed_client.contract import Census, Keys, Site
from wardfed_client.data import repeats
from wardfed_client.data.row_keys import held_out, row_keys
from wardfed_client.data.tables.rows import Mask, Rows, columns_of, no_rows, read_rows
from wardfed_client.models.regression import safeguards, set_up
from wardfed_client.models.regression.design import Design
from wardfed_client.models.regression.families import family_of
from wardfed_client.models.regression.families.family import Family
from wardfed_client.models.regression.program import TableProblem
from wardfed_client.models.regression.terms import Term, terms_of
from wardfed_client.settings.sections import Data
from wardfed_client.settings.study import Study
from wardfed_common.crypto.fixed_point import Vector
from wardfed_common.errors import WardfedError

MOST_CELLS = 1_000_000_000  # of the design matrix, which is held in memory at 8 bytes each


@dataclass(frozen=True)
class TableCohort:
    site: Site
    data: Data
    rows: Rows
    row_keys: Keys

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
        smaller_part = min(self.data.holdout, 1 - self.data.holdout) or 1
        return ceil(max(safeguards.hiding_rows(self.terms), 2 * self.width) / smaller_part)

    @cached_property
    def held(self) -> Mask:
        seed = self.site.study.training.seed
        keys = (
            repeats.by_least_row(self.row_keys, self.patients)
            if self.data.holdout
            else self.row_keys
        )
        return held_out(keys, self.data.holdout, seed, self.site.name)

    @property
    def patients(self) -> Keys:
        return self.row_keys if self.rows.patients is None else self.rows.patients

    @cached_property
    def columns(self) -> Columns:
        return columns_of(self.rows, self.data, self.row_keys).sample(self.patients)

    def only(self, keep: Mask) -> "TableCohort":
        return replace(self, rows=self.rows.only(keep), row_keys=self.row_keys[keep])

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

    def problem(self, census: Census) -> TableProblem:
        study, data, rows = self.site.study, self.data, self.rows
        like = set_up.summarise(no_rows(data), np.zeros(0, dtype=bool), data, study.model)
        first, latest = unpack(census.first, like), unpack(census.latest, like)
        safeguards.check_counts(latest, data, study.model)
        safeguards.check_holdout(first, latest, self.terms, data, study.model)
        scaling = set_up.scaling(first, self.terms, data, study.model)
        plan = Design(study, data, self.terms, scaling, first, latest, census.hospitals)
        held = safeguards.without_rare_levels(self.held, rows, first, data, study.model)
        order = plan.family.order(rows.columns)
        return TableProblem(plan, self.site.name, census, rows.at(order), held[order])


def read_table_cohort(site: Site) -> TableCohort:
    data, model = site.study.data, site.study.model
    if data is None:
        raise WardfedError(f"a {model.kind} model needs a [data] section")
    family = family_of(data, model)
    _check_training(site.study, family)
    rows, private = no_rows(data), site.study.privacy is not None
    if site.data:
        rows = read_rows(
            site.data,
            data,
            site.columns,
            counts=family.label_is_count,
            training=True,
            private=private,
        )
    if len(rows) * len(terms_of(data, model)) > MOST_CELLS:
        raise WardfedError(f"{site.data}: rows times terms is over the limit of {MOST_CELLS:,}")
    return TableCohort(site, data, rows, row_keys(rows))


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
