"""Takes a model's outputs back to the NIfTI file that MONAI read its input from.

MONAI's transforms keep an image's affine in step as they turn, crop and resample it. So that and
the file's own affine give the way back.
"""

from collections.abc import Callable
from itertools import permutations, product
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.stats import spearmanr
from torch import Tensor
from torch.nn.functional import grid_sample

from wardfed_client.data.examples.volumes import Volume
from wardfed_client.networks.own_saved import file_of
from wardfed_common.crypto.fixed_point import Vector
from wardfed_common.errors import WardfedError

_SLAB = 1 << 20  # voxels at a time
_PROBES = 2000
_ALIKE = 0.9  # a rank correlation


def on_source_grid(
    scores: Tensor, labels: Callable[[Tensor], Tensor], image: Any, source: Volume
) -> NDArray[Any]:
    """The scores are interpolated, as labels would keep the steps of a coarse grid."""
    if scores.shape[1:] != image.shape[1:]:
        raise WardfedError(
            f"model.factory: outputs of the size {(*scores.shape[1:],)} do not fit "
            f"{file_of(image)}, which the model takes at {(*image.shape[1:],)}. Resize them in an "
            "`inferer`"
        )
    loaded = np.linalg.solve(np.asarray(image.affine), np.asarray(image.meta["original_affine"]))
    way = loaded @ np.linalg.solve(source.stored, source.affine)
    if _is_turned(np.asarray(image.detach().cpu())[0], source.voxels[0], np.linalg.inv(way)):
        raise WardfedError(
            f"model.factory: a transform has swapped or mirrored the axes of {file_of(image)} "
            "without changing its affine, as Transpose and Lambda do, so its mask would be "
            "misplaced. In `test`, get the same axes from Orientation"
        )
    first, *rest = source.voxels.shape[1:]
    count = min(first, 1 + source.voxels[0].size // _SLAB)
    slabs = []
    for rows in np.array_split(np.arange(first), count):
        voxels = np.stack(np.meshgrid(rows, *map(np.arange, rest), indexing="ij"), -1)
        places = (2 * _moved(voxels, way) + 1) / scores.shape[1:] - 1
        grid = torch.from_numpy(places).flip(-1)[None].to(scores.device, torch.float32)
        found = grid_sample(scores[None].float(), grid, padding_mode="border", align_corners=False)
        slabs.append((labels(found)[0] * (grid[0].abs() <= 1).all(-1)).cpu().numpy())
    return np.concatenate(slabs, axis=-3)


def _moved(voxels: NDArray[Any], way: Vector) -> Vector:
    return np.asarray(voxels @ way[:3, :3].T + way[:3, 3])


def _is_turned(image: NDArray[Any], source: NDArray[Any], back: Vector) -> bool:
    """Whether the image is far more like its file with its axes in another order or direction."""
    own, *others = (
        _likeness(image.transpose(order)[::a, ::b, ::c], source, back)
        for order in permutations(range(3))
        for a, b, c in product((1, -1), repeat=3)
    )
    return max(others) > _ALIKE and 1 - own > 0.02 + 4 * (1 - max(others))


def _likeness(image: NDArray[Any], source: NDArray[Any], back: Vector) -> float:
    """By ranks, which a change of brightness or contrast leaves as they are."""
    here = np.random.default_rng(0).integers(image.shape, size=(_PROBES, 3))
    there = np.rint(_moved(here, back)).astype(np.intp)
    is_inside = ((there >= 0) & (there < source.shape)).all(axis=1)
    values = np.stack([image[*here[is_inside].T], source[*there[is_inside].T]])
    if is_inside.sum() < _PROBES // 10 or not np.ptp(values, axis=1).all():
        return 0.0
    return abs(float(spearmanr(*values).statistic))
