"""What a factory returns for a PyTorch model, checked, and the network that it makes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import data as loading

from wardfed_client.data.examples.form import Indices
from wardfed_client.networks import MAPS
from wardfed_client.networks.device import device
from wardfed_client.networks.network import BATCH_SIZE, Batch, Network, seeded
from wardfed_client.networks.own_batches import (
    Entries,
    Parts,
    entries_of,
    is_from_library,
    layout_of,
    own_loss,
    scores_of,
)
from wardfed_client.networks.own_draws import reseeder
from wardfed_client.settings.factory import MOST_ROWS, run_factory
from wardfed_client.settings.study import Study
from wardfed_common.crypto.fixed_point import Vector
from wardfed_common.errors import WardfedError
from wardfed_common.logs import log

_SPELLINGS = {"optimizer": "optimiser", "scheduler": "schedule"}
_PARTS = (
    *("model", "data", "loss", "validation", "test", *_SPELLINGS, *_SPELLINGS.values()),
    *("inputs", "target", "output", "inferer", "task", "metrics", "patients", "names", "published"),
)
_PLAIN_SAMPLERS = loading.SequentialSampler | loading.RandomSampler


def built(study: Study, study_file: Path, data: Path, is_to_train: bool = True) -> Parts:
    """Call it `seeded` with the study's seed, so that a factory always draws the same."""
    given = run_factory(study.model, study_file, data)
    if not isinstance(given, Mapping):
        given = {name: getattr(given, name, None) for name in _PARTS}
    if unknown := [name for name in given if name not in _PARTS]:
        raise WardfedError(f"model.factory: {unknown[0]!r} is none of {', '.join(_PARTS)}")
    parts = {_SPELLINGS.get(name, name): part for name, part in given.items() if part is not None}
    needed = ("model", "data" if is_to_train or "test" not in parts else "test")
    if absent := [name for name in needed if name not in parts]:
        raise WardfedError(
            f"model.factory: what it returns has no `{absent[0]}`. Return "
            '{"model": ..., "data": ..., "loss": ...}'
        )
    loss = parts.get("loss", own_loss)
    if not isinstance(parts["model"], nn.Module) or not callable(loss):
        raise WardfedError("model.factory: `model` must be a torch.nn.Module, `loss` a function")
    if isinstance(loss, nn.Module):
        if any(each.requires_grad for each in loss.parameters()):
            raise WardfedError("model.factory: `loss` has parameters: move them into the model")
        if getattr(loss, "reduction", "mean") not in ("mean", "batchmean"):
            raise WardfedError('model.factory: `loss` must have reduction="mean"')
    if not callable(parts.get("inferer", print)):
        raise WardfedError(
            "model.factory: `inferer` must be a function of the inputs and the model"
        )
    if not all(isinstance(parts.get(name, 0), str | int) for name in ("target", "output")):
        raise WardfedError("model.factory: `target` and `output` each name one entry, or its place")
    return parts


def network_over(
    parts: Parts, name: str, examples: Any, study: Study, needs_target: bool = True
) -> Network:
    """In batches like those of the part `name`."""
    rows = len(examples)
    if not 0 < rows <= MOST_ROWS:
        raise WardfedError(f"model.factory: `{name}` has {rows:,} examples, not 1 to {MOST_ROWS:,}")
    loader, data = _loader(parts, name), _loader(parts, "data")
    size = study.training.batch_size or getattr(data, "batch_size", None) or BATCH_SIZE
    if loader is not None and name != "data":
        size = loader.batch_size or size
    elif name != "data" and (
        "inferer" in parts or parts.get("task") in MAPS or "data" not in parts
    ):
        size = 1  # whole scans, which differ in size where training's crops do not
    module, loss = parts["model"], parts.get("loss", own_loss)
    for part in (module, loss):
        if isinstance(part, nn.Module):
            part.to(device())
    entries = _reader(parts, name, examples)
    layout = layout_of(parts, entries(np.arange(1)), needs_target)
    log.info(f"for `{name}`, wardfed calls {layout}")
    scores = partial(scores_of, parts.get("output"))
    return Network(
        module,
        _OfScores(loss, scores) if is_from_library(loss) else loss,
        lambda indices: layout.batch(entries(indices)),
        np.arange(rows),
        batch_size=size,
        call=layout.call,
        scores=scores,
    )


def with_validation(network: Network, parts: Parts, study: Study) -> Network:
    """Its examples are numbered after the others, and go in its own loader's batches."""
    examples, first = dataset_of(parts, "validation"), len(network.training)
    if not len(examples):
        return network
    other = network_over(parts, "validation", examples, study)

    def batch(indices: Indices) -> Batch:
        return other.batch(indices - first) if indices[0] >= first else network.batch(indices)

    if getattr(other.call, "__self__", None) != getattr(network.call, "__self__", None):
        raise WardfedError(
            "model.factory: batches of `validation` and `data` need the same entries"
        )
    held = first + other.training
    return replace(network, batch=batch, held=held, held_batch_size=other.batch_size)


