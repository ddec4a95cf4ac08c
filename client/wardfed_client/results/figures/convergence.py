"""The loss, and the distance from agreement, by round."""

import numpy as np

from wardfed_client.results.figures.axes import Axis
from wardfed_client.results.figures.lines import Curve, line_chart
from wardfed_client.results.figures.svg import Figure
from wardfed_common.crypto.fixed_point import Vector

_CLOSEST = 1e-12


def convergence_figures(history: Vector) -> list[Figure]:
    """`history` has rows of round, loss and distance."""
    history = history.reshape(-1, 3)
    rounds, loss, distance = history[np.isfinite(history).all(axis=1)].T
    if not len(rounds):
        return []

    def by_round(name: str, caption: str, y: Axis, values: Vector) -> Figure:
        axes = Axis("Round", "whole"), y
        return line_chart(name, caption, axes, [Curve("", rounds, values)], len(rounds) < 40)

    distance = np.maximum(distance, _CLOSEST)
    return [
        by_round("loss", "Loss over all hospitals.", Axis("Mean loss"), loss),
        by_round("distance", "Distance from agreement.", Axis("Distance", "log"), distance),
    ]
