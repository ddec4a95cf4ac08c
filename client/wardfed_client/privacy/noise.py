"""Noise and batches, from a secret that only this hospital has. The study's seed has no part."""

import hashlib
from dataclasses import dataclass, field
from math import frexp, log, sqrt

import numpy as np
from numpy.typing import NDArray

from wardfed_client.privacy.budget import Schedule
from wardfed_common.crypto.fixed_point import Vector
from wardfed_common.crypto.keys import Stream, stream
from wardfed_common.errors import WardfedError

_GRID_BITS = 16  # below the noise's deviation
_TAIL = 2.0**-8


@dataclass(frozen=True)
class Noise:
    secret: bytes = field(repr=False)
    schedule: Schedule
    honest: int
    """Hospitals whose shares add up to the scheduled noise."""

    def deviation(self, release: str, hospitals: float = 1) -> float:
        """Of the noise in a total of so many hospitals."""
        return self.schedule[release].multiplier * sqrt(hospitals / self.honest)

    def added(self, release: str, number: int, clean: Vector) -> Vector:
        """`clean` is a sum to which one patient adds a vector of length at most 1.

        The noise follows from the sum as well as the secret. So making a release again gives the
        same values, and no noise ever covers two sums, whose difference it would leave bare.
        """
        digest = hashlib.sha256(np.ascontiguousarray(clean, "<f8").data).hexdigest()
        deviation = self.deviation(release)
        noisy = clean + deviation * gaussian(self._stream(release, number, digest), len(clean))
        # The last bits of a floating-point sum can tell which of two values it began from.
        grid = 2.0 ** (frexp(deviation)[1] - _GRID_BITS)
        return np.asarray(np.rint(noisy / grid) * grid)

    def batch(self, release: str, number: int, sizes: NDArray[np.intp]) -> NDArray[np.intp]:
        """Takes each patient with the scheduled chance, and then one of that patient's examples.

        Patients have `sizes` examples, which are numbered patient after patient.
        """
        words = self._stream(release, number, "batch")
        chance, which = _uniform(words, 2 * len(sizes)).reshape(2, -1)
        chosen = np.cumsum(sizes) - sizes + np.minimum((which * sizes).astype(np.intp), sizes - 1)
        return np.asarray(chosen[chance < self.schedule[release].rate])

    def _stream(self, release: str, number: int, use: str) -> Stream:
        if not 0 <= number < self.schedule[release].times:
            raise WardfedError(f"the central server asks for more {release} than were paid for")
        return stream(self.secret, f"privacy {release} {number} {use}".encode())


def gaussian(words: Stream, count: int) -> Vector:
    """Standard normal values, with the endless tails that the accountant assumes.

    One uniform number reaches only 8 deviations, less than a patient can move a sum by at a large
    ε. So a draw that falls into a tail is placed within that tail by another, and so on.
    """
    from scipy.special import ndtri_exp  # slow to load, and most studies never come here

    first = _uniform(words, count)
    beyond, depth = np.minimum(first, 1 - first), np.zeros(count)
    while len(deep := np.flatnonzero(beyond < _TAIL)):
        beyond[deep] = _uniform(words, len(deep))
        depth[deep] += 1
    return np.asarray(np.copysign(ndtri_exp(np.log(beyond) + depth * log(_TAIL)), first - 0.5))


def _uniform(words: Stream, count: int) -> Vector:
    return np.asarray(((words(count) >> np.uint64(12)) + 0.5) * 2.0**-52)


def shrinking(lengths: Vector) -> Vector:
    """What to multiply each patient's vector by, so that it is no longer than 1."""
    return 1 / np.maximum(lengths, 1)
