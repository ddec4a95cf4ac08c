"""A plan: analyses side by side, on one reading of a hospital's table.

set-up  →  rows are settled  →  analyses, checks and the flow of patients  →  one report
"""

from collections.abc import Generator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from typing import Any, Self

import numpy as np

from wardfed_client.checks import compare
from wardfed_client.checks.columns import Columns, columns_of
from wardfed_client.contract import Census, Site
from wardfed_client.data.tables.own_names import read_own_names
from wardfed_client.data.tables.rows import Mask
from wardfed_client.models.analysis import Cases, Findings
from wardfed_client.models.imputation.analysis import Imputed
from wardfed_client.models.plan import flow, rival_folds
from wardfed_client.models.plan.analyses import MODEL, Planned, analyses_of
from wardfed_client.models.plan.report import Ending, write_results
from wardfed_client.models.regression.analysis import compared
from wardfed_client.models.regression.families import FAMILIES
from wardfed_client.models.regression.specification import WEIGHT
from wardfed_client.models.table import TableCohort
from wardfed_client.privacy.differences import settling
from wardfed_client.privacy.differences.offer import Column, Offer
from wardfed_client.privacy.differences.released import DERIVED, Released
from wardfed_client.privacy.subsets import Subset, groups_of
from wardfed_client.program import Program, Result, Rounds, Shared, Sum, or_cause
from wardfed_client.settings.codes import codes_of
from wardfed_client.settings.spelling import exact_code, folded
from wardfed_common.crypto.fixed_point import WIDE_LIMIT, Vector
from wardfed_common.errors import StudyError, WardfedError

_TOO_FEW = "there are too few rows to hide a patient, in all or outside one hospital"


