"""Keeps counts of a few patients out of a report, and the means to work them out as well."""

from collections import defaultdict
from collections.abc import Mapping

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


class ShownCounts:
    """What a report has shown so far, so that no two of its tables differ by a small count."""

    def __init__(self, least: int) -> None:
        self._least = least
        self._seen = defaultdict[frozenset[tuple[str, str]], list[float]](list)

    def may_show(self, levels: Mapping[str, str], count: float) -> bool:
        """Of the patients who have these levels, by column. If it may, it counts as shown."""
        earlier = self._seen[frozenset(levels.items())]
        if is_small(np.abs(np.array([0, *earlier]) - count), self._least).any():
            return False
        earlier.append(count)
        return True
