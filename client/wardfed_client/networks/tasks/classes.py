"""One class for each example."""

from dataclasses import dataclass, replace
from math import nan
from typing import Any, Literal, Self

import numpy as np
import polars as pl
import torch
from scipy.special import softmax
from torch import Tensor

from wardfed_client.algorithms.blocks import Blocks
from wardfed_client.algorithms.tasks import Bins, Classes
from wardfed_client.algorithms.thresholds import chosen, confusion_at, is_above, or_half
from wardfed_client.networks.tasks.task import NetworkTask
from wardfed_client.results.confusion import confusion_table
from wardfed_client.results.formats import number
from wardfed_client.results.page import Section
from wardfed_client.results.performance import exact_performance, performance_section
from wardfed_client.results.predictions import class_predictions
from wardfed_client.results.small_counts import is_small
from wardfed_client.results.thresholds import curves, how_chosen
from wardfed_common.crypto.fixed_point import Vector
from wardfed_common.errors import WardfedError

Gives = Literal["logits", "probabilities"]
"""What a classifier's outputs are. A single one is that of the second class."""

_NEVER = 1e-30


def is_one_hot(targets: Tensor, outputs: Tensor) -> bool:
    """By their shapes: whether a target has a column for each class, and not the class's number."""
    return targets.ndim == 2 and targets.shape[1] > 1 and targets.shape == outputs.shape


@dataclass(frozen=True)
class Classifying(NetworkTask):
    gives: Gives = "logits"
    is_guess: bool = False

    watched = "Accuracy"

    @property
    def record_width(self) -> int:
        return len(self.classes) + 1

    @property
    def has_thresholds(self) -> bool:
        return len(self.classes) == 2

    def rows(self, outputs: Any, count: int) -> Tensor:
        """A logit for each class."""
        rows = super().rows(outputs, count)
        if self.gives == "probabilities":
            chances = rows if rows.shape[1] > 1 else torch.cat([1 - rows, rows], 1)
            return chances.clamp(min=_NEVER).log()
        return rows if rows.shape[1] > 1 else torch.cat([torch.zeros_like(rows), rows], 1)

    def records(self, outputs: Any, targets: Any, count: int) -> Tensor:
        if is_one_hot(targets, outputs):
            if ((targets.sum(1) - 1).abs() > 1e-3).any():
                raise WardfedError(
                    "model.factory: a one-hot target has no class, or several. If they can go "
                    "together, name them in data.findings instead"
                )
            targets = targets.argmax(1)
        truth = targets.reshape(count, -1)[:, :1].float().round()
        if (odd := ~((truth >= 0) & (truth < len(self.classes)))).any():
            raise WardfedError(
                f"model.factory: a target is {truth[odd][0]:g}, and the classes count from 0 to "
                f"{len(self.classes) - 1}. Leave out the examples that have no class"
            )
        if self.is_guess and not torch.equal(truth, targets.reshape(count, -1).float()):
            raise WardfedError(
                "model.factory: the loss is a classifier's, but a target lies between two classes. "
                'State "task": "classes" to have it rounded, or else "numbers" or "loss"'
            )
        return torch.cat([self.rows(outputs, count), truth], 1)

    def watched_mean(self, records: Vector) -> float:
        is_right = records[:, :-1].argmax(axis=1) == records[:, -1]
        return int(is_right.sum()) / max(len(records), 1)

    def sums(self, records: Vector, bins: int) -> Blocks:
        odds, truth = records[:, 1:-1] - records[:, :1], records[:, -1]
        sums = Classes(self.classes).sums(odds.T, truth, np.ones(len(truth)), Bins(bins))
        if not self.thresholds:
            return sums
        cells = (2 * truth + is_above(odds[:, 0], *self.thresholds)).astype(np.intp)
        return {**sums, "confusion": np.bincount(cells, minlength=4).reshape(2, 2).astype(float)}

    def tuned(self, sums: Blocks, least: int) -> tuple[Self, Blocks]:
        if not self.has_thresholds:
            return self, sums
        counts = np.rint(sums["histogram"][0])
        if (threshold := chosen(counts, self.sensitivity, least)) is not None:
            sums = {**sums, "confusion": confusion_at(counts, threshold)}
        return replace(self, thresholds=(threshold,)), sums

    def figures(self, sums: Blocks) -> dict[str, float]:
        return Classes(self.classes).figures(sums)

    def sections(self, sums: Blocks, least: int, is_held_out: bool) -> list[Section]:
        classes, found = self.classes, self.figures(sums)
        edges = Bins(sums["histogram"].shape[2]).edges(len(classes))
        sections = [exact_performance(found, sums, least, is_held_out, "examples", classes, edges)]
        if not is_small(sums["confusion"].sum(), least):
            if self.thresholds:
                sections = [self._at_threshold(sums, least)]
            table = confusion_table(classes, sums["confusion"], least)
            sections.append(Section("Confusion matrix", [table]))
        return sections

    def _at_threshold(self, sums: Blocks, least: int) -> Section:
        (threshold,), found, shown = self.thresholds, self.figures(sums), self.shown(sums, least)
        notes = [
            f"An example is called {self.classes[1]} where the probability of that is above "
            f"{number(or_half(threshold))}.",
            how_chosen(self.thresholds, self.sensitivity, least),
        ]
        if len(shown) < len(found):
            notes.append(f"A dash hides a figure that could give away a count under {least}.")
        figures = curves(self.classes[1:], sums["histogram"], self.thresholds, least)
        values = {"Value": dict.fromkeys(found, nan) | shown}
        return performance_section(values, True, "examples", " ".join(notes), figures)

    def predictions(self, rows: Vector) -> pl.DataFrame:
        frame = class_predictions(self.classes, softmax(rows, axis=1).T)
        if not self.thresholds:
            return frame
        called = is_above(rows[:, 1] - rows[:, 0], *self.thresholds).astype(np.intp)
        return frame.with_columns(prediction=pl.Series(self.classes).gather(called))