@dataclass(frozen=True)
class Plan(TableCohort):
    released: Released = field(default_factory=Released)
    no_folds: Mapping[str, str] = field(default_factory=dict)
    """The analyses that must go without, each with the cause."""

    def remembering(self, released: Released) -> Self:
        return replace(self, released=released)

    @cached_property
    def analyses(self) -> Mapping[str, Planned]:
        return analyses_of(self.site, self.released.tag)

    @property
    def width(self) -> int:
        return sum(each.analysis.width for each in self.analyses.values())

    @property
    def smallest_change(self) -> int:
        """Each of its subsets must change by enough."""
        subsets = [each for each in self._offer.subsets if each.rows.any()]
        return max((each.least * len(self.keys) // each.rows.sum() for each in subsets), default=1)

    def fewest_summed(self, patients: int) -> int:
        """Of the largest subset. Settling sees to the others."""
        return int(self._offer.sizes.max())

    def has_lone_patient(self, among: Mask) -> bool:
        """A smallest count of 1 accepts a level with one patient."""
        groups = (each for each in self._offer.groups if [*each.values] != [self.data.label])
        members = (self.patients[among & each.rows(self.rows.columns)] for each in groups)
        is_lone = (len(each) and each.min() == each.max() for each in members)
        return self.data.smallest_count > 1 and any(is_lone)

    def statistics(self) -> Vector:
        """Values are summed only later. Any that are too large are named now, as by `check`."""
        needed = {column for each in self.analyses.values() for column in each.analysis.needs}
        for column in filter(needed.__contains__, self.data.amounts):
            if np.nansum(np.square(self.rows.columns[column])) >= WIDE_LIMIT:
                raise WardfedError(
                    f"the values of {column!r} are too large to be summed: their squares must "
                    f"add up to less than {WIDE_LIMIT:.0e}. Agree on a larger unit for it"
                )
        return settling.statistics(self._offer)

    def program(self, census: Census) -> Program[Result]:
        causes = yield from rival_folds.refused(self._subsets, self.patients, self.data)
        if not causes:
            return (yield from self._analysed(census))
        plan = replace(self, no_folds=causes)
        return (yield from plan._analysed(replace(census, latest=(yield Sum(plan.statistics)))))

    def _analysed(self, census: Census) -> Program[Result]:
        study = self.site.study
        settled = yield from settling.settled(self._offer, census, self.data.smallest_count > 1)
        used = {name: complete & ~settled.aside for name, (_, complete) in self._rows.items()}
        firsts = np.cumsum([0, *map(len, self._subsets.values())])

        def too_few(name: str) -> Mask:
            return settled.too_few[firsts[[*used].index(name)] :]

        def cases_of(name: str) -> Cases:
            if too_few(name)[0]:
                raise StudyError(_TOO_FEW)
            other = None if study.imputes else self.analyses[name].analysis.rests_on
            source = cases_of(other) if other else None
            cases = replace(self._cases(used[name]), no_folds=self.no_folds.get(name, ""))
            return replace(cases, source=source, released=self.released)

        def analysed(name: str) -> Program[Findings]:
            analysis = self.analyses[name].analysis.given(too_few(name))
            return (yield from analysis.program(cases_of(name), census))

        programs: Any = {
            name: each if name == MODEL and not study.analysis else or_cause(each)
            for name, each in zip(used, map(analysed, used), strict=True)
        }
        # What servers know of a hospital's rows holds for a model on all of them, and no other.
        if not study.takes_whole_rows or not settled.is_whole:
            programs = _awaiting_everyone(programs)
        all_ = yield {
            "checks": self._checked(census, ~settled.aside),
            "sets": settled.remembering,
            "flow": flow.counted(Cases(self.rows, self.keys), self.data, self._rows, settled.aside),
            "analyses": programs,
        }
        failures = {name: each for name, each in all_["analyses"].items() if isinstance(each, str)}
        found = {name: each for name, each in all_["analyses"].items() if name not in failures}
        if not found:
            raise StudyError("; ".join(f"{name}: {cause}" for name, cause in failures.items()))
        tested = yield from compared(found, study.analysis)
        ending = Ending(self.site, self.analyses, tested, failures, all_["flow"], self.rows, used)
        return Result(ending.metrics, partial(write_results, ending))

    def _checked(self, census: Census, among: Mask) -> Program[None]:
        """Each hospital compares its rows with the rest's."""
        name, hospitals = self.site.name, len(census.hospitals)

        @cache
        def own() -> Columns:
            columns = columns_of(self.rows.only(among), self.data, self.keys[among])
            unfilled = {**columns.unfilled} | dict.fromkeys(self._excused, 0.0)
            columns = replace(columns, label=self._outcome, unfilled=unfilled)
            return columns.sample(self.patients[among])

        def verdict() -> Vector:
            """In a sum's place, as only then are these the rows that the total was made with."""
            compare.check(own(), total, name, hospitals, self.data.differs)
            return np.zeros(0)

        total = yield Sum(lambda: compare.sums(own(), hospitals), is_brief=True)
        yield Sum(verdict)

    @property
    def _excused(self) -> list[str]:
        """The columns that a hospital may lack altogether, as they are imputed."""
        each = (each.analysis for each in self.analyses.values())
        return [source for a in each if isinstance(a, Imputed) for source in a.scope.sources]

    @property
    def _outcome(self) -> str:
        """The commonest, which is checked the most closely."""
        formulas = (each.parsed(self.data) for each in self.site.study.analysis if each.formula)
        outcomes = [source for each in formulas for source in self.data.sources(each.outcome)]
        return max(outcomes, key=outcomes.count, default=self.data.label)

    @cached_property
    def _rows(self) -> Mapping[str, tuple[Mask, Mask]]:
        """Of each analysis: those that it is about, and those of them that it can use."""
        found, columns = {}, self.rows.columns
        for name, each in self.analyses.items():
            kept = columns[each.kept] if each.kept else np.ones(len(self.keys))
            found[name] = kept != 0, (kept == 1) & each.analysis.usable(columns)
        return found

    def _cases(self, among: Mask) -> Cases:
        return Cases(self.rows, self.keys).only(among)

    @cached_property
    def _subsets(self) -> Mapping[str, list[Subset]]:
        def over_all(subset: Subset, complete: Mask) -> Subset:
            rows = complete.copy()
            rows[complete] = subset.rows
            sources = (source for column in subset.columns for source in self.data.sources(column))
            return replace(subset, columns=(*{*subset.columns, *sources},), rows=rows)

        found = {
            name: [
                over_all(subset, complete)
                for subset in self.analyses[name].analysis.subsets(self._cases(complete))
            ]
            for name, (_, complete) in self._rows.items()
        }
        return found | {name: rival_folds.without_lots(found[name]) for name in self.no_folds}

    @cached_property
    def _offer(self) -> Offer:
        data, subsets = self.data, [each for some in self._subsets.values() for each in some]
        own = read_own_names(self.site.columns, data).names

        weights = [e.weights for e in self.site.study.analysis if isinstance(e.weights, str)]

        def column(name: str) -> Column:
            if name in weights[:1]:  # two studies' can be subtracted, whatever their names
                return Column(WEIGHT)
            codes = codes_of(data.levels.get(name) or data.levels_of(name))
            levels = [" ".join(sorted(map(exact_code, each))) for each in codes]
            return Column(DERIVED * (name in data.derive) + folded(own.get(name, name)), levels)

        columns = {name: column(name) for name in sorted({c for s in subsets for c in s.columns})}
        cells = (cell for each in self.analyses.values() for cell in each.analysis.cells)
        summed = sorted({c for each in subsets if not each.is_count for c in each.columns})
        groups = [*groups_of({name: len(columns[name].levels) for name in summed}, cells)]
        study, hospital, values = self.site.study.name, self.site.name, self.rows.columns
        keys, patients = self.keys, self.patients
        return Offer(
            study, hospital, columns, values, keys, patients, subsets, groups, self.released
        )


def _awaiting_everyone(part: Any) -> Any:
    """The same step or program, in whose rounds no absent hospital's last candidate is held."""
    if isinstance(part, Mapping):
        return {name: _awaiting_everyone(each) for name, each in part.items()}
    if isinstance(part, Generator):
        return _passed_on(part)
    if isinstance(part, Shared):
        return replace(part, make=lambda: _passed_on(part.make()))
    return replace(part, needs_all=True) if isinstance(part, Rounds) else part


def _passed_on(program: Program[Any]) -> Program[Any]:
    try:
        step = next(program)
        while True:
            try:
                reply = yield _awaiting_everyone(step)
            except StudyError as error:
                step = program.throw(error)
            else:
                step = program.send(reply)
    except StopIteration as end:
        return end.value


def read_plan(site: Site) -> Plan:
    analyses_of(site, Released().tag)  # faults of the study are named before those of the rows
    family = FAMILIES.get(site.study.model.kind)
    return Plan.read(site, bool(family and family.label_is_count))
