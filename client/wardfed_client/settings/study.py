"""The study file: what is trained, and how. Every hospital holds its own copy."""

import random
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Discriminator, Field, Tag, field_validator, model_validator

from wardfed_client.settings.privacy import PRIVATE_ROUNDS, SHARING_KINDS, Privacy, check_privacy
from wardfed_client.settings.sections import NETWORK_KINDS, Data, Model, check_sections
from wardfed_common.config import Name, Settings, read_settings
from wardfed_common.errors import WardfedError
from wardfed_common.names import listed

FEWEST_HOSPITALS = 3  # of two, each could subtract its own vector from the total
HANDFUL = 10  # rows: no hospital may be able to single out the sums of fewer
NETWORK_ROUNDS = 40  # a network runs all its rounds, where a regression stops when it is done
FINEST_TOLERANCE = 1e-11  # its square is still a hundred steps of the wide format

Count = Annotated[int, Field(gt=0, strict=True)]
Positive = Annotated[float, Field(gt=0, strict=True)]
Steps = Annotated[
    Annotated[Count, Tag("<number>")] | Annotated[dict[Name, Count], Tag("<table>")],
    Discriminator(lambda value: "<table>" if isinstance(value, dict) else "<number>"),
]


class Training(Settings):
    algorithm: Literal["fedpd", "fedavg"] = "fedpd"
    rounds: Count = Field(200, le=1_000_000)
    tolerance: float = Field(1e-6, ge=0)
    weighting: Literal["rows", "uniform"] = "rows"
    seed: int = Field(0, ge=0)
    skip_probability: float = Field(0.0, ge=0, le=1)
    step_size: Positive | None = None
    penalty: Positive | None = None
    local_steps: Steps | None = None
    batch_size: Count | None = None
    absent: Literal["hold", "omit"] = "hold"

    @field_validator("tolerance")
    @classmethod
    def _fits_the_format(cls, tolerance: float) -> float:
        if 0 < tolerance < FINEST_TOLERANCE:
            raise ValueError(f"sealed sums resolve no finer than {FINEST_TOLERANCE:g}")
        return tolerance

    @field_validator("local_steps")
    @classmethod
    def _in_one_order(cls, steps: int | dict[str, int] | None) -> int | dict[str, int] | None:
        return dict(sorted(steps.items())) if isinstance(steps, dict) else steps

    @property
    def by_gradient(self) -> bool:
        """Whether the study asks for gradient steps, where a model has a better way of its own."""
        return (
            any((self.step_size, self.penalty, self.local_steps, self.batch_size))
            or self.algorithm == "fedavg"
            or self.skip_probability > 0
            or self.absent == "omit"
        )

    def communicated(self) -> list[bool]:
        """The shared coin of every round, first to last: False where the round is skipped."""
        coin = random.Random(self.seed)
        return [coin.random() >= self.skip_probability for _ in range(self.rounds)]


class Waiting(Settings):
    """How long servers wait for hospitals, in seconds, and for how many."""

    deadline: Positive = 120.0
    drop_after: Positive = 86_400.0
    start_after: Positive = 86_400.0
    quorum: int = Field(FEWEST_HOSPITALS, ge=FEWEST_HOSPITALS)


class Study(Settings):
    name: Name
    edition: Count = 1
    analyst: Name | None = None
    data: Data | None = None
    model: Model
    training: Training = Training()
    waiting: Waiting = Waiting()
    privacy: Privacy | None = None

    @property
    def shares_noise(self) -> bool:
        return self.privacy is not None and self.model.kind in SHARING_KINDS

    @model_validator(mode="before")
    @classmethod
    def _with_usual_rounds(cls, table: object) -> object:
        if isinstance(table, dict) and isinstance(model := table.get("model"), dict):
            training = table.get("training", {})
            if table.get("privacy") and isinstance(training, dict):
                return table | {"training": {"rounds": PRIVATE_ROUNDS} | training}
            if model.get("kind") in NETWORK_KINDS and isinstance(training, dict):
                return table | {"training": {"rounds": NETWORK_ROUNDS} | training}
        return table

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        check_sections(self.data, self.model)
        if self.privacy:
            given = self.model_dump(include={"model", "training", "privacy"}, exclude_defaults=True)
            changed = {f"{title}.{key}" for title, section in given.items() for key in section}
            rounds, quorum = self.training.rounds, self.waiting.quorum
            check_privacy(self.privacy, self.data, self.model, rounds, quorum, changed)
        return self


def read_study(path: Path) -> Study:
    return read_settings(path, Study)


def check_hospitals(study: Study, hospitals: Collection[str]) -> None:
    """Refuses a study whose step table misses one of these hospitals."""
    steps = study.training.local_steps
    if isinstance(steps, dict) and (missed := set(hospitals) - set(steps) - {study.analyst}):
        raise WardfedError(f"training.local_steps has no entry for {listed(missed)}")
