"""`kind = "custom"` where the factory gives a `torch.nn.Module`, with its data and its loss."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torch.utils import data as loading

from wardfed_client.contract import Census, Site
from wardfed_client.custom import MOST_ROWS, SMALLEST_CHANGE, run_factory
from wardfed_client.networks import set_up
from wardfed_client.networks.local_round import fading
from wardfed_client.networks.network import (
    BATCH_SIZE,
    Batch,
    Indices,
    Network,
    device,
    forward,
    seeded,
)
from wardfed_client.networks.optimiser_state import remembered
from wardfed_client.networks.prepare import Scaling
from wardfed_client.networks.problem import NetworkProblem, problem_of
from wardfed_client.networks.weights import Weights, digest_of, load_weights
from wardfed_client.tables.row_keys import held_out
from wardfed_common.errors import WardfedError
from wardfed_common.fixed_point import Vector
from wardfed_common.study import Study
from wardfed_common.study_model import MOST_CLASSES

_ODDS_LOSS = nn.functional.binary_cross_entropy_with_logits
_CHANCE_LOSS = nn.functional.binary_cross_entropy
_REQUIRED = ("model", "data", "loss")
_SPELLINGS = {"optimizer": "optimiser", "scheduler": "schedule"}
_PARTS = (*_REQUIRED, "validation", "test", *_SPELLINGS, *_SPELLINGS.values())


@dataclass(frozen=True)
class OwnModel:
    site: Site
    network: Network
    weights: Weights
    digest: bytes

    smallest_change = SMALLEST_CHANGE

    @property
    def row_keys(self) -> NDArray[np.uint64]:
        """A factory's examples may be drawn at random, so a change is judged by their number."""
        return np.arange(len(self.network.training) + len(self.network.held), dtype=np.uint64)

    @property
    def width(self) -> int:
        return sum(self.weights.sizes)

    def only(self, keep: NDArray[np.bool_]) -> None:
        return None

    def statistics(self) -> Vector:
        rows = len(self.network.training), len(self.network.held)
        return set_up.statistics(None, self.digest, rows, np.zeros((2, 0)), np.zeros(2), 1)

    def problem(self, census: Census) -> NetworkProblem:
        totals, scaling = set_up.totals_of(census, 1), Scaling((), ())
        return problem_of(self.site, self.network, self.weights, census, totals, None, scaling)


def read_own_model(site: Site) -> OwnModel:
    assert site.data
    study, training = site.study, site.study.training
    with seeded(training.seed):
        network = own_network(study, site.study_file, site.data)
        if study.model.weights:
            load_weights(network.module, site.study_file.parent / study.model.weights)
    if share := study.data.holdout if study.data else 0:
        if len(network.held):
            raise WardfedError("model.factory gives validation data: leave out data.holdout")
        held = held_out(network.training.astype(np.uint64), share, training.seed, site.name)
        network = replace(network, training=network.training[~held], held=network.training[held])
    return OwnModel(site, network, Weights(network.module), digest_of(network.module))


def own_network(study: Study, study_file: Path, data: Path, to_score: bool = False) -> Network:
    """Call it `seeded`. The examples of `data` come first, and then those of `validation`.

    For scoring, `test` takes the place of `data`, which may be augmented or be another part.
    """
    parts = _parts(run_factory(study.model, study_file, data))
    if to_score and "test" not in parts:
        raise WardfedError(
            'model.factory: to predict, evaluate or export, also return "test": the examples to '
            "score at the path given, without training's augmentation"
        )
    parts["data"] = parts["test" if to_score else "data"]
    given = parts["data"]
    examples = [_examples(parts[name], name) for name in ("data", "validation") if name in parts]
    everything = loading.ConcatDataset[Any](examples)
    rows, is_loader = len(examples[0]), isinstance(given, loading.DataLoader)
    if not 0 < rows <= MOST_ROWS:
        raise WardfedError(f"model.factory: `data` has {rows:,} examples, not 1 to {MOST_ROWS:,}")
    collate = given.collate_fn if is_loader else loading.default_collate
    network = Network(
        parts["model"],
        parts["loss"],
        partial(_batch, everything, collate),
        np.arange(rows),
        np.arange(rows, len(everything)),
        batch_size=study.training.batch_size or (given.batch_size if is_loader else BATCH_SIZE),
    )
    if "optimiser" in parts:
        network = _with_optimiser(network, parts["optimiser"], parts.get("schedule"), study)
    elif "schedule" in parts:
        raise WardfedError("model.factory: a `schedule` needs its `optimizer` beside it")
    return replace(network, classes=_classes(network, study))


