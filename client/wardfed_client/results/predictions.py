"""A classifier's predictions as the columns that `predict` prints."""

from collections.abc import Sequence

import polars as pl

from wardfed_common.crypto.fixed_point import Vector


def class_predictions(classes: Sequence[str], p: Vector) -> pl.DataFrame:
    """`p` has a row of probabilities for each class."""
    frame = pl.DataFrame({"prediction": pl.Series(classes).gather(p.argmax(axis=0))})
    if len(classes) == 2:
        return frame.with_columns(probability=p[1])
    each = (pl.Series(f"probability_{name}", row) for name, row in zip(classes, p, strict=True))
    return frame.with_columns(pl.Series("probability", p.max(axis=0)), *each)
