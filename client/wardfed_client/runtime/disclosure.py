"""The two ways in which sums leave a hospital: exact, or with noise under [privacy]."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Protocol

from wardfed_client.checks import compare as comparison
from wardfed_client.contract import Census, Cohort, Inspected, Problem, Progress, Site
from wardfed_client.models.kinds import read_cohort
from wardfed_client.privacy import row_record
from wardfed_client.privacy.releases import Releases
from wardfed_client.settings.sections import Data
from wardfed_common.crypto.fixed_point import Values, Vector
from wardfed_common.crypto.kit import Kit
from wardfed_common.storage import store
from wardfed_common.wire_pb2 import Request, Rows


class Disclosure(Protocol):
    """What must be remembered of a sum is saved before the sum is given."""

    def read_cohort(self) -> Cohort: ...

    def describe(self, cohort: Cohort) -> Rows:
        """All that servers hear of the rows."""

    def prepare(self, request: Request, cohort: Cohort) -> None:
        """Comes before anything is made of the rows for this ask."""

    def set_up(self, cohort: Cohort, is_first: bool, hospitals: int) -> Values: ...

    def compare(self, cohort: Cohort, census: Census, total: Vector) -> None:
        """Raises StudyError where the set-up shows that these rows do not fit the rest's."""

    def evaluation(self, problem: Problem, progress: Progress) -> Vector: ...


@dataclass(frozen=True)
class Exact:
    """Sums without noise, of rows that have changed by enough or not at all."""

    site: Site
    records: Path
    tag: Callable[[bytes], bytes]

    def read_cohort(self) -> Cohort:
        return row_record.usable(read_cohort(self.site), self.records)

    def describe(self, cohort: Cohort) -> Rows:
        return row_record.describe(cohort, self.site.study, self.records, self.tag)

    def prepare(self, request: Request, cohort: Cohort) -> None:
        """A hospital that has lost its state records its rows again at once."""
        if not any(self.records.glob("rows-*")):
            self._statistics(cohort)

    def set_up(self, cohort: Cohort, is_first: bool, hospitals: int) -> Values:
        if not isinstance(cohort, Inspected):
            return Values(self._statistics(cohort))
        return Values(self._statistics(cohort), comparison.sums(cohort.columns, hospitals))

    def compare(self, cohort: Cohort, census: Census, total: Vector) -> None:
        if len(total) and isinstance(cohort, Inspected):
            differs = (self.site.study.data or Data()).differs
            comparison.check(cohort.columns, total, self.site.name, len(census.hospitals), differs)

    def _statistics(self, cohort: Cohort) -> Vector:
        return row_record.counted_statistics(cohort, self.records, self.describe(cohort).id)

    def evaluation(self, problem: Problem, progress: Progress) -> Vector:
        return problem.evaluation(progress)


def disclosure_of(kit: Kit, site: Site, state: Path) -> Disclosure:
    if site.study.privacy:
        return Releases(site, state)
    tag = partial(kit.tag, b"rows" + site.study.name.encode())
    return Exact(site, store.records_of(state / site.study.name), tag)
