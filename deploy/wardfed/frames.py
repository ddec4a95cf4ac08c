"""Hands a data frame to the same reader that a hospital's files go through."""

from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import polars as pl

from wardfed_common.errors import WardfedError

_ROW = "wardfed row number"  # keeps a row of missing values from passing for an empty line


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
        table.with_row_index(_ROW).write_parquet(file := folder / f"{name}.parquet")
    elif isinstance(table, PandasFrame):
        table.reset_index(drop=True).to_csv(file := folder / f"{name}.csv", index_label=_ROW)
    else:
        raise WardfedError(f"{name} must be a data frame or a path, not {type(table).__name__}")
    return file
