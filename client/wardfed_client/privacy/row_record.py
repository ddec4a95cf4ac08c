"""The rows that a hospital has been counted with, as hashes, so that it can police a change.

The difference between two totals is the sum over the rows that changed. Of one new row it is that
patient's record. So today's rows must equal, or be far from, every set that was ever counted.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from wardfed_client.contract import Census, Cohort, Keys
from wardfed_client.data.repeats import copy_numbers
from wardfed_common.crypto.fixed_point import Vector
from wardfed_common.errors import WardfedError
from wardfed_common.logs import log
from wardfed_common.payload import Payload, in_memory
from wardfed_common.storage import store
from wardfed_common.study import HANDFUL
from wardfed_common.wire_pb2 import Rows

_ODD = np.uint64(0x9E3779B97F4A7C15)


@runtime_checkable
class Grouped(Protocol):
    """A cohort whose sums set groups of patients apart, as a Hessian does with each level."""

    def lone_patient(self, among: NDArray[np.bool_]) -> str | None:
        """Names a group that has just one of these rows."""

    def lone_patient_in(self, statistics: Vector) -> str | None:
        """The same, for rows that are known only by their part of the set-up sum."""

    def check_others(self, census: Census) -> None:
        """Raises StudyError if the census, less these rows, would not hide a patient."""


@dataclass(frozen=True)
class _Counted:
    keys: Keys
    statistics: Vector
    patients: Keys


def usable(cohort: Cohort, folder: Path) -> Cohort:
    """The cohort, less a few new rows that have to wait for more."""
    keys, enough, earlier_sets = (
        _distinct(cohort.row_keys),
        cohort.smallest_change,
        _counted(folder),
    )
    check_same_source(keys, [counted.keys for counted in earlier_sets])
    for counted in sorted(earlier_sets, key=lambda each: -len(each.keys)):
        old = np.isin(keys, counted.keys)
        added, removed = int(np.sum(~old)), len(counted.keys) - int(np.sum(old))
        gone = counted.patients[~np.isin(counted.keys, keys)]
        changed = len(np.union1d(patients_of(cohort)[~old], gone))
        if not 0 < changed < enough:
            if removed and (group := _lone_among_removed(cohort, old, counted.statistics)):
                raise WardfedError(
                    f"just one of the removed rows has {group}, and the other hospitals could work "
                    "out that patient's record. Put it back, or remove another such row with it"
                )
            if (group := _lone_patient(cohort, ~old)) and not removed:
                log.warning(
                    f"{added} new rows are not used yet: just one of them has {group}, and the "
                    "other hospitals could work out that patient's record"
                )
                return cohort.only(old) or cohort
            if group:
                raise WardfedError(
                    f"just one of the new rows has {group}, and the other hospitals could work "
                    "out that patient's record. Leave that row out until there is another"
                )
            continue
        if not removed and (earlier := cohort.only(old)):
            log.warning(
                f"{added} new rows are not used yet: it takes a change of {enough} patients "
                "to hide one from the other hospitals"
            )
            return earlier
        raise WardfedError(
            f"the data has changed by {added + removed} rows since this study counted it, and it "
            f"takes {enough} patients to hide one from the other hospitals. Put the earlier data "
            "back, bring a larger change, or take this hospital out with `wardfed leave`"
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
    return _distinct(cohort.row_keys) if cohort.patients is None else cohort.patients


def count_patients(cohort: Cohort) -> int:
    return len(np.unique(patients_of(cohort)))


def describe(cohort: Cohort, folder: Path, tag: Callable[[bytes], bytes]) -> Rows:
    keys = np.sort(_distinct(cohort.row_keys)).astype("<u8")
    patients = count_patients(cohort)
    return Rows(
        id=tag(keys.tobytes()),
        earlier=[bytes.fromhex(path.name.removeprefix("rows-")) for path in folder.glob("rows-*")],
        width=cohort.width,
        many=patients >= cohort.smallest_change
        and not _lone_patient(cohort, np.ones(len(keys), bool)),
        lacking=_lacking(cohort.fewest_summed(patients)),
    )


def _lacking(rows: int) -> int:
    """Coarse, as servers see it."""
    return HANDFUL - next((least for least in (HANDFUL, HANDFUL // 2) if rows >= least), 1)


def _lone_patient(cohort: Cohort, among: NDArray[np.bool_]) -> str | None:
    return cohort.lone_patient(among) if isinstance(cohort, Grouped) else None


def counted_statistics(cohort: Cohort, folder: Path, rows_id: bytes) -> Vector:
    """The set-up vector, saved with the rows that it counts.

    The same rows always give the vector that they gave first. Otherwise one new row that is
    incomplete, and so is not among them, would show in the counts of missing values.
    """
    path = folder / f"rows-{rows_id.hex()}"
    statistics = np.concatenate([[len(cohort.row_keys)], cohort.statistics()]).astype("<f8")
    if saved := store.load(path):
        first = _parsed(saved).statistics  # from an earlier release it may lack the last blocks
        return np.concatenate([first, statistics[len(first) :]])
    arrays = _distinct(cohort.row_keys).astype("<u8"), statistics, patients_of(cohort).astype("<u8")
    store.save(path, Payload(b"", tuple(in_memory(array.tobytes()) for array in arrays)))
    return statistics


def _lone_among_removed(cohort: Cohort, old: NDArray[np.bool_], statistics: Vector) -> str | None:
    if not isinstance(cohort, Grouped):
        return None
    kept = cohort.only(old) if old.any() else None
    left = kept.statistics()[: len(statistics) - 1] if kept else 0
    return cohort.lone_patient_in(statistics[1:] - left)


def _counted(folder: Path) -> list[_Counted]:
    return [*map(_parsed, filter(None, map(store.load, sorted(folder.glob("rows-*")))))]


def _parsed(saved: Payload) -> _Counted:
    """A record without patients has one for each row."""
    keys, statistics, patients, *_ = (blob.whole() for blob in (*saved.blobs, saved.blobs[0]))
    return _Counted(
        np.frombuffer(keys, "<u8"), np.frombuffer(statistics, "<f8"), np.frombuffer(patients, "<u8")
    )


def _distinct(keys: Keys) -> Keys:
    """Two patients who look alike count as two."""
    return keys + copy_numbers(keys) * _ODD