def _parts(built: Any) -> dict[str, Any]:
    if not isinstance(built, Mapping):
        built = {name: getattr(built, name, None) for name in _PARTS}
    if unknown := [name for name in built if name not in _PARTS]:
        raise WardfedError(f"model.factory: {unknown[0]!r} is none of {', '.join(_PARTS)}")
    parts = {_SPELLINGS.get(name, name): part for name, part in built.items() if part is not None}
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


def _examples(given: Any, name: str) -> Any:
    """wardfed draws the batches itself, so of a DataLoader it takes the examples."""
    if isinstance(given, loading.DataLoader):
        sampler, given, size = given.sampler, given.dataset, given.batch_size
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


def _with_optimiser(network: Network, optimiser: Any, schedule: Any, study: Study) -> Network:
    if not isinstance(optimiser, torch.optim.Optimizer) or isinstance(optimiser, torch.optim.LBFGS):
        raise WardfedError("model.factory: `optimizer` must be one of torch.optim, but not LBFGS")
    if study.training.step_size:
        raise WardfedError("model.factory gives an optimizer: leave out training.step_size")
    trained = {each for group in optimiser.param_groups for each in group["params"]}
    if not trained <= set(network.module.parameters()):
        raise WardfedError("model.factory: `optimizer` has parameters that are not the model's")
    for each in set(network.module.parameters()) - trained:
        each.requires_grad = False
    table = _schedule(optimiser, schedule, study)
    return replace(network, optimiser=optimiser, first_state=remembered(optimiser), schedule=table)


def _schedule(
    optimiser: torch.optim.Optimizer, schedule: Any, study: Study
) -> list[list[dict[str, Any]]]:
    """A schedule takes one step a round. It is played through now, so that any round can be run."""
    if isinstance(schedule, ReduceLROnPlateau) or not isinstance(schedule, LRScheduler | None):
        raise WardfedError(
            "model.factory: `schedule` must be one of torch.optim.lr_scheduler, but not "
            "ReduceLROnPlateau, which would give each hospital a step of its own"
        )
    rounds, table = study.training.rounds, []
    for round_ in range(1, rounds + 1):
        if schedule and round_ > 1:
            with warnings.catch_warnings(action="ignore"):  # that the optimiser has not stepped
                try:
                    schedule.step()
                except ValueError as error:
                    raise WardfedError(
                        f"model.factory: `schedule` steps once a round: {error}"
                    ) from None
        share = 1.0 if schedule else fading(round_, rounds)
        groups = ({**group, "lr": float(group["lr"]) * share} for group in optimiser.param_groups)
        table.append([{k: v for k, v in group.items() if k != "params"} for group in groups])
    return table


def _classes(network: Network, study: Study) -> tuple[str, ...]:
    """Tries one batch. Whole targets, a loss of log odds or the study's word make a classifier."""
    named = (*((study.data and study.data.classes) or ()),)
    for part in (network.module, network.loss):
        if isinstance(part, nn.Module):
            part.to(device())
    with torch.no_grad():
        network.module.eval()
        outputs, targets = forward(network, network.batch(np.resize(network.training[:2], 2)))
        if np.ndim(network.loss(outputs, targets)):
            raise WardfedError("model.factory: `loss` must give one number, the batch's mean")
    count = 0
    if isinstance(outputs, Tensor) and outputs.ndim <= 2 and targets.numel() == len(outputs):
        width = outputs[0].numel()
        is_odds = isinstance(network.loss, nn.BCEWithLogitsLoss) or network.loss is _ODDS_LOSS
        is_chance = isinstance(network.loss, nn.BCELoss) or network.loss is _CHANCE_LOSS
        if 1 < width <= MOST_CLASSES and (named or not targets.is_floating_point()):
            count = width
        elif width == 1 and (is_odds or (named and not is_chance)):
            count = 2
    if named and len(named) != count:
        raise WardfedError(
            f"data.classes lists {len(named)} classes, and the model of model.factory does not "
            "give a logit for each, or one logit for two"
        )
    return named or tuple(map(str, range(count)))
