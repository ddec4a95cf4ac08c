"""One paid figure of performance: the AUC of two classes, the accuracy of more, or a mean error."""

from dataclasses import dataclass
from math import sqrt

import numpy as np

from wardfed_client.algorithms.tasks import Bins, auc, share_below
from wardfed_common.crypto.fixed_point import Vector

_BINS, _SPREAD = 10, 1.2
_ANY_ODDS = np.linspace(-6.6, 6.6, 23)  # more bins have more noise, and reach a class of 1 in 1,000
_LARGEST_ERROR = 3.0  # standard deviations of the label
_CLEAR = 5.0  # deviations of noise that a count needs before anything is divided by it
_USELESS = 0.15  # a figure with more noise than this says nothing


@dataclass(frozen=True)
class Score:
    name: str
    value: float
    noise: float
    """The standard deviation that the privacy noise gives it."""
    ties: float = 0.0
    """Of an AUC: the share of pairs, a case and another patient, that one bin holds together."""

    def metrics(self) -> dict[str, float]:
        return {self.name: self.value, f"{self.name}_noise": self.noise}


def score_sums(eta: Vector, y: Vector, classes: int, odds: float | None = None) -> Vector:
    """`eta` has a row for each class but the first; `odds` is where most of one lies, if known."""
    eta = np.nan_to_num(eta)
    if not classes:
        errors = np.minimum(np.abs(eta[0] - y) / _LARGEST_ERROR, 1)
        return np.array([errors.sum(), (1 - errors).sum()])
    if classes > 2:
        is_right = np.vstack([np.zeros(len(y)), eta]).argmax(axis=0) == y
        return np.array([is_right.sum(), (~is_right).sum()], float)
    edges = _ANY_ODDS if odds is None else Bins(_BINS, _SPREAD, odds).edges(2)[0]
    places, bins = np.searchsorted(edges, eta[0]), len(edges) + 1
    return np.bincount(places + bins * y.astype(np.intp), minlength=2 * bins).astype(float)


def score_of(total: Vector, deviation: float, classes: int, label_deviation: float) -> Score | None:
    """None where the noise leaves nothing to say."""
    if classes == 2:
        others, cases = np.split(total, 2)
        return _auc(others, cases, deviation)
    if (rows := float(total.sum())) < _CLEAR * sqrt(2) * deviation:
        return None
    share = _fraction(float(total[0]) / rows)
    noise = deviation * sqrt(share * share + (1 - share) * (1 - share)) / rows
    unit = 1.0 if classes else _LARGEST_ERROR * float(label_deviation)
    return Score("accuracy" if classes else "mae", unit * share, unit * noise)


def _auc(others: Vector, cases: Vector, deviation: float) -> Score | None:
    """Negative counts stay as they are: raising them to zero would pull the figure towards ½."""
    if min(others.sum(), cases.sum()) < _CLEAR * deviation:
        return None
    area, below, above = auc(others, cases), share_below(others), 1 - share_below(cases)
    slopes = np.concatenate([(below - area) / cases.sum(), (above - area) / others.sum()])
    noise = deviation * sqrt(np.square(slopes).sum())
    ties = float((cases * others).sum() / cases.sum() / others.sum())
    return Score("auc", _fraction(area), noise, _fraction(ties)) if noise < _USELESS else None


def _fraction(noisy: float) -> float:
    return min(max(noisy, 0.0), 1.0)
