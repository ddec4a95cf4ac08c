"""Reads a table of separated values, with every cell as text and in its own column."""

import csv
import io
import re
from codecs import BOM_UTF8
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import numpy as np
import polars as pl

from wardfed_client.data.tables.headers import (
    HEADER_WITHIN,
    Header,
    RawTable,
    Sought,
    find_header,
    places_in,
)
from wardfed_client.data.tables.memory import CELL, check_memory
from wardfed_common.errors import WardfedError

SEPARATORS = ",;\t|"
PADDING = " \t\r\xa0\x1a\0"
NAME_ENCODING = (
    'save it again as CSV UTF-8, or name its encoding in a columns file, as in encoding = "'
    'windows-1252"'
)
_LONGEST_LINE = 1 << 17  # the csv module's limit on one field
_BLOCK = 1 << 14  # rows that are held as Python's strings at one time
_R_HEADER = re.compile(r'"[^"]*"( "[^"]*")+\s*')  # write.table separates with spaces


@dataclass(frozen=True)
class _Layout:
    path: Path
    data: bytes
    """As UTF-8."""
    sought: Sought
    header: Header
    separator: str
    lines_above: int
    width: int
    """Of the usual row."""

    @property
    def named(self) -> int:
        """How many cells a row needs to reach the last column that has a name."""
        return max(place + 1 for place, name in enumerate(self.header.names) if name.strip())

    def fault(self, row: int, problem: str) -> WardfedError:
        return WardfedError(f"{self.path}, row {row}: {problem}")


def as_utf8(data: bytes, encoding: str | None = None) -> tuple[bytes, bool]:
    """Also whether it was no Unicode, and was taken for the Western code page of Windows.

    Statistics cannot tell code pages apart from the few letters that a table has.
    """
    if encoding:
        return data.decode(encoding).encode().removeprefix(BOM_UTF8), False
    if data.isascii():
        return data, False
    from bs4.dammit import UnicodeDammit

    found = UnicodeDammit(data, user_encodings=["utf-8", "windows-1252", "latin-1"])
    if found.original_encoding == "utf-8":
        return data.removeprefix(BOM_UTF8), False
    return str(found.unicode_markup).encode(), not str(found.original_encoding).startswith("utf")


def top_lines(data: bytes) -> list[str]:
    file = _lines(data)
    return [file.readline(_LONGEST_LINE) for _ in range(HEADER_WITHIN)]


def read_text(path: Path, sought: Sought) -> RawTable:
    check_memory(path, 2 * path.stat().st_size)
    data, is_guessed = as_utf8(path.read_bytes(), sought.own.encoding)
    lines = top_lines(data)
    if "\0" in lines[0]:
        raise WardfedError(f"{path} does not read as text. If it is a table, {NAME_ENCODING}")
    if len(lines[0]) == _LONGEST_LINE:
        raise WardfedError(
            f"the first line of {path} is over the limit of {_LONGEST_LINE:,} characters: export "
            "only the study's columns, or save it as Parquet"
        )
    if is_guessed and sought.is_private:
        raise WardfedError(f"{path} is not UTF-8, and [privacy] allows no guess: {NAME_ENCODING}")
    layout = _layout(path, data, lines, sought)
    hint = f". It was read as Windows-1252: if that is wrong, {NAME_ENCODING}" * is_guessed
    places_in(path, layout.header.names, {name: name for name in sought.wanted or ()}, hint)
    filled = [line for line in lines[layout.lines_above :] if line]
    rows = len(data) * len(filled) / max(1, len("".join(filled).encode()))
    check_memory(path, len(data) + CELL * rows * layout.width)
    # The two parsers differ on odd rows, so under [privacy] no row may choose between them.
    body = None if sought.is_private else _regular_rows(layout)
    body = _irregular_rows(layout) if body is None else body
    if (index := _ditto_mark(body, layout)) is not None:
        raise layout.fault(
            index + layout.header.rows_above_data + 1,
            "a lone quotation mark makes one cell of the rows that follow. If it means the same "
            "as above, write the value out. If it opens a note, take out the note's line breaks",
        )
    return RawTable(layout.header, body, layout.separator, is_guessed)


def _lines(data: bytes) -> io.TextIOWrapper:
    return io.TextIOWrapper(io.BytesIO(data), "utf-8", newline="")


def _layout(path: Path, data: bytes, lines: Sequence[str], sought: Sought) -> _Layout:
    marks = SEPARATORS + " " * bool(_R_HEADER.fullmatch(lines[0]))
    tops = {mark: [*csv.reader(lines, delimiter=mark, skipinitialspace=True)] for mark in marks}
    headers = {mark: find_header(top, sought) for mark, top in tops.items()}

    def fit(mark: str) -> tuple[int, ...]:
        """With no names to look for, decimal commas could win on width, but not on even rows."""
        header, width = headers[mark], len(headers[mark].names)
        if sought.wanted is None:
            return sum(len(row) == width > 1 for row in tops[mark]), header.matches, width
        return header.matches, -header.rows_above_data, width

    separator = max(headers, key=fit)
    header = headers[separator]
    above = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    list(islice(above, header.rows_above_data))  # to count their lines
    rows = [row for row in tops[separator][header.rows_above_data :] if _has_value(row)]
    has_row_names = sought.own.row_names
    if has_row_names is None and not sought.is_private:
        has_row_names = _has_row_names(lines[above.line_num :], rows, header)
    if has_row_names:
        header = replace(header, names=["", *header.names])
    # Wider than the header where most rows end in a separator.
    widths = Counter(max(len(row), len(header.names)) for row in rows)
    width = max(sorted(widths), key=widths.__getitem__, default=len(header.names))
    return _Layout(path, data, sought, header, separator, above.line_num, width)


