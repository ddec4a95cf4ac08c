"""What a model kind gives the hospital. Everything shared is a vector in a sealed sum.

A study runs three kinds of sum, and every hospital must seal vectors of one length in each:

    set-up       Cohort.statistics()     once, and again when members or rows change
    training     Method.candidate()      once a round
    evaluation   Problem.evaluation()    once, at the final centre

Any of these calls may be repeated after a restart, and must then give the same answer. A call
that takes a total may raise `StudyError`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from math import nan
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from wardfed_client.checks.columns import Columns
from wardfed_client.settings.study import Study
from wardfed_common.crypto.fixed_point import Floats, Values, Vector
from wardfed_common.study import Training

Arrays = Mapping[str, NDArray[Any]]
Keys = NDArray[np.uint64]
Provenance = Mapping[str, Any]


@dataclass(frozen=True)
class Site:
    """What one hospital brings to a study."""

    name: str
    study: Study
    study_file: Path
    data: Path | None
    """None for the analyst, who has no rows and only reads the final totals."""
    columns: Path | None = None
    """The hospital's own names for the study's columns and levels."""
    policy: Path | None = None
    """A policy file that holds as well as the one in its kit."""


@dataclass(frozen=True)
class Census:
    """The opened set-up sums."""

    first: Vector
    """The study's first total of `Cohort.statistics`. Standardisation stays fixed by it."""
    latest: Vector
    """The same total for today's members and rows."""
    rows: int
    hospitals: tuple[str, ...]
    """Today's members, sorted."""

    def share(self, rows: int, training: Training) -> float:
        """The weight of a hospital with so many rows. The members' shares add up to 1."""
        return 1 / len(self.hospitals) if training.weighting == "uniform" else rows / self.rows


@dataclass(frozen=True)
class Progress:
    """Where training stands. It follows from totals alone, so every hospital has the same."""

    centre: Floats | None = None
    """None until something has been averaged."""
    notes: Arrays = field(default_factory=dict)
    """All that `Method.absorb` needs beside the next total. It travels sealed: keep it small."""
    loss: float = nan
    distance: float = nan
    """From agreement. The study has converged when it is within the tolerance."""
    rescaled: bool = False
    """The next candidates have another scale than those in this total, so held ones are void."""
    repeat: bool = False
    """The total overflowed: the same candidates are to be sealed again, at the new scale."""


class Method(Protocol):
    """A way to reach the centre. A total may hold an absent hospital's older candidate."""

    def start(self, before: Progress) -> Progress:
        """Follows each set-up sum. `before` is `Progress()` the first time."""

    def step(self, own: Arrays, centre: Vector | None, round_: int) -> Arrays:
        """One round of local work on this hospital's saved state, which is empty at first.

        `centre` is None where no average has arrived since the last step.
        """

    def candidate(self, own: Arrays, progress: Progress) -> Values: ...

    def absorb(self, notes: Arrays, total: Values, all_fresh: bool) -> Progress: ...


class Objective(Protocol):
    """One hospital's mean loss, for gradient steps."""

    @property
    def rows(self) -> int: ...

    def initial(self) -> Vector: ...

    def loss(self, x: Vector) -> float: ...

    def gradient(self, x: Vector, batch: NDArray[np.intp] | None = None) -> Vector:
        """Over the rows in `batch`, or over all."""


@dataclass(frozen=True)
class Outcome:
    """How a study ended."""

    evaluation: Vector | None
    """The total of `Problem.evaluation`; None if the study ended before it."""
    converged: bool
    cause: str
    """Why it ended, in words."""
    rounds: int
    hospitals: tuple[str, ...]
    history: Vector
    """Rows of round, loss and distance; thinned out in a long study."""
    provenance: Provenance = field(default_factory=dict)


class Problem(Protocol):
    """A cohort once the federation's statistics are known."""

    @property
    def method(self) -> Method: ...

    def evaluation(self, progress: Progress) -> Vector: ...

    def metrics(self, progress: Progress, evaluation: Vector) -> dict[str, float]:
        """Federation-wide figures from the evaluation total. The servers see them."""

    def save(self, folder: Path, progress: Progress, outcome: Outcome) -> None:
        """Writes `model/`, and anything that goes with it, into an empty folder."""


@runtime_checkable
class Grouped(Protocol):
    """A cohort whose sums set groups of patients apart, as a Hessian does with each level."""

    def lone_patient(self, among: NDArray[np.bool_]) -> str | None:
        """Names a group that has just one of these rows."""

    def lone_patient_in(self, statistics: Vector) -> str | None:
        """The same, for rows that are known only by their part of the set-up sum."""

    def check_others(self, census: Census) -> None:
        """Raises StudyError if the census, less these rows, would not hide a patient."""


@runtime_checkable
class Inspected(Protocol):
    """A cohort that shows whose its rows are, and what they hold."""

    @property
    def patients(self) -> Keys:
        """A hash of each row's patient. It never leaves."""

    @property
    def columns(self) -> Columns:
        """For the comparisons with the other hospitals."""


class Cohort(Protocol):
    """One hospital's rows, read and checked, before anything is shared."""

    @property
    def row_keys(self) -> Keys:
        """A hash of each row in use, stable across runs and versions. It never leaves."""

    @property
    def width(self) -> int:
        """The number of values in the model."""

    @property
    def smallest_change(self) -> int:
        """How many rows must change at once for a difference of totals to hide a patient."""

    def only(self, keep: NDArray[np.bool_]) -> "Cohort | None":
        """The same cohort with just these rows, or None if it cannot leave rows out."""

    def statistics(self) -> Vector: ...

    def problem(self, census: Census) -> Problem: ...
