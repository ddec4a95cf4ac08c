"""How well a model predicts: sums that hospitals can add, and the figures that follow from them.

A task is what is predicted: a class, a number, a count or an order of events. Regressions,
networks and `wardfed evaluate` are all scored by these.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from math import sqrt

import numpy as np

from wardfed_client.algorithms.blocks import Blocks, pack
from wardfed_client.algorithms.risk_sets import Places, in_line
from wardfed_common.crypto.fixed_point import Vector

_FEWEST_BINS, _MOST_BINS = 4, 1000
_SUREST = 30.0  # a log probability or log count beyond this says nothing more


@dataclass(frozen=True)
class Bins:
    """Of predicted risk, for the tasks that count patients by it."""

    count: int
    spread: float = 2.0
    """In log odds. This much suits a model that may be very sure."""
    odds: Vector | float = 0.0
    """Each class's overall log odds, around which its bins are closest together."""

    def edges(self, classes: int) -> Vector:
        """Log odds for each class to be ranked against the rest: of two, just the second."""
        odds, shares = np.zeros(classes) + self.odds, np.arange(1, self.count) / self.count
        return odds[int(classes == 2) :, None] + self.spread * np.log(shares / (1 - shares))


class Task(ABC):
    classes: tuple[str, ...] = ()

    @abstractmethod
    def sums(self, eta: Vector, y: Vector, time: Vector, bins: Bins) -> Blocks:
        """`eta` has a row for each of the model's outputs. `time` is the follow-up."""

    @abstractmethod
    def _figures(self, sums: Blocks) -> dict[str, float]: ...

    def figures(self, sums: Blocks) -> dict[str, float]:
        """Leaves out a figure that these rows cannot give, such as the AUC of a single class."""
        with np.errstate(divide="ignore", invalid="ignore"):
            found = self._figures(sums)
        return {name: float(value) for name, value in found.items() if np.isfinite(value)}


@dataclass(frozen=True)
class Classes(Task):
    """The outputs are the log odds of each later class against the first."""

    classes: tuple[str, ...]

    def sums(self, eta: Vector, y: Vector, time: Vector, bins: Bins) -> Blocks:
        logs = np.maximum(log_probabilities(eta), -_SUREST)
        classes, truth, edges = len(logs), y.astype(np.intp), bins.edges(len(logs))
        is_class = truth == np.arange(classes)[:, None]
        histogram = np.zeros((len(edges), 2, bins.count))
        for row, k in enumerate(range(classes - len(edges), classes)):
            odds = logs[k] - np.logaddexp.reduce(np.delete(logs, k, axis=0), axis=0)
            np.add.at(histogram[row], (1 * is_class[k], np.searchsorted(edges[row], odds)), 1)
        confusion = np.zeros((classes, classes))
        np.add.at(confusion, (truth, logs.argmax(axis=0)), 1)
        p = np.exp(logs)
        brier = np.square(p - is_class)[-len(edges) :].sum()
        sums = np.array([-logs[is_class].sum(), brier, p[-1].sum()])
        return {"histogram": histogram, "confusion": confusion, "classification": sums}

    def _figures(self, sums: Blocks) -> dict[str, float]:
        confusion, (log_loss, brier, expected) = sums["confusion"], sums["classification"]
        rows, ranked = confusion.sum(), slice(-len(sums["histogram"]), None)
        right, actual, called = confusion.diagonal(), confusion.sum(axis=1), confusion.sum(axis=0)
        found = {
            "auc": np.mean([auc(others, cases) for others, cases in sums["histogram"]]),
            "accuracy": right.sum() / rows,
            "sensitivity": np.mean((right / actual)[ranked]),
            "specificity": np.mean((1 - (called - right) / (rows - actual))[ranked]),
            "brier": brier / rows,
            "log_loss": log_loss / rows,
        }
        if len(confusion) == 2:
            found["observed_to_expected"] = actual[-1] / expected
        return found | {"evaluated_rows": rows}


@dataclass(frozen=True)
class Numbers(Task):
    unit: float = 1.0
    """The label's deviation, where outputs and targets are standardised."""

    def sums(self, eta: Vector, y: Vector, time: Vector, bins: Bins) -> Blocks:
        errors = y - eta[0]
        sums = [len(y), y.sum(), y @ y, eta[0].sum(), errors @ errors, np.abs(errors).sum()]
        return {"regression": np.array(sums, dtype=float)}

    def _figures(self, sums: Blocks) -> dict[str, float]:
        rows, total, squares, _, squared_error, error = sums["regression"]
        return {
            "rmse": self.unit * sqrt(squared_error / rows),
            "mae": self.unit * error / rows,
            "r_squared": 1 - squared_error / (squares - total * total / rows),
            "evaluated_rows": rows,
        }


