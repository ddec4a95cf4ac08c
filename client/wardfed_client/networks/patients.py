"""Which examples belong to one patient, and so must share one fate in a holdout or a deal."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from wardfed_client.contract import Keys, Site
from wardfed_client.networks.examples import Examples
from wardfed_client.networks.form import Indices
from wardfed_client.networks.listing import is_dicom
from wardfed_client.tables.row_keys import held_out
from wardfed_common.logs import log
from wardfed_common.study_model import folded_code


def patients_of(examples: Examples, used: Indices) -> Sequence[str] | Mapping[int, str]:
    """By the number of the example; empty where nothing says who the patients are."""
    if examples.patients or not examples.files:
        return examples.patients
    found = in_headers([examples.files[index] for index in used.tolist()])
    return dict(zip(used.tolist(), found, strict=True)) if found else ()


def in_headers(files: Sequence[Path]) -> list[str]:
    """DICOM's patient of each file or, where anonymising has left just one, its examination."""
    if not any(map(is_dicom, files)):
        return []
    from wardfed_client.networks.pictures import identifiers_of

    found = [identifiers_of(file) if is_dicom(file) else ("", "") for file in files]
    telling = [each for each in zip(*found, strict=True) if len({*each} - {""}) > 1]
    if not telling:
        return []
    choices = zip(*telling, (file.name for file in files), strict=True)
    return [folded_code(next(filter(None, each))) for each in choices]


def held_examples(
    examples: Examples, used: Indices, keys: Keys, share: float, site: Site
) -> NDArray[np.bool_]:
    """Where patients are unknown, `keys` decide, so that copies of an example stay together."""
    is_validation = used >= examples.validation_from
    if patients := patients_of(examples, used) if share else examples.patients:
        digests = (hashlib.sha256(patients[index].encode()).digest() for index in used.tolist())
        keys = np.array([int.from_bytes(digest[:8]) for digest in digests], np.uint64)
        is_validation = np.isin(keys, keys[is_validation])
    elif share:
        log.info("each example is taken for a patient of its own: if it is not, set data.patient")
    return is_validation | held_out(keys, share, site.study.training.seed, site.name)
