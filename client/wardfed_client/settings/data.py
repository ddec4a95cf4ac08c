"""The `[data]` section of a study: what is read."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from wardfed_client.settings.codes import Amount, Codes, Condition, Levels, Numbers, codes_of
from wardfed_client.settings.expressions import column_of, scope_of
from wardfed_client.settings.spelling import check_once, exact_code, folded, folded_code
from wardfed_client.settings.syntax import located, parse, written_name
from wardfed_client.settings.values import Scope, Value, unknown_column
from wardfed_common.config import Settings

MOST_FINDINGS = 200
MOST_DERIVED = 2000  # columns, each of which takes 8 bytes a row
EVERY_COLUMN = "*"

Title = Annotated[str, Field(min_length=1, max_length=200)]
Extent = Annotated[int, Field(gt=0, le=1_000_000, strict=True)]


@dataclass(frozen=True)
class Use:
    """The columns that one analysis takes, in the rows where `kept` is 1, and their roles."""

    columns: tuple[str, ...]
    kept: str | None = None
    count: str | None = None
    time: str | None = None
    start: str | None = None
    exposure: str | None = None
    weight: str | None = None


class Caching(Settings):
    """For settings with cached properties, which a changed copy must not inherit."""

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        copy = super().model_copy(update=update, deep=deep)
        for name in vars(copy).keys() - type(self).model_fields.keys():
            del vars(copy)[name]
        return copy


class Data(Caching):
    label: str = ""
    classes: Levels | None = None
    findings: tuple[Title, ...] = Field((), max_length=MOST_FINDINGS)
    blank: Literal["unknown", "absent"] | None = None
    """What an empty cell says of a finding."""
    uncertain: Literal["unknown", "absent", "present"] = "unknown"
    numeric: tuple[str, ...] = ()
    categorical: dict[str, Levels] = Field(default_factory=dict)
    dates: tuple[str, ...] = ()
    derive: dict[Annotated[str, Field(min_length=1)], str] = Field(
        default_factory=dict, max_length=MOST_DERIVED
    )
    display: dict[str, Title] = Field(default_factory=dict)
    """What a report calls a column, or a "column=level"."""
    per: dict[str, Annotated[float, Field(gt=0)]] = Field(default_factory=dict)
    """The step in a number for which its effect is shown."""
    time: str | None = None
    exposure: str | None = None
    columns: tuple[str, ...] | None = None
    missing: Literal["refuse", "drop", "impute"] = "refuse"
    imputations: int = Field(20, ge=5, le=200, strict=True)
    missing_codes: dict[str, Codes] = Field(default_factory=dict)
    measured: dict[str, Numbers] = Field(default_factory=dict)
    """Values that look like placeholders, and are not."""
    allowed: dict[str, tuple[Amount, Amount]] = Field(default_factory=dict)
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
    size: tuple[Extent, ...] = Field((), max_length=3)
    spacing: tuple[Annotated[float, Field(ge=1e-6, le=1e6)], ...] = Field((), max_length=3)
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
        """The file's columns that the study lists."""
        outcome = filter(None, (self.label * (not self.findings), self.time, self.exposure))
        return (*outcome, *self.features, *self.dates)

    @property
    def unread(self) -> tuple[str, ...]:
        """The study's other columns, which a hospital's columns file may still name."""
        return (self.label or "label", *self.findings) if self.findings else ()

    @cached_property
    def uses(self) -> tuple[Use, ...]:
        """Without a plan, every column is used but those that only make others."""
        inner = {name for each in self.derive for name in self.scope[each].columns}
        inner |= {condition.column for condition in self.keep if condition.column in self.derive}
        columns = tuple(name for name in self.scope if name not in inner)
        return (Use(columns, time=self.time, exposure=self.exposure),)

    @property
    def levels(self) -> dict[str, Levels]:
        """Of every column that holds codes, the label included."""
        return ({self.label: self.classes} if self.classes else {}) | self.categorical

    @cached_property
    def amounts(self) -> tuple[str, ...]:
        """The columns that are read as numbers, for the model or for `keep`."""
        compared = (condition.column for condition in self.keep if condition.bounds)
        numbers = [*(c for c in self.used if c not in self.levels), *compared]
        return (*(c for c in dict.fromkeys(numbers) if c not in (*self.dates, *self.derive)),)

    @cached_property
    def scope(self) -> Scope:
        listed = {name: Value("number", text=name) for name in self.used}
        listed |= {name: Value("date", text=name) for name in self.dates}
        for name, levels in self.levels.items():
            listed[name] = Value("levels", levels=(*levels,), codes=(*codes_of(levels),), text=name)
        return scope_of(listed, self.derive)

    @cached_property
    def eligibility(self) -> Value | None:
        """The conditions of `keep` on derived columns."""
        text = " & ".join(each.expression for each in self.keep if each.column in self.derive)
        with located("keep", text):
            return column_of(parse(text), self.scope) if text else None

    def levels_of(self, column: str) -> tuple[str, ...]:
        """None for a number."""
        return self.scope[column].levels

    def behind(self, columns: Iterable[str]) -> set[str]:
        """These, and all that they are made from."""
        found, waiting = set[str](), [*columns]
        while waiting:
            if (name := waiting.pop()) not in found:
                found.add(name)
                waiting += self.scope[name].columns
        return found

    def sources(self, column: str) -> tuple[str, ...]:
        """The file's columns behind it."""
        return (*sorted(self._places.keys() & self.behind([column]), key=self._places.__getitem__),)

    @cached_property
    def _places(self) -> dict[str, int]:
        return {name: place for place, name in enumerate(self.used)}

    def title(self, column: str) -> str:
        return self.display.get(column, column)

    def level_title(self, column: str, level: str) -> str:
        return self.display.get(f"{column}={level}", level)

    def needed_for(self, columns: Iterable[str]) -> "Data":
        """Just what it takes to read these columns, in the rows that `keep` leaves."""
        tested = [condition.column for condition in self.keep]
        names = self.behind([*columns, *(name for name in tested if name in self.derive)])
        levels = {f"{name}={level}" for name in names for level in self.levels_of(name)}
        compared = {*names, *(c.column for c in self.keep if c.bounds), EVERY_COLUMN}
        wanted = {
            **dict.fromkeys(("numeric", "categorical", "dates", "derive", "differs", "per"), names),
            **dict.fromkeys(("measured", "allowed", "beyond_limit"), compared),
            "missing_codes": {*compared, *tested},
            "display": names | levels,
        }
        table = self.model_dump(exclude_defaults=True)
        for setting in wanted.keys() & table.keys():
            given = table[setting]
            kept = [name for name in given if name in wanted[setting]]
            table[setting] = {name: given[name] for name in kept} if type(given) is dict else kept
        # A condition on a column with levels may name one of them.
        table["categorical"] = {c: v for c, v in self.categorical.items() if c in {*names, *tested}}
        return Data.model_validate(table)

    @field_validator("keep", mode="before")
    @classmethod
    def _is_a_list(cls, keep: object) -> object:
        if isinstance(keep, str):
            raise ValueError(
                "an expression goes in an analysis's keep. Here, write a list such as "
                '[{ column = "age", at_least = 18 }], whose column may be a derived one'
            )
        return keep

    @model_validator(mode="after")
    def _derivations_agree(self) -> Self:
        for name in filter(self.derive.__contains__, self.used):
            raise ValueError(
                f"{name!r} is derived, so it cannot also be listed as read from a file"
            )
        for name in (c.column for c in self.keep if c.column in self.dates):
            raise ValueError(
                f"keep cannot test the date {name!r}. Derive a column such as recent = "
                f"\"{written_name(name)} >= '2020-01-01'\", and keep one_of = true of that"
            )
        _ = self.eligibility
        levels = {f"{name}={level}" for name in self.scope for level in self.levels_of(name)}
        for name in (name for name in self.display if name not in self.scope):
            if name not in levels:
                raise ValueError(f"display: {unknown_column(name, [*self.scope, *levels])}")
        return self

    @model_validator(mode="after")
    def _gaps_agree(self) -> Self:
        if (
            self.missing != "impute"
            and self.imputations != Data.model_fields["imputations"].default
        ):
            raise ValueError('imputations goes with missing = "impute"')
        if self.missing == "impute" and self.holdout:
            raise ValueError(
                'holdout does not go with missing = "impute": write an [[analysis]] with '
                'validation = "cross"'
            )
        return self

    @model_validator(mode="after")
    def _numbers_agree(self) -> Self:
        for setting, known in {
            "measured": (*self.amounts, *self.dates),
            "allowed": (*self.amounts, *(name for name in self.scope if not self.levels_of(name))),
            "per": (name for name, value in self.scope.items() if value.kind == "number"),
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
        if unknown := set(self.missing_codes) - known - set(self.unread * bool(self.findings)):
            raise ValueError(f"missing_codes names {min(unknown)!r}, which the study does not use")
        if self.features and (unknown := set(self.differs) - {*self.used, *self.findings}):
            raise ValueError(f"differs names {min(unknown)!r}, which the study does not use")
        if self.features and self.patient and folded(self.patient) in map(folded, self.used):
            raise ValueError("data.patient cannot also be the label or a feature")
        if self.split_by is not None and self.split_by not in self.levels:
            raise ValueError("split_by must name a categorical column, or a label with classes")
        if any(a >= b for a, b in pairwise(self.time_grid)):
            raise ValueError("time_grid must rise")
        return self


def mask_values(data: Data) -> list[tuple[int, ...]]:
    """What each class is in a mask: its codes, or in a list of names its place."""
    codes = codes_of(data.classes or ())
    if all(code.isdecimal() and int(code) < 1 << 16 for group in codes for code in group):
        return [(*map(int, group),) for group in codes]
    if isinstance(data.classes, dict):
        raise ValueError("data.classes: a mask's values are whole numbers from 0 to 65535")
    return [(place,) for place in range(len(codes))]