class Counts(Numbers):
    """The output is a log count."""

    def sums(self, eta: Vector, y: Vector, time: Vector, bins: Bins) -> Blocks:
        return super().sums(np.exp(np.minimum(eta, _SUREST)), y, time, bins)

    def _figures(self, sums: Blocks) -> dict[str, float]:
        rows, total, _, expected, *_ = sums["regression"]
        found = super()._figures(sums)
        errors = {"rmse": found["rmse"], "mae": found["mae"]}
        return errors | {"observed_to_expected": total / expected, "evaluated_rows": rows}


@dataclass(frozen=True)
class Ranking(Task):
    """The higher the output, the sooner the event."""

    start: Vector | None = None
    strata: Vector | None = None

    def sums(self, eta: Vector, y: Vector, time: Vector, bins: Bins) -> Blocks:
        """Harrell's pairs within a hospital's strata: an event, and a row at risk that outlived it.

        Someone censored at an event's time outlived it.
        """
        ranks, events = np.unique(eta[0], return_inverse=True)[1], np.flatnonzero(y)
        events = events[np.argsort(time[events])]  # searches in order are much faster
        moments = in_line(time, self.strata)[events]
        ends = in_line(np.full(len(y), np.inf), self.strata)[events]

        def pairs(times: Vector) -> Vector:
            """The concordant and all, of each event with its stratum's rows from its time on."""
            order = np.argsort(keys := in_line(times, self.strata))
            starts = np.searchsorted(keys[order], moments)
            stops = np.searchsorted(keys[order], ends, side="right")
            lower, equal = _count_in_ranges(ranks[order], starts, stops, ranks[events])
            return np.array([lower + equal / 2, (stops - starts).sum()])

        counts = pairs(np.where(y, np.nextafter(time, -np.inf), time))
        if self.start is not None:
            counts -= pairs(self.start)
        return {"concordance": np.r_[len(y), counts]}

    def _figures(self, sums: Blocks) -> dict[str, float]:
        rows, concordant, pairs = sums["concordance"]
        return {"concordance": concordant / pairs, "evaluated_rows": rows}


def bin_count(rows: float, least: int) -> int:
    """Bins of risk hold `least` rows on average, so that the histogram hides them."""
    return int(np.clip(rows // least, _FEWEST_BINS, _MOST_BINS))


def pack_evenly(sums: Blocks) -> Vector:
    """As long whatever the number of bins, or servers could tell the number of rows from it."""
    binned = sums.get("histogram", np.zeros((0, 1)))
    return np.pad(pack(sums), (0, binned[..., 0].size * _MOST_BINS - binned.size))


def log_probabilities(eta: Vector) -> Vector:
    """A row for each class, the reference first."""
    logits = np.vstack([np.zeros(eta.shape[1]), eta])
    return np.asarray(logits - np.logaddexp.reduce(logits, axis=0))


def share_below(counts: Vector) -> Vector:
    """For each bin, the share of these patients whose risk is lower. A tie counts half."""
    return np.asarray((np.cumsum(counts) - counts / 2) / counts.sum())


def auc(others: Vector, cases: Vector) -> float:
    """From their counts in bins of rising risk."""
    return float((cases * share_below(others)).sum() / cases.sum())


def _count_in_ranges(
    ranks: Places, starts: Places, ends: Places, limits: Places
) -> tuple[int, int]:
    """Over all i, how many of `ranks[starts[i]:ends[i]]` are below `limits[i]`, and equal to it.

    A wavelet matrix answers every query in one pass for each bit, where pairs would take n².
    """
    below = 0
    for bit in reversed(range(int(ranks.max(initial=0)).bit_length())):
        is_low, goes_high = (ranks >> bit) & 1 == 0, (limits >> bit) & 1 == 1
        lows = np.concatenate([[0], np.cumsum(is_low)])
        below += int((lows[ends] - lows[starts])[goes_high].sum())
        starts = np.where(goes_high, lows[-1] + starts - lows[starts], lows[starts])
        ends = np.where(goes_high, lows[-1] + ends - lows[ends], lows[ends])
        ranks = np.concatenate([ranks[is_low], ranks[~is_low]])
    return below, int((ends - starts).sum())
