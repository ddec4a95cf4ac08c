"""The sums behind survival curves: each group's counts in intervals of time, and no patient's time.

Intervals begin at round times, and one is cut only while it holds twice `smallest_count` rows. A
last sum gives the share of an interval that its censored patients missed, where they are enough.
"""

from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from math import ceil, floor

import numpy as np
from numpy.typing import NDArray

from wardfed_client.algorithms.quantiles import quantiles
from wardfed_client.algorithms.round_numbers import multiples, round_step
from wardfed_client.data.repeats import patient_count
from wardfed_client.models.analysis import Cases
from wardfed_client.models.curves.follow_up import FollowUp, Layout, follow_up
from wardfed_client.models.curves.life_table import CENSORED, ENTERED, EVENTS, LifeTable
from wardfed_client.models.curves.log_rank import Hazards, pooled_hazards
from wardfed_client.privacy.headcounts import headcounts, hides_each
from wardfed_client.program import Program, Sum
from wardfed_client.results.small_counts import safe_cuts
from wardfed_common.crypto.fixed_point import Vector
from wardfed_common.errors import StudyError

MOST_GROUPS = 60
_GRAINS = np.array([1, 0.5, 0.1, 0.01])
_FOLLOWED = 0.95  # a curve ends at the first round time by which this share has left
_FEWEST_TICKS, _MOST_TICKS, _MOST_PARTS, _MOST_CUTS = 3, 6, 20, 3
_FINE_ENOUGH = 0.01  # of those at risk, in one interval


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
    exposure: Vector
    """To each event's pooled hazard, or NaN."""


@dataclass(frozen=True)
class Totals:
    rows: float
    patients: float
    times: Vector
    """Of the table of numbers at risk, from 0."""
    ticks: Vector
    """Of the axis, as far as curves go."""
    groups: list[Group]
    too_small: list[dict[str, str]]
    hazards: Hazards
    robust_tests: tuple[tuple[float, int], ...] = ()
    """Of weighted curves, for each event: χ² and its degrees of freedom."""


def checked_shape(layout: Layout, name: str = "it") -> list[int]:
    shape = [len(layout.data.levels_of(column)) for column in layout.by]
    if np.prod(shape, dtype=float) > MOST_GROUPS:
        raise StudyError(f"{name} has more than {MOST_GROUPS} curves: name fewer columns or levels")
    return shape


def summed(layout: Layout, cases: Cases) -> Program[Totals]:
    least, columns, shape = layout.data.smallest_count, cases.rows.columns, checked_shape(layout)
    stop, group = columns[layout.time], np.zeros(len(cases.keys), np.intp)
    for column, size in zip(layout.by, shape, strict=True):
        group = group * size + columns[column].astype(np.intp)

    def off_grain() -> list[bool]:
        times = np.r_[stop, columns[layout.start] if layout.start else []]
        return [bool((np.abs(times / g - np.rint(times / g)) > 1e-6).any()) for g in _GRAINS]

    first = yield {
        "sizes": Sum(lambda: headcounts(group, len(layout.groups), cases.rows.patients, least)),
        "patients": Sum(lambda: [patient_count(cases.patients)]),
        "grain": Sum(off_grain),
        "end": quantiles(stop, cases.patients, [_FOLLOWED], least),
    }
    (rows, patients, _), grain = first["sizes"], _GRAINS[first["grain"] == 0].max(initial=0)
    if patients.max() < least:
        raise StudyError("no group has enough patients for a curve: group some of its levels")
    if not first["end"][0] > 0:
        raise StudyError(f"{layout.time} is 0 for nearly every patient: check how it is derived")
    step = round_step(max(first["end"][0] / _MOST_TICKS, grain))
    ticks = multiples(step, 0, ceil(first["end"][0] / step))
    # A long list of times would set single patients apart.
    asked = layout.times[:: ceil(len(layout.times) / max(rows.sum() / least, _MOST_TICKS)) or 1]
    times = np.r_[0, asked] if asked else ticks
    beyond = np.r_[multiples(step, len(ticks), 2 * len(ticks)), ticks[-1] * np.array([3, 5])]
    ends = np.unique(np.r_[ticks, times, beyond, np.inf])
    ticks = times if len(asked) >= _FEWEST_TICKS else ticks
    large = np.flatnonzero(patients >= least).tolist()
    own = {str(at): follow_up(layout, cases, group == at) for at in large}
    counted = yield {at: _counted(each, ends, grain, least) for at, each in own.items()}
    hazards = pooled_hazards([table for table, _ in counted.values()], least)
    is_tested = hides_each(first["sizes"], least) & (len(large) > 1)

    def completed(at: int) -> Program[Group]:
        (table, counts), ours = counted[str(at)], own[str(at)]
        ends, moving = table.ends, counts[:, [CENSORED, ENTERED]]
        is_summed = hides_each(moving, least) & (moving[0] > 0) & (ends > 0) & (ends < np.inf)
        each = (
            safe_steps(events, np.searchsorted(ends, times), least) for events in counts[1, EVENTS]
        )
        steps = [places[ends[places] <= max(ticks[-1], times[-1])] for places in each]
        given = np.union1d(times, ends[np.concatenate(steps)])
        last = yield {
            "missed": Sum(partial(ours.missed, ends, is_summed)),
            "at risk": Sum(partial(ours.at_risk, given)),
            **({"exposure": Sum(partial(ours.exposure, hazards))} if is_tested[at] else {}),
        }
        missed = np.full(is_summed.shape, np.nan)
        missed[is_summed] = last["missed"] / moving[0, is_summed]
        table = replace(table, missed=missed / (ends - table.starts))
        at_risk = dict(zip(given.tolist(), last["at risk"].tolist(), strict=True))
        exposure = last.get("exposure", np.full(len(layout.events), np.nan))
        return Group(layout.groups[at], table, counts[1], steps, at_risk, exposure)

    groups = [*(yield {str(at): completed(at) for at in large}).values()]
    small = [each for each, n in zip(layout.groups, patients, strict=True) if 0 < n < least]
    return Totals(rows.sum().item(), first["patients"].item(), times, ticks, groups, small, hazards)


def _counted(
    own: FollowUp, ends: Vector, grain: float, least: int
) -> Program[tuple[LifeTable, Vector]]:
    for cuts_left in reversed(range(_MOST_CUTS + 1)):
        counts = yield Sum(partial(own.counts, ends, least))
        table = LifeTable(ends, counts[0], grain)
        if not cuts_left or len(ends := _finer(table, counts[1], least)) == len(table.ends):
            break
    return table, counts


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


def safe_steps(events: Vector, wanted: NDArray[np.intp], least: int) -> NDArray[np.intp]:
    """Between two of these intervals, and after the last, events are none or enough.

    Those that are wanted come first, and the spans between them are cut where that still holds.
    """
    bounds = np.r_[0, wanted + 1, len(events)]
    bounds = bounds[safe_cuts(np.add.reduceat(events, bounds[:-1])[None], least)]
    cuts = [a + cut for a, b in pairwise(bounds) for cut in safe_cuts(events[None, a:b], least)[1:]]
    return np.array([cut - 1 for cut in cuts if events[cut - 1] or cut in bounds], np.intp)
