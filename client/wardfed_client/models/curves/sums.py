"""The sums behind survival curves: each group's counts in intervals of time, and no patient's time.

Intervals begin at round times, and one is cut only while it holds twice `smallest_count` rows. A
last sum gives the share of an interval that its censored patients missed, where they are enough.
"""

from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise, product
from math import ceil, floor

import numpy as np
from numpy.typing import NDArray

from wardfed_client.algorithms.quantiles import quantiles
from wardfed_client.algorithms.round_numbers import multiples, round_step
from wardfed_client.data.tables.rows import Mask
from wardfed_client.models.analysis import Cases
from wardfed_client.models.curves.life_table import CENSORED, ENTERED, EVENTS, LifeTable
from wardfed_client.privacy.headcounts import headcounts, hides_each
from wardfed_client.program import Program, Sum
from wardfed_client.results.small_counts import safe_cuts
from wardfed_client.settings.sections import Data
from wardfed_common.crypto.fixed_point import Vector
from wardfed_common.errors import StudyError

MOST_GROUPS = 60
_GRAINS = np.array([1, 0.5, 0.1, 0.01])
_FOLLOWED = 0.95  # a curve ends at the first round time by which this share has left
_MOST_TICKS, _MOST_PARTS, _MOST_CUTS = 8, 20, 3
_FINE_ENOUGH = 0.01  # of those at risk, in one interval


@dataclass(frozen=True)
class Layout:
    data: Data
    time: str
    event: str
    start: str | None = None
    by: tuple[str, ...] = ()
    times: tuple[float, ...] = ()
    keep: str = ""

    @property
    def groups(self) -> list[dict[str, str]]:
        every = product(*map(self.data.levels_of, self.by))
        return [dict(zip(self.by, levels, strict=True)) for levels in every]

    @property
    def events(self) -> tuple[str, ...]:
        return self.data.levels_of(self.event)[1:]


@dataclass(frozen=True)
class Group:
    levels: dict[str, str]
    table: LifeTable
    patients: Vector
    """As the table's counts, but each patient once in a kind. It is exact where they are few."""
    steps: list[NDArray[np.intp]]
    """For each event, the intervals at whose ends its curve may be given."""
    at_risk: dict[float, float]
    """By time."""


@dataclass(frozen=True)
class Totals:
    rows: float
    patients: float
    times: Vector
    """Of the table of numbers at risk, from 0."""
    ticks: Vector
    """Round times, as far as curves go."""
    groups: list[Group]
    too_small: list[dict[str, str]]


@dataclass(frozen=True)
class _FollowUp:
    """One hospital's rows of one group."""

    start: Vector
    stop: Vector
    kind: NDArray[np.intp]
    kinds: int
    is_first: Mask
    """Of a patient's rows with this kind of end; and then, of all of that patient's rows."""

    def intervals(self, ends: Vector) -> NDArray[np.intp]:
        entries = np.searchsorted(ends, self.start, side="right") * (self.start > 0)
        return np.array([np.searchsorted(ends, self.stop), entries])

    def counts(self, ends: Vector, least: int) -> Vector:
        kind = np.array([self.kind, np.full_like(self.kind, self.kinds - 1)])
        cells, size = kind * len(ends) + self.intervals(ends), self.kinds * len(ends)
        counts = headcounts(cells[self.is_first], size, None, least)
        counts[0] = np.bincount(cells.ravel(), minlength=size)
        return counts.reshape(3, self.kinds, len(ends))

    def missed(self, ends: Vector, among: Mask) -> Vector:
        (exits, entries), starts = self.intervals(ends), np.r_[0, ends[:-1]]
        after = np.where(self.kind == CENSORED, ends[exits] - self.stop, 0)
        each = (exits, after), (entries, self.start - starts[entries])
        return np.array([np.bincount(at, time, len(ends)) for at, time in each])[among]

    def at_risk(self, times: Vector) -> Vector:
        entered = np.searchsorted(np.sort(np.where(self.start > 0, self.start, -1)), times)
        return np.asarray(entered - np.searchsorted(np.sort(self.stop), times), float)


