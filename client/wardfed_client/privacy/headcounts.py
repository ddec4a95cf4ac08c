"""Counts that come before a sum of values by group, and say where it would hide each patient."""

import numpy as np
from numpy.typing import NDArray

from wardfed_client.contract import Keys
from wardfed_client.data.tables.rows import Mask
from wardfed_common.crypto.fixed_point import Vector

_OUTSIDERS = 3  # the sum and the squares of two values give both


def headcounts(cells: NDArray[np.intp], size: int, whose: Keys | None, least: int) -> Vector:
    """Of each cell: its rows, and its patients up to `least` and up to three. Cell −1 is left out.

    All the patients would show every cell of a hospital's only patient with two rows.
    """
    counts = patients = np.bincount(cells + 1, minlength=size + 1)[1:]
    if whose is not None:
        pairs = np.unique(np.unique(whose, return_inverse=True)[1] * (size + 1) + cells + 1)
        patients = np.bincount(pairs % (size + 1), minlength=size + 1)[1:]
    return np.array([counts, np.minimum(patients, least), np.minimum(patients, _OUTSIDERS)], float)


def is_spread(total: Vector) -> Mask:
    """Whichever hospital takes its own part from the sum, three patients or more are left."""
    return np.asarray(total[2] >= 2 * _OUTSIDERS)


def hides_each(total: Vector, least: int) -> Mask:
    """True too for an empty cell, and for one whose patients are all in one hospital.

    A smallest count of 1 accepts any cell.
    """
    is_in_one = (total[2] == _OUTSIDERS) & ((total[1] > _OUTSIDERS) | (least <= _OUTSIDERS))
    is_enough = (total[1] >= least) & (is_spread(total) | is_in_one)
    return np.asarray(is_enough | (total[0] == 0) | (least == 1))
