"""Bridges the short gaps in a signal. A long one stays NaN, which makes the example missing."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_SHORT_SECONDS, _SHORT_SAMPLES = 0.02, 2  # a quarter of a heartbeat's QRS complex
_MOST_BRIDGED = 0.1  # of a lead's samples


def bridged(lead: NDArray[Any], rate: float) -> tuple[NDArray[Any], bool]:
    """With straight lines, and whether there were any to draw. A `rate` of 0 is unknown."""
    is_gap = np.isnan(lead)
    if not is_gap.any() or is_gap.all():
        return lead, False
    starts, ends = np.flatnonzero(np.diff(is_gap, prepend=False, append=False)).reshape(-1, 2).T
    lengths = ends - starts
    is_short = lengths <= max(_SHORT_SAMPLES, _SHORT_SECONDS * rate)
    places = np.flatnonzero(is_gap)[np.repeat(is_short, lengths)]
    if not 0 < len(places) <= _MOST_BRIDGED * len(lead):
        return lead, False
    whole = lead.copy()
    whole[places] = np.interp(places, np.flatnonzero(~is_gap), lead[~is_gap])
    return whole, True
