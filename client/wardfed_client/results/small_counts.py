"""Keeps counts of a few patients out of a report, and the means to work them out as well."""

from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from wardfed_common.crypto.fixed_point import Vector


def is_small(counts: Vector | float, least: int) -> NDArray[np.bool_]:
    return np.asarray((counts > 0) & (counts < least))


def shown(count: float, least: int) -> str:
    return f"<{least}" if is_small(count, least) else f"{count:,.0f}"


def hidden_rows(counts: Vector, least: int) -> NDArray[np.bool_]:
    """The rows of a table to leave blank when its margins are known.

    Rows with a small cell go first. The smallest others follow, until what subtraction gives for
    the blank rows together has no small cell either.
    """
    hidden: NDArray[np.bool_] = np.any(is_small(counts, least), axis=1)
    for row in np.argsort(counts.sum(axis=1), kind="stable"):
        if is_small(counts[hidden].sum(axis=0), least).any():
            hidden[row] = True
    return hidden


def safe_cuts(counts: Vector, least: int) -> list[int]:
    """Where to cut a run of bins (the columns) so that no piece has a small count in any row.

    Piece i is `counts[:, cuts[i]:cuts[i + 1]]`. One piece is left if nothing finer is safe.
    """
    running = np.cumsum(np.column_stack([np.zeros(len(counts)), counts]), axis=1)
    cuts, end = [0], counts.shape[1]
    for cut in range(1, end):
        piece, rest = running[:, cut] - running[:, cuts[-1]], running[:, end] - running[:, cut]
        if not is_small(piece, least).any() and not is_small(rest, least).any():
            cuts.append(cut)
    return [*cuts, end]


Described = Mapping[str, str | float]
"""Patients, by column: a level that they have, or a number that they have at least."""


@dataclass(frozen=True)
class _Levels:
    names: frozenset[str]
    are_others: bool = False
    """The patients have any level but these."""


_Tests = frozenset[tuple[str, _Levels | float]]


@dataclass(frozen=True)
class _Count:
    tests: _Tests
    count: float
    among: float | None
    """The size of the analysis that it comes from, where that is known."""

    def is_part_of(self, other: "_Count") -> bool:
        if self.among is not None and other.among is not None and self.among > other.among:
            return self.tests == other.tests
        own = dict(self.tests)
        return all(column in own and _implies(own[column], test) for column, test in other.tests)


def _implies(one: _Levels | float, other: _Levels | float) -> bool:
    if not isinstance(one, _Levels) or not isinstance(other, _Levels):
        return not isinstance(one, _Levels) and not isinstance(other, _Levels) and one >= other
    if one.are_others:
        return other.are_others and one.names >= other.names
    return one.names.isdisjoint(other.names) if other.are_others else one.names <= other.names


@dataclass(frozen=True)
class ShownCounts:
    """What a report has shown so far, so that no count in it is a few more than a part of itself.

    That holds too for what a reader adds up: a column's levels so far, and the rest of their whole.
    """

    least: int
    _among: float | None = None
    _kept: _Tests = frozenset()
    _by_count: dict[int, set[_Count]] = field(default_factory=dict)
    _known: dict[tuple[float | None, _Tests], float] = field(default_factory=dict)
    _listed: dict[tuple[float | None, _Tests, str], dict[str, float]] = field(default_factory=dict)

    def among(self, rows: float, keep: str = "") -> "ShownCounts":
        """The same record, for the tables of an analysis of so many rows, which pass `keep`."""
        kept = frozenset((f"keep {each}", 1.0) for each in keep.split(" & ") if each)
        self._known[rows, kept] = rows
        self._by_count.setdefault(round(rows), set()).add(_Count(kept, rows, rows))
        return replace(self, _among=rows, _kept=kept)

    def may_show(self, levels: Described, count: float) -> bool:
        """Of the patients who have these levels, by column. If it may, it counts as shown."""
        return self.may_show_all([(levels, count)])

    def may_show_all(self, counts: Iterable[tuple[Described, float]]) -> bool:
        """All of them or none."""
        known, listed = ChainMap({}, self._known), ChainMap({}, self._listed)
        new: dict[int, set[_Count]] = {}
        for levels, count in counts:
            for each in self._given_away(levels, count, known, listed):
                if self._clashes(each, self._by_count) or self._clashes(each, new):
                    return False
                new.setdefault(round(each.count), set()).add(each)
        self._known.update(known.maps[0])
        self._listed.update(listed.maps[0])
        for count, added in new.items():
            self._by_count.setdefault(count, set()).update(added)
        return True

    def _given_away(
        self,
        levels: Described,
        count: float,
        known: ChainMap[tuple[float | None, _Tests], float],
        listed: ChainMap[tuple[float | None, _Tests, str], dict[str, float]],
    ) -> Iterator[_Count]:
        named = {column: level for column, level in levels.items() if isinstance(level, str)}
        own: dict[str, _Levels | float] = {
            column: _Levels(frozenset([level])) if isinstance(level, str) else level
            for column, level in levels.items()
        }
        tests, among = self._kept.union(own.items()), self._among
        known[among, tests] = count
        yield _Count(tests, count, among if tests else count)
        for column, level in named.items():
            whole = tests - {(column, own[column])}
            parts = {**listed.get((among, whole, column), {}), level: count}
            listed[among, whole, column], names = parts, frozenset(parts)
            yield _Count(whole | {(column, _Levels(names))}, sum(parts.values()), among)
            if (among, whole) in known:
                rest = known[among, whole] - sum(parts.values())
                yield _Count(whole | {(column, _Levels(names, True))}, rest, among)

    def _clashes(self, new: _Count, others: Mapping[int, set[_Count]]) -> bool:
        count = round(new.count)
        return 0 < count < self.least or any(
            any(new.is_part_of(whole) for whole in others.get(count + gap, ()))
            or any(part.is_part_of(new) for part in others.get(count - gap, ()))
            for gap in range(1, self.least)
        )