def _has_row_names(lines: Sequence[str], rows: Sequence[Sequence[str]], header: Header) -> bool:
    """R's write.table puts a quoted number before each row, and no name above them."""
    return (
        all(len(row) == len(header.names) + 1 and row[-1].strip() for row in rows)
        and all(re.match(r'"\d+"', line) for line in lines if line.strip())
        and len({row[0] for row in rows}) == len(rows) > 0
    )


def _regular_rows(layout: _Layout) -> pl.DataFrame | None:
    """Quick, and gives up on any row that is too wide, too short or oddly quoted."""
    data, separator = layout.data, layout.separator
    above = top_lines(data)[: max(1, layout.lines_above)]
    if any(line.endswith("\r") for line in above):
        return None
    if b'"' in data and b' "' in data and re.search(f'[{separator}\n] +"'.encode(), data):
        return None
    with suppress(pl.exceptions.ComputeError, pl.exceptions.SchemaError):
        body = pl.read_csv(
            data,
            has_header=False,
            separator=separator,
            skip_lines=layout.lines_above,
            schema=_schema(layout.width),
            missing_columns="insert",
            raise_if_empty=False,
        )
        spare = (cells.str.strip_chars(PADDING) for cells in body[:, len(layout.header.names) :])
        if not any((cells != "").any() for cells in spare) and not _may_be_short(body, layout):
            return body
    return None


def _may_be_short(body: pl.DataFrame, layout: _Layout) -> bool:
    """Polars fills a short row up without a word, so the file's separators are counted."""
    if layout.sought.own.short_rows == "pad" or not body.to_series(layout.named - 1).has_nulls():
        return False
    above = "".join(top_lines(layout.data)[: layout.lines_above]).encode()
    data = np.frombuffer(layout.data, np.uint8)[len(above) :]
    blocks = np.array_split(data, len(data) // (1 << 20) + 1)
    found = sum(int(np.count_nonzero(block == ord(layout.separator))) for block in blocks)
    if b'"' in layout.data:
        inside = pl.all().str.count_matches(layout.separator, literal=True).sum()
        found -= sum(body.select(inside).row(0))
    empty = body.select(pl.all_horizontal(pl.all().is_null()).sum()).item()
    return found not in (len(body) * (layout.width - 1), (len(body) - empty) * (layout.width - 1))


def _irregular_rows(layout: _Layout) -> pl.DataFrame:
    """Slower, but takes mixed line endings and a quotation mark for inches, and names a fault."""
    schema, rows = _schema(len(layout.header.names)), _even_rows(layout)
    blocks = [pl.DataFrame(schema=schema)]
    while block := [*islice(rows, _BLOCK)]:
        blocks.append(pl.DataFrame(block, schema, orient="row"))
    return pl.concat(blocks, rechunk=True)


def _even_rows(layout: _Layout) -> Iterator[list[str]]:
    """A stray separator shifts a row's cells, even if the one that it pushes out is empty."""
    columns, named, number = len(layout.header.names), layout.named, 0
    lines, sought = _lines(layout.data), layout.sought
    reader = csv.reader(lines, delimiter=layout.separator, skipinitialspace=True, strict=True)
    try:
        for number, row in enumerate(reader, 1):
            if number <= layout.header.rows_above_data:
                continue
            if _has_value(row if len(row) > layout.width else row[columns:]):
                raise layout.fault(
                    number,
                    f"it has more cells than the {columns} columns. A value that holds "
                    f"{layout.separator!r} needs quotes around it, and every column a name. If "
                    "each row starts with its row name, as R writes them, say row_names = true "
                    "in a columns file",
                )
            if len(row) < named and _has_value(row):
                is_note = not _has_value(row[1:])
                if sought.is_private if is_note else sought.own.short_rows == "refuse":
                    raise layout.fault(
                        number,
                        f"it has {len(row)} cells for {named} columns, so its values may be in "
                        "the wrong ones. Complete it, or delete it if it is a note. If the file "
                        'leaves off empty cells at the end of rows, say short_rows = "pad" in a '
                        "columns file",
                    )
            yield row[:columns] + [""] * (columns - len(row))
    except csv.Error:
        raise layout.fault(number + 1, "a quotation mark is left open") from None


def _ditto_mark(body: pl.DataFrame, layout: _Layout) -> int | None:
    """Two such marks in a column are valid CSV, for one cell that holds the whole rows between."""
    separator, width = layout.separator, layout.width
    if width < 2 or b'"' not in layout.data:
        return None
    for cells in body.iter_columns():
        if (long := cells.str.len_bytes() >= width - 1).any():
            texts = cells.filter(long)
            lines = texts.str.count_matches(r"\r\n?|\n")
            marks = texts.str.count_matches(separator, literal=True)
            is_rows = (marks == lines * (width - 1)) & texts.str.contains(rf"^[{separator}\r\n]")
            if layout.sought.is_private:  # any cell that may hold another patient's row
                is_rows = marks >= (
                    1 if layout.sought.own.short_rows == "pad" else layout.named - 1
                )
            if (is_rows := is_rows & (lines > 0)).any():
                return int(long.arg_true().filter(is_rows)[0])
    return None


def _schema(width: int) -> pl.Schema:
    return pl.Schema({f"column_{place}": pl.String() for place in range(width)})


def _has_value(cells: Sequence[str]) -> bool:
    return any(cell.strip(PADDING) for cell in cells)
