"""Finds the header of a CSV, TSV, Excel or Parquet file, and the study's columns under it."""

import csv
import io
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import fastexcel
import numpy as np
import polars as pl
from numpy.typing import NDArray

from wardfed_common.errors import WardfedError
from wardfed_common.logs import log
from wardfed_common.names import quoted
from wardfed_common.study_model import folded

WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
PARQUET = (".parquet", ".pq")
TEXT = (".csv", ".tsv", ".tab", ".txt", ".data")
SEPARATORS = ",;\t|"
HEADER_WITHIN = 50  # rows
LARGEST_FILE = 4 << 30  # a table is read whole, into several times its size
_TOTALS = ("total", "totals", "grand total", "sum", "mean", "average")
_LONGEST_LINE = 1 << 17  # the csv module's limit on one field

Top = Sequence[Sequence[str]]


@dataclass(frozen=True)
class Table:
    """Cells as the file has them, under the study's column names. Empty rows are gone."""

    path: Path
    cells: pl.DataFrame
    rows: NDArray[np.int64]
    """The number that a spreadsheet shows beside each row."""
    names: Mapping[str, str]
    """What this hospital calls each column."""
    has_semicolons: bool
    """Such a file may come from a place that writes a thousand as 1.000."""

    def fault(self, column: str, index: int, problem: str) -> WardfedError:
        where = f"{self.path}, row {self.rows[index]}, column {self.names[column]!r}"
        return WardfedError(f"{where}: {problem}")

    def only(self, keep: NDArray[np.bool_]) -> "Table":
        if keep.all():
            return self
        return replace(self, cells=self.cells.filter(pl.Series(keep)), rows=self.rows[keep])


@dataclass(frozen=True)
class _Header:
    names: Sequence[str]
    rows_above_data: int
    matches: int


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
) -> Table:
    """`wanted` maps the study's names to the file's; None takes every named column.

    `columns` names those of a file that has no header.
    """
    path = find_table(path)
    names = [*wanted.values()] if wanted else None
    separator = ""
    try:
        if path.stat().st_size > LARGEST_FILE:
            raise WardfedError(f"{path} is over the limit of 4 GiB for a table")
        path.open("rb").close()  # the parsers report a lack of permission as a damaged file
        if path.suffix.lower() in PARQUET:
            body = pl.read_parquet(path, glob=False)
            header = _Header(body.columns, 0, 0)
        elif path.suffix.lower() in WORKBOOKS:
            header, body = _read_workbook(path, names, columns, sheet)
        else:
            header, body, separator = _read_text(path, names, columns)
    except OSError as error:
        raise _unreadable(path, error) from None
    except UnicodeDecodeError:
        raise WardfedError(f"{path} is not UTF-8 text: save it again as CSV UTF-8") from None
    except (pl.exceptions.PolarsError, fastexcel.FastExcelError, csv.Error) as error:
        raise WardfedError(f"cannot read {path} as a table: {str(error).splitlines()[0]}") from None
    wanted = wanted or {name.strip(): name for name in header.names if name.strip()}
    places = _places(path, header.names, wanted)
    cells = pl.DataFrame({column: body.to_series(place) for column, place in places.items()})
    rows = np.arange(len(body)) + header.rows_above_data + 1
    filled = _filled(body)
    if 0 not in places.values() and filled.any():
        last = int(np.flatnonzero(filled)[-1])
        if _is_total(body.to_series(0), last):
            log.warning("%s: row %d is a row of totals, and is left out", path, rows[last])
            filled[last] = False
    return Table(path, cells, rows, wanted, separator == ";").only(filled)


def _read_text(
    path: Path, wanted: Sequence[str] | None, columns: Sequence[str] | None
) -> tuple[_Header, pl.DataFrame, str]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        lines = [file.readline(_LONGEST_LINE) for _ in range(HEADER_WITHIN)]
    tops = {
        mark: [*csv.reader(lines, delimiter=mark, skipinitialspace=True)] for mark in SEPARATORS
    }
    headers = {mark: _header(top, wanted, columns) for mark, top in tops.items()}

    def fit(mark: str) -> tuple[int, ...]:
        """With no names to look for, decimal commas could win on width, but not on even rows."""
        width = len(headers[mark].names)
        even = sum(len(row) == width > 1 for row in tops[mark]) if wanted is None else 0
        return even, headers[mark].matches, width

    separator = max(headers, key=fit)
    header = headers[separator]
    _places(path, header.names, {name: name for name in wanted or ()})  # before the long read
    above = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    for _ in islice(above, header.rows_above_data):
        pass
    width = len(header.names)
    try:
        body = pl.read_csv(
            path,
            has_header=False,
            separator=separator,
            skip_lines=above.line_num,
            eol_char="\r" if lines[0].endswith("\r") else "\n",
            # One spare column catches rows that a stray separator has shifted.
            schema={f"column_{place}": pl.String() for place in range(width + 1)},
            missing_columns="insert",
            extra_columns="ignore",
            truncate_ragged_lines=True,
            raise_if_empty=False,
            glob=False,
        )
    except pl.exceptions.ComputeError:
        _name_broken_row(path, separator)
        raise
    if (long := _has_value(body.to_series(width))).any():
        raise WardfedError(
            f"{path}, row {long.argmax() + header.rows_above_data + 1}: it has more cells than the "
            f"{width} columns. A value that holds {separator!r} needs quotes around it"
        )
    return header, body, separator


