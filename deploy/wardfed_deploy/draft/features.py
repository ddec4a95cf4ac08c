"""Chooses the features and levels that enough complete rows have for a study to run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from wardfed_client.tables.rows import Mask
from wardfed_common.study_model import Data
from wardfed_deploy.draft.columns import Column

SMALLEST_COUNT = Data().smallest_count


@dataclass(frozen=True)
class Features:
    columns: Sequence[Column]
    levels: Mapping[str, tuple[str, ...]]
    """Of each column that has levels, the common ones."""
    rows: Mask
    """Those that are complete, and have common levels only."""


def usable_features(columns: Sequence[Column], outcomes: Sequence[Column]) -> Features:
    """Leaving out a rare level's rows can make another level rare, so it repeats until none is."""
    columns = list(columns)
    rows = _complete([*outcomes, *columns])
    while True:
        if flat := [column for column in columns if not _varies(column, rows)]:
            # The one with the most gaps goes first: it may be why the others lack rows.
            worst = max(flat, key=lambda column: np.count_nonzero(np.isnan(column.values)))
            columns = [column for column in columns if column is not worst]
            rows = _complete([*outcomes, *columns])
            continue
        common = [(column, common_places(column, rows)) for column in columns if column.levels]
        kept = np.logical_and.reduce([rows, *(np.isin(c.values, places) for c, places in common)])
        if np.array_equal(kept, rows):
            levels = {c.name: tuple(c.levels[place] for place in places) for c, places in common}
            return Features(columns, levels, rows)
        rows = kept


def common_places(column: Column, rows: Mask) -> list[int]:
    counts = np.bincount(column.values[rows].astype(np.intp))
    return [place for place, count in enumerate(counts) if count >= SMALLEST_COUNT]


def _complete(columns: Sequence[Column]) -> Mask:
    return np.asarray(~np.isnan([column.values for column in columns]).any(axis=0))


def _varies(column: Column, rows: Mask) -> bool:
    if column.levels:
        return len(common_places(column, rows)) >= 2
    _, counts = np.unique(column.values[rows], return_counts=True)
    return bool(counts.sum() - counts.max(initial=0) >= SMALLEST_COUNT)
