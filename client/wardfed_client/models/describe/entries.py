"""From totals to what may be shown. The page and the CSV are both made from these entries."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import ceil, floor, log10, nan, sqrt

import numpy as np

from wardfed_client.algorithms.moments import pooled, two_codes
from wardfed_client.data.tables.rows import Mask
from wardfed_client.models.describe import differences
from wardfed_client.models.describe.sums import Layout, Totals
from wardfed_client.results.small_counts import Described, ShownCounts, hidden_rows, is_small
from wardfed_common.crypto.fixed_point import Vector

_MISSING = ""  # as a level


@dataclass(frozen=True)
class Entry:
    """One column. Each array has everyone first, and then the groups. What is hidden is NaN."""

    column: str
    known: Vector
    missing: Vector
    levels: Vector
    """Counts, by group and level."""
    mean: Vector
    deviation: Vector
    quartiles: Vector
    difference: float
    difference_range: tuple[float, float] | None = None
    """In its place, where the groups' means are rounded."""


def entries(layout: Layout, totals: Totals, counts: ShownCounts) -> tuple[Vector, list[Entry]]:
    """The groups' sizes too."""
    rows, least = totals.sizes[0], counts.least
    counts = counts.among(rows[0], layout.keep)
    groups: list[Described] = [{}, *({str(layout.by): level} for level in layout.groups)]
    is_shown = np.r_[True, _allowed(groups[1:], totals.sizes[:, None, 1:], [{}], counts)[0]]

    def allowed(column: str, levels: Sequence[str], cells: Vector, among: Mask) -> Mask:
        """By group and level."""
        named: list[Described] = [{column: level} for level in levels]
        found, shown = np.zeros(cells.shape[1:], bool), np.flatnonzero(among[1:]) + 1
        found[0] = _allowed(named, cells[:, :1], groups[:1], counts)[0] & among[0]
        if column == layout.by:
            found[shown] = found[0]
        elif len(shown):
            rest = cells[:, :1] - cells[:, shown].sum(axis=1, keepdims=True)
            parts = np.concatenate([cells[:, shown], rest[[0, 0]]], axis=1)[:, :, found[0]]
            names, of = [named[at] for at in np.flatnonzero(found[0])], [groups[g] for g in shown]
            found[np.ix_(shown, found[0])] = _allowed(names, parts, of, counts)
        return found

    def entry(column: str) -> Entry:
        cells, levels = totals.counts[column], layout.data.levels_of(column)
        has_size = allowed(column, [_MISSING], cells[:, :, -1:], is_shown)[:, 0]
        size, none = cells[0, :, :-1].sum(axis=1), np.full(len(rows), nan)
        known = np.where(has_size, size, nan)
        if levels:
            is_free = allowed(column, levels, cells[:, :, :-1], is_shown)
            found = np.where(is_free, cells[0, :, :-1], nan)
            difference = differences.of_levels(found[1:]) if column != layout.by else nan
            return Entry(column, known, rows - known, found, none, none, none, difference)
        sums = np.where(is_shown[:, None], totals.moments[column], nan)
        sums[~_are_amounts(column, sums, size, groups, counts)] = nan
        mean, variance = pooled(sums.T, np.maximum(size, 1))
        deviation = np.sqrt(variance * size / np.where(size > 1, size - 1, nan))
        quartiles = np.where(np.isnan(mean)[:, None, None], nan, totals.quartiles[column])
        _, step = (
            _blur(mean[part], deviation[part], quartiles[part], 2 * least / size[0])
            if np.isfinite(mean[part][~has_size[part]]).any()
            else 0
            for part in (slice(0, 1), slice(1, None))
        )
        described = column, known, rows - known, none, mean, deviation, quartiles
        by_group = mean[1:][size[1:] > 0], deviation[1:][size[1:] > 0]
        if step:
            return Entry(*described, nan, differences.of_rounded(*by_group, step))
        return Entry(*described, differences.of_numbers(*by_group))

    return np.where(is_shown, rows, nan), [entry(column) for column in layout.columns]


