"""A hospital's eligible rows: read, kept by the study's conditions, and complete."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
from numpy.typing import NDArray

from wardfed_client.data.tables.amounts import (
    check_allowed,
    check_measured,
    check_sums,
    placeholder_doubt,
    read_amounts,
)
from wardfed_client.data.tables.conditions import failing_rows
from wardfed_client.data.tables.files import Table, read_table
from wardfed_client.data.tables.headers import places_in
from wardfed_client.data.tables.levels import read_levels, unknown_level
from wardfed_client.data.tables.own_names import OwnNames, read_own_names
from wardfed_client.data.tables.patients import Hashes, doubt_about, patient_hashes, patient_place
from wardfed_client.settings.sections import Data, folded
from wardfed_common.crypto.fixed_point import Vector
from wardfed_common.errors import WardfedError
from wardfed_common.logs import log

Mask = NDArray[np.bool_]
Columns = Mapping[str, Vector]
"""Numbers, or for a column with levels the place of each row's level in the study's list."""


@dataclass(frozen=True)
class Rows:
    columns: Columns
    missing: Vector
    """How many rows lacked each of `Data.used`."""
    excluded: int = 0
    """By the study's conditions."""
    dropped: int = 0
    """For a missing value."""
    patients: Hashes | None = None
    """Equal for the rows of one patient. None where no column identifies them."""

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def only(self, keep: Mask) -> "Rows":
        return self if keep.all() else self.at(keep)

    def at(self, places: Mask | NDArray[np.intp] | slice) -> "Rows":
        columns = {name: values[places] for name, values in self.columns.items()}
        patients = None if self.patients is None else self.patients[places]
        return replace(self, columns=columns, patients=patients)


def no_rows(data: Data) -> Rows:
    return Rows(dict.fromkeys(data.used, np.zeros(0)), np.zeros(len(data.used)))


def read_rows(
    path: Path,
    data: Data,
    columns_file: Path | None,
    *,
    counts: bool = False,
    training: bool = False,
    private: bool = False,
) -> Rows:
    """Only for `training` must the file have the column that `data.patient` names.

    With `counts` the label must be a count. If `private`, no patient's cell changes how another's
    is read.
    """
    own = read_own_names(columns_file, data)
    names = (*data.used, *(condition.column for condition in data.keep))
    patient = own.patient if data.patient is None else own.names.get(data.patient, data.patient)
    taken = [own.names.get(name, name) for name in data.used]
    finder = partial(_patient_place, path, patient, taken, training)
    whole = _open(path, names, data, own, private, finder)
    failed, undecided = failing_rows(whole, data)
    table = whole.only(~failed)
    columns = _values(table, data.used, data)
    amounts = {name: values for name, values in columns.items() if name not in data.levels}
    check_sums(whole, table, amounts)
    check_allowed(table, amounts, data)
    for name, values in amounts.items():
        check_measured(table, name, values, data)
    _check_outcome(table, columns, data, counts)
    gaps = {column: np.isnan(values) for column, values in columns.items()}
    missing = np.array([np.count_nonzero(gap) for gap in gaps.values()], dtype=float)
    for column, gap in undecided.items():
        gaps[column] = gaps.get(column, False) | gap[~failed]
    incomplete = np.logical_or.reduce([*gaps.values()])
    complete = pl.Series(~incomplete)
    if incomplete.any():  # Polars reuses the memory of the parse, where NumPy would ask for more
        columns = {name: pl.Series(v).filter(complete).to_numpy() for name, v in columns.items()}
    rows = Rows(columns, missing, int(failed.sum()), int(incomplete.sum()))
    if rows.dropped and data.missing == "refuse":
        index = int(incomplete.argmax())
        raise table.fault(
            next(column for column, gap in gaps.items() if gap[index]),
            index,
            f"the value is missing, and {rows.dropped:,} of {len(incomplete):,} rows lack one. "
            'Complete them, or agree on missing = "drop" under [data] in the study',
        )
    if not len(failed):
        raise WardfedError(f"{table.path} has a header and no rows")
    left_out = f"{rows.excluded:,} fail data.keep and {rows.dropped:,} lack a value"
    if not len(rows):
        empty = [repr(column) for column, gap in gaps.items() if len(gap) and gap.all()]
        cause = f"; {', '.join(empty)} is missing in every row" if empty else ""
        raise WardfedError(f"{table.path} has no row that the study can use: {left_out}{cause}")
    if rows.excluded or rows.dropped:
        log.info("using %s rows; of the others, %s", f"{len(rows):,}", left_out)
    if table.identifiers is None:
        return rows
    identifiers = table.identifiers.filter(complete)
    patients = patient_hashes(identifiers, rows.columns)
    if patient is None:
        if doubt := doubt_about(identifiers.name, patients, rows.columns.values()):
            raise WardfedError(f"{table.path}: {doubt}")
        log.info("the column %r is taken to identify patients", identifiers.name)
    return replace(rows, patients=patients)


