"""Pictures on the scale that a saved model of format 1 was trained on, and so must be given.

That scale follows the depth that a file claims, and knows no window, INVERSE or padding.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps
from PIL.ExifTags import Base
from pydicom import Dataset
from pydicom.pixels.processing import apply_color_lut, apply_modality_lut

from wardfed_client.data.examples.dicom import PHYSICAL, rescaling_of
from wardfed_client.data.examples.form import Example
from wardfed_client.data.examples.grey_scale import WHITE
from wardfed_client.data.examples.pictures import read_picture, read_with
from wardfed_common.errors import WardfedError
from wardfed_common.logs import log


def picture_reader() -> Callable[[Path], Example]:
    """It warns of the first file that is read otherwise today."""
    has_warned = False

    def read(path: Path) -> Example:
        nonlocal has_warned
        example = read_with(path, _dicom, _photo)
        if not (has_warned or _is_as_today(path, example)):
            has_warned = True
            log.warning(
                f"this model is from wardfed 0.1, which did not read {path} as a viewer shows it. "
                "Files are read as they were then, which is right only if they are saved like "
                "those that it was trained on. For any others, train it again"
            )
        return example

    return read


def _is_as_today(path: Path, example: Example) -> bool:
    try:
        return np.array_equal(example.values, read_picture(path).values)
    except WardfedError:
        return False


def _photo(path: Path, opened: Image.Image) -> NDArray[Any]:
    tags, image = getattr(opened, "tag_v2", {}), ImageOps.exif_transpose(opened)
    if image.mode.startswith("I;16"):
        top = (1 << tags.get(Base.BitsPerSample, [16])[0]) - 1
        values = np.asarray(np.asarray(image) * (WHITE / top))
        return WHITE - values if tags.get(Base.PhotometricInterpretation) == 0 else values
    if image.mode in ("L", "I", "F"):
        return np.asarray(image)
    return np.asarray(image.convert("RGBA"))[..., :3]


def _dicom(file: Dataset) -> NDArray[Any]:
    stored, meaning = file.pixel_array, file.PhotometricInterpretation
    if meaning == "PALETTE COLOR":
        colours = apply_color_lut(stored, file)[..., :3]
        return np.asarray(colours * (WHITE / np.iinfo(colours.dtype).max))
    rescaling = rescaling_of(file)
    values: NDArray[Any] = apply_modality_lut(stored, rescaling).astype(np.float64)
    if file.get("Modality") in PHYSICAL:
        return values
    if stored.dtype.kind == "f":
        return -values if meaning == "MONOCHROME1" else values
    if table := rescaling.get("ModalityLUTSequence"):
        top = (1 << table[0].LUTDescriptor[2]) - 1
        ends = np.array([0, top])
    else:
        top = (1 << file.BitsStored) - 1
        lowest = -(top + 1) // 2 if file.PixelRepresentation else 0
        ends = apply_modality_lut(np.array([lowest, lowest + top]), rescaling)
    return np.asarray((ends.sum() - values if meaning == "MONOCHROME1" else values) * WHITE / top)
