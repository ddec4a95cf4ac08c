"""Reads a volume into one orientation, and writes a mask back on the grid that it came on."""

import gzip
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from nibabel import orientations
from nibabel.nifti1 import Nifti1Header, Nifti1Image
from numpy.lib.recfunctions import structured_to_unstructured
from numpy.typing import NDArray
from scipy.ndimage import affine_transform

from wardfed_client.data.examples import listing
from wardfed_client.data.examples.dicom import AIR, BELOW_ANY_MATTER
from wardfed_client.data.examples.file_kinds import is_volume
from wardfed_client.data.examples.form import (
    BY_SLICE,
    MOST_CHANNELS,
    MOST_VOXELS,
    NOBODY,
    Example,
    Identifiers,
    Pixels,
)
from wardfed_client.data.examples.series import scans_among
from wardfed_client.data.examples.stacking import stacked
from wardfed_common.crypto.fixed_point import Vector
from wardfed_common.errors import WardfedError
from wardfed_common.logs import log

_LEAST_TILT = 0.5  # degrees
_AROUND_AIR = 100  # Hounsfield units
_MILLIMETRES = {"meter": 1000.0, "micron": 0.001}
_CANONICAL = orientations.axcodes2ornt("RAS")
_PLACEMENT = re.compile(r"pixdim|xyzt_units|[qs]form_code|quatern_.|qoffset_.|srow_.")


@dataclass(frozen=True)
class Volume:
    voxels: Pixels
    """Channels, and then the axes nearest to the patient's right, front and head."""
    affine: Vector
    """From a voxel's indices to millimetres, in those three directions."""
    stored: Vector
    """The same for the indices as the source has them."""
    header: Nifti1Header | None = None
    identifiers: Identifiers = NOBODY

    @property
    def spacing(self) -> Vector:
        return np.asarray(np.linalg.norm(self.affine[:3, :3], axis=0))

    @property
    def tilt(self) -> float:
        """How many degrees its axes are from right angles, as a tilted gantry leaves them."""
        axes = self.affine[:3, :3] / self.spacing
        return float(np.degrees(np.arcsin(np.abs(axes.T @ axes - np.eye(3)).max())))

    def as_stored(self, values: NDArray[Any]) -> NDArray[Any]:
        """A value for each voxel, in the order of the source."""
        back = orientations.ornt_transform(_CANONICAL, orientations.io_orientation(self.stored))
        return np.asarray(orientations.apply_orientation(values, back))


def volume_of(values: NDArray[Any], stored: Vector, header: Nifti1Header | None = None) -> Volume:
    """`values` have three axes in any order and direction, and then the channels."""
    if not np.isfinite(stored).all() or np.linalg.matrix_rank(stored[:3, :3]) < 3:
        raise ValueError("its header gives no usable spacing and orientation")
    turn = orientations.io_orientation(stored)
    turned = np.moveaxis(orientations.apply_orientation(values, turn), -1, 0)
    voxels = np.ascontiguousarray(turned, np.float32)
    if not np.isfinite([voxels.min(), voxels.max()]).all():
        raise ValueError("it holds NaN or infinity. Give those voxels the background's value")
    affine = stored @ orientations.inv_ornt_aff(turn, values.shape[:3])
    return Volume(voxels, affine, stored, header)


def read_volume(path: Path, files: Sequence[Path] = ()) -> Volume:
    """A NIfTI or multi-frame DICOM file, a folder with one scan, or the series of these files."""
    files = files or (_scan_in(path) if path.is_dir() else [path])
    try:
        if is_volume(files[0]):
            return _read_nifti(files[0])
        values, stored, identifiers = stacked(files)
        return replace(volume_of(values, stored), identifiers=identifiers)
    except WardfedError:  # it names one file of a series
        raise
    except Exception as error:  # decoders raise every kind on damaged bytes
        cause = " ".join(str(error).split()) or type(error).__name__
        remedy = f". {BY_SLICE}" * (len(files) > 1)
        raise WardfedError(f"cannot read {path} as a volume: {cause}{remedy}") from None


def read_scan(path: Path, files: Sequence[Path] = ()) -> Example:
    """For a network that takes it whole, and so must not learn a scanner's padding or tilt."""
    volume = read_volume(path, files)
    voxels, spacing = _unpadded(volume.voxels), volume.spacing
    if volume.tilt > _LEAST_TILT:
        log.info(f"{path} has a tilt of {volume.tilt:.1f}°, and is straightened")
        voxels, spacing = _straightened(replace(volume, voxels=voxels), path)
    return Example(voxels, identifiers=volume.identifiers, spacing=(*spacing.tolist(),))