def summed(layout: Layout, cases: Cases) -> Program[Totals]:
    least, columns = layout.data.smallest_count, cases.rows.columns
    shape = [len(layout.data.levels_of(column)) for column in layout.by]
    if np.prod(shape, dtype=float) > MOST_GROUPS:
        raise StudyError(f"it has more than {MOST_GROUPS} curves: name fewer columns or levels")
    stop, group = columns[layout.time], np.zeros(len(cases.keys), np.intp)
    for column, size in zip(layout.by, shape, strict=True):
        group = group * size + columns[column].astype(np.intp)

    def off_grain() -> list[bool]:
        times = np.r_[stop, columns[layout.start] if layout.start else []]
        return [bool((np.abs(times / g - np.rint(times / g)) > 1e-6).any()) for g in _GRAINS]

    first = yield {
        "sizes": Sum(lambda: headcounts(group, len(layout.groups), cases.rows.patients, least)[:2]),
        "patients": Sum(lambda: [len(np.unique(cases.patients))]),
        "grain": Sum(off_grain),
        "end": quantiles(stop, cases.patients, [_FOLLOWED], least),
    }
    (rows, patients), grain = first["sizes"], _GRAINS[first["grain"] == 0].max(initial=0)
    if patients.max() < least:
        raise StudyError("no group has enough patients for a curve: group some of its levels")
    if not first["end"][0] > 0:
        raise StudyError(f"{layout.time} is 0 for nearly every patient: check how it is derived")
    step = round_step(max(first["end"][0] / _MOST_TICKS, grain))
    ticks = multiples(step, 0, ceil(first["end"][0] / step))
    # A long list of times would set single patients apart.
    asked = layout.times[:: ceil(len(layout.times) / max(rows.sum() / least, _MOST_TICKS)) or 1]
    times = np.r_[0, asked] if asked else ticks
    ends = np.unique(np.r_[ticks, times, ticks[-1] * np.array([2, 4]), np.inf])
    groups = yield {
        str(at): _group(layout, levels, cases.only(group == at), ends, times, ticks[-1], grain)
        for at, levels in enumerate(layout.groups)
        if patients[at] >= least
    }
    small = [each for each, n in zip(layout.groups, patients, strict=True) if 0 < n < least]
    return Totals(rows.sum(), first["patients"].item(), times, ticks, [*groups.values()], small)


def _follow_up(layout: Layout, cases: Cases) -> _FollowUp:
    columns, kinds = cases.rows.columns, len(layout.events) + 2
    stop, kind = columns[layout.time], columns[layout.event].astype(np.intp)
    is_first = np.full((2, len(stop)), cases.rows.patients is None)
    if cases.rows.patients is not None:
        order, whose = np.argsort(stop), np.unique(cases.patients, return_inverse=True)[1]
        for marks, keys in zip(is_first, (whose * kinds + kind, whose), strict=True):
            marks[order[np.unique(keys[order], return_index=True)[1]]] = True
    start = columns[layout.start] if layout.start else np.zeros(len(stop))
    return _FollowUp(start, stop, kind, kinds, is_first)


def _group(
    layout: Layout,
    levels: dict[str, str],
    cases: Cases,
    ends: Vector,
    times: Vector,
    horizon: float,
    grain: float,
) -> Program[Group]:
    least, own = layout.data.smallest_count, _follow_up(layout, cases)
    for cuts_left in reversed(range(_MOST_CUTS + 1)):
        counts = yield Sum(partial(own.counts, ends, least))
        table = LifeTable(ends, counts[0], grain)
        if not cuts_left or len(ends := _finer(table, counts[1], least)) == len(table.ends):
            break
    moving = counts[:, [CENSORED, ENTERED]]
    is_summed = hides_each(moving, least) & (moving[0] > 0) & (ends > 0) & (ends < np.inf)
    each = (_steps(events, np.searchsorted(ends, times), least) for events in counts[1, EVENTS])
    steps = [places[ends[places] <= max(horizon, times[-1])] for places in each]
    given = np.union1d(times, ends[np.concatenate(steps)])
    last = yield {
        "missed": Sum(partial(own.missed, ends, is_summed)),
        "at risk": Sum(partial(own.at_risk, given)),
    }
    missed = np.full(is_summed.shape, np.nan)
    missed[is_summed] = last["missed"]
    missed /= moving[0] * (ends - table.starts)
    at_risk = dict(zip(given.tolist(), last["at risk"].tolist(), strict=True))
    return Group(levels, replace(table, missed=missed), counts[1], steps, at_risk)


def _finer(table: LifeTable, patients: Vector, least: int) -> Vector:
    moves = table.counts.sum(axis=0)
    parts = np.ceil(moves / np.maximum(_FINE_ENOUGH * table.present, least / 2))
    parts[moves < 2 * least] = 1
    if not table.is_competing:
        medians = table.medians()
        parts[np.searchsorted(table.ends, medians[np.isfinite(medians)])] = _MOST_PARTS
    cuts = [table.ends]
    for at in 1 + np.flatnonzero(((parts > 1) & (patients.sum(axis=0) >= least))[1:-1]):
        start, end = table.ends[at - 1 : at + 1]
        step = round_step(max((end - start) / min(parts[at], _MOST_PARTS) * 0.999, table.grain))
        grid = multiples(step, ceil(start / step), floor(end / step))
        cuts.append(grid[(start < grid) & (grid < end)])
    return np.unique(np.concatenate(cuts))


def _steps(events: Vector, wanted: NDArray[np.intp], least: int) -> NDArray[np.intp]:
    """Between two of these intervals, and after the last, events are none or enough.

    Those that are wanted come first, and the spans between them are cut where that still holds.
    """
    bounds = np.r_[0, wanted + 1, len(events)]
    bounds = bounds[safe_cuts(np.add.reduceat(events, bounds[:-1])[None], least)]
    cuts = [a + cut for a, b in pairwise(bounds) for cut in safe_cuts(events[None, a:b], least)[1:]]
    return np.array([cut - 1 for cut in cuts if events[cut - 1] or cut in bounds], np.intp)
