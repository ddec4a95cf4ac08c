"""The rows that a hospital has been counted with, as hashes, so that it can police a change.

The difference between two totals is the sum over the rows that changed. Of one new row it is that
patient's record. So today's rows must equal, or be far from, every set that was ever counted.
A table sees to that with `differences`, and is policed here only where that has no record of it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, runtime_checkable

import numpy as np

from wardfed_client.contract import Cohort, Keys
from wardfed_client.data.repeats import distinct, patient_count
from wardfed_client.privacy.differences.released import Released
from wardfed_common.crypto.fixed_point import Vector
from wardfed_common.errors import WardfedError
from wardfed_common.logs import log
from wardfed_common.payload import Payload, in_memory
from wardfed_common.storage import store
from wardfed_common.study import HANDFUL
from wardfed_common.wire_pb2 import Rows


@runtime_checkable
class Settling(Protocol):
    """A cohort whose program closes or widens any small change by itself, with `differences`."""

    def remembering(self, released: Released) -> Cohort: ...


@dataclass(frozen=True)
class _Counted:
    keys: Keys
    statistics: Vector
    """Empty where the cohort's program keeps a record of its own."""
    patients: Keys


def usable(cohort: Cohort, folder: Path) -> Cohort:
    """The cohort, less a few new rows that have to wait for more."""
    keys, earlier_sets = distinct(cohort.row_keys), _counted(folder)
    check_same_source(keys, [counted.keys for counted in earlier_sets])
    for counted in sorted(_policed(folder), key=lambda each: -len(each.keys)):
        old, enough = np.isin(keys, counted.keys), cohort.smallest_change
        added, removed = int(np.sum(~old)), len(counted.keys) - int(np.sum(old))
        gone = counted.patients[~np.isin(counted.keys, keys)]
        changed = len(np.union1d(patients_of(cohort)[~old], gone))
        if not 0 < changed < enough and not cohort.has_lone_patient(~old):
            continue
        needs = f"it takes {enough} patients, none alone in a level, to hide one from the others"
        if not removed and (earlier := cohort.only(old)):
            log.warning(f"{added} new rows are not used yet: {needs}")
            return earlier
        raise WardfedError(
            f"the data has changed by {added + removed} rows since this study counted it, and "
            f"{needs}. Put the earlier data back, bring a larger change, or take this hospital out "
            "with `wardfed leave`"
        )
    return cohort


def check_same_source(keys: Keys, earlier: Sequence[Keys]) -> None:
    """Rows are added and corrected, but a file that has lost most of them is another file."""
    if earlier and (kept := max(np.isin(each, keys).mean() for each in earlier)) < 0.5:
        raise WardfedError(
            f"{1 - kept:.0%} of the rows that this study counted here are gone or changed, so this "
            "seems to be another hospital's file, or another cohort. Put the earlier data back. "
            "If the change is meant, start a study under a new name"
        )


def patients_of(cohort: Cohort) -> Keys:
    """Of each row."""
    return distinct(cohort.row_keys) if cohort.patients is None else cohort.patients


def count_patients(cohort: Cohort) -> int:
    return patient_count(patients_of(cohort))


def describe(cohort: Cohort, folder: Path, tag: Callable[[bytes], bytes]) -> Rows:
    keys = np.sort(distinct(cohort.row_keys)).astype("<u8")
    patients = count_patients(cohort)
    return Rows(
        id=tag(keys.tobytes()),
        earlier=[bytes.fromhex(path.name.removeprefix("rows-")) for path in folder.glob("rows-*")],
        width=cohort.width,
        many=patients >= cohort.smallest_change
        and not cohort.has_lone_patient(np.ones(len(keys), bool)),
        settles=isinstance(cohort, Settling) and not _policed(folder),
        lacking=_lacking(cohort.fewest_summed(patients)),
    )


def _lacking(rows: int) -> int:
    """Coarse, as servers see it."""
    return HANDFUL - next((least for least in (HANDFUL, HANDFUL // 2) if rows >= least), 1)


def counted_statistics(cohort: Cohort, folder: Path, rows_id: bytes, is_policed: bool) -> Vector:
    """The set-up vector, saved with the rows that it counts.

    The same rows give the vector that they gave first. Otherwise one new row that is incomplete,
    and so is not among them, would show in the counts of missing values.
    """
    path = folder / f"rows-{rows_id.hex()}"
    statistics = np.concatenate([[len(cohort.row_keys)], cohort.statistics()]).astype("<f8")
    if not (saved := store.load(path)):
        keys, patients = distinct(cohort.row_keys), patients_of(cohort)
        arrays = keys.astype("<u8"), statistics[: None if is_policed else 0], patients.astype("<u8")
        store.save(path, Payload(b"", tuple(in_memory(array.tobytes()) for array in arrays)))
    elif not isinstance(cohort, Settling):
        first = _parsed(saved).statistics  # from an earlier release it may lack the last blocks
        return np.concatenate([first, statistics[len(first) :]])
    return statistics


def _counted(folder: Path) -> list[_Counted]:
    return [*map(_parsed, filter(None, map(store.load, sorted(folder.glob("rows-*")))))]


def _policed(folder: Path) -> list[_Counted]:
    return [counted for counted in _counted(folder) if len(counted.statistics)]


def _parsed(saved: Payload) -> _Counted:
    """A record without patients has one for each row."""
    keys, statistics, patients, *_ = (blob.whole() for blob in (*saved.blobs, saved.blobs[0]))
    return _Counted(
        np.frombuffer(keys, "<u8"), np.frombuffer(statistics, "<f8"), np.frombuffer(patients, "<u8")
    )
