"""The `[data]` and `[model]` sections of a study: what is read, and what is fitted to it."""

import re
import unicodedata
from collections.abc import Iterable
from decimal import Decimal
from itertools import pairwise
from math import prod
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Discriminator, Field, Tag, model_validator

from wardfed_common.config import Settings

TABLE_KINDS = ("linear", "logistic", "poisson", "cox")
NETWORK_KINDS = ("mlp", "cnn")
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
        _once(map(folded, self.used), "the column {!r} is used twice")
        _once(map(folded, self.columns or ()), "columns lists {!r} twice")
        for column, levels in self.levels.items():
            if len(levels) < 2 or not all(codes_of(levels)):
                raise ValueError(f"{column!r} needs two or more levels, each with a code")
            codes = [exact_code(code) for group in codes_of(levels) for code in group]
            _once(codes, "the code {!r} is listed twice for one column")
        known = {*self.used, *(condition.column for condition in self.keep), EVERY_COLUMN}
        _once(map(folded, known), "the column {!r} is spelt in two ways")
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
    standard_errors: Literal["model", "clustered"] = "model"
    layers: tuple[Annotated[int, Field(gt=0, le=4096)], ...] = Field((), max_length=20)
    augment: bool = True
    weights: str | None = Field(None, pattern=r"^.+\.safetensors$")


_FOR_EXAMPLES = ("file", "size", "channels", "leads", "sampling_rate", "window", "scaling")
_FOR_TABLES = ("keep", "measured", "allowed", "beyond_limit")
_FOR_NETWORKS = (*_FOR_EXAMPLES, "layers", "augment", "weights")
_FOR_REGRESSIONS = (
    *("time", "exposure", "split_by", "time_grid"),
    *("interactions", "hospital_intercepts", "standard_errors"),
)


def check_sections(data: Data | None, model: Model) -> None:
    """Raises ValueError, naming the setting, where the two sections do not fit together."""
    if (model.kind == "custom") != (model.factory is not None):
        raise ValueError('model.factory, as in "objective.py:build", goes with kind = "custom"')
    if model.kind != "custom" and data is None:
        raise ValueError(f"a {model.kind} model needs a [data] section")
    if data is not None and model.kind in TABLE_KINDS:
        if not data.label:
            raise ValueError("data.label: it is required")
        _refuse(data, model, _FOR_NETWORKS, f"a {model.kind} model")
        _check_outcome(data, model)
        _check_terms(data, model)
    if data is not None and model.kind in NETWORK_KINDS:
        _check_network(data, model)
    if model.kind == "custom":
        unused = ("patient", *_FOR_EXAMPLES, "layers", "augment")
        _refuse(data or Data(), model, unused, "a custom model, whose factory reads the data")


def _refuse(data: Data, model: Model, names: Iterable[str], what: str) -> None:
    for title, section in (("data", data), ("model", model)):
        if given := set(names) & set(section.model_dump(exclude_defaults=True)):
            raise ValueError(f"{title}.{min(given)} does not go with {what}")


def _check_network(data: Data, model: Model) -> None:
    _refuse(data, model, _FOR_REGRESSIONS, f'kind = "{model.kind}"')
    if len(data.classes or ()) > MOST_CLASSES:
        raise ValueError(f"data.classes: a network has at most {MOST_CLASSES}")
    if data.window and data.window[0] >= data.window[1]:
        raise ValueError("data.window is the lowest value and then the highest")
    _once(map(folded, data.leads), "data.leads lists {!r} twice")
    if not data.features:
        _refuse(data, model, _FOR_TABLES, "images or signals")
    elif model.kind == "cnn":
        raise ValueError('data.numeric and data.categorical go with kind = "mlp", not "cnn"')
    elif not data.label:
        raise ValueError("data.label: it is required")
    else:
        _refuse(data, model, _FOR_EXAMPLES, "data.numeric or data.categorical")


def _check_outcome(data: Data, model: Model) -> None:
    kind = model.kind
    if kind == "logistic" and not data.classes:
        raise ValueError("a logistic model needs data.classes, the reference first")
    if kind in ("linear", "poisson") and data.classes:
        raise ValueError(f"the label of a {kind} model is a number: leave out data.classes")
    if kind == "cox" and (data.time is None or len(data.classes or ()) != 2):
        raise ValueError(
            "a cox model needs data.time, the column of follow-up times, and two data.classes "
            "for its label: censored first, then the event"
        )
    if kind != "cox" and (data.time or data.time_grid):
        raise ValueError('data.time and data.time_grid go with kind = "cox"')
    if kind != "poisson" and data.exposure:
        raise ValueError('data.exposure goes with kind = "poisson"')
    if kind == "cox" and model.hospital_intercepts:
        raise ValueError("a cox model is stratified by hospital: leave out hospital_intercepts")


def _check_terms(data: Data, model: Model) -> None:
    if not data.features:
        raise ValueError("list at least one column in data.numeric or data.categorical")
    width = dict.fromkeys(data.numeric, 1) | {c: len(v) - 1 for c, v in data.categorical.items()}
    for pair in model.interactions:
        if unknown := set(pair) - set(width):
            raise ValueError(
                f"model.interactions names {min(unknown)!r}, which is in neither data.numeric "
                "nor data.categorical"
            )
        if pair[0] == pair[1] and pair[0] in data.categorical:
            raise ValueError(f"model.interactions pairs {pair[0]!r} with itself")
    pairs = (" and ".join(sorted(pair)) for pair in model.interactions)
    _once(pairs, "model.interactions lists {} twice")
    terms = sum(width.values()) + sum(prod(width[c] for c in p) for p in model.interactions)
    if (count := (terms + 1) * max(1, len(data.classes or ()) - 1)) > MOST_COEFFICIENTS:
        raise ValueError(f"the model has {count} coefficients; the limit is {MOST_COEFFICIENTS}")


def _once(names: Iterable[str], message: str) -> None:
    seen: set[str] = set()
    for name in names:
        if name in seen:
            raise ValueError(message.format(name))
        seen.add(name)
