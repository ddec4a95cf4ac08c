"""The `[[analysis]]` tables of a plan."""

from typing import Annotated, Literal

from pydantic import Field

from wardfed_client.settings.sections import Condition
from wardfed_common.config import Name, Settings


class Analysis(Settings):
    name: Name
    kind: str
    formula: str = ""
    keep: tuple[Condition, ...] = ()
    # describe
    columns: tuple[str, ...] = ()
    by: str | None = None
    # kaplan_meier
    times: tuple[Annotated[float, Field(gt=0)], ...] = Field((), max_length=200)
    # regressions
    l2: float = Field(0.0, ge=0)
    standard_errors: Literal["model", "robust", "clustered"] | None = None
    compare: Name | None = None
    subgroups: tuple[str, ...] = ()

    @property
    def kept(self) -> str | None:
        """The column of `Study.table` that is 1 for the rows that pass `keep`."""
        return f"keep({self.name})" if self.keep else None
