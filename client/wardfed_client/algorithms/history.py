"""A study's figures by round. They travel sealed with each candidate, so they are kept short."""

from collections.abc import Sequence

import numpy as np

from wardfed_common.crypto.fixed_point import Vector

LONGEST_HISTORY = 128


def extended(history: Vector, point: Sequence[float]) -> Vector:
    """Each row begins with its round. A full history loses the row that leaves the least gap."""
    history = history[history[:, 0] < point[0]]  # a new edition counts from the start again
    if len(history) >= LONGEST_HISTORY:
        history = np.delete(history, 1 + np.argmin(history[2:, 0] - history[:-2, 0]), axis=0)
    return np.vstack([history, point])
