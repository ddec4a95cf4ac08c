"""Reads a WFDB record: in millivolts, with its leads in one order whatever the file's."""

from pathlib import Path

import numpy as np
import wfdb
from scipy.signal import resample_poly

from wardfed_client.networks.form import Example
from wardfed_common.errors import WardfedError
from wardfed_common.study_model import Data, folded

_STANDARD = ("i", "ii", "iii", "avr", "avl", "avf", "v1", "v2", "v3", "v4", "v5", "v6")
_MILLIVOLTS = {"v": 1e3, "uv": 1e-3, "μv": 1e-3}


def read_record(header: Path, data: Data) -> Example:
    try:
        # An absolute path is never taken for the address of a remote store.
        record = wfdb.read_record(header.absolute(), layout="uniform")
        described = record.metadata.signals
        scales = [_MILLIVOLTS.get(folded(lead.units or ""), 1.0) for lead in described]
        values = (record.signals.values * scales).T
    except Exception as error:  # wfdb raises every kind on a damaged record
        raise WardfedError(f"cannot read {header} as a WFDB record: {error}") from None
    names = [folded(lead.name or "") for lead in described]
    if absent := [lead for lead in data.leads if folded(lead) not in names]:
        raise WardfedError(f"{header} has no lead {absent[0]!r}, only {', '.join(names)}")
    order = [names.index(folded(lead)) for lead in data.leads]
    order = order or sorted(range(len(names)), key=lambda place: _rank(names[place]))
    values, rate = values[order], round(record.metadata.fs)
    if data.sampling_rate not in (None, rate):
        values = resample_poly(values, data.sampling_rate, rate, axis=1, padtype="edge")
    leads = tuple(names[place] for place in order)
    return Example(values.astype(np.float32), data.sampling_rate or rate, leads)


def _rank(name: str) -> tuple[int, str]:
    return (_STANDARD.index(name) if name in _STANDARD else len(_STANDARD)), name


def files_of(header: Path) -> list[Path]:
    """The header, and the files that hold its samples."""
    try:
        names = {lead.file_name for lead in wfdb.read_header(header.absolute()).signals}
        return [header, *(header.parent / name for name in sorted(names))]
    except Exception as error:
        raise WardfedError(
            f"cannot read {header} as a WFDB record of one segment: {error}"
        ) from None
