"""Hands a data frame to the same reader that a hospital's files go through."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Protocol, runtime_checkable

import polars as pl

from wardfed_common.errors import WardfedError

_ROW = "wardfed row number"  # keeps a row of missing values from passing for an empty line
_STEM = "wardfed-frame"
_FIRST_ROW = {"csv": 2, "parquet": 1}


@runtime_checkable
class PandasFrame(Protocol):
    def to_csv(self, *args: Any, **options: Any) -> Any: ...

    def reset_index(self, *args: Any, **options: Any) -> Any: ...


Table = pl.DataFrame | PandasFrame | Path | str
"""A Polars or pandas data frame, or the path of a file."""


def as_file(table: Table, folder: Path, name: str) -> Path:
    """A frame is written into `folder`; a path stays as it is."""
    if isinstance(table, str | Path):
        return Path(table)
    if isinstance(table, pl.DataFrame):
        plain = table.select(~pl.selectors.object())
        plain.write_parquet(file := folder / f"{_STEM}.parquet")
    elif isinstance(table, PandasFrame):
        _write_pandas(table, file := folder / f"{_STEM}.csv", name)
    else:
        raise WardfedError(f"{name} must be a data frame or a path, not {type(table).__name__}")
    return file


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A private one. An error about a frame in it names no file, and counts rows from 0."""

    def named(match: re.Match[str]) -> str:
        row = f", position {int(match[2]) - _FIRST_ROW[match[1]]}" if match[2] else ""
        return f"the data frame{row}"

    with TemporaryDirectory(prefix="wardfed-") as folder:
        try:
            yield Path(folder)
        except WardfedError as error:
            file = rf"{re.escape(folder)}\S*?{_STEM}\.(csv|parquet)(?:, row (\d+))?"
            error.args = (re.sub(file, named, str(error)).replace(f"{_ROW!r}, ", ""),)
            raise


def _write_pandas(frame: Any, file: Path, name: str) -> None:
    """A named index is a column like any other."""
    if (columns := getattr(frame, "columns", None)) is None or columns.nlevels > 1:
        raise WardfedError(f"{name} must be a data frame with one level of column names")
    named = [level for level in frame.index.names if level is not None and level not in columns]
    frame = (frame.reset_index(named) if named else frame).reset_index(drop=True)
    # With this line ending, a cell that holds either half of it is quoted.
    frame.to_csv(file, index_label=_ROW, lineterminator="\r\n")
