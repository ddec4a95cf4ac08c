"""One analysis of a table: the patients that it sums, its program, and its part of the report."""

from abc import ABC, abstractmethod
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import cast

import numpy as np

from wardfed_client.contract import Census, Keys
from wardfed_client.data.tables.rows import Columns, Mask, Rows
from wardfed_client.privacy.differences.released import Released
from wardfed_client.privacy.subsets import Subset
from wardfed_client.program import Outcome, Program
from wardfed_client.results.page import Section
from wardfed_client.results.small_counts import ShownCounts
from wardfed_common.crypto.fixed_point import Vector


@dataclass(frozen=True)
class Cases:
    """Some of one hospital's rows. There may be none."""

    rows: Rows
    keys: Keys
    source: "Cases | None" = None
    """Those of the analysis that this one `rests_on`."""
    imputations: Sequence[Rows] = ()
    """The same rows, each time with other values in their gaps. `rows` is then the first."""
    released: Released = field(default_factory=Released)
    no_folds: str = ""
    """Why they may not be dealt into folds, if their lots have not been settled."""

    @property
    def patients(self) -> Keys:
        return self.keys if self.rows.patients is None else self.rows.patients

    def only(self, keep: Mask) -> "Cases":
        imputations = [each.only(keep) for each in self.imputations]
        return replace(
            self, rows=self.rows.only(keep), keys=self.keys[keep], imputations=imputations
        )

    @property
    def each(self) -> list["Cases"]:
        """One for each imputation, or just these."""
        return [Cases(rows, self.keys) for rows in self.imputations] or [self]

    def with_columns(self, columns: Columns) -> "Cases":
        both = ChainMap({**columns}, cast(dict[str, Vector], self.rows.columns))
        return replace(self, rows=replace(self.rows, columns=both))


@dataclass(frozen=True)
class Chapter:
    summary: str
    sections: Sequence[Section]
    warnings: Sequence[str] = ()


@dataclass(frozen=True)
class Supplement:
    """What one part of an analysis, such as its weights, adds to the chapter."""

    sections: Sequence[Section] = ()
    warnings: Sequence[str] = ()
    methods: str = ""
    """Sentences for the methods paragraph."""
    caveat: str = ""
    """For the chapter's first lines, where nobody can read the results without it."""


Supplier = Callable[[Path, ShownCounts], Supplement]
"""It also saves that part's own files."""


@dataclass(frozen=True)
class Findings:
    write: Callable[[Path, Outcome, ShownCounts], Chapter]
    """Saves the analysis's own files in a folder that exists, and gives its part of the report."""
    metrics: Mapping[str, float] = field(default_factory=dict)
    """The servers see them."""


class Analysis(ABC):
    """Its cases pass its `keep`, have all that it `needs`, and have not been set aside."""

    @property
    @abstractmethod
    def needs(self) -> tuple[str, ...]: ...

    @property
    def rests_on(self) -> str | None:
        """Another analysis, whose fit it shares."""
        return None

    @property
    def width(self) -> int:
        """The number of its coefficients."""
        return 0

    @property
    def cells(self) -> Sequence[tuple[str, ...]]:
        """Columns with levels whose combinations its sums set apart, as an interaction does."""
        return ()

    def usable(self, columns: Columns) -> Mask:
        """The rows that have all that it needs."""
        return np.asarray(~np.logical_or.reduce([np.isnan(columns[c]) for c in self.needs]))

    def given(self, too_few: Mask) -> "Analysis":
        """Once it is settled which of its subsets would not hide a patient."""
        return self

    def subsets(self, cases: Cases) -> list[Subset]:
        """Every set of these cases that it sums over. A column's levels need no mention.

        They are declared before any sum is made, so that no two differ by a few patients. Every
        hospital gives the same list, but for the rows.
        """
        return [Subset(self.needs, np.ones(len(cases.keys), bool), self.width)]

    @abstractmethod
    def program(self, cases: Cases, census: Census) -> Program[Findings]:
        """A `StudyError` from totals ends this analysis alone. `census.rows` is the plan's."""
