"""Finds the scans among files, by their headers: a DICOM series or a NIfTI file is one example."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset

from wardfed_client.data.examples import dicom
from wardfed_client.data.examples.file_kinds import is_dicom, is_volume, start_of
from wardfed_client.data.examples.form import BY_SLICE, NOBODY, Identifiers
from wardfed_client.data.examples.pictures import naming
from wardfed_common.crypto.fixed_point import Vector
from wardfed_common.errors import WardfedError
from wardfed_common.logs import log

SAME_PLACE = 0.005  # millimetres
_PARALLEL = 1e-3  # between direction cosines
_MOST = 0.8
_LOCALISER = re.compile(r"locali[sz]er|scout", re.IGNORECASE)
_OUTLINES = ("SEG", "RTDOSE")


@dataclass(frozen=True, slots=True)
class _Header:
    file: Path
    identifiers: Identifiers = NOBODY
    series: str = ""
    planes: Vector | None = None
    is_localiser: bool = False


def planes_of(file: Dataset) -> Vector | None:
    """For each frame: its first pixel's place, and the directions along a row and down a column."""
    count = int(file.get("NumberOfFrames") or 1)
    if count > 1 and len(file.get("PerFrameFunctionalGroupsSequence") or ()) != count:
        return None
    planes = []
    for frame in range(count):
        place = dicom.part(file, "PlanePositionSequence", frame).get("ImagePositionPatient")
        turn = dicom.part(file, "PlaneOrientationSequence", frame).get("ImageOrientationPatient")
        if (np.size(place), np.size(turn)) != (3, 6):
            return None
        planes.append([*place, *turn])
    return np.array(planes, float)


def are_parallel(planes: Vector) -> NDArray[np.bool_]:
    """Which lie as most do."""
    turns = planes[:, 3:]
    return np.asarray(np.abs(turns - np.median(turns, axis=0)).max(axis=1) <= _PARALLEL)


def scans_among(files: Sequence[Path], is_logged: bool = True) -> dict[Path, Sequence[Path]]:
    """The files of each, under its name: a folder that it has to itself, or else its first file.

    Empty if all are single pictures. Beside scans, a picture must be of one of their examinations.
    """
    stacks = [[file] for file in files if is_volume(file)]
    groups: dict[tuple[Identifiers, str], list[_Header]] = {}
    for header in (_header(file) for file in files if not is_volume(file)):
        groups.setdefault((header.identifiers, header.series), []).append(header)
    examinations, others = set(), list[_Header]()
    for (identifiers, _), headers in groups.items():
        placed = [each for each in headers if each.planes is not None and not each.is_localiser]
        if placed and _is_three_planes(planes := _planes(placed)):
            continue
        if stack := _stack(placed, planes) if placed else []:
            # One that has lost its position is named when the series is read.
            stack += [each for each in headers if each.planes is None and not each.is_localiser]
            stacks.append([each.file for each in stack])
            examinations.add(identifiers)
        taken = {each.file for each in stack}
        others += [each for each in headers if not (each.is_localiser or each.file in taken)]
    if not stacks:
        return {}
    for each in others:
        if not (each.identifiers[1] and each.identifiers in examinations):
            raise WardfedError(
                f"{stacks[0][0]} is of a volume, and {each.file} is a single picture. Move the one "
                f"kind or the other out, or name those to use in a table. {BY_SLICE}"
            )
    if is_logged:
        if examinations:
            log.info(f"{len(stacks):,} scans are read as volumes, each one example. {BY_SLICE}")
        if unused := sorted({*files}.difference(*stacks)):
            log.info(f"{len(unused):,} localisers and the like are left out, such as {unused[0]}")
    return _named(stacks)


def _header(path: Path) -> _Header:
    with naming(path):
        if not is_dicom(start_of(path)):
            return _Header(path)
        file = dicom.header_of(path)
        words = f"{file.get('ImageType')} {file.get('SeriesDescription')}"
        return _Header(
            path,
            dicom.identifiers_in(file),
            str(file.get("SeriesInstanceUID") or path.parent),
            None if file.get("Modality") in _OUTLINES else planes_of(file),
            bool(_LOCALISER.search(words)),
        )


def _planes(headers: Sequence[_Header]) -> Vector:
    return np.concatenate([each.planes for each in headers if each.planes is not None])


def _is_three_planes(planes: Vector) -> bool:
    """Many an MR localiser says so in no other way."""
    normals = np.cross(planes[:, 3:6], planes[:, 6:])
    axes = {*np.abs(normals).argmax(axis=1).tolist()}
    return len(axes) == 3 and bool(are_parallel(planes).mean() < _MOST)


def _stack(headers: list[_Header], planes: Vector) -> list[_Header]:
    """Those that make a volume, if any do. A reformat often begins with a picture of its planes."""
    is_parallel = are_parallel(planes)
    if len(headers) == len(planes) and (~is_parallel).sum() == 1:
        headers.pop(int(is_parallel.argmin()))
        planes = planes[is_parallel]
    depths = (planes[:, :3] * np.cross(planes[:, 3:6], planes[:, 6:])).sum(axis=1)
    # Projections from several angles, or pictures of one plane, span no space.
    is_stacked = len(np.unique(planes[:, 3:].round(2), axis=0)) < len(planes)
    return headers if is_stacked and np.ptp(depths) > SAME_PLACE else []


def _named(stacks: Sequence[Sequence[Path]]) -> dict[Path, Sequence[Path]]:
    folders = [Path(os.path.commonpath([file.parent for file in stack])) for stack in stacks]
    holds = Counter(above for folder in folders for above in (folder, *folder.parents))
    found = {
        folder if len(stack) > 1 and holds[folder] == 1 else stack[0]: stack
        for folder, stack in zip(folders, stacks, strict=True)
    }
    return dict(sorted(found.items()))
