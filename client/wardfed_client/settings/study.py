"""The study file: what is trained, and how. Every hospital holds its own copy."""

import json
from functools import cached_property
from pathlib import Path
from typing import Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from wardfed_client.settings.analyses import Analysis
from wardfed_client.settings.data import Caching, Data
from wardfed_client.settings.factory import factory_code
from wardfed_client.settings.kinds import PLAN, REGRESSION, TABLE_KINDS, check_sections, kind_of
from wardfed_client.settings.model import Model
from wardfed_client.settings.plan import check_count, check_training, plan_data, with_columns
from wardfed_client.settings.privacy import PRIVATE_ROUNDS, Privacy, check_privacy
from wardfed_client.settings.weights import with_weighable
from wardfed_common.config import Name, read_settings
from wardfed_common.study import Agreement, Count, Training, Waiting

# Only the central server's copy of these has any effect, and it may change during a study.
_OPERATORS = {"waiting.deadline", "waiting.drop_after", "waiting.start_after"}
MOST_COLLUDING = 100
MOST_EDITIONS = 2**32 - 1  # as messages hold it
_FOR_NETWORKS = ("keep_best", "patience")


class Study(Caching):
    name: Name
    edition: Count = Field(1, le=MOST_EDITIONS)
    dataset: Name | None = None
    analyst: Name | None = None
    colluding: Count = Field(1, le=MOST_COLLUDING)
    """Hospitals that may join with all the servers, and still learn only totals."""
    data: Data | None = None
    model: Model
    analysis: tuple[Analysis, ...] = ()
    training: Training = Training()
    waiting: Waiting = Waiting()
    privacy: Privacy | None = None

    @property
    def shares_noise(self) -> bool:
        return self.privacy is not None and kind_of(self.model.kind).shares_noise

    @property
    def noise_colluding(self) -> int:
        """Hospitals that may take their own shares of noise out of a total."""
        return max(self.colluding, self.privacy.colluding if self.privacy else 0)

    @property
    def mask_colluding(self) -> int:
        """Shares of noise protect only what the masks keep together. Where all but one hospital
        may collude, each adds the whole noise."""
        return min(self.noise_colluding, self.waiting.quorum - 2)

    @property
    def omits_absent(self) -> bool:
        """Shared noise could be averaged away from a candidate that stood in several totals."""
        return self.training.absent == "omit" or self.shares_noise

    @property
    def takes_whole_rows(self) -> bool:
        """Whether a row that lacks any value is left out as the table is read."""
        return not self.analysis and not self.imputes

    @property
    def imputes(self) -> bool:
        return self.data is not None and self.data.missing == "impute"

    @cached_property
    def table(self) -> Data | None:
        """`data`, and in a plan every column that a formula or a `keep` computes, by its text."""
        return plan_data(self.data, self.analysis) if self.data and self.analysis else self.data

    @model_validator(mode="before")
    @classmethod
    def _with_implied_model(cls, table: object) -> object:
        if isinstance(table, dict) and table.get("analysis"):
            if isinstance(table["analysis"], dict):
                raise ValueError("head each analysis with [[analysis]], in double brackets")
            return {"model": {"kind": PLAN}} | table
        return table

    @field_validator("analysis")
    @classmethod
    def _with_columns(
        cls, plan: tuple[Analysis, ...], info: ValidationInfo
    ) -> tuple[Analysis, ...]:
        check_count(plan)
        data = info.data.get("data")
        return (
            (*(with_weighable(with_columns(a, data), plan, data) for a in plan),) if data else plan
        )

    @model_validator(mode="before")
    @classmethod
    def _with_usual_rounds(cls, table: object) -> object:
        if isinstance(table, dict) and isinstance(model := table.get("model"), dict):
            training = table.get("training", {})
            usual = PRIVATE_ROUNDS if table.get("privacy") else kind_of(model.get("kind")).rounds
            if usual and isinstance(training, dict):
                return table | {"training": {"rounds": usual} | training}
        return table

    @model_validator(mode="before")
    @classmethod
    def _with_implied_quorum(cls, table: object) -> object:
        if isinstance(table, dict) and isinstance(colluding := table.get("colluding"), int):
            waiting = table.get("waiting", {})
            if colluding > 1 and isinstance(waiting, dict):
                return table | {"waiting": {"quorum": colluding + 2} | waiting}
        return table

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        if self.waiting.quorum < self.colluding + 2:
            raise ValueError(
                f"colluding = {self.colluding} needs a waiting.quorum of {self.colluding + 2} or "
                "more, so that every total has two other hospitals in it"
            )
        if self.analysis and self.model != Model(kind=PLAN):
            raise ValueError("a study has [model] or [[analysis]] tables, and not both")
        if self.model.kind == PLAN and not self.analysis:
            raise ValueError("a plan needs [[analysis]] tables, and no [model]")
        check_sections(self.data, self.model)
        if kind_of(self.model.kind).reader == REGRESSION:
            for name in self.training.model_dump(include=set(_FOR_NETWORKS), exclude_defaults=True):
                raise ValueError(f"training.{name} goes with a network")
        if self.training.patience and (self.model.local or not self.training.keep_best):
            raise ValueError(
                "training.patience stops at the best round, which is not kept with model.local or "
                "keep_best = false: leave one out"
            )
        if self.analysis:
            if self.privacy:
                raise ValueError(
                    f"[privacy] does not cover the analysis {self.analysis[0].name!r}, or any "
                    "other [[analysis]]. It covers a study with one [model]"
                )
            check_training(self.training)
            _ = self.table  # making it checks the plan
        if self.imputes:
            _check_imputation(self)
        if self.privacy:
            given = self.model_dump(include={"model", "training", "privacy"}, exclude_defaults=True)
            changed = {f"{title}.{key}" for title, section in given.items() for key in section}
            rounds, quorum = self.training.rounds, self.waiting.quorum
            check_privacy(self.privacy, self.data, self.model, rounds, quorum, changed)
        return self


