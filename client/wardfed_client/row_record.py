"""The rows that a hospital has been counted with, as hashes, so that it can police a change.

The difference between two totals is the sum over the rows that changed. Of one new row it is that
patient's record. So today's rows must equal, or be far from, every set that was ever counted.
"""

import hmac
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from wardfed_client.contract import Cohort
from wardfed_common import store
from wardfed_common.errors import WardfedError
from wardfed_common.logs import log
from wardfed_common.parcel import Parcel, in_memory
from wardfed_common.wire_pb2 import Rows

Keys = NDArray[np.uint64]
_ODD = np.uint64(0x9E3779B97F4A7C15)


def usable(cohort: Cohort, folder: Path) -> Cohort:
    """The cohort, less a few new rows that have to wait for more."""
    keys, enough = _distinct(cohort.row_keys), cohort.smallest_change
    for counted in _counted(folder).values():
        old = np.isin(keys, counted)
        added, removed = int(np.sum(~old)), len(counted) - int(np.sum(old))
        if not 0 < added + removed < enough:
            continue
        if not removed and (earlier := cohort.only(old)):
            log.warning(
                f"{added} new rows are not used yet: it takes a change of {enough} rows "
                "to hide a patient from the other hospitals"
            )
            return earlier
        raise WardfedError(
            f"the data has changed by {added + removed} rows since this study counted it, and it "
            f"takes {enough} to hide a patient from the other hospitals. Put the earlier data "
            "back, bring a larger change, or take this hospital out with `wardfed leave`"
        )
    return cohort


def describe(cohort: Cohort, folder: Path, secret: bytes) -> Rows:
    keys = np.sort(_distinct(cohort.row_keys)).astype("<u8")
    return Rows(
        id=hmac.digest(secret, keys.tobytes(), "sha256")[:16],
        earlier=[bytes.fromhex(path.name.removeprefix("rows-")) for path in folder.glob("rows-*")],
        width=cohort.width,
        many=len(keys) >= cohort.smallest_change,
    )


def record(cohort: Cohort, folder: Path, rows_id: bytes) -> None:
    keys = _distinct(cohort.row_keys).astype("<u8")
    store.save(folder / f"rows-{rows_id.hex()}", Parcel(b"", (in_memory(keys.tobytes()),)))


def _counted(folder: Path) -> dict[str, Keys]:
    saved = {path.name: store.load(path) for path in sorted(folder.glob("rows-*"))}
    return {name: np.frombuffer(p.blobs[0].whole(), "<u8") for name, p in saved.items() if p}


def _distinct(keys: Keys) -> Keys:
    """Numbers the copies of equal rows, so that two patients who look alike count as two."""
    order = np.argsort(keys, kind="stable")
    ranked = keys[order]
    copy = np.empty(len(keys), np.uint64)
    copy[order] = np.arange(len(keys)) - np.searchsorted(ranked, ranked)
    return keys + copy * _ODD
