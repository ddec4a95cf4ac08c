"""What a factory returns for a PyTorch model, checked, and its examples in batches."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import data as loading

from wardfed_client.data.examples.form import Indices
from wardfed_client.networks.device import device
from wardfed_client.networks.network import BATCH_SIZE, Batch, Network
from wardfed_client.settings.factory import MOST_ROWS, run_factory
from wardfed_client.settings.study import Study
from wardfed_common.errors import WardfedError

_REQUIRED = ("model", "data", "loss")
_SPELLINGS = {"optimizer": "optimiser", "scheduler": "schedule"}
_PARTS = (*_REQUIRED, "validation", "test", *_SPELLINGS, *_SPELLINGS.values())

Parts = Mapping[str, Any]


def built(study: Study, study_file: Path, data: Path) -> Parts:
    """Call it `seeded` with the study's seed, so that a factory always draws the same."""
    given = run_factory(study.model, study_file, data)
    if not isinstance(given, Mapping):
        given = {name: getattr(given, name, None) for name in _PARTS}
    if unknown := [name for name in given if name not in _PARTS]:
        raise WardfedError(f"model.factory: {unknown[0]!r} is none of {', '.join(_PARTS)}")
    parts = {_SPELLINGS.get(name, name): part for name, part in given.items() if part is not None}
    if absent := [name for name in _REQUIRED if name not in parts]:
        raise WardfedError(
            f"model.factory: what it returns has no `{absent[0]}`. Return "
            '{"model": ..., "data": ..., "loss": ...}'
        )
    if not isinstance(parts["model"], nn.Module) or not callable(parts["loss"]):
        raise WardfedError("model.factory: `model` must be a torch.nn.Module, `loss` a function")
    if isinstance(parts["loss"], nn.Module):
        if any(each.requires_grad for each in parts["loss"].parameters()):
            raise WardfedError("model.factory: `loss` has parameters: move them into the model")
        if getattr(parts["loss"], "reduction", "mean") not in ("mean", "batchmean"):
            raise WardfedError('model.factory: `loss` must have reduction="mean"')
    return parts


def network_over(parts: Parts, name: str, examples: Any, study: Study) -> Network:
    """In batches like those of the part `name`."""
    rows = len(examples)
    if not 0 < rows <= MOST_ROWS:
        raise WardfedError(f"model.factory: `{name}` has {rows:,} examples, not 1 to {MOST_ROWS:,}")
    loader, data = _loader(parts, name), _loader(parts, "data")
    size = study.training.batch_size or getattr(data, "batch_size", None) or BATCH_SIZE
    if loader is not None and name != "data":
        size = loader.batch_size or size
    for part in (parts["model"], parts["loss"]):
        if isinstance(part, nn.Module):
            part.to(device())
    batch = partial(_batch, examples, loader)
    return Network(parts["model"], parts["loss"], batch, np.arange(rows), batch_size=size)


def with_validation(network: Network, parts: Parts) -> Network:
    """Its examples are numbered after the others, and go in its own loader's batches."""
    examples, first = dataset_of(parts, "validation"), len(network.training)
    own = _loader(parts, "validation")
    loader = _loader(parts, "data") if own is None else own

    def batch(indices: Indices) -> Batch:
        is_held = indices[0] >= first
        return _batch(examples, loader, indices - first) if is_held else network.batch(indices)

    held, size = first + np.arange(len(examples)), None if own is None else own.batch_size
    return replace(network, batch=batch, held=held, held_batch_size=size)


def _loader(parts: Parts, name: str) -> loading.DataLoader[Any] | None:
    return parts[name] if isinstance(parts[name], loading.DataLoader) else None


def dataset_of(parts: Parts, name: str) -> Any:
    """wardfed draws the batches itself, so of a DataLoader it takes the examples."""
    given: Any = parts[name]
    if isinstance(given, loading.DataLoader):
        sampler, size, given = given.sampler, given.batch_size, given.dataset
        if isinstance(sampler, loading.SubsetRandomSampler):
            given = loading.Subset(given, sampler.indices)
        elif not size or not isinstance(sampler, loading.SequentialSampler | loading.RandomSampler):
            raise WardfedError(
                f"model.factory: the sampler of `{name}` cannot be used, as wardfed draws the "
                "batches itself. Give a Dataset with a length; to balance classes, weight the loss"
            )
    if isinstance(given, tuple) and all(isinstance(e, Tensor | np.ndarray) for e in given):
        if len({len(each) for each in given}) > 1:
            raise WardfedError(f"model.factory: the arrays of `{name}` differ in length")
        given = loading.TensorDataset(*map(torch.as_tensor, given))
    if not (hasattr(given, "__len__") and hasattr(given, "__getitem__")):
        raise WardfedError(f"model.factory: `{name}` must be a Dataset with a length")
    return given


def _batch(examples: Any, loader: loading.DataLoader[Any] | None, indices: Indices) -> Batch:
    chosen = [examples[index] for index in indices.tolist()]
    try:
        batch = loading.default_collate(chosen) if loader is None else loader.collate_fn(chosen)
    except RuntimeError as error:
        raise WardfedError(
            f"model.factory: its examples do not go into one batch: {error}. If they differ in "
            "size, use a batch_size of 1, or a DataLoader whose collate_fn pads them"
        ) from None
    is_tensors = isinstance(batch, Sequence) and all(isinstance(each, Tensor) for each in batch)
    if not is_tensors or len(batch) < 2:
        raise WardfedError(
            "model.factory: each example must be a tuple of tensors or numbers: the model's "
            "inputs, and last the target"
        )
    return tuple(batch)
