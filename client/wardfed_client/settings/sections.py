"""The `[data]` and `[model]` sections of a study: what is read, and what is fitted to it."""

import re
import unicodedata
from collections.abc import Iterable
from decimal import Decimal
from itertools import pairwise
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Discriminator, Field, Tag, model_validator

from wardfed_common.config import Settings

MOST_CLASSES = 200  # of a network: the evaluation seals the square of this
MOST_COEFFICIENTS = 1000  # a round seals half the square of this
EVERY_COLUMN = "*"

_PLAIN_NUMBER = re.compile(r"[+-]?(\d{1,18}([.,]\d{0,9}0*)?|[.,]\d{1,9})(e[+-]\d\d)?", re.ASCII)
_LEADING_ZEROS = re.compile(r"0+(?=\d)", re.ASCII)
_INVISIBLE = dict.fromkeys(map(ord, "\0\u200b\ufeff"))


def folded(name: str) -> str:
    """What is left of a name when case and padding do not count."""
    text = unicodedata.normalize("NFKC", name).translate(_INVISIBLE)
    return " ".join(text.casefold().split())


def folded_code(code: str) -> str:
    """The same for a cell, where 1, 1.0, 01 and 1e+00 are also one code."""
    text = folded(code).replace("−", "-")
    if _PLAIN_NUMBER.fullmatch(text):
        return format((Decimal(text.replace(",", ".")) + 0).normalize(), "f")
    return text


def exact_code(code: str) -> str:
    """The same but for leading zeros, since 01882 and 1882 are two diseases."""
    zeros = _LEADING_ZEROS.match(text := folded(code))
    return zeros[0] + folded_code(text[zeros.end() :]) if zeros else folded_code(text)


Code = Annotated[str, BeforeValidator(lambda v: str(v) if isinstance(v, int | float) else v)]
Codes = Annotated[
    tuple[Code, ...], BeforeValidator(lambda v: [v] if isinstance(v, str | int | float) else v)
]
Numbers = Annotated[
    tuple[float, ...], BeforeValidator(lambda v: [v] if isinstance(v, str | int | float) else v)
]
Levels = Annotated[
    Annotated[tuple[Code, ...], Tag("<list>")] | Annotated[dict[str, Codes], Tag("<table>")],
    Discriminator(lambda value: "<table>" if isinstance(value, dict) else "<list>"),
]
"""Names in order, the reference first; or a table from each name to the codes that it groups."""


def codes_of(levels: Levels) -> list[tuple[str, ...]]:
    return list(levels.values()) if isinstance(levels, dict) else [(name,) for name in levels]


class Condition(Settings):
    """A row is kept if its cell in `column` passes every test given."""

    column: str
    one_of: Codes | None = None
    none_of: Codes | None = None
    above: float | None = None
    at_least: float | None = None
    below: float | None = None
    at_most: float | None = None

    @property
    def tests(self) -> dict[str, float | tuple[str, ...]]:
        return self.model_dump(exclude={"column"}, exclude_none=True)

    @property
    def bounds(self) -> dict[str, float]:
        """The tests that compare with a number."""
        return {test: bound for test, bound in self.tests.items() if not isinstance(bound, tuple)}

    @model_validator(mode="after")
    def _tests_something(self) -> Self:
        if not self.tests:
            raise ValueError("give one_of, none_of, above, at_least, below or at_most")
        return self


Extent = Annotated[int, Field(gt=0, le=1_000_000, strict=True)]


