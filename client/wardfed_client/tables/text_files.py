"""Reads a table of separated values, with every cell as text and in its own column."""

import csv
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

import polars as pl

from wardfed_client.tables.headers import HEADER_WITHIN, Header, Sought, find_header, places_in
from wardfed_common.errors import WardfedError

SEPARATORS = ",;\t|"
PADDING = " \t\r\xa0\x1a"
_LONGEST_LINE = 1 << 17  # the csv module's limit on one field
_BLOCK = 1 << 14  # rows that are held as Python's strings at one time


def read_text(path: Path, sought: Sought) -> tuple[Header, pl.DataFrame, str]:
    """The header, the rows under it, and the separator."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        lines = [file.readline(_LONGEST_LINE) for _ in range(HEADER_WITHIN)]
    tops = {
        mark: [*csv.reader(lines, delimiter=mark, skipinitialspace=True)] for mark in SEPARATORS
    }
    headers = {mark: find_header(top, sought) for mark, top in tops.items()}

    def fit(mark: str) -> tuple[int, ...]:
        """With no names to look for, decimal commas could win on width, but not on even rows."""
        width = len(headers[mark].names)
        even = sum(len(row) == width > 1 for row in tops[mark]) if sought.wanted is None else 0
        return even, headers[mark].matches, width

    separator = max(headers, key=fit)
    header = headers[separator]
    names = {name: name for name in sought.wanted or ()}
    places_in(path, header.names, names)  # before the long read
    width = _usual_width(tops[separator][header.rows_above_data :], header)
    body = _rows(path, lines, header, separator, width)
    if (index := _ditto_mark(body, separator, width)) is not None:
        raise WardfedError(
            f"{path}, row {index + header.rows_above_data + 1}: a lone quotation mark makes one "
            "cell of the rows that follow. If it means the same as above, write the value out"
        )
    return header, body, separator


def _rows(
    path: Path, lines: Sequence[str], header: Header, separator: str, width: int
) -> pl.DataFrame:
    above = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    for _ in islice(above, header.rows_above_data):
        pass
    if not any(line.endswith("\r") for line in lines[: max(1, above.line_num)]):
        with suppress(pl.exceptions.ComputeError, pl.exceptions.SchemaError):
            body = _regular_rows(path, above.line_num, separator, width)
            spare = (cells.str.strip_chars(PADDING) for cells in body[:, len(header.names) :])
            if not any((cells != "").any() for cells in spare):
                return body
    return _irregular_rows(path, header, separator, width)


def _ditto_mark(body: pl.DataFrame, separator: str, width: int) -> int | None:
    """Two such marks in a column are valid CSV, for one cell that holds the whole rows between."""
    for cells in body.iter_columns():
        if width > 1 and (long := cells.str.len_bytes() >= width).any():
            texts = cells.filter(long)
            lines = texts.str.count_matches(r"\r\n?|\n")
            is_rows = texts.str.count_matches(separator, literal=True) == lines * (width - 1)
            is_rows &= (lines > 0) & texts.str.contains(rf"^[{separator}\r\n]")
            if is_rows.any():
                return int(long.arg_true().filter(is_rows)[0])
    return None


def _usual_width(rows: Sequence[Sequence[str]], header: Header) -> int:
    """Wider than the header where most rows end in a separator."""
    widths = Counter(max(len(row), len(header.names)) for row in rows if _has_value(row))
    return max(sorted(widths), key=widths.__getitem__, default=len(header.names))


def _regular_rows(path: Path, lines_above: int, separator: str, width: int) -> pl.DataFrame:
    """Quick, and fails on any row that is too wide or oddly quoted."""
    return pl.read_csv(
        path,
        has_header=False,
        separator=separator,
        skip_lines=lines_above,
        schema=_schema(width),
        missing_columns="insert",
        raise_if_empty=False,
        glob=False,
    )


def _irregular_rows(path: Path, header: Header, separator: str, width: int) -> pl.DataFrame:
    """Slower, but takes mixed line endings and a quotation mark for inches, and names a fault."""
    schema = _schema(len(header.names))
    blocks = [pl.DataFrame(schema=schema)]
    with path.open(encoding="utf-8-sig", newline="") as file:
        rows = _even_rows(path, file, header, separator, width)
        while block := [*islice(rows, _BLOCK)]:
            blocks.append(pl.DataFrame(block, schema, orient="row"))
    return pl.concat(blocks, rechunk=True)


def _even_rows(
    path: Path, lines: Iterable[str], header: Header, separator: str, width: int
) -> Iterator[list[str]]:
    """A stray separator shifts a row's cells, even if the one that it pushes out is empty."""
    named, number = len(header.names), 0
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for number, row in enumerate(reader, 1):
            if number <= header.rows_above_data:
                continue
            if _has_value(row if len(row) > width else row[named:]):
                raise WardfedError(
                    f"{path}, row {number}: it has more cells than the {named} columns. A value "
                    f"that holds {separator!r} needs quotes around it, and every column a name"
                )
            yield row[:named] + [""] * (named - len(row))
    except csv.Error:
        raise WardfedError(f"{path}, row {number + 1}: a quotation mark is left open") from None


def _schema(width: int) -> pl.Schema:
    return pl.Schema({f"column_{place}": pl.String() for place in range(width)})


def _has_value(cells: Sequence[str]) -> bool:
    return any(cell.strip(PADDING) for cell in cells)
