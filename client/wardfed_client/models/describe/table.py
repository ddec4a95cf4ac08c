"""Table 1, as a paper prints it and as table.csv."""

from collections.abc import Iterator, Sequence
from math import ceil, floor, isfinite, isnan, log10, nan
from typing import Any

import numpy as np
import polars as pl

from wardfed_client.models.describe.entries import Entry
from wardfed_client.models.describe.sums import Layout
from wardfed_client.results.formats import NONE, level_name, number, whole
from wardfed_client.results.page import Table
from wardfed_common.crypto.fixed_point import Vector

_SCHEMA = {
    **dict.fromkeys(("column", "level", "group"), pl.String),
    "n": pl.Int64,
    **dict.fromkeys(("mean", "sd", "q1", "median", "q3"), pl.Float64),
    "missing": pl.Int64,
    **dict.fromkeys(("percent", "smd", "quartile_error"), pl.Float64),
}


def as_table(layout: Layout, unit: str, sizes: Vector, entries: Sequence[Entry]) -> Table:
    data, by = layout.data, str(layout.by)
    has_missing = any(each.missing[0] != 0 for each in entries)
    has_differences = layout.is_full and bool(layout.groups)
    extra = ["Missing"] * has_missing + ["SMD"] * has_differences
    lines = [[unit, *map(whole, sizes), *[""] * len(extra)]]
    for each in entries:
        first, *others = _lines(layout, each)
        first += [whole(each.missing[0])] * has_missing
        first += [_difference(each)] * has_differences
        lines += [first, *([*line, *[""] * len(extra)] for line in others)]
    note = "Numbers are mean (standard deviation)"
    note += ", and median [quartiles] to the digits that are certain" * layout.is_full
    note += f"; levels are {unit.lower()} (percent{' of those with a value' * has_missing})."
    note += " SMD is the standardised mean difference" * has_differences
    note += (
        ", averaged over pairs of groups." if len(layout.groups) > 2 else "."
    ) * has_differences
    if any(NONE in cell for line in lines for cell in line[1:]):
        least = data.smallest_count
        note += f" A dash hides a count under {least}, or what would give such a count away."
    groups = (level_name(data, by, level) for level in layout.groups)
    return Table(["", "All", *groups, *extra], lines, note)


def _lines(layout: Layout, entry: Entry) -> Iterator[list[str]]:
    data, column = layout.data, entry.column
    for place, level in enumerate(data.levels_of(column)):
        yield [level_name(data, column, level), *map(_share, entry.levels[:, place], entry.known)]
    if not data.levels_of(column):
        yield [data.title(column), *map(_mean, entry.mean, entry.deviation, entry.known)]
        if layout.is_full:
            yield [f"{data.title(column)}, median", *map(_median, entry.quartiles, entry.deviation)]


def _difference(entry: Entry) -> str:
    if entry.difference_range:
        low, high = (round(100 * each, 6) for each in entry.difference_range)
        return f"{floor(low) / 100:.2f} to {ceil(high) / 100:.2f}"
    return NONE if isnan(entry.difference) else f"{entry.difference:.3f}"


def _share(count: float, known: float) -> str:
    return f"{count:,.0f} ({count / known:.1%})" if isfinite(count) and known > 0 else whole(count)


def _mean(mean: float, deviation: float, known: float) -> str:
    if isnan(mean):
        return NONE
    if isnan(known):  # they were rounded, and have no more digits
        return f"about {_plain(mean)} ({_plain(deviation)})"
    # A year needs more digits than an age, to show as much of the spread.
    more = ceil(log10(abs(mean) / deviation)) + 1 if abs(mean) > 1000 * deviation > 0 else 4
    return f"{number(mean, min(more, 8))} ({number(deviation)})"


def _median(quartiles: Vector, deviation: float) -> str:
    first, median, third = (_certain(low, high, deviation) for low, _, high in quartiles.T)
    return NONE if first == median == third == NONE else f"{median} [{first}, {third}]"


def _certain(low: float, high: float, deviation: float) -> str:
    """The digits that all values between these share; or the range, if they share too few."""
    if not _is_useful(low, high, deviation):
        return NONE
    if high - low <= 1e-12 * abs(high):
        return _plain(low)
    spread = min(deviation, max(abs(low), abs(high)))
    finest = 2 - floor(log10(spread))
    for digits in range(max(finest, 0), max(-floor(log10(spread / 2)), 0) - 1, -1):
        least, most = (floor(v * 10.0**digits + 0.5 + s) for v, s in ((low, 1e-6), (high, -1e-6)))
        if least >= most:
            return f"{least * 10.0**-digits:.{digits}f}".replace("-", "−")
    unit = 10.0 ** floor(log10((high - low) * 1.001))
    ends = floor(low / unit + 1e-6) * unit, ceil(high / unit - 1e-6) * unit
    return " to ".join(map(_plain, ends))


def _is_useful(low: float, high: float, deviation: float) -> bool:
    return high - low <= max(deviation, 1e-12 * abs(high))


def _plain(value: float) -> str:
    return NONE if isnan(value) else f"{value + 0.0:.10g}".replace("-", "−")


def as_frame(layout: Layout, sizes: Vector, entries: Sequence[Entry]) -> pl.DataFrame:
    """The groups' sizes are the counts of `by`."""
    records: list[dict[str, Any]] = [
        {"column": layout.by, "level": level, "group": "all", "n": size}
        | {"percent": 100 * size / sizes[0], "missing": 0}
        for level, size in zip(layout.groups, sizes[1:], strict=True)
        if layout.by not in layout.columns
    ]
    for entry in entries:
        levels = layout.data.levels_of(entry.column)
        for at, group in enumerate(["all", *layout.groups]):
            shared = {"column": entry.column, "group": group, "missing": entry.missing[at]}
            shared["smd"] = nan if at or not layout.is_full else entry.difference
            for place, level in enumerate(levels):
                count, known = entry.levels[at, place], entry.known[at] or nan
                records.append(
                    shared | {"level": level, "n": count, "percent": 100 * count / known}
                )
            if not levels:
                found = {"n": entry.known[at], "mean": entry.mean[at], "sd": entry.deviation[at]}
                records.append(
                    shared | found | _quartiles(entry.quartiles[at], entry.deviation[at])
                )
    floats = {
        name: pl.String if kind == pl.String else pl.Float64 for name, kind in _SCHEMA.items()
    }
    return pl.DataFrame(records, schema=floats).fill_nan(None).cast(pl.Schema(_SCHEMA))


def _quartiles(quartiles: Vector, deviation: float) -> dict[str, float]:
    found, errors = {}, []
    for name, (low, estimate, high) in zip(("q1", "median", "q3"), quartiles.T, strict=True):
        if _is_useful(low, high, deviation):
            is_exact = high - low <= 1e-12 * abs(high)
            digits = 0 if is_exact else 1 - floor(log10((high - low) * 1.001))
            found[name] = float(f"{estimate if is_exact else round(estimate, digits):.12g}")
            errors.append(0 if is_exact else max(found[name] - low, high - found[name]))
    return found | {"quartile_error": float(f"{np.max(errors or nan):.3g}")}
