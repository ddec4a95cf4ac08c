"""A classifier's ROC and calibration curves, from a histogram of predicted risk."""

from collections.abc import Sequence

import numpy as np
from scipy.special import expit

from wardfed_client.results.figures.axes import Axis
from wardfed_client.results.figures.lines import Curve, line_chart
from wardfed_client.results.figures.svg import Figure
from wardfed_client.results.small_counts import safe_cuts
from wardfed_common.crypto.fixed_point import Vector

_CALIBRATION_GROUPS = 10


def risk_figures(
    classes: Sequence[str], histogram: Vector, edges: Vector, least: int
) -> list[str | Figure]:
    """`edges[k]` are the log odds between the bins of `histogram[k]`, for the last classes.

    A curve merged into one step would be the diagonal, however good the model, so it is left out.
    """
    drawn = [
        place
        for place, counts in enumerate(histogram)
        if counts.sum(axis=1).all() and len(safe_cuts(counts[:, ::-1], least)) > 2
    ]
    parts: list[str | Figure] = []
    if len(drawn) < len(histogram):
        parts.append(f"A class has no curves if they would give away a count under {least}.")
    if drawn:
        names = [classes[place - len(histogram)] for place in drawn]
        bounds = np.pad(expit(edges[drawn]), ((0, 0), (1, 1)), constant_values=(0, 1))
        risks = (bounds[:, 1:] + bounds[:, :-1]) / 2
        parts.append(_roc(names, histogram[drawn], least))
        parts.append(_calibration(names, histogram[drawn], risks, least))
    return parts


def _roc(classes: Sequence[str], histogram: Vector, least: int) -> Figure:
    """`histogram[k]` counts, by rising risk of class k, the others and then its own patients."""
    curves = []
    for name, counts in zip(classes, histogram[:, :, ::-1], strict=True):
        pieces = np.add.reduceat(counts, safe_cuts(counts, least)[:-1], axis=1)
        x, y = np.cumsum(np.column_stack([[0, 0], pieces]), axis=1)
        curves.append(Curve(name, x / x[-1], y / y[-1]))
    axes = Axis("1 − specificity"), Axis("Sensitivity")
    caption = f"ROC curve. Steps of fewer than {least} patients are merged."
    return line_chart("roc", caption, axes, curves, diagonal=True)


def _calibration(classes: Sequence[str], histogram: Vector, risks: Vector, least: int) -> Figure:
    """`risks[k]` has the predicted probability in the middle of each bin."""
    curves = []
    for name, counts, risk in zip(classes, histogram, risks, strict=True):
        rows = counts.sum(axis=0)
        # Groups are made of the ROC curve's pieces, so that neither can be taken from the other.
        starts = len(rows) - np.array(safe_cuts(counts[:, ::-1], least)[:0:-1])
        starts = starts[np.add.reduceat(rows, starts) > 0]
        before = (np.cumsum(rows) - rows)[starts]
        tenth = before * _CALIBRATION_GROUPS // rows.sum()
        starts = starts[np.unique(tenth, return_index=True)[1]]
        size, expected, seen = np.add.reduceat([rows, rows * risk, counts[1]], starts, axis=1)
        curves.append(Curve(name, expected / size, seen / size))
    both = 0, max(max(curve.x.max(), curve.y.max()) for curve in curves)
    axes = Axis("Predicted probability", includes=both), Axis("Observed share", includes=both)
    caption = "Calibration, in up to ten groups of predicted risk."
    return line_chart("calibration", caption, axes, curves, points=True, diagonal=True)
