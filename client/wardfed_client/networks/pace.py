"""How far a round moves a network's centre. It follows from the opened losses alone.

The steadied candidate is z = x + κλ. The hospitals' own pulls cancel in the mean dual, and what is
left acts as momentum, so the centre moves by about κ times the mean gradient. A stride is
step_size × local_steps: at a κ of one stride a round is FedAvg's with the drift taken out, and at
κ = η it is FedPD's. Any κ that all hospitals share has the same fixed point.

The pace is κ in strides. It grows while the loss falls in a straight line, as it does where
hospitals hold each other back. Where the fall slows, the optimiser's own step is long enough.

>>> pace, seen = Pace(), []
>>> for loss in (2.0, 1.9, 1.8, 1.6, 1.55, 1.7):
...     pace = after(pace, loss, weight=1.0, all_fresh=True)
...     seen.append(pace.strides)
>>> seen
[2.0, 2.0, 3.0, 4.5, 4.5, 2.25]
"""

from math import inf, nan
from typing import NamedTuple

SLOWEST, FASTEST = 2.0, 10.0
_GROWTH = 1.5
_STRAIGHT = 0.8  # of the round before's fall
_EASING = 0.9  # after a rise, while a candidate is held


class Pace(NamedTuple):
    strides: float = SLOWEST
    loss: float = nan
    fall: float = nan
    weight: float = inf
    """The κ of the last round that had everyone."""
    is_held: float = False
    """Whether the last total had an absent hospital's older candidate."""


def after(pace: Pace, loss: float, weight: float, all_fresh: bool) -> Pace:
    """`weight` is the κ of the candidates in the total that gave this loss."""
    strides, fall = pace.strides, pace.loss - loss
    if not all_fresh:
        return Pace(strides, loss, fall, pace.weight * (_EASING if fall < 0 else 1), True)
    if fall < 0:
        strides = max(strides / 2, SLOWEST)
    elif 0 < _STRAIGHT * pace.fall < fall:
        strides = min(strides * _GROWTH, FASTEST)
    return Pace(strides, loss, fall, weight, False)


def dual_weight(pace: Pace, stride: float, penalty: float, fading: float) -> float:
    """κ. It fades to one stride, so that the last rounds are no noisier than FedAvg's.

    A held candidate's dual cancels the others' only at the κ that it was sealed with, so that κ
    stays until the hospital is back, short of what would make the rounds unstable.
    """
    weight = pace.weight if pace.is_held else stride * (1 + (pace.strides - 1) * fading)
    return min(max(weight, stride), penalty)
