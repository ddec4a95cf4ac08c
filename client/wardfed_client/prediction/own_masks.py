"""Writes the masks of a factory's model, each on the grid of the file that its example is from."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import torch
from torch import Tensor

from wardfed_client.data.examples import volumes
from wardfed_client.data.examples.file_kinds import VOLUMES
from wardfed_client.networks.model_file import description_to_apply
from wardfed_client.networks.network import seeded
from wardfed_client.networks.own_saved import file_of, network_to_score
from wardfed_client.networks.scoring import passes
from wardfed_client.networks.tasks.voxels import Voxels
from wardfed_client.prediction.source_grid import on_source_grid
from wardfed_common.errors import WardfedError


def predict_own_masks(
    folder: Path, path: Path, study: Path | None, out: Path
) -> Iterator[pl.DataFrame]:
    """Gives each mask's file beside its example's name."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise WardfedError(f"{out} is not empty: name a new folder, so that no file is replaced")
    with seeded(0):
        network, named = network_to_score(folder, description_to_apply(folder), study, path, True)
        assert isinstance(network.task, Voxels)
        for chunk, batch, outputs, _ in passes(network, network.training, with_targets=False):
            names = named(chunk, batch)
            examples = zip(chunk, names, batch[0], network.scores(outputs), strict=True)
            files = [_written(out, network.task, *example) for example in examples]
            yield pl.DataFrame({"example": names, "mask": files})


def _written(out: Path, task: Voxels, place: int, name: str, image: Any, scores: Tensor) -> str:
    """As NIfTI where MONAI has tracked the way from such a file, and otherwise as an array."""

    def labels(outputs: Tensor) -> Tensor:
        return task.labels(outputs).to(torch.uint8 if len(task.classes) <= 256 else torch.int32)

    source = file_of(image)
    is_nifti = source.lower().endswith(VOLUMES) and scores.ndim == 4
    ending = ("" if name.lower().endswith(VOLUMES) else ".nii.gz") if is_nifti else ".npy"
    file = out / f"{Path(name).name}{ending}"
    while file.exists():  # folders may hold files of one name
        file = file.with_name(f"{place}-{file.name}")
    out.mkdir(parents=True, exist_ok=True)
    if is_nifti:
        like = volumes.read_volume(Path(source))
        mask = on_source_grid(scores, labels, image, like)
        volumes.write_mask(file, np.moveaxis(mask, 0, -1) if mask.ndim > 3 else mask, like)
    else:
        np.save(file, labels(scores[None])[0].cpu().numpy())
    return str(file)
