"""Finds numbers such as 999, -9 or 0 that may stand for "not measured".

Up to four values at one end of a column are suspect if a gap parts them from the rest. The gap is
measured in the rest's spread, on a scale that turns logarithmic beyond the typical value, so that
the long tail of a cost or a count is no gap. The more patients share a value, and the more usual it
is as a code, the smaller the gap that it needs. `benchmarks/placeholders.py` measures the rule.
"""

import re
from collections.abc import Collection
from math import inf, log1p, sqrt

import numpy as np
from numpy.typing import NDArray

from wardfed_common.crypto.fixed_point import Vector

_SAMPLE = 5000  # values that show a column's spread
_MOST_CODES = 4  # at one end
_FEW_STEPS = 15
_NINES = (999, 999.9, 9999, 99999, -99, -999, -9999)
_LONG_CODE = re.compile(r"-?(99+[5-9]|888+|777+|666+|99+\.9+)|-(99|98|97|88|77|66)")
_SHORT_CODES = (0, -1, -7, -8, -9, 9, 77, 88, 97, 98, 99)
# The gap that a value needs if one patient has it, if two have, and if more have.
_LONG_GAPS, _SHORT_GAPS, _OTHER_GAPS = (0.8, 0.3, 0.1), (4.2, 2.0, 1.1), (inf, 6.0, 3.0)


def placeholders(values: Vector, settled: Collection[float] = ()) -> list[float]:
    """In rising order. The `settled` values are known to be what they say."""
    found: list[float] = []
    while codes := _outermost(values, [*settled, *found]):
        found += codes
    return sorted(found)


def _outermost(values: Vector, aside: list[float]) -> list[float]:
    sample = _sample(values := values[~np.isin(values, aside)] if aside else values)
    distinct, counts = np.unique(sample, return_counts=True)
    if not len(distinct):
        return []
    if spikes := [float(code) for code in _NINES if _is_spike(code, distinct, counts)]:
        return spikes
    # The ends are taken from every row, since a sample may miss a code or what lies next to it.
    inner = min(_MOST_CODES, len(distinct) - 1)
    outer = values[(values <= distinct[inner]) | (values >= distinct[-1 - inner])]
    ends, counts = np.unique(outer, return_counts=True)
    for size in range(1, min(_MOST_CODES + 1, len(ends) - 1)):
        for step in (1, -1):
            codes, edge = ends[::step][:size], ends[::step][size]
            rest = sample[step * sample >= step * edge][::step]
            shared = counts[::step][:size]
            needs = np.array(
                [_gaps(c, edge)[min(n, 3) - 1] for c, n in zip(codes, shared, strict=True)]
            )
            suspect = needs < inf  # a lone typing error further out hides no heap
            if (suspect.all() or shared[-1] > 2) and len(rest) > 1 and rest[0] != rest[-1]:
                codes, count = codes[suspect], int(shared[suspect].sum())
                if _is_apart(codes, count, needs[suspect].max(), edge, rest):
                    return [*map(float, codes)]
    return []


def _sample(values: Vector) -> Vector:
    sample = values[:: len(values) // _SAMPLE + 1]
    return np.sort(sample[~np.isnan(sample)])


def _is_spike(code: float, distinct: Vector, counts: NDArray[np.intp]) -> bool:
    """A run of nines needs no gap if it is far commoner than the values around it."""
    place = int(np.searchsorted(distinct, code))
    if len(distinct) < 2 or code not in distinct[place : place + 1]:
        return False
    around = np.delete(counts, place)[max(0, place - 5) : place + 5]
    return bool(counts[place] >= 3 + 3 * np.median(around))


def _is_apart(codes: Vector, count: int, needed: float, edge: float, rest: Vector) -> bool:
    """`codes` and `rest` run inwards from one end, and `edge` is the first value of the rest."""
    if codes[-1] == 0 < edge and count > 2 and _keeps_clear_of_zero(rest):
        return True
    if codes[-1] == 0 < edge and any(_is_count(edge, rest, digits) for digits in (0, 1)):
        return False
    is_usual = all(_gaps(code, edge) != _OTHER_GAPS for code in codes)
    if is_usual and _is_off_the_scale(codes[-1], count, edge, rest):
        return True
    typical = np.median(np.abs(rest[rest != 0]))
    scaled, half = np.arcsinh(rest / typical), len(rest) // 2
    low, middle, high = np.quantile(scaled, [0.25, 0.5, 0.75])
    steps = np.diff(np.unique(scaled))
    if not len(steps):
        return False
    spread = max(np.abs(scaled[:half] - middle).mean(), 0.6 * (high - low), np.median(steps))
    gap = abs(np.arcsinh(codes[-1] / typical) - np.arcsinh(edge / typical)) / spread
    # An exponential tail, with its scale from n values, leaves such a gap by chance (1 + gap/n)^-n.
    n = min(half, len(steps))
    return n * log1p(gap / n) > needed * (1 + 3 / sqrt(n))


def _gaps(code: float, edge: float) -> tuple[float, float, float]:
    if code * edge > code * code:  # a 9 below the rest, or a birth weight of 999, is no code
        return _OTHER_GAPS
    if _LONG_CODE.fullmatch(f"{code:.7g}") or (code in _SHORT_CODES and code < 0 < edge):
        return _LONG_GAPS
    return _SHORT_GAPS if code in _SHORT_CODES else _OTHER_GAPS


def _keeps_clear_of_zero(rest: Vector) -> bool:
    """As a concentration in the blood does: its values thin out, several steps short of zero."""
    steps, (least, low, middle) = np.diff(np.unique(rest)), np.quantile(rest, [0, 0.1, 0.5])
    is_clear = low > 0.5 * middle and least > 0.15 * middle and least < 0.9 * low
    return bool(len(steps) >= 10 and is_clear and least > 2.5 * np.median(steps))


def _is_count(edge: float, rest: Vector, digits: int) -> bool:
    """Zeros a few steps below the rest, as in visits or millimetres, are patients who had none."""
    return bool(edge * 10**digits <= _FEW_STEPS and np.allclose(rest, rest.round(digits)))


def _is_off_the_scale(code: float, count: int, edge: float, rest: Vector) -> bool:
    """Where the rest end abruptly, at 0 or at the top of a short scale, any gap will do."""
    if code == -1:  # which may be the foot of a short scale
        return edge >= 0 and count > 2 and len(np.unique(rest)) >= 20
    if code < 0:
        return edge >= 0 and (count > 1 or int(np.sum(rest <= -code)) >= 10)
    return 0 < edge <= 5 < code and count * int(np.sum(rest == edge)) >= 40
