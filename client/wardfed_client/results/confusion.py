"""A confusion matrix from which no count of a few patients can be read, or worked out."""

from collections.abc import Sequence

from wardfed_client.results.page import Table
from wardfed_client.results.small_counts import is_small, shown
from wardfed_common.crypto.fixed_point import Vector


def confusion_table(classes: Sequence[str], confusion: Vector, least: int) -> Table:
    """A hidden cell would follow from the total and the others, so then those are rounded."""
    note, step = "A row for each true class, and a column for each predicted one.", 1
    if is_small(confusion, least).any():
        step = 2 * least
        note += f" As some counts are under {least}, the others are rounded to the nearest {step}."

    def cell(count: float) -> str:
        return shown(count if count < least else (count + step // 2) // step * step, least)

    rows = [[name, *map(cell, counts)] for name, counts in zip(classes, confusion, strict=True)]
    return Table(["True ↓ Predicted →", *classes], rows, note)
