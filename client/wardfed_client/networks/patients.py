"""Which examples belong to one patient, and so must share one fate in a holdout or a deal."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from wardfed_client.contract import Keys, Site
from wardfed_client.networks.examples import Examples
from wardfed_client.networks.form import Indices
from wardfed_client.networks.listing import is_dicom
from wardfed_client.tables.row_keys import held_out
from wardfed_common.errors import WardfedError
from wardfed_common.logs import log
from wardfed_common.study_model import folded_code


def patients_of(examples: Examples, used: Indices, site: Site) -> list[str]:
    """Of each example in use; "" where nothing says who it is."""
    if examples.patients:
        return [examples.patients[index] for index in used.tolist()]
    files = [examples.files[index] for index in used.tolist()] if examples.files else []
    found = _each_in_its_header(files) if site.study.privacy else in_headers(files)
    return found or [""] * len(used)


def in_headers(files: Sequence[Path]) -> list[str]:
    """DICOM's patient of each file or, where anonymising has left just one, its examination."""
    telling = [each for each in zip(*_identifiers(files), strict=True) if len({*each} - {""}) > 1]
    if not telling:
        return []
    choices = zip(*telling, (file.name for file in files), strict=True)
    return [folded_code(next(filter(None, each))) for each in choices]


def _each_in_its_header(files: Sequence[Path]) -> list[str]:
    """No file has a say in whose another is, or one more patient could regroup all the rest."""
    found = [folded_code(patient) or folded_code(visit) for patient, visit in _identifiers(files)]
    if len(found) > 1 and found[0] and len(set(found)) == 1:
        raise WardfedError(
            f"all {len(files):,} files, from {files[0]} on, have the same PatientID or "
            "StudyInstanceUID, and under [privacy] would count as one patient. Give each patient "
            "a PatientID of their own, or list the files with a column for data.patient"
        )
    return found


def _identifiers(files: Sequence[Path]) -> list[tuple[str, str]]:
    if not any(map(is_dicom, files)):
        return []
    from wardfed_client.networks.pictures import identifiers_of

    return [identifiers_of(file) if is_dicom(file) else ("", "") for file in files]


def held_examples(
    examples: Examples, used: Indices, keys: Keys, share: float, site: Site
) -> NDArray[np.bool_]:
    """Where a patient is unknown, `keys` decide, so that copies of an example stay together."""
    is_validation = used >= examples.validation_from
    if not (share or examples.patients or site.study.privacy):
        return is_validation
    patients, keys = patients_of(examples, used, site), keys.copy()
    for place, patient in enumerate(patients):
        if patient:
            keys[place] = int.from_bytes(hashlib.sha256(patient.encode()).digest()[:8])
    if examples.patients:
        is_validation = np.isin(keys, keys[is_validation])
    if unknown := patients.count(""):
        log.info(
            f"{unknown:,} examples are each taken for a patient of its own: if they are not, "
            "set data.patient"
        )
    return is_validation | held_out(keys, share, site.study.training.seed, site.name)
