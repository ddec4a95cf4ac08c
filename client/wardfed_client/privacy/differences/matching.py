"""Puts today's rows and those of earlier sets into one list, where each row stands once.

Two rows are the same if they agree in the columns that both sets had. So a new export, another
order or another column hides nothing, and a row with a corrected value is another row.
"""

from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from wardfed_client.contract import Keys
from wardfed_client.data.repeats import distinct
from wardfed_client.data.row_keys import mixed
from wardfed_client.privacy.differences.released import DERIVED, HashedRows
from wardfed_common.study import HANDFUL

Places = NDArray[np.intp]
_TELLING = 30  # different rows: two cohorts do not agree in the counts of so many by chance
_MOST_GUESSES = 1 << 22  # pairs of rows, of which one may be a correction of the other


def merged(
    today: HashedRows, order: Keys, earlier: Sequence[HashedRows]
) -> tuple[HashedRows, list[bool]]:
    """Today's rows and sets come first. A cell that a row never had is 0.

    Earlier sets come twice: as they were, and with each corrected row in its old one's place. Else
    five corrections would count as ten patients, who hide nobody in the columns that are the same.
    Also, of each earlier one: whether a column has changed, and its rows were paired without it.

    Of rows that look alike, one patient's are paired first, as a holdout or a `keep` may tell them
    apart. Then come those in the most sets, and then the last by `order`.
    """
    blocks = [(today, np.lexsort([~order, -today.sets.sum(axis=0)]), np.arange(len(order)))]
    size, placed = len(order), []
    for rows in earlier:
        left = np.argsort(-rows.sets.sum(axis=0), kind="stable")
        places = np.zeros(len(left), np.intp)
        for block, ranked, known in blocks:
            ours, theirs = _pairs(block, ranked, rows, left)
            places[left[theirs]], left = known[ranked[ours]], np.delete(left, theirs)
        places[left], size = size + np.arange(len(left)), size + len(left)
        blocks += [(rows, left, places)] * bool(len(left))
        placed.append(places)
    if not earlier:
        return today, []
    columns = {name: np.zeros(size, np.uint32) for name in today.columns}
    patients = np.zeros(size, np.uint64)
    for block, own, places in blocks:
        patients[places[own]] = block.patients[own]
        for name in columns.keys() & block.columns.keys():
            columns[name][places[own]] = block.columns[name][own]
    sets = [np.zeros((len(rows.sets), size), bool) for rows in (today, *earlier)]
    for each, rows, places in zip(sets, (today, *earlier), (blocks[0][2], *placed), strict=True):
        each[:, places] = rows.sets
    for rows, places in zip(earlier, placed, strict=True):
        now, (ours, theirs) = places.copy(), _corrections(today, order, rows, places)
        now[theirs], patients[places[theirs]] = ours, today.patients[ours]
        sets.append(np.zeros((len(rows.sets), size), bool))
        sets[-1][:, now] = rows.sets
    has_changed = [
        any(
            np.any((cells != columns[name][places])[places < len(order)])
            for name, cells in rows.columns.items()
            if name in columns
        )
        for rows, places in zip(earlier, placed, strict=True)
    ]
    return HashedRows(columns, patients, np.vstack(sets)), has_changed


def _corrections(
    today: HashedRows, order: Keys, rows: HashedRows, places: Places
) -> tuple[Places, Places]:
    """Unpaired rows of each that agree in more than any two would by chance."""
    ours, theirs = np.setdiff1d(np.arange(len(order)), places), np.flatnonzero(places >= len(order))
    ours, found = ours[np.argsort(order[ours])], dict[int, int]()
    if 0 < (guesses := len(ours) * len(theirs)) <= _MOST_GUESSES:
        odds = 1.0 * guesses * (today.patients[ours, None] == rows.patients[theirs])
        for name in sorted(today.columns.keys() & rows.columns.keys()):
            if name[:1] != DERIVED:
                cells = today.columns[name]
                _, value, counts = np.unique(cells, return_inverse=True, return_counts=True)
                rarity = np.log(len(cells) / counts[value[ours], None])
                odds += rarity * (cells[ours, None] == rows.columns[name][theirs])
        likely = np.argwhere(odds > np.log(2 * guesses))
        for new, old in likely[np.argsort(-odds[*likely.T], kind="stable")].tolist():
            if new not in found and old not in found.values():
                found[new] = old
    return ours[[*found]], theirs[[*found.values()]]


def _pairs(
    block: HashedRows, ranked: Places, rows: HashedRows, left: Places
) -> tuple[Places, Places]:
    """Places in `ranked` and in `left`."""

    def on(names: Collection[str]) -> tuple[Places, Places]:
        a, b = _keys(block, names, ranked), _keys(rows, names, left)
        ours, theirs = _equal(a ^ block.patients[ranked], b ^ rows.patients[left])
        rest = np.delete(np.arange(len(a)), ours), np.delete(np.arange(len(b)), theirs)
        more = _equal(a[rest[0]], b[rest[1]])
        return np.r_[ours, rest[0][more[0]]], np.r_[theirs, rest[1][more[1]]]

    def pairs_nearly_all(found: tuple[Places, Places]) -> bool:
        return min(len(left), len(ranked)) - len(found[0]) < HANDFUL

    shared = [name for name in rows.columns if name in block.columns and name[:1] != DERIVED]
    if not shared:
        return ranked[:0], left[:0]
    if pairs_nearly_all(found := on(shared)):
        return found
    # Where a column has changed for many, as follow-up does, the others can still be subtracted.
    steady = [name for name in shared if pairs_nearly_all(on([name]))]
    is_telling = len(np.unique(_keys(rows, steady, left))) >= min(len(left) / 2, _TELLING)
    return better if is_telling and pairs_nearly_all(better := on(steady)) else found


def _equal(a: Keys, b: Keys) -> tuple[Places, Places]:
    return np.intersect1d(distinct(a), distinct(b), assume_unique=True, return_indices=True)[1:]


def _keys(rows: HashedRows, names: Collection[str], places: Places) -> Keys:
    keys = np.zeros(len(rows.patients), np.uint64)
    for name in sorted(names):
        keys = mixed(keys ^ rows.columns[name])
    return keys[places]
