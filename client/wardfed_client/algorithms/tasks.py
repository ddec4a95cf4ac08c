"""How well a model predicts: sums that hospitals can add, and the figures that follow from them."""

from math import sqrt

import numpy as np
from numpy.typing import NDArray

from wardfed_client.algorithms.blocks import Blocks, pack
from wardfed_client.models.regression.families.glm import Sample, log_probabilities
from wardfed_common.crypto.fixed_point import Vector

_FEWEST_BINS, _MOST_BINS = 4, 1000
_SUREST = 30.0  # a log probability or log count beyond this says nothing more


def bin_count(rows: float, least: int) -> int:
    """Bins of risk hold `least` rows on average, so that the histogram hides them."""
    return int(np.clip(rows // least, _FEWEST_BINS, _MOST_BINS))


def pack_evenly(sums: Blocks) -> Vector:
    """As long whatever the number of bins, or servers could tell the number of rows from it."""
    binned = (sums[name] for name in ("histogram", "exits") if name in sums)
    spare = sum(each[..., 0].size * _MOST_BINS - each.size for each in binned)
    return np.pad(pack(sums), (0, spare))


def bin_edges(bins: int, odds: Vector, spread: float) -> Vector:
    """Log odds for each class, closest together around that class's overall odds."""
    shares = np.arange(1, bins) / bins
    return odds[:, None] + spread * np.log(shares / (1 - shares))


def classification_sums(eta: Vector, y: Vector, edges: Vector) -> Blocks:
    """`edges` has a row for each class to be ranked against the rest: of two, just the second."""
    logs = np.maximum(log_probabilities(eta), -_SUREST)
    classes, truth = len(logs), y.astype(np.intp)
    is_class = truth == np.arange(classes)[:, None]
    histogram = np.zeros((len(edges), 2, edges.shape[1] + 1))
    for row, k in enumerate(range(classes - len(edges), classes)):
        odds = logs[k] - np.logaddexp.reduce(np.delete(logs, k, axis=0), axis=0)
        np.add.at(histogram[row], (is_class[k].astype(int), np.searchsorted(edges[row], odds)), 1)
    confusion = np.zeros((classes, classes))
    np.add.at(confusion, (truth, logs.argmax(axis=0)), 1)
    p = np.exp(logs)
    brier = np.square(p - is_class)[-len(edges) :].sum()
    sums = np.array([-logs[is_class].sum(), brier, p[-1].sum()])
    return {"histogram": histogram, "confusion": confusion, "classification": sums}


def regression_sums(predicted: Vector, y: Vector) -> Blocks:
    errors = y - predicted
    sums = [len(y), y.sum(), y @ y, predicted.sum(), errors @ errors, np.abs(errors).sum()]
    return {"regression": np.array(sums, dtype=float)}


def expected_counts(eta: Vector, exposure: Vector) -> Vector:
    return np.exp(np.minimum(eta + np.log(exposure), _SUREST))


def concordance_sums(eta: Vector, sample: Sample) -> Blocks:
    """Harrell's pairs within one hospital. Someone censored at an event's time outlived it."""
    order = np.lexsort((sample.y, -sample.time))
    time, events = sample.time[order], np.flatnonzero(sample.y[order])
    ranks = np.unique(eta[order], return_inverse=True)[1]
    outlived = events[np.searchsorted(-time[events], -time[events])]
    lower, equal = _count_in_prefixes(ranks, outlived, ranks[events])
    return {"concordance": np.array([len(time), lower + equal / 2, outlived.sum()], dtype=float)}


def figures(sums: Blocks, kind: str, label_deviation: float = 1.0) -> dict[str, float]:
    """Leaves out a figure that these rows cannot give, such as the AUC of a single class."""
    with np.errstate(divide="ignore", invalid="ignore"):
        if kind == "logistic":
            found = _classification_figures(sums)
        elif kind == "cox":
            rows, concordant, pairs = sums["concordance"]
            found = {"concordance": concordant / pairs, "evaluated_rows": rows}
        else:
            rows, total, squares, expected, squared_error, error = sums["regression"]
            found = {
                "rmse": label_deviation * sqrt(squared_error / rows),
                "mae": label_deviation * error / rows,
            }
            if kind == "linear":
                found["r_squared"] = 1 - squared_error / (squares - total * total / rows)
            else:
                found["observed_to_expected"] = total / expected
            found["evaluated_rows"] = rows
    return {name: float(value) for name, value in found.items() if np.isfinite(value)}


def _classification_figures(sums: Blocks) -> dict[str, float]:
    confusion, (log_loss, brier, expected) = sums["confusion"], sums["classification"]
    others, cases = sums["histogram"][:, 0], sums["histogram"][:, 1]
    below = np.cumsum(others, axis=1) - others / 2
    rows, ranked = confusion.sum(), slice(-len(cases), None)
    right, actual, called = confusion.diagonal(), confusion.sum(axis=1), confusion.sum(axis=0)
    found = {
        "auc": np.mean((cases * below).sum(axis=1) / cases.sum(axis=1) / others.sum(axis=1)),
        "accuracy": right.sum() / rows,
        "sensitivity": np.mean((right / actual)[ranked]),
        "specificity": np.mean((1 - (called - right) / (rows - actual))[ranked]),
        "brier": brier / rows,
        "log_loss": log_loss / rows,
    }
    if len(confusion) == 2:
        found["observed_to_expected"] = actual[-1] / expected
    return found | {"evaluated_rows": rows}


def _count_in_prefixes(
    ranks: NDArray[np.intp], ends: NDArray[np.intp], limits: NDArray[np.intp]
) -> tuple[int, int]:
    """Over all i, how many of `ranks[:ends[i]]` are below `limits[i]`, and how many equal it.

    A wavelet matrix answers every query in one pass for each bit, where pairs would take n².
    """
    starts, below = np.zeros_like(ends), 0
    for bit in reversed(range(int(ranks.max(initial=0)).bit_length())):
        is_low, goes_high = (ranks >> bit) & 1 == 0, (limits >> bit) & 1 == 1
        lows = np.concatenate([[0], np.cumsum(is_low)])
        below += int((lows[ends] - lows[starts])[goes_high].sum())
        starts = np.where(goes_high, lows[-1] + starts - lows[starts], lows[starts])
        ends = np.where(goes_high, lows[-1] + ends - lows[ends], lows[ends])
        ranks = np.concatenate([ranks[is_low], ranks[~is_low]])
    return below, int((ends - starts).sum())