def _name_broken_row(path: Path, separator: str) -> None:
    reader = csv.reader(io.StringIO(path.read_text("utf-8-sig")), delimiter=separator, strict=True)
    row = 0
    try:
        for _ in reader:
            row += 1
    except csv.Error:
        raise WardfedError(f"{path}, row {row + 1}: a quotation mark is left open") from None


def _read_workbook(
    path: Path, wanted: Sequence[str] | None, columns: Sequence[str] | None, sheet: str | None
) -> tuple[_Header, pl.DataFrame]:
    book = fastexcel.read_excel(path)
    if sheet is not None and sheet not in book.sheet_names:
        raise WardfedError(f"{path} has no sheet {sheet!r}, only {quoted(book.sheet_names)}")
    sheets = {
        name: _load(book, name, "string") for name in ([sheet] if sheet else book.sheet_names)
    }
    headers = {
        name: _header(frame.head(HEADER_WITHIN).fill_null("").rows(), wanted, columns)
        for name, frame in sheets.items()
    }
    most = max(header.matches for header in headers.values())
    best, *others = (name for name, header in headers.items() if header.matches == most)
    if others and wanted and most >= len(wanted):
        raise WardfedError(
            f"{path}: the sheets {quoted([best, *others])} all have the study's columns. Say which "
            f'to read with sheet = "{best}" in a columns file'
        )
    body = _with_exact_numbers(book, best, sheets[best])
    return headers[best], body.slice(headers[best].rows_above_data)


def _load(book: fastexcel.ExcelReader, sheet: str, kind: fastexcel.DType) -> pl.DataFrame:
    return book.load_sheet(sheet, header_row=None, skip_rows=0, dtypes=kind).to_polars()


def _with_exact_numbers(
    book: fastexcel.ExcelReader, sheet: str, texts: pl.DataFrame
) -> pl.DataFrame:
    """Read as text, a number keeps only nine decimals, and 1.125 might be taken for thousands."""
    columns = []
    # Only a cell that really holds a number reads as true or false; one that holds text does not.
    for text, exact, truth in zip(
        texts, _load(book, sheet, "float"), _load(book, sheet, "boolean"), strict=True
    ):
        is_number = truth.is_not_null() & text.cast(pl.Float64, strict=False).is_not_null()
        written = exact.cast(pl.String).str.replace(r"^(.*\.\d{3})$", "${1}0")
        columns.append(written.str.strip_suffix(".0").zip_with(is_number, text))
    return pl.DataFrame(columns)


def _header(top: Top, wanted: Sequence[str] | None, columns: Sequence[str] | None) -> _Header:
    """The first row with the most wanted names; failing that, `columns` over the first full row."""
    if wanted is None:  # any names will do: a title is what is narrower than the table
        counts = [sum(bool(cell.strip()) for cell in row) for row in top]
    else:
        names = set(map(folded, wanted))
        counts = [len(names.intersection(map(folded, row))) for row in top]
    most = max(counts, default=0)
    # A few matches make no header: in a file without one, a level may be spelt like a column.
    if columns and (wanted is None or 2 * most <= len(wanted)):
        for index, row in enumerate(top):
            if sum(bool(cell.strip()) for cell in row) > 1:
                fits = len(row) >= len(columns) and not "".join(row[len(columns) :]).strip()
                return _Header(columns, index, len(columns)) if fits else _Header(row, 0, 0)
    if not most:
        return _Header(next((row for row in top if len(row) > 1), ()), 0, 0)
    at = counts.index(most)
    if wanted is None:  # a header may leave a few columns unnamed, such as pandas' index
        at = next(at for at, count in enumerate(counts) if count >= max(2 * most / 3, min(2, most)))
    return _Header(top[at], at + 1, most)


def _places(path: Path, header: Sequence[str], wanted: Mapping[str, str]) -> dict[str, int]:
    found = [folded(name) for name in header]
    if not any(found):
        raise WardfedError(f"{path} has no table in its first {HEADER_WITHIN} rows")
    if absent := [name for name in wanted.values() if folded(name) not in found]:
        raise WardfedError(
            f"{path} has no column {quoted(absent)}. Its {len(header)} columns start with "
            f"{quoted(header, 12)}. A columns file (--columns) maps this hospital's names to the "
            "study's, or names every column of a file that has no header"
        )
    if twice := [name for name in wanted.values() if found.count(folded(name)) > 1]:
        raise WardfedError(f"{path} has more than one column {quoted(twice)}: rename or remove one")
    return {column: found.index(folded(name)) for column, name in wanted.items()}


def _filled(body: pl.DataFrame) -> NDArray[np.bool_]:
    filled = np.zeros(len(body), dtype=bool)
    for cells in body.iter_columns():
        if len(unsure := np.flatnonzero(~filled)):
            filled[unsure] = _has_value(cells.gather(unsure))
    return filled


def _is_total(first_column: pl.Series, row: int) -> bool:
    cell = first_column[row]
    is_named_so = isinstance(cell, str) and folded(cell).rstrip(":") in _TOTALS
    return is_named_so and (first_column == cell).sum() == 1


def _has_value(cells: pl.Series) -> NDArray[np.bool_]:
    if cells.dtype == pl.String:
        return (cells.str.strip_chars(" \t\r\xa0\x1a") != "").fill_null(False).to_numpy()
    return cells.is_not_null().to_numpy()
