"""All that has been found in a table, and is to be written as a study."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from wardfed_deploy.draft.columns import Column
from wardfed_deploy.draft.features import Features

Groups = Mapping[str, Sequence[str]]


@dataclass(frozen=True)
class Draft:
    kind: str
    outcome: Column
    groups: Groups
    """The outcome's classes with their codes, where codes have been grouped."""
    unknown: Sequence[str]
    """The outcome's codes for a value that is not known."""
    advice: str
    follow_up: Column | None
    features: Features
    left_out: Mapping[str, str]
    """Columns, each with the reason."""
    header: Sequence[str] | None
    """For a file that has none."""
    questions: Sequence[str]
    dates: Sequence[Column]
    is_plan: bool
    by: str | None
    """A plan's exposure, which is its first feature."""

    @property
    def used(self) -> list[Column]:
        return [self.outcome, *filter(None, [self.follow_up]), *self.features.columns, *self.dates]

    @property
    def has_gaps(self) -> bool:
        return bool(self.unknown) or any(column.missing_codes for column in self.used)
