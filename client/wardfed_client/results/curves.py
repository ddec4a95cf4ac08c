"""The curves that any trained classifier or study has: ROC, calibration and convergence."""

from collections.abc import Sequence

import numpy as np
from scipy.special import expit

from wardfed_client.results.plots import Curve, Plot, line_chart, linear_axis, log_axis
from wardfed_client.results.small_counts import safe_cuts
from wardfed_common.crypto.fixed_point import Vector

_CALIBRATION_GROUPS = 10
_CLOSEST = 1e-12


def risk_plots(
    classes: Sequence[str], histogram: Vector, edges: Vector, least: int
) -> list[str | Plot]:
    """`edges[k]` are the log odds between the bins of `histogram[k]`, for the last classes.

    A curve merged into one step would be the diagonal, however good the model, so it is left out.
    """
    drawn = [
        place
        for place, counts in enumerate(histogram)
        if counts.sum(axis=1).all() and len(safe_cuts(counts[:, ::-1], least)) > 2
    ]
    parts: list[str | Plot] = []
    if len(drawn) < len(histogram):
        parts.append(f"A class has no curves if they would give away a count under {least}.")
    if drawn:
        names = [classes[place - len(histogram)] for place in drawn]
        bounds = np.pad(expit(edges[drawn]), ((0, 0), (1, 1)), constant_values=(0, 1))
        risks = (bounds[:, 1:] + bounds[:, :-1]) / 2
        parts.append(roc_plot(names, histogram[drawn], least))
        parts.append(calibration_plot(names, histogram[drawn], risks, least))
    return parts


def roc_plot(classes: Sequence[str], histogram: Vector, least: int) -> Plot:
    """`histogram[k]` counts, by rising risk of class k, the others and then its own patients."""
    curves = []
    for name, counts in zip(classes, histogram[:, :, ::-1], strict=True):
        if counts.sum(axis=1).all():
            pieces = np.add.reduceat(counts, safe_cuts(counts, least)[:-1], axis=1)
            x, y = np.cumsum(np.column_stack([[0, 0], pieces]), axis=1)
            curves.append(Curve(name, x / x[-1], y / y[-1]))
    axes = linear_axis("1 − specificity", 0, 1), linear_axis("Sensitivity", 0, 1)
    caption = f"ROC curve. Steps of fewer than {least} patients are merged."
    return line_chart(caption, *axes, curves, diagonal=True)


def calibration_plot(classes: Sequence[str], histogram: Vector, risks: Vector, least: int) -> Plot:
    """`risks[k]` has the predicted probability in the middle of each bin."""
    curves = []
    for name, counts, risk in zip(classes, histogram, risks, strict=True):
        rows = counts.sum(axis=0)
        if not rows.any():
            continue
        # Groups are made of the ROC curve's pieces, so that neither can be taken from the other.
        starts = len(rows) - np.array(safe_cuts(counts[:, ::-1], least)[:0:-1])
        starts = starts[np.add.reduceat(rows, starts) > 0]
        before = (np.cumsum(rows) - rows)[starts]
        tenth = before * _CALIBRATION_GROUPS // rows.sum()
        starts = starts[np.unique(tenth, return_index=True)[1]]
        size, expected, seen = np.add.reduceat([rows, rows * risk, counts[1]], starts, axis=1)
        curves.append(Curve(name, expected / size, seen / size, dotted=True))
    top = max((max(curve.x.max(), curve.y.max()) for curve in curves), default=1.0)
    axes = linear_axis("Predicted probability", 0, top), linear_axis("Observed share", 0, top)
    caption = "Calibration, in up to ten groups of predicted risk."
    return line_chart(caption, *axes, curves, diagonal=True)


def convergence_plots(history: Vector) -> list[Plot]:
    """`history` has rows of round, loss and distance."""
    history = history.reshape(-1, 3)
    rounds, loss, distance = history[np.isfinite(history).all(axis=1)].T
    if not len(rounds):
        return []
    distance = np.maximum(distance, _CLOSEST)
    x, dotted = linear_axis("Round", rounds.min(), rounds.max(), finest=1), len(rounds) < 40
    losses = linear_axis("Mean loss", loss.min(), loss.max())
    distances = log_axis("Distance", distance.min(), distance.max())
    return [
        line_chart("Loss over all hospitals.", x, losses, [Curve("", rounds, loss, dotted)]),
        line_chart("Distance from agreement.", x, distances, [Curve("", rounds, distance, dotted)]),
    ]
