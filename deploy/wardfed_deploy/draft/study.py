"""Drafts a study file from one hospital's table, for a person to check and share."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from shlex import quote

import numpy as np

from wardfed_client.data.tables.files import Table, read_table
from wardfed_client.data.tables.headers import spelling_in
from wardfed_client.data.tables.own_names import OwnNames
from wardfed_client.data.tables.patients import patient_place
from wardfed_client.settings.kinds import FLEXIBLE, OF_COUNTS, TABLE_KINDS
from wardfed_client.settings.spelling import exact_code, folded_code
from wardfed_common.config import read_settings
from wardfed_common.errors import WardfedError
from wardfed_common.logs import log
from wardfed_common.names import quoted
from wardfed_deploy.draft.analyses import stand_in
from wardfed_deploy.draft.as_toml import text_of
from wardfed_deploy.draft.columns import MOST_LEVELS, Column, read_column
from wardfed_deploy.draft.dates import with_dates
from wardfed_deploy.draft.draft import Draft, Groups
from wardfed_deploy.draft.features import (
    SMALLEST_COUNT,
    Features,
    rare_levels,
    redundant,
    usable_features,
)
from wardfed_deploy.draft.misleading_columns import doubt
from wardfed_deploy.draft.questions import open_questions


def draft_study(
    data: Path,
    label: str,
    kind: str | None = None,
    time: str | None = None,
    columns: Path | None = None,
    *,
    event: Sequence[str] = (),
    unknown: Sequence[str] = (),
    features: Sequence[str] = (),
    without: Sequence[str] = (),
    plan: bool = False,
    by: str | None = None,
) -> str:
    """The text of a study file. It holds column names, levels and placeholders, and no other value.

    A `plan` has several analyses, and `by` is its exposure.
    What needs a second look is also logged. Only the log names a cell or a rare word.
    """
    if by and not plan:
        raise WardfedError("--by goes with --plan")
    own = read_settings(columns, OwnNames) if columns else OwnNames()
    table = read_table(data, None, own.columns, label=label, own=own, patient=patient_place)
    if not len(table.rows):
        raise WardfedError(f"{table.path} has a header and no rows")
    outcome = read_column(table, _spelt(label, table), MOST_LEVELS, unknown)
    follow_up = read_column(table, _spelt(time, table), 0) if time else None
    if follow_up and follow_up.name == outcome.name:
        raise WardfedError("--time and --label must name different columns")
    labelled = {exact_code(text): code for code, text in table.labels[outcome.name].items()}
    unknown = [labelled.get(exact_code(code), code) for code in unknown]
    if absent := [code for code in unknown if exact_code(code) not in outcome.missing_codes]:
        log.warning("--unknown: no row of %r has %s", outcome.name, quoted(absent))
    groups = _groups(outcome, event) if event else {}
    if groups:
        is_event = np.isin(outcome.values, _places(outcome, event))
        values = np.where(np.isnan(outcome.values), np.nan, is_event)
        outcome = replace(outcome, values=values, levels=(*groups,), is_number=False, labels={})
    advice = _advice(outcome, kind)
    kind = _kind(outcome, kind, follow_up, bool(groups))
    if kind in ("linear", *OF_COUNTS):
        outcome = read_column(table, outcome.name, 0, unknown)
    elif not groups and len(outcome.levels) == 2:
        _check_event(outcome, kind)
    outcomes, by = [outcome, *filter(None, [follow_up])], by and _spelt(by, table)
    named = [_spelt(name, table) for name in features]
    unwanted = {*(column.name for column in outcomes), *(_spelt(name, table) for name in without)}
    names = [name for name in dict.fromkeys(named or table.cells.columns) if name not in unwanted]
    found = [read_column(table, name) for name in names if name != by]
    found = with_dates(table, found) if plan else found
    dates = [column for column in found if column.is_date]
    found = [*_exposure(table, by, unwanted), *(column for column in found if not column.is_date)]
    chosen, left_out = _features(table, outcome, follow_up, found, {*named, by})
    if by in left_out:
        raise WardfedError(f"--by: {by!r} {left_out[str(by)]}")
    questions = [*open_questions(table, outcomes, chosen)]
    about_outcome = kind, outcome, groups, unknown, advice, follow_up
    draft = Draft(*about_outcome, chosen, left_out, own.columns, questions, dates, plan, by)
    _log_review(draft)
    return text_of(draft)


def _spelt(name: str, table: Table) -> str:
    if column := spelling_in(table.cells.columns, name):
        return column
    raise WardfedError(
        f"{table.path} has no column {name!r}, only {quoted(table.cells.columns)}. For a file with "
        "no header, list its columns in a columns file (--columns)"
    )


def _places(outcome: Column, codes: Sequence[str]) -> list[int]:
    """A code is known by its value label too, and without leading zeros that tell nothing apart."""
    places = {
        fold(spelling): place
        for fold, spell in ((folded_code, outcome.named), (folded_code, str), (exact_code, str))
        for place, spelling in enumerate(map(spell, outcome.levels))
    }
    found = [places.get(exact_code(code), places.get(folded_code(code), -1)) for code in codes]
    if absent := [code for code, place in zip(codes, found, strict=True) if place < 0]:
        raise WardfedError(
            f"--event lists {quoted(absent)}, but the known codes of {outcome.name!r} are "
            f"{quoted(outcome.levels)}"
        )
    return found


def _check_event(outcome: Column, kind: str) -> None:
    """Odds are right either way round, but 1 in a column of survival may well mean censored."""
    if kind == "cox" or not outcome.starts_with_reference:
        choices = (f"--event {quote(outcome.named(level))}" for level in outcome.levels)
        raise WardfedError(
            f"say which class of {outcome.name!r} is the event: add {' or '.join(choices)}"
        )


def _groups(outcome: Column, event: Sequence[str]) -> Groups:
    """The reference class and then the event, each named after its codes."""
    if not outcome.levels:
        raise WardfedError(
            f"--event needs a label with 2 to {MOST_LEVELS} codes, which {outcome.name!r} is not"
        )
    events = [outcome.levels[place] for place in sorted({*_places(outcome, event)})]
    others = [level for level in outcome.levels if level not in events]
    if not others:
        raise WardfedError(f"--event leaves no code of {outcome.name!r} for the reference class")
    return {" or ".join(map(outcome.named, codes)): codes for codes in (others, events)}


def _advice(outcome: Column, kind: str | None) -> str:
    """Only the researcher knows whether a few codes are classes, a score or a count."""
    if len(outcome.levels) <= 2 or kind in OF_COUNTS:
        return ""
    if kind == "ordinal":
        return (
            f"{outcome.name!r} is taken to rise in the order {quoted(outcome.levels)}. Check that "
            "order, and run init again with --unknown CODE,CODE for any that mean not known."
        )
    taken = "amounts on a scale" if kind == "linear" else "a class each"
    score = " For a score or a count, add --kind ordinal, linear or poisson."
    return (
        f"{outcome.name!r} holds the codes {quoted(outcome.levels)}, taken here as {taken}. To set "
        "some against the rest, run init again with --event CODE,CODE, and with --unknown "
        f"CODE,CODE for any that mean not known.{score * (outcome.is_number and not kind)}"
    )


def _kind(outcome: Column, kind: str | None, follow_up: Column | None, is_grouped: bool) -> str:
    kind = kind or ("cox" if follow_up else "logistic" if outcome.levels else "linear")
    if kind not in TABLE_KINDS:
        raise WardfedError(f"--kind must be one of {', '.join(TABLE_KINDS)}, not {kind!r}")
    if kind == FLEXIBLE:
        raise WardfedError(f'draft it with --kind cox, and then write kind = "{kind}" in the study')
    if follow_up and not follow_up.is_number:
        raise WardfedError(follow_up.fault or f"--time: {follow_up.name!r} does not hold numbers")
    if (kind == "cox") != (follow_up is not None):
        raise WardfedError("a cox model, and no other, needs --time: a column of follow-up times")
    if is_grouped and kind not in ("logistic", "cox"):
        raise WardfedError(f"--event goes with a logistic or cox model, not a {kind} one")
    needs, has = {
        "logistic": (f"2 to {MOST_LEVELS} classes", len(outcome.levels) >= 2),
        "ordinal": (f"3 to {MOST_LEVELS} levels", len(outcome.levels) >= 3),
        "cox": ("two classes, censored and the event", len(outcome.levels) == 2),
    }.get(kind, ("numbers", outcome.is_number))
    if not has:
        holds = f"holds {quoted(outcome.levels)}" if outcome.levels else "does not"
        remedy = ". Name the event's codes with --event" * (len(outcome.levels) > 2)
        remedy += f". {outcome.fault}" * bool(outcome.fault and not outcome.levels)
        raise WardfedError(
            f"the label of a {kind} model must hold {needs}: {outcome.name!r} {holds}{remedy}"
        )
    return kind


def _exposure(table: Table, by: str | None, unwanted: Collection[str]) -> list[Column]:
    if not by:
        return []
    if by in unwanted:
        raise WardfedError(f"--by names the exposure, so {by!r} cannot be the outcome or left out")
    if not (column := read_column(table, by, MOST_LEVELS)).levels:
        raise WardfedError(
            f"--by needs a column with 2 to {MOST_LEVELS} levels, which {by!r} is not"
        )
    return [column]


def _features(
    table: Table,
    outcome: Column,
    follow_up: Column | None,
    found: Sequence[Column],
    trusted: Collection[str | None],
) -> tuple[Features, dict[str, str]]:
    """The features, and why each other column is none."""
    outcomes = [outcome, *filter(None, [follow_up])]
    reasons = {
        c.name: c.unfit or ("" if c.name in trusted else doubt(c, outcome, follow_up))
        for c in found
    }
    chosen = usable_features([column for column in found if not reasons[column.name]], outcomes)
    if extra := redundant(chosen, trusted):
        reasons |= dict.fromkeys(extra, "follows from other columns, in whole or in part")
        chosen = usable_features([c for c in chosen.columns if c.name not in extra], outcomes)
    for column in chosen.columns:
        del reasons[column.name]
    left_out = {name: why or "varies in too few complete rows" for name, why in reasons.items()}
    for column in found:
        if column.fault and column.name in left_out:
            log.warning("%s", column.fault)
    if not chosen.columns:
        whys = "".join(f"; {name!r} {why}" for name, why in [*left_out.items()][:10])
        raise WardfedError(f"{table.path} has no column to predict {outcome.name!r} from{whys}")
    return chosen, left_out


def _log_review(draft: Draft) -> None:
    outcome, chosen = draft.outcome, draft.features
    if draft.advice:
        log.warning("%s", draft.advice)
    elif outcome.levels:
        reference, event = map(outcome.named, outcome.levels)
        ratio = "hazard" if draft.kind == "cox" else "odds"
        log.info(
            "the draft models the %s of %s=%s against %s", ratio, outcome.name, event, reference
        )
    for name, reason in draft.left_out.items():
        log.info("left out: %r %s", name, reason)
    for question in filter(None, [*draft.questions, stand_in(draft)]):
        log.warning("%s", question.replace("\n", " "))
    for column in (outcome, *chosen.columns):
        if rare := rare_levels(column, chosen.rows):
            log.warning(
                "fewer than %d complete rows have %r = %s. Unless other hospitals have more, "
                "group them with another level. Read the draft before you share it",
                *(SMALLEST_COUNT, column.name, quoted(rare)),
            )
