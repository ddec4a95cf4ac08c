"""A module with its loss and examples: what training needs, whether built in or from a factory."""

import os
import random
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from wardfed_client.contract import Arrays
from wardfed_client.custom import ONE_AT_A_TIME
from wardfed_client.networks.form import Indices

BATCH_SIZE = 32

Batch = Sequence[Tensor]
"""The module's inputs, and last the targets."""


@dataclass(frozen=True)
class Network:
    module: nn.Module
    """Scratch space: each use begins by loading the weights that it is about."""
    loss: Callable[[Any, Tensor], Tensor]
    """The mean over a batch."""
    batch: Callable[[Indices], Batch]
    training: Indices
    held: Indices
    classes: tuple[str, ...] = ()
    batch_size: int = BATCH_SIZE
    augment: Callable[[Tensor], Tensor] | None = None
    decay: float = 0.0
    """Of the weights, where the study sets no `l2`."""
    optimiser: torch.optim.Optimizer | None = None
    first_state: Arrays = field(default_factory=dict)
    """The optimiser's, before any step."""
    schedule: Sequence[Sequence[Mapping[str, Any]]] = ()
    """For each round, the settings of each of the optimiser's groups."""

    def chunks(self, indices: Indices) -> list[Indices]:
        """No example is left over by itself, as BatchNorm could not train on it."""
        return np.array_split(indices, len(indices) // self.batch_size or 1) if len(indices) else []


def device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def forward(network: Network, batch: Batch) -> tuple[Any, Tensor]:
    """The outputs, and the targets."""
    *inputs, targets = (each.to(device()) for each in batch)
    return network.module(*inputs), targets


def set_mode(module: nn.Module, training: bool) -> None:
    module.train(training)
    for part in frozen_parts(module):
        part.eval()


def frozen_parts(module: nn.Module) -> list[nn.Module]:
    """A part with nothing left to train keeps its statistics, and has no dropout."""
    return [
        part
        for part in module.modules()
        if {each.requires_grad for each in part.parameters()} == {False}
    ]


@contextmanager
def seeded(seed: int, hospital: str = "", round_: int = 0) -> Iterator[np.random.Generator]:
    """The same arguments draw the same numbers, from the process's global generators too."""
    draws = np.random.default_rng([seed, zlib.crc32(hospital.encode()), round_])
    with ONE_AT_A_TIME:
        start = int(draws.integers(1 << 32))
        random.seed(start)
        np.random.seed(start)
        torch.manual_seed(start)
        if device().type == "cuda":
            _repeatable_gpu()
        yield draws


def _repeatable_gpu() -> None:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.backends.cudnn.benchmark = False
    torch.backends.cudnn.allow_tf32 = False  # its ten bits would part `predict` from an export
    torch.use_deterministic_algorithms(True, warn_only=True)