def _check_imputation(study: Study) -> None:
    obstacles = {
        f'kind = "{study.model.kind}"': study.model.kind not in (PLAN, *TABLE_KINDS),
        "[privacy]": study.privacy,
        "l1": any(each.l1 for each in study.analysis),
        "gradient steps under [training]": study.training.by_gradient,
        'training.weighting = "uniform"': study.training.weighting != "rows",
    }
    for obstacle in filter(obstacles.get, obstacles):
        raise ValueError(
            f'data.missing = "impute" does not go with {obstacle}, as it combines the standard '
            'errors of ordinary regressions. Say "drop" or "refuse"'
        )


def read_study(path: Path) -> Study:
    return read_settings(path, Study)


def read_agreement(path: Path) -> Agreement:
    return agreement_of(read_study(path), path)


def agreement_of(study: Study, path: Path) -> Agreement:
    code = {}
    if study.model.factory:
        code["the code of model.factory"] = sorted(factory_code(study.model, path).values())
    chosen, in_force = (
        _flat(study.model_dump(mode="json", exclude_defaults=only, exclude={"edition"}) | code)
        for only in (True, False)
    )
    if study.model.standard_errors == "model":  # stored studies had it as their default
        del chosen["model.standard_errors"]
    common = study.name, study.edition, study.analyst, study.training, study.waiting
    return Agreement(*common, study.mask_colluding, chosen, in_force)


def _flat(table: dict[str, object]) -> dict[str, bytes]:
    flat: dict[str, object] = {}
    for key, value in table.items():
        if key == "analysis" and isinstance(value, list):
            # Each by its name, so that a difference names it. Their order is the report's.
            flat |= {f"analysis.{each['name']}": each for each in value}
            flat |= {"the order of analyses": [each["name"] for each in value]} if value else {}
            continue
        inner = value if isinstance(value, dict) else {"": value}
        flat |= {f"{key}.{name}".rstrip("."): each for name, each in inner.items()}
    return {key: json.dumps(value).encode() for key, value in flat.items() if key not in _OPERATORS}
