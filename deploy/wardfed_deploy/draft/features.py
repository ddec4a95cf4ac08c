"""Chooses the features that vary in enough complete rows for a study to run."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from wardfed_client.data.tables.rows import Mask
from wardfed_client.settings.data import Data
from wardfed_common.crypto.fixed_point import Vector
from wardfed_deploy.draft.columns import Column

SMALLEST_COUNT = Data().smallest_count
_MOST_ROWS = 20_000  # in which columns are compared
_NOTHING = 1e-7  # of a term's length


@dataclass(frozen=True)
class Features:
    columns: Sequence[Column]
    rows: Mask
    """Those that are complete."""


def usable_features(columns: Sequence[Column], outcomes: Sequence[Column]) -> Features:
    columns = list(columns)
    while True:
        rows = np.asarray(~np.isnan([c.values for c in (*outcomes, *columns)]).any(axis=0))
        if not (flat := [column for column in columns if not _varies(column, rows)]):
            return Features(columns, rows)
        # The one with the most gaps goes first: it may be why the others lack rows.
        worst = max(flat, key=lambda column: np.count_nonzero(np.isnan(column.values)))
        columns = [column for column in columns if column is not worst]


def redundant(chosen: Features, trusted: Collection[str | None]) -> list[str]:
    """Those with a term that follows from others. Of a column and its own grouping, the latter."""
    columns = sorted(chosen.columns, key=lambda c: (c.name not in trusted, -len(c.levels)))
    rows = np.flatnonzero(chosen.rows)
    blocks = [_terms(column, rows[:: 1 + len(rows) // _MOST_ROWS]) for column in columns]
    if not blocks or 2 * sum(each.shape[1] for each in blocks) > len(blocks[0]):
        return []  # in so few rows it may be chance
    basis, found = np.zeros((len(blocks[0]), 0)), []
    for column, terms in zip(columns, blocks, strict=True):
        new, lengths, _ = np.linalg.svd(terms - basis @ (basis.T @ terms), full_matrices=False)
        if (lengths < _NOTHING).any() and column.name not in trusted:
            found.append(column.name)
        else:
            basis = np.hstack([basis, new[:, lengths >= _NOTHING]])
    return found


def rare_levels(column: Column, rows: Mask | None = None) -> list[str]:
    if not column.levels:
        return []
    values = column.values[~np.isnan(column.values) if rows is None else rows]
    counts = np.bincount(values.astype(np.intp), minlength=len(column.levels))
    return [level for level, n in zip(column.levels, counts, strict=True) if n < SMALLEST_COUNT]


def unnamed_levels(column: Column) -> list[str]:
    """A rare code belongs to a scale, but a rare word may be a note about one patient."""
    return [level for level in rare_levels(column) if len(level) > 3 and not level.isdigit()]


def listed_levels(column: Column, rows: Mask) -> list[str]:
    """A study ends at a level that no complete row has."""
    found = (column.levels[int(place)] for place in np.unique(column.values[rows]))
    return [level for level in found if level not in unnamed_levels(column)]


def _terms(column: Column, rows: NDArray[np.intp]) -> Vector:
    """Those that vary in these rows, centred and of length 1."""
    values = column.values[rows, None]
    terms = (values == np.unique(values)[1:]).astype(float) if column.levels else values
    terms = terms[:, (terms != terms[:1]).any(axis=0)]
    terms = terms - terms.sum(axis=0) / max(len(rows), 1)
    return np.asarray(terms / np.linalg.norm(terms, axis=0))


def _varies(column: Column, rows: Mask) -> bool:
    if column.levels:
        return len(column.levels) - len(rare_levels(column, rows)) >= 2
    _, counts = np.unique(column.values[rows], return_counts=True)
    return bool(counts.sum() - counts.max(initial=0) >= SMALLEST_COUNT)