def _allowed(
    levels: Sequence[Described], cells: Vector, groups: Sequence[Described], counts: ShownCounts
) -> Mask:
    """Levels are shown in all these groups or in none, the commonest first.

    `cells` has rows and patients, by group and level. A further group is of those not shown.
    """
    sizes = cells[0].sum(axis=0)
    is_free = sizes == 0
    is_free[sizes > 0] = ~hidden_rows(np.concatenate([*cells]).T[sizes > 0], counts.least)
    for place in np.argsort(-sizes, kind="stable"):
        each = zip(groups, cells[0, :, place], strict=False)
        asked = [({**group, **levels[place]}, count) for group, count in each]
        is_free[place] = is_free[place] and counts.may_show_all(asked)
    return np.tile(is_free, (len(groups), 1))


def _are_amounts(
    column: str, sums: Vector, sizes: Vector, groups: Sequence[Described], counts: ShownCounts
) -> Mask:
    """False where a mean and a deviation would give away a small count of a code."""

    def are_safe(places: Sequence[int], *others: tuple[Vector, float]) -> bool:
        parts = [*((sums[at], sizes[at]) for at in places), *others]
        if any(_has_rare_code(*part, counts.least) for part in parts if part[1]):
            return False
        return counts.may_show_all(
            ({**groups[at], column: str(floor(sums[at, 0] / sizes[at]) + step)}, count)
            for at in places
            for step, count in enumerate(two_codes(sums[at], sizes[at]))
        )

    is_safe = np.isfinite(sums[:, 0])
    shown = (np.flatnonzero(is_safe[1:]) + 1).tolist()
    is_safe &= is_safe[0] and are_safe([0])
    if is_safe[0] and shown:
        rest = sums[0] - sums[shown].sum(axis=0), sizes[0] - sizes[shown].sum()
        is_safe[1:] &= are_safe(shown, rest)
    return np.asarray(is_safe)


def _has_rare_code(sums: Vector, rows: float, least: int) -> bool:
    return any(is_small(each, least).any() for each in _code_counts(sums, rows, least))


def _code_counts(sums: Vector, rows: float, least: int) -> Iterator[Vector]:
    """Each way in which these moments could be of three whole numbers in a row, or of two codes."""
    (total, squares), (mean, variance) = sums, map(float, pooled(sums, rows))
    for middle in (floor(mean), ceil(mean)):
        first, second = total - rows * middle, squares - middle * (2 * total - rows * middle)
        found = np.array([(second - first) / 2, rows - second, (second + first) / 2])
        if (found >= 0).all() and not (found % 1).any():
            yield found
    for few in range(1, min(least, int(rows)) if variance > 1e-12 * mean * mean else 0):
        gap = sqrt(variance * few / (rows - few))
        for usual in (mean - gap, mean + gap):
            if min(abs(usual), abs(usual - float(f"{usual:.3g}"))) < 1e-6 * gap:
                yield np.array([few])


def _blur(mean: Vector, deviation: Vector, quartiles: Vector, share: float) -> float:
    """Rounds in place, as all their digits would give away how many values there are.

    Everyone's mean is the groups' by weight, so the step outweighs moving `share` of the rows.
    That step is returned.
    """
    gap = max(np.nanmax(each) - np.nanmin(each) for each in (mean, deviation))
    if least := max(gap * share, np.nanmax(deviation) / 30):
        digits = -ceil(log10(least))
        for each in (mean, deviation, quartiles[:, 1]):
            each[:] = each.round(digits)
        low, high = quartiles[:, 0], quartiles[:, 2]
        low[:] = np.minimum(low.round(digits) - 0.499 * 10.0**-digits, low)
        high[:] = np.maximum(high.round(digits) + 0.499 * 10.0**-digits, high)
        return 10.0**-digits
    return 0
