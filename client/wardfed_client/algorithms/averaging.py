"""The weighted mean of the hospitals' candidates, as a sealed sum.

Each hospital multiplies by its share first, so the total needs no headroom. A small model goes in
the wide format. A large one goes in the narrow format, with a scale for each tensor that follows
the opened totals. A hospital whose tensor has outgrown its scale seals zeros and says so inside
the sum; everyone then seals the same candidate again, at a scale that fits.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from wardfed_client.program import Arrays, Progress
from wardfed_common.crypto.fixed_point import Floats, Values, Vector

LARGEST_WIDE_MODEL = 800  # up to here the wide format fills one ciphertext, so it costs nothing

# In bits, by which a scale exceeds the largest value under it.
_MARGIN = 2  # when it is set
_SLACK = 5  # past this it is tightened for the next round
_COARSE = 12  # past this too little is left of the values, and they are sealed again


@dataclass(frozen=True)
class Mean:
    """An opened total."""

    progress: Progress
    """With the centre and the scales, or else with `repeat` set."""
    figures: Vector
    """The weighted mean of the hospitals' figures."""


@dataclass(frozen=True)
class Averaging:
    sizes: Sequence[int]
    """Of the tensors that a candidate is made of."""

    @property
    def is_wide(self) -> bool:
        return sum(self.sizes) <= LARGEST_WIDE_MODEL

    def start(self, before: Progress) -> Progress:
        scales = before.notes.get("scales", np.full(len(self.sizes), _MARGIN + 1))
        return Progress(before.centre, {**before.notes, "scales": scales})

    def seal(self, z: Floats, share: float, figures: Vector, notes: Arrays) -> Values:
        """A float32 candidate takes half the room of a float64 one."""
        if self.is_wide:
            return Values(share * np.concatenate([[1.0], figures, z]))
        narrow, bounds = np.empty_like(z), np.ldexp(1.0, notes["scales"])
        peaks = np.array([max(tensor.max(), -tensor.min()) for tensor in self._split(z)], float)
        for tensor, scaled, peak, bound in zip(
            self._split(z), self._split(narrow), peaks, bounds, strict=True
        ):
            np.multiply(tensor, float(share / bound) if peak <= bound else 0.0, out=scaled)
        overflows = np.where(peaks <= bounds, 0, peaks)
        return Values(np.concatenate([[share], share * figures, share * peaks, overflows]), narrow)

    def open(self, total: Values, notes: Arrays, all_fresh: bool) -> Mean:
        shares, rest = total.wide[0], total.wide[1:]
        if self.is_wide:
            figures, centre = np.split(rest / shares, [-sum(self.sizes)])
            return Mean(Progress(centre, notes), figures)
        figures, peaks, overflows = np.split(rest, [-2 * len(self.sizes), -len(self.sizes)])
        scales, peaks = notes["scales"], np.maximum(peaks / shares, overflows)
        room = np.where(peaks > 0, scales - np.frexp(peaks)[1], _MARGIN)
        # A scale that has just been widened is not too coarse, however far above the mean it is.
        repeat = bool(overflows.any() or ((room > _COARSE).any() and not notes.get("widened")))
        # A new scale voids held candidates, so it waits for everyone unless it has to be now.
        rescale = repeat or (all_fresh and bool(((room < 1) | (room > _SLACK)).any()))
        # No scale tightens while another overflows, or two tensors could take turns for ever.
        fitting = np.maximum(scales - room + _MARGIN, scales if overflows.any() else scales - room)
        notes = {**notes, "scales": fitting if rescale else scales}
        notes["widened"] = np.array(overflows.any())
        if repeat:
            return Mean(Progress(None, notes, rescaled=True, repeat=True), figures / shares)
        for tensor, scale in zip(self._split(total.narrow), scales, strict=True):
            tensor *= float(np.ldexp(1 / shares, scale))
        return Mean(Progress(total.narrow, notes, rescaled=rescale), figures / shares)

    def _split(self, vector: Floats) -> list[Floats]:
        return np.split(vector, np.cumsum(self.sizes)[:-1])
