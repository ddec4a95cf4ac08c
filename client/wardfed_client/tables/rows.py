"""A hospital's eligible rows: read, kept by the study's conditions, and complete."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from wardfed_client.tables.cells import read_levels, read_numbers
from wardfed_client.tables.codes import level_codes, likely_missing_codes, missing_codes
from wardfed_client.tables.conditions import failing_rows
from wardfed_client.tables.files import Table, read_table
from wardfed_client.tables.own_names import OwnNames, read_own_names
from wardfed_client.tables.totals import summing_row
from wardfed_common.errors import WardfedError
from wardfed_common.fixed_point import Vector
from wardfed_common.logs import log
from wardfed_common.study_model import Data, codes_of, folded, folded_code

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

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def only(self, keep: Mask) -> "Rows":
        if keep.all():
            return self
        return replace(self, columns={name: v[keep] for name, v in self.columns.items()})


def no_rows(data: Data) -> Rows:
    return Rows(dict.fromkeys(data.used, np.zeros(0)), np.zeros(len(data.used)))


def read_rows(path: Path, data: Data, kind: str, columns_file: Path | None) -> Rows:
    own = read_own_names(columns_file, data)
    table = _open(path, (*data.used, *(condition.column for condition in data.keep)), data, own)
    failed, undecided = failing_rows(table, data, own)
    table = table.only(~failed)
    columns = _values(table, data.used, data, own)
    _check_amounts(table, columns, data)
    _check_outcome(table, columns, data, kind)
    gaps = {column: np.isnan(values) for column, values in columns.items()}
    missing = np.array([np.count_nonzero(gap) for gap in gaps.values()], dtype=float)
    for column, gap in undecided.items():
        gaps[column] = gaps.get(column, False) | gap[~failed]
    incomplete = np.logical_or.reduce([*gaps.values()])
    rows = Rows(columns, missing, int(failed.sum()), int(incomplete.sum())).only(~incomplete)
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
    return rows


def read_features(path: Path, data: Data, columns_file: Path | None) -> Columns:
    """What a prediction needs, for every row of the file, with NaN where it is missing."""
    own = read_own_names(columns_file, data)
    names = (*data.features, *filter(None, [data.exposure]))
    table = _open(path, names, data, own)
    columns = _values(table, names, data, own)
    if data.exposure and (negative := columns[data.exposure] < 0).any():
        raise table.fault(data.exposure, int(negative.argmax()), "an exposure cannot be negative")
    if len(gaps := np.flatnonzero(np.diff(table.rows) > 1)):
        log.warning(
            "%s: empty rows get no line, so from row %d on the predictions do not line up with it",
            *(table.path, table.rows[gaps[0]] + 1),
        )
    return columns


def _open(path: Path, names: Sequence[str], data: Data, own: OwnNames) -> Table:
    # The study's list of columns is in the study's words; a hospital's list may be in its own.
    listed = own.columns or (data.columns and [own.names.get(name, name) for name in data.columns])
    wanted = {name: own.names.get(name, name) for name in names}
    in_file = [folded(name) for name in wanted.values()]
    if twice := [name for name in wanted.values() if in_file.count(folded(name)) > 1]:
        raise WardfedError(f"the column {twice[0]!r} would be read for two of the study's columns")
    return read_table(path, wanted, listed, own.sheet)


def _values(table: Table, names: Sequence[str], data: Data, own: OwnNames) -> dict[str, Vector]:
    missing = {name: missing_codes(name, data, own) for name in names}
    numeric = {name: codes for name, codes in missing.items() if name not in data.levels}
    numbers = read_numbers(table, numeric, own.decimal)
    return {
        name: numbers[name] if name in numbers else _levels(table, name, data, own, missing[name])
        for name in names
    }


def _levels(table: Table, column: str, data: Data, own: OwnNames, missing: set[str]) -> Vector:
    codes = level_codes(column, data, own)
    groups = (*codes_of(data.levels[column]), *own.levels.get(column, {}).values())
    spelt = dict.fromkeys(code for group in groups for code in group if folded_code(code) in codes)
    return read_levels(table, column, codes, missing, [*spelt])


def _check_amounts(table: Table, columns: Columns, data: Data) -> None:
    amounts = {name: values for name, values in columns.items() if name not in data.levels}
    if (index := summing_row([*amounts.values()])) is not None:
        raise WardfedError(
            f"{table.path}, row {table.rows[index]}: it holds the sums of the other rows, and "
            "would count as a patient. Delete it"
        )
    for name, values in amounts.items():
        for code in likely_missing_codes(values):
            log.warning(
                "%s, column %r: %s is far from the other values, and is used as a number. If it "
                "means that a value is missing, list it under missing_codes",
                *(table.path, table.names[name], code),
            )


def _check_outcome(table: Table, columns: Columns, data: Data, kind: str) -> None:
    faults: list[tuple[str, Mask, str]] = []
    if kind == "poisson":
        counts = columns[data.label]
        faults.append((data.label, (counts < 0) | (counts % 1 > 0), "a whole number, 0 or more"))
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
                f"{columns[column][index]:g} must be {rule} for a {kind} model. Correct it, or "
                "leave such rows out with data.keep in the study",
            )
