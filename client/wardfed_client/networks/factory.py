"""What a factory returns for a PyTorch model, checked, and its examples in batches."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import data as loading

from wardfed_client.custom import MOST_ROWS, run_factory
from wardfed_client.networks.form import Indices
from wardfed_client.networks.network import BATCH_SIZE, Batch, Network, device
from wardfed_common.errors import WardfedError
from wardfed_common.study import Study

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


def network_over(parts: Parts, name: str, examples: Any, study: Study, held: Any = ()) -> Network:
    """The examples come first and then those held out, in batches like those of the part `name`."""
    given, rows = parts[name], len(examples)
    if not 0 < rows <= MOST_ROWS:
        raise WardfedError(f"model.factory: `{name}` has {rows:,} examples, not 1 to {MOST_ROWS:,}")
    collate, size = loading.default_collate, BATCH_SIZE
    if isinstance(given, loading.DataLoader):
        collate, size = given.collate_fn, given.batch_size or size
    for part in (parts["model"], parts["loss"]):
        if isinstance(part, nn.Module):
            part.to(device())
    return Network(
        parts["model"],
        parts["loss"],
        partial(_batch, loading.ConcatDataset([examples, held]), collate),
        np.arange(rows),
        np.arange(rows, rows + len(held)),
        batch_size=study.training.batch_size or size,
    )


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


def _batch(examples: loading.Dataset[Any], collate: Any, indices: Indices) -> Batch:
    batch = collate([examples[index] for index in indices.tolist()])
    is_tensors = isinstance(batch, Sequence) and all(isinstance(each, Tensor) for each in batch)
    if not is_tensors or len(batch) < 2:
        raise WardfedError(
            "model.factory: each example must be a tuple of tensors or numbers: the model's "
            "inputs, and last the target"
        )
    return tuple(batch)
