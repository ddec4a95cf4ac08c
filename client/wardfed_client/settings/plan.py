"""Checks a plan of analyses as a whole, and lists every column that it computes."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from math import prod

from pydantic import Field

from wardfed_client.settings.analyses import Analysis
from wardfed_client.settings.data import MOST_DERIVED, Data, Use
from wardfed_client.settings.expressions import column_of
from wardfed_client.settings.formula import Formula, Variable
from wardfed_client.settings.formula_reading import HOSPITAL, RANDOM
from wardfed_client.settings.kinds import FLEXIBLE, OF_COUNTS, check_ordered
from wardfed_client.settings.model import MOST_COEFFICIENTS
from wardfed_client.settings.spelling import check_once, folded_code
from wardfed_client.settings.syntax import Refusal, located, parse
from wardfed_client.settings.validation import check_validation
from wardfed_client.settings.values import unknown_column
from wardfed_client.settings.weights import weighted_use
from wardfed_common.study import Training

MOST_ANALYSES = 200
MOST_LEVELS, MOST_CROSSED = 1000, 10_000  # each has its own sums, and is checked for a lone patient

_TRAINING = {"rounds", "tolerance", "seed"}


class PlanData(Data):
    """`[data]`, with a derived column for each expression in the plan."""

    planned: tuple[Use, ...] = Field((), exclude=True)
    others: tuple[str, ...] = ()

    @property
    def unread(self) -> tuple[str, ...]:
        return self.others

    @cached_property
    def uses(self) -> tuple[Use, ...]:
        return self.planned


def with_columns(analysis: Analysis, data: Data) -> Analysis:
    """Unless it says otherwise, a description has every column but its groups, and no date."""
    if analysis.kind != "describe" or analysis.columns:
        return analysis
    names = (name for name in (*data.features, *data.derive) if data.scope[name].kind != "date")
    columns = [name for name in names if data.sources(name)]
    others = [name for name in columns if name != analysis.by]
    return analysis.model_copy(update={"columns": (*(others or columns),)})


def check_training(training: Training) -> None:
    if given := training.model_dump(exclude_defaults=True, exclude=_TRAINING):
        raise ValueError(
            f"training.{min(given)} does not go with [[analysis]], whose models are fitted by "
            "Newton's method with every row alike. Leave it out, or write the study with [model]"
        )


def check_count(analyses: Sequence[Analysis]) -> None:
    if len(analyses) > MOST_ANALYSES:
        raise ValueError(f"the plan has {len(analyses)} analyses; the limit is {MOST_ANALYSES}")


def plan_data(data: Data, analyses: Sequence[Analysis]) -> PlanData:
    """Raises ValueError, naming the analysis and its setting."""
    check_once((each.name.lower() for each in analyses), "two analyses are called {!r}")
    derive, formulas = dict(data.derive), {}
    for each in analyses:
        with _within(each):
            if each.formula:
                formulas[each.name] = each.parsed(data)
                derive |= {text: text for text in formulas[each.name].computed}
            if each.kept:
                _check_keep(each, data)
                derive[each.kept] = each.condition
    if len(derive) > MOST_DERIVED:
        raise ValueError(f"the plan computes {len(derive)} columns; the limit is {MOST_DERIVED}")
    uses = []
    table = PlanData.model_construct(**{name: getattr(data, name) for name in Data.model_fields})
    table = table.model_copy(update={"derive": derive})
    for each in analyses:
        with _within(each):
            uses.append(
                weighted_use(
                    _use(each, formulas.get(each.name), table), each, analyses, formulas, table
                )
            )
            _check_levels(each, uses[-1], table)
            if each.validation:
                check_validation(each, formulas[each.name], table, analyses)
            if each.compare:
                _check_nested(each, {other.name: other for other in analyses}, formulas)
    return table.model_copy(update={"planned": (*uses,), "measured": _measured(table, uses)})


def _measured(table: Data, uses: Sequence[Use]) -> dict[str, tuple[float, ...]]:
    """Some follow-up ends on its first day, and some weights are 0: there it is no placeholder."""
    measured = dict(table.measured)
    times = table.behind(name for use in uses for name in (use.time, use.start, use.weight) if name)
    for name in filter(times.__contains__, table.numeric):
        if "0" not in map(folded_code, table.missing_codes.get(name, ())):
            measured[name] = (*measured.get(name, ()), 0.0)
    return measured


@contextmanager
def _within(analysis: Analysis) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"analysis {analysis.name!r}: {error}") from None


def _check_keep(analysis: Analysis, data: Data) -> None:
    if analysis.kept in data.scope:
        raise ValueError(f"keep needs the name {analysis.kept!r}: rename that column")
    with located("keep", analysis.condition):
        if (value := column_of(parse(analysis.condition), data.scope)).kind != "logical":
            raise Refusal(0, f"{value.described}, and a comparison such as x == 1 is needed")


def _use(analysis: Analysis, formula: Formula | None, table: Data) -> Use:
    by = () if analysis.by is None else (analysis.by,)
    named = {"columns": analysis.columns, "by": by, "subgroups": analysis.subgroups}
    for setting, columns in named.items():
        for column in columns:
            if column not in table.scope:
                problem = "no figure is shown by hospital"
                problem = problem if column == HOSPITAL else unknown_column(column, table.scope)
                raise ValueError(f"{setting}: {problem}")
            if table.scope[column].kind == "date":
                raise ValueError(f"{setting}: {column!r} is a date. Derive days from it")
            if setting != "columns" and not table.levels_of(column):
                raise ValueError(
                    f"{setting}: {column!r} has no levels. List it under data.categorical, or "
                    "derive bands of it with cut()"
                )
    if formula is None:
        if not analysis.columns:
            raise ValueError("there is no column to describe")
        return Use((*analysis.columns, *by), analysis.kept)
    if formula.outcome in analysis.subgroups:
        raise ValueError(f"subgroups: {formula.outcome!r} is the outcome")
    if analysis.subgroups and not formula.terms:
        raise ValueError("subgroups: the formula has no term whose effect they could show")
    if analysis.kind == "ordinal":
        check_ordered(table.levels_of(formula.outcome))
    if formula.random_intercepts:
        _check_random(analysis, formula, table)
    if analysis.l1 and not formula.terms:
        raise ValueError("l1: the formula has no term to penalise")
    _check_size(analysis, formula, table)
    count = formula.outcome if analysis.kind in OF_COUNTS else None
    columns = (*formula.columns, *analysis.subgroups)
    return Use(columns, analysis.kept, count, formula.time, formula.start)


def _check_levels(analysis: Analysis, use: Use, table: Data) -> None:
    levels = {column: len(table.levels_of(column)) for column in use.columns}
    for column, count in levels.items():
        if count > MOST_LEVELS:
            raise ValueError(f"{column!r} has {count} levels; the limit is {MOST_LEVELS}")
        for by in filter(None, (analysis.by, *analysis.subgroups)):
            if by != column and count * levels[by] > MOST_CROSSED:
                raise ValueError(
                    f"{column!r} by {by!r} makes {count * levels[by]} groups; the limit is "
                    f"{MOST_CROSSED}. Join some levels"
                )


def _check_random(analysis: Analysis, formula: Formula, table: Data) -> None:
    if analysis.standard_errors not in (None, "model"):
        raise ValueError(
            f"{RANDOM} already allows for hospitals in the model's own errors: leave out "
            "standard_errors, or leave out the random intercept"
        )
    if analysis.l1 or analysis.l2:
        raise ValueError(f"l1 and l2 do not go with {RANDOM}: a penalty would distort its variance")
    if analysis.kind == "logistic" and len(table.levels_of(formula.outcome)) > 2:
        raise ValueError(
            f'{RANDOM} needs an outcome with two levels, or else ordered ones and kind = "ordinal"'
        )


def _check_size(analysis: Analysis, formula: Formula, table: Data) -> None:
    def width(variable: Variable) -> int:
        knots = len(variable.knots) if isinstance(variable.knots, tuple) else variable.knots
        return (knots or len(table.levels_of(variable.column)) or 2) - 1

    outputs = width(Variable(formula.outcome)) if analysis.kind == "logistic" else 1
    count = outputs * (1 + sum(prod(map(width, term)) for term in formula.terms))
    if count > MOST_COEFFICIENTS:
        raise ValueError(f"it has {count} coefficients; the limit is {MOST_COEFFICIENTS}")


def _check_nested(
    analysis: Analysis, analyses: Mapping[str, Analysis], formulas: Mapping[str, Formula]
) -> None:
    other = analyses.get(str(analysis.compare))
    if other is None or other is analysis:
        raise ValueError(f"compare: there is no other analysis {analysis.compare!r}")
    if other.kind != analysis.kind:
        raise ValueError(f"compare: {other.name!r} is not {analysis.kind} too")
    larger, smaller = formulas[analysis.name], formulas[other.name]
    if (
        len({(f.outcome, f.time, f.start, f.offset, *sorted(f.strata)) for f in (larger, smaller)})
        > 1
    ):
        raise ValueError(f"compare: {other.name!r} needs the same outcome, offset and strata")
    keeps = {each.condition and str(parse(each.condition)) for each in (analysis, other)}
    # The smaller model may need is.na to have the same patients. Only the totals can tell.
    if len(keeps) > 1 and "is.na" not in other.condition:
        raise ValueError(f"compare: {other.name!r} needs the same keep, to have the same patients")
    if analysis.weights != other.weights:
        raise ValueError(f"compare: {other.name!r} needs the same weights")
    if analysis.l2 or other.l2 or other.l1:
        raise ValueError("compare: a likelihood-ratio test does not hold with l2 or l1")
    ours, theirs = (
        {*f.spanned, *[HOSPITAL] * f.hospital_intercepts, *[RANDOM] * f.random_intercepts}
        for f in (larger, smaller)
    )
    if RANDOM in ours - theirs and ours - {RANDOM} != theirs:
        raise ValueError(
            f"compare: {other.name!r} must have {RANDOM} too, or else differ in nothing but that"
        )
    # A Weibull baseline is nested in any spline.
    for terms, each in ((ours, analysis), (theirs, other)):
        terms |= {f"baseline {each.knots or each.df}"} - {"baseline 1"}
    if not theirs < ours:
        raise ValueError(
            f"compare: {other.name!r} must be the smaller model, with only some of this one's terms"
            + ", and with the same baseline or df = 1" * (analysis.kind == FLEXIBLE)
        )