def with_inferer(network: Network, parts: Parts) -> Network:
    """It takes the model's place whenever that is not training."""
    if "inferer" not in parts:
        return network

    def call(module: Any, batch: Batch) -> Any:
        def inferred(inputs: Any = None, *others: Any, **named: Any) -> Any:
            if others or named:
                raise WardfedError("model.factory: an `inferer` needs a `loss`, and one input")
            return parts["inferer"](inputs, module)

        return network.call(module if module.training else inferred, batch)

    return replace(network, call=call)


def changes_at_random(network: Network, same_seed: bool) -> bool:
    """Whether its first examples differ when they are read twice."""
    readings = []
    for seed in (0, int(not same_seed)):
        with seeded(seed):
            batches = network.first_batches()
        readings.append([each for batch in batches for each in batch if isinstance(each, Tensor)])
    return not all(
        torch.equal(a.nan_to_num(), b.nan_to_num()) for a, b in zip(*readings, strict=True)
    )


class _OfScores(nn.Module):
    """A library's loss takes a tensor, where one's own may take the model's whole output."""

    def __init__(self, loss: Any, scores: Callable[[Any], Any]) -> None:
        super().__init__()
        self.loss, self.scores = loss, scores

    def __call__(self, outputs: Any, targets: Any) -> Any:
        is_taken = isinstance(outputs, Tensor) or "DeepSupervision" in type(self.loss).__name__
        return self.loss(outputs if is_taken else self.scores(outputs), targets)


def _reader(parts: Parts, name: str, examples: Any) -> Callable[[Indices], Entries]:
    loader = _loader(parts, name if _loader(parts, name) is not None else "data")
    collate = None if loader is None else loader.collate_fn
    reseed = reseeder(examples, collate)

    def entries(indices: Indices) -> Entries:
        reseed()
        return entries_of(examples, collate, indices, parts["model"].training)

    return entries


def _loader(parts: Parts, name: str) -> loading.DataLoader[Any] | None:
    return parts[name] if isinstance(parts.get(name), loading.DataLoader) else None


def dataset_of(parts: Parts, name: str) -> Any:
    """wardfed draws the batches itself, so of a DataLoader it takes the examples."""
    given: Any = parts[name]
    if isinstance(given, loading.DataLoader):
        sampler, size, given = given.sampler, given.batch_size, given.dataset
        if isinstance(sampler, loading.SubsetRandomSampler):
            given = loading.Subset(given, sampler.indices)
        elif (weights := _weights(parts, name)) is not None:
            given = given if weights.all() else loading.Subset(given, weights.nonzero()[0].tolist())
        elif not size or not isinstance(sampler, _PLAIN_SAMPLERS):
            raise WardfedError(
                f"model.factory: the sampler of `{name}` cannot be used, as wardfed draws the "
                "batches itself. Give a Dataset with a length, or a WeightedRandomSampler"
            )
    if isinstance(given, tuple) and all(isinstance(e, Tensor | np.ndarray) for e in given):
        if len({len(each) for each in given}) > 1:
            raise WardfedError(f"model.factory: the arrays of `{name}` differ in length")
        given = loading.TensorDataset(*map(torch.as_tensor, given))
    if not (hasattr(given, "__len__") and hasattr(given, "__getitem__")):
        raise WardfedError(f"model.factory: `{name}` must be a Dataset with a length")
    if hasattr(given, "update_cache") and len(given) < len(getattr(given, "data", ())):
        raise WardfedError(
            f"model.factory: `{name}` shows {len(given):,} of its {len(given.data):,} examples at "
            "a time, and the rest would never be used. Give a CacheDataset or a PersistentDataset"
        )
    return given


def chances_of(parts: Parts) -> Vector | None:
    """Of the examples of `data`. One that has no weight is not among them."""
    weights = _weights(parts, "data")
    return None if weights is None else weights[weights > 0]


def _weights(parts: Parts, name: str) -> Vector | None:
    sampler = getattr(loader := _loader(parts, name), "sampler", None)
    if loader is None or not isinstance(sampler, loading.WeightedRandomSampler):
        return None
    weights: Vector = sampler.weights.cpu().numpy()
    is_sound = np.isfinite(weights).all() and (weights >= 0).all()
    if not (is_sound and sampler.replacement and len(weights) == len(loader.dataset)):  # type: ignore[arg-type]
        raise WardfedError(
            f"model.factory: the sampler of `{name}` needs replacement=True, and a finite weight "
            "of 0 or more for each example"
        )
    return weights


def for_each(parts: Parts, what: str, name: str, examples: Any) -> Sequence[Any]:
    """The part `what` has a value for each example, of `name` or of the whole that it is from."""
    given = parts[what].get(name, ()) if isinstance(parts[what], Mapping) else parts[what]
    if not hasattr(given, "__len__") or isinstance(given, str):
        raise WardfedError(f"model.factory: `{what}` must be a list, or a dictionary of lists")
    values = given.tolist() if hasattr(given, "tolist") else [*given]
    if (found := _aligned(values, examples)) is None:
        raise WardfedError(
            f"model.factory: `{what}` has {len(values):,} entries, and `{name}` has "
            f'{len(examples):,} examples. Give a list for each part, as in {{"{name}": [...]}}'
        )
    return found


def _aligned(values: list[Any], examples: Any) -> list[Any] | None:
    if isinstance(examples, loading.Subset) and (whole := _aligned(values, examples.dataset)):
        return [whole[index] for index in examples.indices]
    return values if len(values) == len(examples) else None
