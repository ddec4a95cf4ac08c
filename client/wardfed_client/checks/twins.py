"""Finds that another hospital has the very same rows.

Each hospital puts a hash of all its rows into a few slots that the hash picks. One that finds its
own hash in what the rest put into such a slot has a twin. Others' hashes can hide a twin, which
is rare with so many slots, and cannot feign one.
"""

import hashlib
from math import pi

import numpy as np

from wardfed_client.checks.columns import Columns
from wardfed_common.crypto.fixed_point import Vector

_SLOTS = 16  # for each hospital
_COPIES = 6
_BITS = 34
_SURPRISE = 30  # nats: rows that are less unlikely could be alike by chance, or be guessed


def slots(own: Columns, hospitals: int) -> Vector:
    filled = np.zeros(_SLOTS * max(hospitals, 8))
    if _surprise(own) >= _SURPRISE:
        digest = hashlib.shake_256(np.sort(own.keys).astype("<u8").data).digest(8 + 8 * _COPIES)
        value, *places = np.frombuffer(digest, "<u8").tolist()
        filled[[place % len(filled) for place in places]] = value >> (64 - _BITS) | 1 << (_BITS - 1)
    return filled


def has_twin(own: Vector, rest: Vector) -> bool:
    mine = own > 0
    return bool(((rest[mine] > 0) & (rest[mine] % own[mine] == 0)).any())


def _surprise(own: Columns) -> float:
    """Roughly −log of the chance that another hospital has as many rows of each kind."""
    columns = [*own.numbers.values(), *(places for places, _ in own.levels.values()), *own.traits]
    mixed = sum(np.nan_to_num(column) * pi ** (1 / (2 + k)) for k, column in enumerate(columns))
    counts = np.unique(mixed, return_counts=True)[1]
    return float(np.log(4 * pi * counts).sum() / 2)
