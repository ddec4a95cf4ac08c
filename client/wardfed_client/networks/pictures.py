"""Reads a PNG, JPEG or DICOM file, on one scale whatever its depth: 0 is black and 255 white.

CT and PET keep their physical units instead.
"""

import logging
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from numpy.typing import NDArray
from PIL import Image, ImageOps
from pydicom.pixels.processing import apply_color_lut, apply_modality_lut

from wardfed_client.networks.form import Example
from wardfed_client.networks.listing import PHOTOS
from wardfed_common.errors import WardfedError

WHITE = 255
MOST_PIXELS = 80_000_000
_PHYSICAL = ("CT", "PT")

# Its remarks on a file's header quote values, and whatever stops the reading is raised anyway.
logging.getLogger("pydicom").propagate = False
warnings.filterwarnings("ignore", module="pydicom")


def read_picture(path: Path) -> Example:
    try:
        values = _photo(path) if path.suffix.lower() in PHOTOS else _dicom(path)
    except Exception as error:  # decoders raise every kind on damaged bytes
        cause = " ".join(str(error).split()) or type(error).__name__
        raise WardfedError(f"cannot read {path} as an image: {cause}") from None
    values = np.asarray(values, np.float32)
    if values.ndim == 2:
        return Example(values[None])
    is_grey = bool((values == values[..., :1]).all())
    return Example(np.moveaxis(values, -1, 0)[: 1 if is_grey else 3])


def patient_of(path: Path) -> str:
    """The PatientID of a DICOM file that has been read before; otherwise empty."""
    if path.suffix.lower() in PHOTOS:
        return ""
    return str(pydicom.dcmread(path, stop_before_pixels=True, force=True).get("PatientID") or "")


def _photo(path: Path) -> NDArray[Any]:
    with Image.open(path, formats=["PNG", "JPEG", "TIFF", "BMP"]) as opened:
        _check_size(opened.width * opened.height)
        if opened.format == "TIFF" and getattr(opened, "n_frames", 1) > 1:
            raise ValueError("it has several frames, and an example is one image")
        image = ImageOps.exif_transpose(opened)
    if image.mode.startswith("I;16"):
        return np.asarray(np.asarray(image) * (WHITE / 65_535))
    if image.mode in ("L", "I", "F"):
        return np.asarray(image)
    return np.asarray(image.convert("RGBA"))[..., :3]


def _dicom(path: Path) -> NDArray[Any]:
    file = pydicom.dcmread(path, force=True)
    if not any(name in file for name in ("PixelData", "FloatPixelData", "DoubleFloatPixelData")):
        raise ValueError("it is not DICOM, is cut short, or holds no pixels")
    if int(file.get("NumberOfFrames") or 1) > 1:
        raise ValueError(f"it has {file.NumberOfFrames} frames, and an example is one image")
    _check_size(file.Rows * file.Columns)
    stored, meaning = file.pixel_array, file.PhotometricInterpretation
    if meaning == "PALETTE COLOR":
        colours = apply_color_lut(stored, file)[..., :3]
        return np.asarray(colours * (WHITE / np.iinfo(colours.dtype).max))
    values = apply_modality_lut(stored, file).astype(np.float64)
    if stored.dtype.kind == "f":
        return -values if meaning == "MONOCHROME1" else values
    levels = 1 << file.BitsStored
    if meaning == "MONOCHROME1":
        lowest = -(levels // 2) if file.PixelRepresentation else 0
        ends = apply_modality_lut(np.array([lowest, lowest + levels - 1]), file)
        values = float(ends[0]) + float(ends[1]) - values
    return np.asarray(
        values if file.get("Modality") in _PHYSICAL else values * WHITE / (levels - 1)
    )


def _check_size(pixels: int) -> None:
    if pixels > MOST_PIXELS:
        raise ValueError(f"it is over the limit of {MOST_PIXELS:,} pixels")
