"""From totals to what may be shown. The page and the CSV are both made from these curves."""

from dataclasses import dataclass
from math import nan

import numpy as np

from wardfed_client.models.curves.follow_up import Layout
from wardfed_client.models.curves.life_table import ENTERED
from wardfed_client.models.curves.sums import Group, Totals
from wardfed_client.results.small_counts import Described, ShownCounts, is_small
from wardfed_common.crypto.fixed_point import Vector

_DIGITS = 4


@dataclass(frozen=True)
class Curve:
    """Of one kind of event. It begins at time 0."""

    events: float
    times: Vector
    values: Vector
    """The estimate and its interval, at each time."""
    moves: Vector
    """For each later time, about when the events since the one before took place."""


@dataclass(frozen=True)
class Shown:
    """Of one group. What is hidden is NaN."""

    levels: dict[str, str]
    size: float
    at_risk: dict[float, float]
    curves: list[Curve]
    medians: Vector


def shown_groups(layout: Layout, totals: Totals, counts: ShownCounts) -> list[Shown]:
    """A table's counts are asked for before a curve's, and a large group's before a small one's."""
    counts = counts.among(totals.rows, layout.keep)
    groups = dict(sorted(enumerate(totals.groups), key=lambda each: -_size(each[1])))

    def shown(levels: Described, count: float) -> float:
        return count if counts.may_show(levels, count) else nan

    def at_risk(at: int, time: float) -> float:
        group = groups[at]
        # With late entry, those at risk at one time are no part of those at risk before.
        since = {f"{layout.time} from {layout.start} at {time}": 1.0} if layout.start else {}
        since = since or ({f"{layout.time} from": time} if time else {})
        return shown({**group.levels, **since}, group.at_risk[time])

    def total(group: Group, event: int) -> float:
        if is_small(group.patients[event].sum(), counts.least):
            return nan
        levels = {**group.levels, layout.event: layout.events[event - 1]}
        return shown(levels, group.table.counts[event].sum())

    def curve(group: Group, event: int, events: float) -> Curve:
        table, name = group.table, layout.events[event - 1]
        so_far, places = np.cumsum(table.counts[event]), []
        for place in group.steps[event - 1].tolist():
            time = table.ends[place].item()
            until = {**group.levels, layout.event: name, f"{layout.time} until": -time}
            if group.at_risk.get(time, 0) >= counts.least and counts.may_show(until, so_far[place]):
                places.append(place)
        values, times = table.curve(event)[:, places].round(_DIGITS), table.ends[places]
        middles = table.ends[:-1] - table.later[:-1] * (table.ends - table.starts)[:-1]
        spent = np.diff(np.cumsum(table.counts[event, :-1] * middles)[places], prepend=0)
        gathered = np.diff(so_far[places], prepend=0)
        moves = np.where(gathered > 0, spent / np.maximum(gathered, 1), times)
        if places[:1] == [0]:
            return Curve(events, times, values, moves[1:])
        start = np.full((3, 1), float(not table.is_competing))
        return Curve(events, np.r_[0, times], np.hstack([start, values]), moves)

    kinds = range(1, len(layout.events) + 1)
    sizes = {at: shown(group.levels, _size(group)) for at, group in groups.items()}
    events = {at: [total(group, event) for event in kinds] for at, group in groups.items()}
    risks = {at: {time: at_risk(at, time) for time in totals.times.tolist()} for at in groups}
    found = {}
    for at, group in groups.items():
        curves = [curve(group, *each) for each in zip(kinds, events[at], strict=True)]
        for time in np.setdiff1d(np.concatenate([c.times for c in curves]), totals.times).tolist():
            risks[at][time] = at_risk(at, time)
        medians = group.table.medians()
        is_known = (
            group.table.present[np.searchsorted(group.table.ends[:-1], medians)] >= counts.least
        )
        medians[np.isfinite(medians) & ~(is_known & (len(curves[0].times) > 1))] = nan
        found[at] = Shown(group.levels, sizes[at], risks[at], curves, medians)
    return [found[at] for at in sorted(found)]


def _size(group: Group) -> float:
    return float(group.table.counts[ENTERED].sum())
