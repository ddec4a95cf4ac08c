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


def merged(today: HashedRows, order: Keys, earlier: Sequence[HashedRows]) -> HashedRows:
    """Today's rows and sets come first. A cell that a row never had is 0.

    Of rows that look alike, those in the most sets are paired first, and then the last by `order`.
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
        return today
    columns = {name: np.zeros(size, np.uint32) for name in today.columns}
    patients = np.zeros(size, np.uint64)
    for block, own, places in blocks:
        patients[places[own]] = block.patients[own]
        for name in columns.keys() & block.columns.keys():
            columns[name][places[own]] = block.columns[name][own]
    sets = [np.zeros((len(rows.sets), size), bool) for rows in (today, *earlier)]
    for each, rows, places in zip(sets, (today, *earlier), (blocks[0][2], *placed), strict=True):
        each[:, places] = rows.sets
    return HashedRows(columns, patients, np.vstack(sets))


def _pairs(
    block: HashedRows, ranked: Places, rows: HashedRows, left: Places
) -> tuple[Places, Places]:
    """Places in `ranked` and in `left`."""

    def on(names: Collection[str]) -> tuple[Places, Places]:
        keys = distinct(_keys(block, names, ranked)), distinct(_keys(rows, names, left))
        _, ours, theirs = np.intersect1d(*keys, assume_unique=True, return_indices=True)
        return ours, theirs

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


def _keys(rows: HashedRows, names: Collection[str], places: Places) -> Keys:
    keys = np.zeros(len(rows.patients), np.uint64)
    for name in sorted(names):
        keys = mixed(keys ^ rows.columns[name])
    return keys[places]
