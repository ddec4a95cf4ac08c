"""Sums over the rows at risk at each event time, within strata and with late entry.

The event times of all strata stand in one line, and a row is at risk for a stretch of it. Taking
those who have not yet entered from a running sum would cancel, and one high risk among them would
leave nothing of the rest. So, as in a disjoint sparse table, a stretch is cut into the end of one
block and the start of the next, and running sums within blocks only ever add. Blocks have log n
widths. Without strata or late entry there is one block.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wardfed_common.crypto.fixed_point import Vector

Places = NDArray[np.intp]


class RiskSets:
    """Rows may come in any order, and are summed fastest in that of their times."""

    def __init__(self, y: Vector, time: Vector, start: Vector | None, strata: Vector | None):
        exits = in_line(time, strata)
        events = np.flatnonzero(y)
        self.events = events[np.argsort(exits[events], kind="stable")]
        """The rows that end in an event, in the order of the line."""
        is_new = np.r_[True, exits[self.events[1:]] != exits[self.events[:-1]]][: len(events)]
        self.at: Places = np.cumsum(is_new)
        """Each event's place in the line. Place 0 has none, and takes rows never at risk."""
        moments = exits[self.events[is_new]]
        self.size = len(moments) + 1

        last = np.searchsorted(moments, exits, side="right")
        before = np.zeros_like(last)
        if start is not None or strata is not None:
            entries = in_line(np.full(len(y), -np.inf) if start is None else start, strata)
            before = np.searchsorted(moments, entries, side="right")
        is_new = np.r_[True, (last[1:] != last[:-1]) | (before[1:] != before[:-1])][: len(y)]
        self._runs = np.flatnonzero(is_new)
        self._lengths = np.diff(self._runs, append=len(y))
        self._pieces = [*_pieces(before[self._runs], last[self._runs], self.size)]

    def over_rows(self, values: Vector) -> Vector:
        """For each place, the sum of the values of the rows that are at risk there."""
        runs = np.add.reduceat(values, self._runs)
        sums = (
            _running(np.bincount(p.ends, runs[p.runs], self.size), p.width, -p.direction)
            for p in self._pieces
        )
        return reduce(np.add, sums)

    def over_places(self, values: Vector) -> Vector:
        """For each row, the sum of the values of the places where it is at risk."""
        total = np.zeros(len(self._runs))
        for piece in self._pieces:
            total[piece.runs] += _running(values, piece.width, piece.direction)[piece.ends]
        return np.repeat(total, self._lengths)


def in_line(time: Vector, strata: Vector | None) -> NDArray[Any]:
    """Keys that sort by stratum and then by time, as NumPy's complex numbers do."""
    if strata is None:
        return time
    keys = strata.astype(complex)
    keys.imag = time
    return keys


@dataclass(frozen=True)
class _Piece:
    """Runs of like rows, each at risk from the edge of a block, in a direction, to its end."""

    runs: Places | slice
    ends: Places
    width: int
    direction: int


def _pieces(before: Places, last: Places, size: int) -> Iterator[_Piece]:
    """Of the stretches from just after `before` to `last`."""
    early = np.flatnonzero(before == 0) if before.any() else slice(None)
    yield _Piece(early, last[early], size, 1)
    late = np.flatnonzero((before > 0) & (before < last))
    levels = np.frexp(before[late] ^ last[late])[1] - 1  # the highest bit in which they differ
    for level in np.unique(levels).tolist():
        runs, width = late[levels == level], 1 << level
        yield _Piece(runs, last[runs], width, 1)
        runs = runs[(before[runs] + 1) % width > 0]
        yield _Piece(runs, before[runs] + 1, width, -1)


def _running(values: NDArray[Any], width: int, direction: int) -> Vector:
    """Running sums that start anew in each block."""
    spare = -len(values) % width
    blocks = (np.append(values, np.zeros(spare)) if spare else values).reshape(-1, width)
    sums = np.cumsum(blocks[:, ::direction], axis=1, dtype=float)
    return sums[:, ::direction].reshape(-1)[: len(values)]
