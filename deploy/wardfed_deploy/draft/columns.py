"""What one column of an unknown table holds: numbers, levels, or nothing a model can use."""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from math import nan

import numpy as np
import polars as pl

from wardfed_client.tables.cells import ALWAYS_MISSING, read_codes, read_numbers
from wardfed_client.tables.files import Table
from wardfed_common.errors import WardfedError
from wardfed_common.fixed_point import Vector
from wardfed_common.study_model import folded_code

MOST_LEVELS = 12
MOST_NUMERIC_CODES = 5  # a feature with no more distinct whole numbers is taken for codes
LIKELY_MISSING = ("?", ".", "-", "--")

_MISSING = {folded_code(code) for code in (*ALWAYS_MISSING, *LIKELY_MISSING)}
_USUAL_REFERENCES = (
    *("no", "n", "nein", "nei", "nee", "nej", "non", "false", "unchecked", "none", "negative"),
    *("control", "healthy", "alive", "living", "survived", "survivor", "censored"),
)


@dataclass(frozen=True)
class Column:
    name: str
    values: Vector
    """Each row's number, or the place of its level. NaN where it is missing or has neither."""
    levels: tuple[str, ...] = ()
    """Empty where there are too many to list."""
    is_number: bool = False
    is_whole: bool = False
    unfit: str = ""
    """Why it cannot be a feature, if it cannot."""
    missing_codes: frozenset[str] = frozenset()


def read_column(
    table: Table,
    name: str,
    decimal: str | None,
    most_codes: int = MOST_NUMERIC_CODES,
    unknown: Collection[str] = (),
) -> Column:
    """Up to `most_codes` distinct whole numbers are levels. `unknown` are more missing codes."""
    cells, values = table.cells[name], np.full(len(table.rows), nan)
    if cells.dtype.is_nested() or cells.dtype.is_temporal() or cells.dtype == pl.Binary:
        return Column(name, values, unfit="holds neither numbers nor levels")
    counts, spelling = Counter[str](), dict[str, str]()
    for cell, count in sorted(cells.cast(str).fill_null("").rename("v").value_counts().rows()):
        counts[code := folded_code(cell)] += count
        spelling.setdefault(code, cell.strip())
    missing = _MISSING.union(map(folded_code, unknown))
    gaps = {code: counts.pop(code) for code in missing.intersection(counts)}
    is_whole = all(re.fullmatch(r"-?\d+", code) for code in counts)
    unreadable = "has too many different values to be levels"
    if is_whole:
        values = read_codes(table, name, lambda code: float(code) if code in counts else nan)
    elif 2 * sum(bool(re.match(r"[-−+]?[.,]?\d", code)) for code in counts) > len(counts):
        try:
            values = read_numbers(table, {name: missing}, decimal)[name]
        except WardfedError:
            unreadable = "has cells that do not read as plain numbers"
    is_number = is_whole or bool(np.isfinite(values).any())
    levels: list[str] = []
    if is_whole and len(counts) <= min(most_codes, counts.total() / 2):
        levels = sorted(counts, key=int)
    elif not is_number and len(counts) <= MOST_LEVELS:
        order = sorted(counts, key=lambda code: (code not in _USUAL_REFERENCES, code))
        levels = [spelling[code] for code in order]
    if levels:
        places = {folded_code(level): float(place) for place, level in enumerate(levels)}
        values = read_codes(table, name, lambda code: places.get(code, nan))
    reasons = {
        "is missing in most rows": sum(gaps.values()) > counts.total(),
        "has a single value": len(counts) < 2,
        unreadable: not is_number and (not levels or 2 * len(levels) > counts.total()),
    }
    unfit = next((reason for reason, applies in reasons.items() if applies), "")
    return Column(name, values, tuple(levels), is_number, is_whole, unfit, frozenset(gaps))
