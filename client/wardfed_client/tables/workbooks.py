"""Reads the sheet of a workbook that holds the table, with every cell as text."""

from pathlib import Path

import fastexcel
import polars as pl

from wardfed_client.tables.headers import HEADER_WITHIN, Header, Sought, find_header, has_label
from wardfed_common.errors import WardfedError
from wardfed_common.names import quoted


def read_workbook(path: Path, sought: Sought, sheet: str | None) -> tuple[Header, pl.DataFrame]:
    book = fastexcel.read_excel(path)
    if sheet is not None and sheet not in book.sheet_names:
        raise WardfedError(f"{path} has no sheet {sheet!r}, only {quoted(book.sheet_names)}")
    sheets = {
        name: _load(book, name, "string") for name in ([sheet] if sheet else book.sheet_names)
    }
    headers = {
        name: find_header(frame.head(HEADER_WITHIN).fill_null("").rows(), sought)
        for name, frame in sheets.items()
    }
    fits = {name: (has_label(h.names, sought), h.matches) for name, h in headers.items()}
    best, *others = (name for name, fit in fits.items() if fit == max(fits.values()))
    if others and sought.wanted and headers[best].matches >= len(sought.wanted):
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