def read_features(path: Path, data: Data, columns_file: Path | None) -> Columns:
    """What a prediction needs, for every row of the file, with NaN where it is missing."""
    own = read_own_names(columns_file, data)
    names = (*data.features, *filter(None, [data.exposure]))
    table = _open(path, names, data, own)
    columns = _values(table, names, data)
    check_allowed(table, columns, data)
    for name in (name for name in names if name not in data.levels):
        if doubt := placeholder_doubt(table, name, columns[name], data):
            log.warning("%s. Until then, such a row gets no prediction", doubt[1])
            columns[name] = np.where(doubt[0], np.nan, columns[name])
    if data.exposure and (negative := columns[data.exposure] < 0).any():
        raise table.fault(data.exposure, int(negative.argmax()), "an exposure cannot be negative")
    if len(gaps := np.flatnonzero(np.diff(table.rows) > 1)):
        log.warning(
            "%s: empty rows get no line, so from row %d on the predictions do not line up with it",
            *(table.path, table.rows[gaps[0]] + 1),
        )
    return columns


def _patient_place(
    path: Path, name: str | None, taken: Sequence[str], is_needed: bool, header: Sequence[str]
) -> int | None:
    if name is None:
        return patient_place(header, taken)
    if name and (is_needed or folded(name) in map(folded, header)):
        return places_in(path, header, {name: name})[name]
    return None


def _open(
    path: Path,
    names: Sequence[str],
    data: Data,
    own: OwnNames,
    private: bool = False,
    patient: Callable[[Sequence[str]], int | None] = lambda header: None,
) -> Table:
    # The study's list of columns is in the study's words; a hospital's list may be in its own.
    listed = own.columns or (data.columns and [own.names.get(name, name) for name in data.columns])
    wanted = {name: own.names.get(name, name) for name in names}
    in_file = [folded(name) for name in wanted.values()]
    if twice := [name for name in wanted.values() if in_file.count(folded(name)) > 1]:
        raise WardfedError(f"the column {twice[0]!r} would be read for two of the study's columns")
    return read_table(path, wanted, listed, own=own, private=private, patient=patient)


def _values(table: Table, names: Sequence[str], data: Data) -> dict[str, Vector]:
    numbers = read_amounts(table, [name for name in names if name not in data.levels], data)
    columns = {n: numbers[n] if n in numbers else read_levels(table, n, data) for n in names}
    for name in (name for name in names if name not in numbers):
        if (unknown := np.isinf(columns[name])).any():
            if data.missing == "drop":  # a row that is dropped anyway needs no level
                unknown &= ~np.logical_or.reduce([np.isnan(v) for v in columns.values()])
            if unknown.any():
                raise unknown_level(table, name, data, unknown)
            columns[name] = np.where(np.isinf(columns[name]), 0.0, columns[name])
    return columns


def _check_outcome(table: Table, columns: Columns, data: Data, counts: bool) -> None:
    faults: list[tuple[str, Mask, str]] = []
    if counts:
        label = columns[data.label]
        faults.append((data.label, (label < 0) | (label % 1 > 0), "a whole number, 0 or more"))
    if data.exposure:
        faults.append((data.exposure, columns[data.exposure] <= 0, "above 0"))
    if data.time:
        faults.append((data.time, columns[data.time] < 0, "0 or more"))
    for column, wrong, rule in faults:
        if wrong.any():
            index = int(wrong.argmax())
            raise table.fault(
                column,
                index,
                f"{columns[column][index]:g} must be {rule} for this model. Correct it, or "
                "leave such rows out with data.keep in the study",
            )