def _unpadded(voxels: Pixels) -> Pixels:
    """NIfTI does not say that it is CT. But only CT has air, and below it a gap down to padding."""
    if voxels.min() > BELOW_ANY_MATTER:
        return voxels
    ends = BELOW_ANY_MATTER, AIR - _AROUND_AIR, AIR + _AROUND_AIR
    in_gap, in_air = np.diff([np.count_nonzero(voxels <= end) for end in ends])
    is_ct = in_air > 100 * in_gap
    return np.where(voxels <= BELOW_ANY_MATTER, np.float32(AIR), voxels) if is_ct else voxels


def _straightened(volume: Volume, path: Path) -> tuple[Pixels, Vector]:
    """Each slice is moved within its plane. The slices are taken to lie along the coarsest axis."""
    order, size = np.argsort(volume.spacing, kind="stable"), np.array(volume.voxels.shape[1:])
    back = np.argsort(order)
    steps = np.linalg.qr(volume.affine[:3, order]).R[np.ix_(back, back)]
    shear = steps / np.diag(steps)[:, None]
    wider = np.ceil(np.abs(shear) @ (size - 1) - 1e-3).astype(int) + 1
    if len(volume.voxels) * wider.prod(dtype=float) > 2 * MOST_VOXELS:
        raise WardfedError(f"{path} is tilted too far to be straightened: see to its header")
    undo = np.linalg.inv(shear)
    start = ((size - 1) - undo @ (wider - 1)) / 2
    channels = [
        affine_transform(each, undo, start, wider, None, 1, "grid-constant", float(each.min()))
        for each in volume.voxels
    ]
    return np.stack(channels), np.abs(np.diag(steps))


def _scan_in(folder: Path) -> Sequence[Path]:
    scans = scans_among(listing.files_under(folder), is_logged=False)
    if len(scans) != 1:
        raise WardfedError(
            f"{folder} holds {len(scans)} scans. Name a folder with one DICOM series of several "
            "slices, or name a file"
        )
    return next(iter(scans.values()))


def _read_nifti(path: Path) -> Volume:
    image = nibabel.load(path, mmap=False)
    if not isinstance(image, Nifti1Image) or image.get_data_dtype().kind == "c":
        raise ValueError("it is not NIfTI with real numbers")
    sides, colours = (*image.shape, 1, 1)[:3], image.get_data_dtype().names
    channels = prod(image.shape[3:]) * len(colours or [1])
    if min(image.shape) < 1 or channels > MOST_CHANNELS or channels * prod(sides) > MOST_VOXELS:
        raise ValueError(
            f"it is {'×'.join(map(str, image.shape))}, and the limits are {MOST_VOXELS:,} values "
            f"and {MOST_CHANNELS} channels. Crop or resample it"
        )
    if colours:
        values = structured_to_unstructured(np.asarray(image.dataobj))[..., :3]
    else:
        values = np.asarray(image.dataobj, np.float32)
    unit = _MILLIMETRES.get(image.header.get_xyzt_units()[0], 1.0)
    stored = np.diag([unit, unit, unit, 1]) @ image.affine
    return volume_of(values.reshape(*sides, -1, order="F"), stored, image.header)


def write_mask(path: Path, mask: NDArray[Any], like: Volume) -> None:
    """As NIfTI. Of the source's header it takes the placement, and no text or scaling.

    Several maps go on a fourth axis.
    """
    values = like.as_stored(mask)
    if like.header is None:
        image = Nifti1Image(values, like.stored)
        image.header.set_xyzt_units("mm")
        image.set_sform(like.stored, "scanner")
        if like.tilt < 0.01:  # a quaternion holds none
            image.set_qform(like.stored, "scanner")
    else:
        is_second = isinstance(like.header, nibabel.Nifti2Header)
        kind: Any = nibabel.Nifti2Image if is_second else Nifti1Image
        image = kind(values.reshape(like.header.get_data_shape()[:3] + mask.shape[3:]), None)
        for field, value in like.header.items():
            if _PLACEMENT.fullmatch(field):
                image.header[field] = value
    content = image.to_bytes()
    path.write_bytes(
        gzip.compress(content, 3, mtime=0) if path.suffix.lower() == ".gz" else content
    )
