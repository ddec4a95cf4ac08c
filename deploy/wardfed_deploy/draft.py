"""Drafts a study file from one hospital's table, for a person to check and share."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tomli_w

from wardfed_client.tables.cells import ALWAYS_MISSING, read_numbers
from wardfed_client.tables.files import Table, read_table
from wardfed_client.tables.own_names import OwnNames
from wardfed_common.config import read_settings
from wardfed_common.errors import WardfedError
from wardfed_common.study_model import TABLE_KINDS, folded, folded_code

MOST_LEVELS = 12
MOST_NUMERIC_CODES = 5  # whole numbers with no more distinct values than this are taken for codes
LIKELY_MISSING = ("?", ".", "-", "--")

_MISSING = {folded_code(code) for code in (*ALWAYS_MISSING, *LIKELY_MISSING)}
_IDENTIFIER = re.compile(r"(?i:(^|[\W_])(id|mrn))$|[a-z]I[Dd]$")
_USUAL_REFERENCES = ("no", "n", "false", "none", "negative", "control", "alive", "censored")


@dataclass(frozen=True)
class _Column:
    name: str
    levels: tuple[str, ...]
    """Empty where there are too many to list."""
    is_number: bool
    unfit: str
    """Why it is no feature, if it is none."""
    missing_codes: frozenset[str]


def draft_study(
    data: Path,
    label: str,
    kind: str | None = None,
    time: str | None = None,
    columns: Path | None = None,
) -> str:
    """The text of a study file. It holds column names and levels, and no other value."""
    own = read_settings(columns, OwnNames) if columns else OwnNames()
    table = read_table(data, None, own.columns, own.sheet)
    if not len(table.rows):
        raise WardfedError(f"{table.path} has a header and no rows")
    found = {folded(name): _column(table, name, own.decimal) for name in table.cells.columns}
    outcome = _take(found, label, table)
    follow_up = _take(found, time, table) if time else None
    kind = _kind(outcome, kind, follow_up)
    features = [column for column in found.values() if not column.unfit]
    if not features:
        raise WardfedError(f"{table.path} has no column to predict {outcome.name!r} from")
    used = [outcome, *filter(None, [follow_up]), *features]
    codes = frozenset[str]().union(*(column.missing_codes for column in used))
    lines = [
        "# A draft from one table. Check it before the hospitals agree on it: take out any column",
        "# that is known only after the outcome, and add the levels that other hospitals have.",
        f"name = {_text(_study_name(outcome.name))}",
        "",
        "[data]",
        f"label = {_text(outcome.name)}",
    ]
    if kind in ("logistic", "cox"):
        first = "censored" if kind == "cox" else "the reference"
        lines.append(f"classes = {_list(outcome.levels)}  # {first} first")
    if follow_up:
        lines.append(f"time = {_text(follow_up.name)}")
    lines.append(f"numeric = {_list([column.name for column in features if not column.levels])}")
    if own.columns:
        lines.append(f"columns = {_list(own.columns)}")
    if unusual := sorted(codes.intersection(LIKELY_MISSING)):
        lines.append(f'missing_codes = {{ "*" = {_list(unusual)} }}')
    lines.append(
        'missing = "drop"  # incomplete rows are left out, and counted in the report'
        if codes
        else 'missing = "refuse"  # "drop" leaves incomplete rows out, and counts them'
    )
    lines.append("# holdout = 0.2  # measures performance on rows that a second fit did not see")
    lines += [f"# Left out: {_text(c.name)} {c.unfit}." for c in found.values() if c.unfit]
    if categorical := [column for column in features if column.levels]:
        lines += ["", "[data.categorical]  # the first level is the reference"]
        lines += [f"{_text(column.name)} = {_list(column.levels)}" for column in categorical]
    return "\n".join([*lines, "", "[model]", f'kind = "{kind}"', ""])


def _column(table: Table, name: str, decimal: str | None) -> _Column:
    cells = table.cells[name]
    if cells.dtype.is_nested() or cells.dtype.is_temporal():
        return _Column(name, (), False, "holds neither numbers nor levels", frozenset())
    counts, spelling = Counter[str](), dict[str, str]()
    for cell, count in sorted(cells.cast(str).fill_null("").rename("v").value_counts().rows()):
        counts[code := folded_code(cell)] += count
        spelling.setdefault(code, cell.strip())
    gaps = {code: counts.pop(code) for code in _MISSING.intersection(counts)}
    is_coded = all(re.fullmatch(r"-?\d+", code) for code in counts)
    is_number, unreadable = is_coded, "has too many different values to be levels"
    if not is_coded and 2 * sum(bool(re.match(r"[-−+]?[.,]?\d", c)) for c in counts) > len(counts):
        try:
            is_number = bool(
                np.isfinite(read_numbers(table, {name: _MISSING}, decimal)[name]).any()
            )
        except WardfedError:
            unreadable = "has cells that do not read as plain numbers"
    levels: list[str] = []
    if is_coded and len(counts) <= min(MOST_NUMERIC_CODES, counts.total() / 2):
        levels = sorted(counts, key=int)
    elif not is_number and len(counts) <= MOST_LEVELS:
        order = sorted(counts, key=lambda code: (code not in _USUAL_REFERENCES, code))
        levels = [spelling[code] for code in order]
    is_unique = len(counts) == counts.total()
    is_serial = is_coded and is_unique and len(counts) > 20 and _is_one_run(counts)
    reasons = {
        "is missing in most rows": sum(gaps.values()) > counts.total(),
        "has a single value": len(counts) < 2,
        "looks like an identifier": _IDENTIFIER.search(name) is not None or is_serial,
        unreadable: not is_number and (not levels or 2 * len(levels) > counts.total()),
    }
    unfit = next((reason for reason, applies in reasons.items() if applies), "")
    return _Column(name, tuple(levels), is_number, unfit, frozenset(gaps))


def _is_one_run(codes: Counter[str]) -> bool:
    return max(map(int, codes)) - min(map(int, codes)) + 1 == len(codes)


def _take(found: dict[str, _Column], name: str, table: Table) -> _Column:
    if folded(name) not in found:
        names = ", ".join(repr(column[:40]) for column in table.cells.columns[:30])
        raise WardfedError(
            f"{table.path} has no column {name!r}, only {names}. For a file with no header, list "
            "its columns in a columns file (--columns)"
        )
    return found.pop(folded(name))


def _kind(outcome: _Column, kind: str | None, follow_up: _Column | None) -> str:
    kind = kind or ("cox" if follow_up else "logistic" if outcome.levels else "linear")
    if kind not in TABLE_KINDS:
        raise WardfedError(f"--kind must be one of {', '.join(TABLE_KINDS)}, not {kind!r}")
    if (kind == "cox") != (follow_up is not None and follow_up.is_number):
        raise WardfedError("a cox model, and no other, needs --time: a column of follow-up times")
    needs, has = {
        "logistic": (f"2 to {MOST_LEVELS} classes", len(outcome.levels) >= 2),
        "cox": ("two classes, censored and the event", len(outcome.levels) == 2),
    }.get(kind, ("numbers", outcome.is_number))
    if not has:
        raise WardfedError(
            f"the label of a {kind} model must hold {needs}: {outcome.name!r} does not"
        )
    return kind


def _study_name(label: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", label.lower()).strip("-")[:60] or "study"


def _text(text: str) -> str:
    return tomli_w.dumps({"v": text}).removeprefix("v = ").strip()


def _list(texts: tuple[str, ...] | list[str]) -> str:
    items = [_text(text) for text in texts]
    if len(line := ", ".join(items)) < 70:
        return f"[{line}]"
    return "[\n" + "".join(f"    {item},\n" for item in items) + "]"
