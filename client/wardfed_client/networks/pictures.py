"""Reads a PNG, JPEG or DICOM file, on one scale whatever its depth: 0 is black and 255 white.

CT and PET keep their physical units instead.
"""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError
from PIL.TiffImagePlugin import BITSPERSAMPLE, PHOTOMETRIC_INTERPRETATION, TiffImageFile
from pydicom.pixels.processing import apply_color_lut, apply_modality_lut

from wardfed_client.networks.form import Example
from wardfed_client.networks.listing import is_dicom
from wardfed_common.errors import WardfedError

WHITE = 255
MOST_PIXELS = 80_000_000
_PHYSICAL = ("CT", "PT")
_FORMATS = ("PNG", "JPEG", "TIFF", "BMP")

# Its remarks on a file's header quote values, and whatever stops the reading is raised anyway.
logging.getLogger("pydicom").propagate = False
warnings.filterwarnings("ignore", module="pydicom")


def read_picture(path: Path) -> Example:
    with _naming(path):
        values = np.asarray(_dicom(path) if is_dicom(path) else _photo(path), np.float32)
    if values.ndim == 2:
        return Example(values[None])
    is_grey = bool((values == values[..., :1]).all())
    return Example(np.moveaxis(values, -1, 0)[: 1 if is_grey else 3])


def identifiers_of(path: Path) -> tuple[str, str]:
    """Of a DICOM file's patient and examination. Either may be empty."""
    with _naming(path):
        file = pydicom.dcmread(path, stop_before_pixels=True, force=True)
        return str(file.get("PatientID") or ""), str(file.get("StudyInstanceUID") or "")


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError:
        raise WardfedError(f"cannot read {path}: it is none of {', '.join(_FORMATS)}") from None
    except Exception as error:  # decoders raise every kind on damaged bytes
        cause = " ".join(str(error).split()) or type(error).__name__
        raise WardfedError(f"cannot read {path} as an image: {cause}") from None


def _photo(path: Path) -> NDArray[Any]:
    # Given a path, Pillow maps a plain TIFF into memory, and scrambles one that is to be turned.
    with path.open("rb") as file, Image.open(file, formats=_FORMATS) as opened:
        _check_size(opened.width * opened.height)
        tags = opened.tag_v2 if isinstance(opened, TiffImageFile) else None
        if tags and getattr(opened, "n_frames", 1) > 1:
            raise ValueError("it has several frames, and an example is one image")
        image = ImageOps.exif_transpose(opened)
    if image.mode.startswith("I;16"):
        top = (1 << (tags[BITSPERSAMPLE][0] if tags else 16)) - 1
        values = np.asarray(np.asarray(image) * (WHITE / top))
        # Pillow inverts such a TIFF itself only up to 8 bits.
        return WHITE - values if tags and tags.get(PHOTOMETRIC_INTERPRETATION) == 0 else values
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
    rescaling = _rescaling(file)
    values: NDArray[Any] = apply_modality_lut(stored, rescaling).astype(np.float64)
    if file.get("Modality") in _PHYSICAL:  # MONOCHROME1 says only how to show such units
        return values
    if stored.dtype.kind == "f":
        return -values if meaning == "MONOCHROME1" else values
    if table := rescaling.get("ModalityLUTSequence"):  # what it gives has a depth of its own
        top = (1 << table[0].LUTDescriptor[2]) - 1
        ends = np.array([0, top])
    else:
        top = (1 << file.BitsStored) - 1
        lowest = -(top + 1) // 2 if file.PixelRepresentation else 0
        ends = apply_modality_lut(np.array([lowest, lowest + top]), rescaling)
    return np.asarray((ends.sum() - values if meaning == "MONOCHROME1" else values) * WHITE / top)


def _rescaling(file: pydicom.Dataset) -> pydicom.Dataset:
    """The part of the header with the slope and intercept: an enhanced file nests it."""
    for groups in ("PerFrameFunctionalGroupsSequence", "SharedFunctionalGroupsSequence"):
        for group in file.get(groups) or ():
            if nested := group.get("PixelValueTransformationSequence"):
                return pydicom.Dataset(nested[0])
    return file


def _check_size(pixels: int) -> None:
    if pixels > MOST_PIXELS:
        raise ValueError(f"it is over the limit of {MOST_PIXELS:,} pixels")
