"""What a hospital's cells stand for in the study's words: a level, or a missing value."""

import re
from collections.abc import Mapping, Sequence
from math import inf, nan

import numpy as np

from wardfed_client.tables.cells import ALWAYS_MISSING, TRUTHS
from wardfed_client.tables.own_names import OwnNames
from wardfed_common.errors import WardfedError
from wardfed_common.fixed_point import Vector
from wardfed_common.study_model import EVERY_COLUMN, Data, codes_of, folded_code

_NUMBER = re.compile(r"-?[\d.]+")  # once folded
_LOW_CODES = (-1, -7, -8, -9, -77, -88, -98, -99, -888, -999, -9999)
_HIGH_CODES = (88, 98, 99, 99.9, 777, 888, 997, 998, 999, 999.9, 8888, 9998, 9999, 99999)
_FEWEST_VALUES = 20  # that show where a column's numbers lie

Meanings = dict[str, frozenset[str]]
"""From a folded cell or name to the study's codes that it may stand for."""


def missing_codes(column: str, data: Data, own: OwnNames) -> set[str]:
    listed = (
        code
        for source in (data.missing_codes, own.missing_codes)
        for key in (column, EVERY_COLUMN)
        for code in source.get(key, ())
    )
    return {folded_code(code) for code in (*ALWAYS_MISSING, *listed)}


def likely_missing_codes(values: Vector) -> list[str]:
    """Such as 999 or -9, where they lie apart from a column's other numbers."""
    low, high = (end.reduce(values, initial=nan) for end in (np.fmin, np.fmax))
    if low not in _LOW_CODES and high not in _HIGH_CODES:
        return []
    is_usual = np.isin(values, _LOW_CODES + _HIGH_CODES)
    rest = values[~is_usual & ~np.isnan(values)]
    if len(rest) < _FEWEST_VALUES:
        return []
    least, most, found = rest.min(), rest.max(), []
    for code, count in zip(*np.unique(values[is_usual], return_counts=True), strict=True):
        gap = 5 if count > 1 else max(5, (most - least) / 4)  # a lone one may be the tail
        if code > max(0, 2 * most) or (code < 0 <= least and least - code >= gap):
            found.append(f"{code:g}")
    return found


def level_codes(column: str, data: Data, own: OwnNames) -> dict[str, int]:
    """From each cell that names a level to that level's place in the study's list."""
    groups, listed = _groups(column, data), codes_of(data.levels[column])
    places = {folded_code(code): place for place, codes in enumerate(listed) for code in codes}
    for level in own.levels.get(column, {}):
        if folded_code(level) not in {*groups, *places}:
            raise WardfedError(
                f"the columns file maps {level!r}, which the study does not list for {column!r}. "
                "The study's level goes on the left of '=', and this hospital's codes on the right"
            )
    meanings = _meanings(column, [*places], data, own)
    return {cell: places[min(codes)] for cell, codes in meanings.items()}


def listed_codes(column: str, listed: Sequence[str], data: Data, own: OwnNames) -> dict[str, float]:
    """1 for a cell that a condition lists and NaN for a missing one. Any other cell is not listed.

    A level's name stands for all of its codes. A cell is infinite if only some of its are listed.
    """
    groups, chosen = _groups(column, data), set[str]()
    known = set[str]().union(*groups.values())
    for entry in map(folded_code, listed):
        if entry in known and entry not in groups.get(entry, {entry}):
            raise WardfedError(
                f"data.keep lists {entry!r}, which for {column!r} is the name of one level and a "
                "code of another: rename that level"
            )
        chosen |= groups.get(entry, {entry})
    return dict.fromkeys(missing_codes(column, data, own), nan) | {
        cell: 1.0 if codes <= chosen else inf if codes & chosen else 0.0
        for cell, codes in _meanings(column, [*known, *chosen], data, own).items()
    }


def _groups(column: str, data: Data) -> Meanings:
    levels = data.levels.get(column, ())
    return {
        folded_code(name): frozenset(map(folded_code, codes))
        for name, codes in zip(levels, codes_of(levels), strict=True)
    }


def _meanings(column: str, study_codes: Sequence[str], data: Data, own: OwnNames) -> Meanings:
    groups, missing = _groups(column, data), missing_codes(column, data, own)
    meanings = {code: frozenset([code]) for code in study_codes}
    # A cell may spell out its level's name, or say TRUE for 1. But a number means nothing by
    # itself: the 0 in a file need not be the level that the study calls "0".
    pairs = [*TRUTHS.items(), *((digit, word) for word, digit in TRUTHS.items())]
    spelt = {cell: meanings[code] for cell, code in pairs if code in meanings}
    spelt |= {name: codes for name, codes in groups.items() if not _NUMBER.fullmatch(name)}
    meanings = {cell: codes for cell, codes in spelt.items() if cell not in missing} | meanings
    mine = _own_meanings(column, groups, own)
    # For the same reason, a hospital's own numbers replace the study's numbers for that level.
    renumbered = set[str]().union(*(codes for c, codes in mine.items() if _NUMBER.fullmatch(c)))
    unused = {*filter(_NUMBER.fullmatch, renumbered)}
    unused |= {folded_code(code) for code in own.missing_codes.get(column, ())}
    return {cell: codes for cell, codes in meanings.items() if cell not in unused} | mine


def _own_meanings(column: str, groups: Mapping[str, frozenset[str]], own: OwnNames) -> Meanings:
    mine: Meanings = {}
    for level, cells in own.levels.get(column, {}).items():
        codes = groups.get(folded_code(level), frozenset([folded_code(level)]))
        for cell in cells:
            known = mine.get(folded_code(cell), codes)
            if known != codes and not any(known | codes <= group for group in groups.values()):
                raise WardfedError(f"the columns file gives {cell!r} to two levels of {column!r}")
            mine[folded_code(cell)] = known | codes
    return mine
