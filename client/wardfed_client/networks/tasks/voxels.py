"""Masks from a factory's model, scored on the grid that its examples have."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from wardfed_client.networks.tasks.classes import Gives
from wardfed_client.networks.tasks.masks import Segmenting, dice_of
from wardfed_common.errors import WardfedError

_INSTEAD = 'State the task "loss" instead, and give your own `metrics`'


@dataclass(frozen=True)
class Voxels(Segmenting):
    gives: Gives = "logits"

    grid = "each on the grid, and in any crop, that the study's transforms give"

    @property
    def record_width(self) -> int:
        return len(self.structures)

    def labels(self, outputs: Tensor) -> Tensor:
        """A single map is that of the second class."""
        if outputs.shape[1] > 1:
            return outputs.max(1).indices  # several times quicker than `argmax`
        return self._is_likely(outputs[:, 0]).long()

    def probabilities(self, outputs: Tensor) -> Tensor:
        if self.gives == "probabilities":
            return outputs
        return outputs.softmax(1) if outputs.shape[1] > 1 else outputs.sigmoid()

    def maps(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The prediction and the truth, with a map of 0 and 1 for each of the model's."""
        found, truth = self._with_truth(outputs, targets)
        classes = torch.arange(len(self.classes), device=found.device)[-outputs.shape[1] :]
        each = classes.view(-1, *[1] * (found.ndim - 1))
        return found[:, None] == each, truth[:, None] == each

    def records(self, outputs: Any, targets: Any, count: int) -> Tensor:
        found, truth = self._with_truth(outputs, targets)
        pairs = zip(found.cpu().numpy(), truth.cpu().numpy(), strict=True)
        return torch.from_numpy(np.array([dice_of(*pair, len(self.classes)) for pair in pairs]))

    def _is_likely(self, outputs: Tensor) -> Tensor:
        return outputs > 0.5 * (self.gives == "probabilities")

    def _with_truth(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Each voxel's class, as predicted and in truth."""
        found = self.labels(outputs)
        if targets.shape == outputs.shape and outputs.shape[1] > 1:
            if ((targets.sum(1) - 1).abs() > 1e-3).any():
                raise WardfedError(
                    "model.factory: the channels of a mask overlap, or leave out the background, "
                    'and the task "masks" has one class for each voxel. State the task "regions"'
                )
            targets = targets.max(1).indices
        if targets.shape not in (found.shape, found[:, None].shape):
            raise WardfedError(
                f"model.factory: masks of the shape {(*targets.shape,)} do not fit outputs of "
                f"{(*outputs.shape,)}. Resize the outputs in the model, or in an `inferer`"
            )
        truth = targets.reshape(found.shape).long()
        is_whole = torch.equal(truth.to(targets.dtype), targets.reshape(found.shape))
        if not (is_whole and truth.min() >= 0 and truth.max() < len(self.classes)):
            raise WardfedError(
                "model.factory: a mask has a value that is not a whole number from 0 to "
                f"{len(self.classes) - 1}. Resample masks by the nearest voxel. Or: {_INSTEAD}"
            )
        return found, truth


@dataclass(frozen=True)
class Regions(Voxels):
    """Each is there or not by itself, so they may overlap, and none is the background."""

    @property
    def structures(self) -> tuple[str, ...]:
        return self.classes

    def labels(self, outputs: Tensor) -> Tensor:
        """A map for each region."""
        return self._is_likely(outputs).to(torch.uint8)

    def probabilities(self, outputs: Tensor) -> Tensor:
        return outputs if self.gives == "probabilities" else outputs.sigmoid()

    def maps(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        if targets.shape != outputs.shape or ((targets != 0) & (targets != 1)).any():
            raise WardfedError(
                'model.factory: for the task "regions" a target must hold only 0 and 1, in the '
                f"outputs' shape of {(*outputs.shape,)}. It has the shape {(*targets.shape,)}"
            )
        return self._is_likely(outputs), targets == 1

    def records(self, outputs: Any, targets: Any, count: int) -> Tensor:
        found, truth = (each.flatten(2) for each in self.maps(outputs, targets))
        return 2 * (found & truth).sum(2).double() / (found.sum(2) + truth.sum(2))
