"""Drafts a study file from one hospital's table, for a person to check and share."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from textwrap import wrap

import numpy as np
import tomli_w

from wardfed_client.tables.files import Table, read_table
from wardfed_client.tables.own_names import OwnNames
from wardfed_common.config import read_settings
from wardfed_common.errors import WardfedError
from wardfed_common.study_model import TABLE_KINDS, folded, folded_code
from wardfed_deploy.draft_columns import LIKELY_MISSING, MOST_LEVELS, Column, read_column
from wardfed_deploy.draft_doubts import doubt
from wardfed_deploy.draft_features import SMALLEST_COUNT, Features, common_places, usable_features

log = logging.getLogger("wardfed")

Groups = Mapping[str, Sequence[str]]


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
) -> str:
    """The text of a study file. It holds column names and levels, and no other value.

    What needs a second look is also logged. Only the log names a feature's rare levels.
    """
    own = read_settings(columns, OwnNames) if columns else OwnNames()
    table = read_table(data, None, own.columns, own.sheet)
    if not len(table.rows):
        raise WardfedError(f"{table.path} has a header and no rows")
    outcome = read_column(table, _spelt(label, table), own.decimal, MOST_LEVELS, unknown)
    follow_up = read_column(table, _spelt(time, table), own.decimal, 0) if time else None
    if follow_up and follow_up.name == outcome.name:
        raise WardfedError("--time and --label must name different columns")
    if absent := [code for code in unknown if folded_code(code) not in outcome.missing_codes]:
        log.warning("--unknown: no row of %r has %s", outcome.name, _some(absent))
    groups = _groups(outcome, event) if event else {}
    if groups:
        is_event = np.isin(outcome.values, _places(outcome, event))
        values = np.where(np.isnan(outcome.values), np.nan, is_event)
        outcome = replace(outcome, values=values, levels=tuple(groups), is_number=False)
    advice = _advice(outcome, kind)
    kind = _kind(outcome, kind, follow_up, bool(groups))
    if kind in ("linear", "poisson"):
        outcome = read_column(table, outcome.name, own.decimal, 0, unknown)
    chosen, left_out = _features(table, own, outcome, follow_up, features, without)
    _log_review(outcome, kind, advice, chosen, left_out)

    used = [outcome, *filter(None, [follow_up]), *chosen.columns]
    lines = [
        "# A draft from one table. Check it before the hospitals agree on it: take out any column",
        "# that is known only after the outcome, and add the levels that other hospitals have.",
        f"name = {_text(_study_name(outcome.name))}",
        "",
        "[data]",
        *(f"# {line}" for line in wrap(advice, 96)),
        f"label = {_text(outcome.name)}",
    ]
    if outcome.levels:
        first = "censored" if kind == "cox" else "the reference"
        lines.append(f"classes = {_table(groups) or _list(outcome.levels)}  # {first} first")
    if follow_up:
        lines.append(f"time = {_text(follow_up.name)}")
    lines.append(f"numeric = {_list([c.name for c in chosen.columns if not c.levels])}")
    if own.columns:
        lines.append(f"columns = {_list(own.columns)}")
    lines += [*_missing_lines(used, unknown), *_keep_lines(chosen)]
    lines.append("# holdout = 0.2  # measures performance on rows that a second fit did not see")
    lines += [f"# Left out: {_text(name)} {reason}." for name, reason in left_out.items()]
    if chosen.levels:
        lines += ["", "[data.categorical]  # the first level is the reference"]
        lines += [f"{_text(name)} = {_list(levels)}" for name, levels in chosen.levels.items()]
    return "\n".join([*lines, "", "[model]", f'kind = "{kind}"', ""])


def _spelt(name: str, table: Table) -> str:
    for column in table.cells.columns:
        if folded(column) == folded(name):
            return column
    raise WardfedError(
        f"{table.path} has no column {name!r}, only {_some(table.cells.columns)}. For a file with "
        "no header, list its columns in a columns file (--columns)"
    )


def _places(outcome: Column, codes: Sequence[str]) -> list[int]:
    places = {folded_code(level): place for place, level in enumerate(outcome.levels)}
    if absent := [code for code in codes if folded_code(code) not in places]:
        raise WardfedError(
            f"--event lists {_some(absent)}, but the known codes of {outcome.name!r} are "
            f"{_some(outcome.levels)}"
        )
    return [places[folded_code(code)] for code in codes]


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
    return {" or ".join(codes): codes for codes in (others, events)}


def _advice(outcome: Column, kind: str | None) -> str:
    """Only the researcher knows whether a few codes are classes, a score or a count."""
    if len(outcome.levels) <= 2 or kind == "poisson":
        return ""
    taken = "amounts on a scale" if kind == "linear" else "a class each"
    score = " For a score or a count, add --kind linear or --kind poisson."
    return (
        f"{outcome.name!r} holds the codes {_some(outcome.levels)}, taken here as {taken}. To set "
        "some against the rest, run init again with --event CODE,CODE, and with --unknown "
        f"CODE,CODE for any that mean not known.{score * (outcome.is_number and not kind)}"
    )


def _kind(outcome: Column, kind: str | None, follow_up: Column | None, is_grouped: bool) -> str:
    kind = kind or ("cox" if follow_up else "logistic" if outcome.levels else "linear")
    if kind not in TABLE_KINDS:
        raise WardfedError(f"--kind must be one of {', '.join(TABLE_KINDS)}, not {kind!r}")
    if (kind == "cox") != (follow_up is not None and follow_up.is_number):
        raise WardfedError("a cox model, and no other, needs --time: a column of follow-up times")
    if is_grouped and kind not in ("logistic", "cox"):
        raise WardfedError(f"--event goes with a logistic or cox model, not a {kind} one")
    needs, has = {
        "logistic": (f"2 to {MOST_LEVELS} classes", len(outcome.levels) >= 2),
        "cox": ("two classes, censored and the event", len(outcome.levels) == 2),
    }.get(kind, ("numbers", outcome.is_number))
    if not has:
        holds = f"holds {_some(outcome.levels)}" if outcome.levels else "does not"
        remedy = ". Name the event's codes with --event" * (len(outcome.levels) > 2)
        raise WardfedError(
            f"the label of a {kind} model must hold {needs}: {outcome.name!r} {holds}{remedy}"
        )
    return kind


def _features(
    table: Table,
    own: OwnNames,
    outcome: Column,
    follow_up: Column | None,
    features: Sequence[str],
    without: Sequence[str],
) -> tuple[Features, dict[str, str]]:
    """The features, and why each other column is none. A column named in `features` is trusted."""
    outcomes = [outcome, *filter(None, [follow_up])]
    unwanted = {*(column.name for column in outcomes), *(_spelt(name, table) for name in without)}
    names = dict.fromkeys(_spelt(name, table) for name in features) or table.cells.columns
    found = [read_column(table, name, own.decimal) for name in names if name not in unwanted]
    reasons = {c.name: c.unfit or ("" if features else doubt(c, outcome, follow_up)) for c in found}
    chosen = usable_features([column for column in found if not reasons[column.name]], outcomes)
    for column in chosen.columns:
        del reasons[column.name]
    left_out = {name: why or "varies in too few complete rows" for name, why in reasons.items()}
    if not chosen.columns:
        whys = "".join(f"; {name!r} {why}" for name, why in [*left_out.items()][:10])
        raise WardfedError(f"{table.path} has no column to predict {outcome.name!r} from{whys}")
    return chosen, left_out


def _log_review(
    outcome: Column, kind: str, advice: str, chosen: Features, left_out: Mapping[str, str]
) -> None:
    if advice:
        log.warning("%s", advice)
    elif outcome.levels:
        reference, event = outcome.levels
        ratio = "hazard" if kind == "cox" else "odds"
        log.info(
            "the draft models the %s of %s=%s against %s", ratio, outcome.name, event, reference
        )
    for name, reason in left_out.items():
        log.info("left out: %r %s", name, reason)
    few = f"fewer than {SMALLEST_COUNT} complete rows have"
    for column in chosen.columns:
        if rare := [level for level in column.levels if level not in chosen.levels[column.name]]:
            log.warning("%s %r = %s: data.keep leaves them out", few, column.name, _some(rare))
    if outcome.levels:
        common = common_places(outcome, chosen.rows)
        if rare := [level for place, level in enumerate(outcome.levels) if place not in common]:
            remedy = "unless other hospitals have more, group the classes with --event"
            log.warning("%s %r = %s: %s", few, outcome.name, _some(rare), remedy)


def _missing_lines(used: Sequence[Column], unknown: Sequence[str]) -> list[str]:
    """`unknown` belongs to the label, which comes first."""
    codes = frozenset[str]().union(*(column.missing_codes for column in used))
    listed = _table({"*": sorted(codes.intersection(LIKELY_MISSING)), used[0].name: unknown})
    policy = (
        'missing = "drop"  # incomplete rows are left out, and counted in the report'
        if codes or unknown
        else 'missing = "refuse"  # "drop" leaves incomplete rows out, and counts them'
    )
    return [f"missing_codes = {listed}", policy] if listed else [policy]


def _keep_lines(chosen: Features) -> list[str]:
    """Lists the common levels, since a rare one may be one patient's value."""
    conditions = [
        f"    {{ column = {_text(column.name)}, one_of = {_list(levels)} }},"
        for column in chosen.columns
        if (levels := chosen.levels.get(column.name, ())) != column.levels
    ]
    if not conditions:
        return []
    return [
        "# Every hospital leaves out its rows with any other level. To use such a level, list or",
        "# group it under [data.categorical], and delete its column's line here.",
        "keep = [",
        *conditions,
        "]",
    ]


def _study_name(label: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", label.lower()).strip("-")[:60] or "study"


def _some(texts: Sequence[str]) -> str:
    return ", ".join(repr(text[:40]) for text in texts[:30])


def _text(text: str) -> str:
    return tomli_w.dumps({"v": text}).removeprefix("v = ").strip()


def _list(texts: Sequence[str]) -> str:
    items = [_text(text) for text in texts]
    if len(line := ", ".join(items)) < 70:
        return f"[{line}]"
    return "[\n" + "".join(f"    {item},\n" for item in items) + "]"


def _table(groups: Groups) -> str:
    """Empty if no group has a code."""
    pairs = [f"{_text(name)} = {_list(codes)}" for name, codes in groups.items() if codes]
    return f"{{ {', '.join(pairs)} }}" if pairs else ""
