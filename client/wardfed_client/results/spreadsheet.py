"""CSV in which text stays text when a spreadsheet opens it."""

import polars as pl

_FORMULA = r"^(\s*[=+\-@]|[\t\r])"
_NUMBER = r"^[+-]?\d+(\.\d+)?$"


def as_csv(frame: pl.DataFrame) -> str:
    """Text that would run as a formula gets a leading apostrophe. Numbers keep their sign."""
    text = pl.col(pl.String)
    is_formula = text.str.contains(_FORMULA) & ~text.str.contains(_NUMBER)
    return frame.with_columns(
        pl.when(is_formula).then("'" + text).otherwise(text).name.keep()
    ).write_csv()
