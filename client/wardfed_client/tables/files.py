"""Opens a CSV, TSV, Excel or Parquet file, and gives the cells of the study's columns."""

import csv
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import fastexcel
import numpy as np
import polars as pl
from numpy.typing import NDArray

from wardfed_client.tables.headers import Header, Sought, places_in
from wardfed_client.tables.text_files import PADDING, read_text
from wardfed_client.tables.totals import headed_totals
from wardfed_client.tables.workbooks import read_workbook
from wardfed_common.errors import WardfedError
from wardfed_common.logs import log

WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
PARQUET = (".parquet", ".pq")
TEXT = (".csv", ".tsv", ".tab", ".txt", ".data")
LARGEST_FILE = 4 << 30  # a table is read whole, into several times its size


@dataclass(frozen=True)
class Table:
    """Cells as the file has them, under the study's column names. Empty rows are gone."""

    path: Path
    cells: pl.DataFrame
    rows: NDArray[np.int64]
    """The number that a spreadsheet shows beside each row."""
    names: Mapping[str, str]
    """What this hospital calls each column."""
    separator: str
    """Empty for a workbook or Parquet."""

    def fault(self, column: str, index: int, problem: str) -> WardfedError:
        where = f"{self.path}, row {self.rows[index]}, column {self.names[column]!r}"
        return WardfedError(f"{where}: {problem}")

    def only(self, keep: NDArray[np.bool_]) -> "Table":
        if keep.all():
            return self
        return replace(self, cells=self.cells.filter(pl.Series(keep)), rows=self.rows[keep])


def find_table(path: Path) -> Path:
    """The file itself, or the one table in a folder."""
    try:
        if not path.is_dir():
            return path
        files = sorted(path.iterdir())
    except OSError as error:
        raise _unreadable(path, error) from None
    found = [
        file
        for file in files
        if file.suffix.lower() in (*TEXT, *WORKBOOKS, *PARQUET) and file.name[0] not in ".~"
    ]
    if not found:
        raise WardfedError(f"{path} holds no table: put one CSV, TSV, Excel or Parquet file there")
    if len(found) > 1:
        raise WardfedError(
            f"{path} holds {len(found)} tables: name the one file to read, or keep just one there"
        )
    return found[0]


def _unreadable(path: Path, error: OSError) -> WardfedError:
    message = f"cannot read {path}: {error.strerror or error}"
    if isinstance(error, PermissionError):
        # Inside a closed folder, only the folder's owner can be seen.
        owner = next(filter(os.path.exists, (path, *path.absolute().parents))).stat()
        message += (
            ". Let this user read it or, in a container, run as its owner with "
            f"WARDFED_USER={owner.st_uid}:{owner.st_gid}"
        )
    return WardfedError(message)


def read_table(
    path: Path,
    wanted: Mapping[str, str] | None,
    columns: Sequence[str] | None = None,
    sheet: str | None = None,
    label: str | None = None,
) -> Table:
    """`wanted` maps the study's names to the file's; None takes every named column.

    `columns` names those of a file that has no header. `label` is a name that the header has.
    """
    path = find_table(path)
    sought = Sought([*wanted.values()] if wanted else None, columns, label)
    separator = ""
    try:
        if path.stat().st_size > LARGEST_FILE:
            raise WardfedError(f"{path} is over the limit of 4 GiB for a table")
        path.open("rb").close()  # the parsers report a lack of permission as a damaged file
        if path.suffix.lower() in PARQUET:
            body = pl.read_parquet(path, glob=False)
            header = Header(body.columns, 0, 0)
        elif path.suffix.lower() in WORKBOOKS:
            header, body = read_workbook(path, sought, sheet)
        else:
            header, body, separator = read_text(path, sought)
    except OSError as error:
        raise _unreadable(path, error) from None
    except UnicodeDecodeError:
        raise WardfedError(f"{path} is not UTF-8 text: save it again as CSV UTF-8") from None
    except (pl.exceptions.PolarsError, fastexcel.FastExcelError, csv.Error) as error:
        raise WardfedError(f"cannot read {path} as a table: {str(error).splitlines()[0]}") from None
    wanted = wanted or {name.strip(): name for name in header.names if name.strip()}
    places = places_in(path, header.names, wanted)
    cells = pl.DataFrame({column: body.to_series(place) for column, place in places.items()})
    rows = np.arange(len(body)) + header.rows_above_data + 1
    # Parquet has no layout: a row of missing values there is still a patient's.
    filled = np.ones(len(body), bool) if path.suffix.lower() in PARQUET else _filled(body)
    for row in headed_totals(body, np.flatnonzero(filled), {*places.values()}):
        log.warning("%s: row %d is a row of totals, and is left out", path, rows[row])
        filled[row] = False
    return Table(path, cells, rows, wanted, separator).only(filled)


def _filled(body: pl.DataFrame) -> NDArray[np.bool_]:
    filled = np.zeros(len(body), dtype=bool)
    for cells in body.iter_columns():
        if len(unsure := np.flatnonzero(~filled)):
            filled[unsure] = _has_value(cells.gather(unsure))
    return filled


def _has_value(cells: pl.Series) -> NDArray[np.bool_]:
    return (cells.str.strip_chars(PADDING) != "").fill_null(False).to_numpy()