class Data(Settings):
    label: str = ""
    classes: Levels | None = None
    numeric: tuple[str, ...] = ()
    categorical: dict[str, Levels] = Field(default_factory=dict)
    time: str | None = None
    exposure: str | None = None
    columns: tuple[str, ...] | None = None
    missing: Literal["refuse", "drop"] = "refuse"
    missing_codes: dict[str, Codes] = Field(default_factory=dict)
    measured: dict[str, Numbers] = Field(default_factory=dict)
    """Values that look like placeholders, and are not."""
    allowed: dict[str, tuple[float, float]] = Field(default_factory=dict)
    beyond_limit: dict[str, Literal["limit", "half", "root-two", "zero"]] = Field(
        default_factory=dict
    )
    """What a cell such as <0.5 stands for."""
    differs: tuple[str, ...] = ()
    keep: tuple[Condition, ...] = ()
    holdout: float = Field(0.0, ge=0, lt=1)
    split_by: str | None = None
    time_grid: tuple[Annotated[float, Field(gt=0)], ...] = Field((), max_length=200)
    smallest_count: int = Field(5, ge=1)
    patient: str | None = None
    """A table's is found by its name unless it is given. With "", each row is a patient."""
    file: str = "file"
    size: tuple[Extent, ...] = Field((), max_length=2)
    channels: Literal[1, 3] | None = None
    leads: tuple[str, ...] = ()
    sampling_rate: Extent | None = None
    window: tuple[float, float] | None = None
    scaling: Literal["pooled", "each"] = "pooled"

    @property
    def features(self) -> tuple[str, ...]:
        return (*self.numeric, *self.categorical)

    @property
    def used(self) -> tuple[str, ...]:
        """The columns that a row must have a value in."""
        return (self.label, *filter(None, (self.time, self.exposure)), *self.features)

    @property
    def levels(self) -> dict[str, Levels]:
        """Of every column that holds codes, the label included."""
        return ({self.label: self.classes} if self.classes else {}) | self.categorical

    @property
    def amounts(self) -> tuple[str, ...]:
        """The columns that are read as numbers, for the model or for `keep`."""
        compared = (condition.column for condition in self.keep if condition.bounds)
        return (*dict.fromkeys([*(c for c in self.used if c not in self.levels), *compared]),)

    @model_validator(mode="after")
    def _numbers_agree(self) -> Self:
        for setting, known in {
            "measured": self.amounts,
            "allowed": self.amounts,
            "beyond_limit": (*self.amounts, EVERY_COLUMN),
        }.items():
            if unknown := set(getattr(self, setting)) - set(known):
                raise ValueError(f"{setting} names {min(unknown)!r}, which is no column of numbers")
        for column, (low, high) in self.allowed.items():
            if low >= high:
                raise ValueError(f"allowed: give the lowest {column!r} and then the highest")
        for column, values in self.measured.items():
            missing = map(folded_code, self.missing_codes.get(column, ()))
            if both := {folded_code(repr(value)) for value in values}.intersection(missing):
                raise ValueError(f"{column!r} = {min(both)} is under measured and missing_codes")
        return self

    @model_validator(mode="after")
    def _names_agree(self) -> Self:
        check_once(map(folded, self.used), "the column {!r} is used twice")
        check_once(map(folded, self.columns or ()), "columns lists {!r} twice")
        for column, levels in self.levels.items():
            if len(levels) < 2 or not all(codes_of(levels)):
                raise ValueError(f"{column!r} needs two or more levels, each with a code")
            codes = [exact_code(code) for group in codes_of(levels) for code in group]
            check_once(codes, "the code {!r} is listed twice for one column")
        known = {*self.used, *(condition.column for condition in self.keep), EVERY_COLUMN}
        check_once(map(folded, known), "the column {!r} is spelt in two ways")
        if unknown := set(self.missing_codes) - known:
            raise ValueError(f"missing_codes names {min(unknown)!r}, which the study does not use")
        if self.features and (unknown := set(self.differs) - set(self.used)):
            raise ValueError(f"differs names {min(unknown)!r}, which the study does not use")
        if self.features and self.patient and folded(self.patient) in map(folded, self.used):
            raise ValueError("data.patient cannot also be the label or a feature")
        if self.split_by is not None and self.split_by not in self.levels:
            raise ValueError("split_by must name a categorical column, or a label with classes")
        if any(a >= b for a, b in pairwise(self.time_grid)):
            raise ValueError("time_grid must rise")
        return self


class Model(Settings):
    kind: str
    l2: float = Field(0.0, ge=0)
    factory: str | None = Field(None, pattern=r"^.+\.py:\w+$")
    interactions: tuple[tuple[str, str], ...] = ()
    hospital_intercepts: bool = False
    standard_errors: Literal["model", "robust", "clustered"] | None = None
    layers: tuple[Annotated[int, Field(gt=0, le=4096)], ...] = Field((), max_length=20)
    augment: bool = True
    weights: str | None = Field(None, pattern=r"^.+\.safetensors$")


def check_once(names: Iterable[str], message: str) -> None:
    seen: set[str] = set()
    for name in names:
        if name in seen:
            raise ValueError(message.format(name))
        seen.add(name)
