"""A class for each voxel, scored by each case's Dice on its own grid."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from math import nan
from typing import ClassVar

import numpy as np

from wardfed_client.algorithms.blocks import Blocks
from wardfed_client.data.examples.masks import Labels
from wardfed_client.networks.tasks.task import NetworkTask
from wardfed_client.results.formats import NONE, number
from wardfed_client.results.page import Section, Table
from wardfed_client.results.small_counts import is_small, safe_cuts
from wardfed_common.crypto.fixed_point import Vector

_BINS = 20


def dice_of(found: Labels, truth: Labels, classes: int) -> Vector:
    """For each class after the background; NaN where neither mask has it."""
    both, ours, theirs = (
        np.bincount(labels[where], minlength=classes)[1:]
        for labels, where in (
            (truth, (found == truth) & (truth > 0)),
            (found, found > 0),
            (truth, truth > 0),
        )
    )
    return np.asarray(2 * both / np.where(ours + theirs, ours + theirs, nan))


def with_means(dice: Vector) -> Vector:
    """Rows of cases, with the mean over each one's classes in front."""
    known = np.isfinite(dice).sum(axis=1)
    return np.column_stack([np.nansum(dice, axis=1) / np.where(known, known, nan), dice])


@dataclass(frozen=True)
class Segmenting(NetworkTask):
    own: Callable[[], Mapping[str, Vector]] = dict
    """The Dice of this hospital's evaluated cases, by name."""

    grid: ClassVar[str] = "each on its own grid"

    @property
    def structures(self) -> tuple[str, ...]:
        """The classes that have a Dice."""
        return self.classes[1:]

    @property
    def names(self) -> list[str]:
        return ["dice", *(f"dice_{name}" for name in self.structures)]

    def sums(self, records: Vector, bins: int) -> Blocks:
        """`records` are those of whole cases, from `dice_of`."""
        dice = with_means(records.reshape(-1, len(self.structures)))
        counts = [np.histogram(each[np.isfinite(each)], _BINS, (0, 1))[0] for each in dice.T]
        return {"dice": np.nansum(dice, axis=0), "cases": np.array(counts, float)}

    def figures(self, sums: Blocks) -> dict[str, float]:
        return self.shown(sums, least=0)

    def shown(self, sums: Blocks, least: int) -> dict[str, float]:
        means = zip(self.names, _means(sums, least), strict=True)
        return {name: mean for name, mean in means if np.isfinite(mean)}

    def sections(self, sums: Blocks, least: int, is_held_out: bool) -> list[Section]:
        cases, names = sums["losses"][1], ["Mean", *self.structures]
        own = self.own()
        dice = with_means(np.reshape([*own.values()], (len(own), len(names) - 1)))
        rows = [[name, *map(number, each)] for name, each in zip(own, dice, strict=True)]
        private = [Section("Dice of each case", [Table(["Case", *names], rows)], is_private=True)]
        private *= bool(own)
        if is_small(cases, least):
            return [Section("Performance", [f"Fewer than {least} cases were evaluated."]), *private]
        lead = f"On the {cases:,.0f} training cases, so these figures are optimistic."
        if is_held_out:
            lead = f"On {cases:,.0f} held-out cases, segmented by a fit that did not see them."
        note = (
            f"The mean over cases, {self.grid}. A class counts in a case where the mask or "
            f"the prediction has it. A dash hides a mean over fewer than {least} cases."
        )
        means = [[name, number(m)] for name, m in zip(names, _means(sums, least), strict=True)]
        counts = np.rint(sums["cases"])
        lacking = round(cases) - counts.sum(axis=1)
        counts[:, -1] += lacking * (is_small(lacking, least) & (counts.sum(axis=1) >= least))
        spread = Table(
            ["", "Dice", "Cases"],
            [row for each in zip(names, counts, strict=True) for row in _spread(*each, least)],
            f"Ranges are joined until none has fewer than {least} cases. Where fewer than that "
            "lack a class, and are rightly given none, they count in its top range.",
        )
        return [
            Section("Performance", [lead, Table(["", "Dice"], means, note)]),
            Section("Dice by case", [spread]),
            *private,
        ]


def _means(sums: Blocks, least: int) -> list[float]:
    counts = np.rint(sums["cases"].sum(axis=1))
    return [*(sums["dice"] / np.where(counts >= max(least, 1), counts, nan)).round(4).tolist()]


def _spread(name: str, counts: Vector, least: int) -> list[list[str]]:
    """The ranges reach from 0 to 1, so that their ends show no case's own Dice."""
    if counts.sum() < least:
        return [[name, NONE, f"<{least}"]]
    pieces = [(a, b) for a, b in pairwise(safe_cuts(counts[None], least)) if counts[a:b].any()]
    cuts = [0, *(start for start, _ in pieces[1:]), _BINS]
    return [
        [name, f"{a / _BINS:.2f} to {b / _BINS:.2f}", f"{counts[a:b].sum():,.0f}"]
        for a, b in pairwise(cuts)
    ]
