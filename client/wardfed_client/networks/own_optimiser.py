"""A factory's optimiser: its schedule as the settings of every round, and its state as arrays."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from wardfed_client.networks.local_round import fading
from wardfed_client.networks.network import Groups, Network
from wardfed_client.program import Arrays
from wardfed_client.settings.study import Study
from wardfed_common.errors import WardfedError
from wardfed_common.logs import log

_TENSOR, _NUMBER = "optimiser-tensor", "optimiser-number"

BY_BATCH = (
    "To step with each batch, give a function of the number of steps, as in "
    '"schedule": lambda steps: OneCycleLR(optimizer, 0.01, steps)'
)


def with_optimiser(network: Network, optimiser: Any, schedule: Any, study: Study) -> Network:
    """`schedule` steps once a round."""
    if not isinstance(optimiser, torch.optim.Optimizer) or isinstance(optimiser, torch.optim.LBFGS):
        raise WardfedError("model.factory: `optimizer` must be one of torch.optim, but not LBFGS")
    if study.training.step_size:
        raise WardfedError("model.factory gives an optimizer: leave out training.step_size")
    trained = {each for group in optimiser.param_groups for each in group["params"]}
    if not trained <= set(network.module.parameters()):
        raise WardfedError("model.factory: `optimizer` has parameters that are not the model's")
    for each in set(network.module.parameters()) - trained:
        each.requires_grad = False
    rounds, first = study.training.rounds, _settings(optimiser)
    if schedule is None:
        shares = (fading(round_, rounds) for round_ in range(1, rounds + 1))
        table: list[list[Groups]] = [
            [[{**group, "lr": group["lr"] * share} for group in first]] for share in shares
        ]
    else:
        table = _played(optimiser, schedule, rounds, 1)
    if schedule is not None and rounds > 1 and table[-1][0][0]["lr"] > table[-2][0][0]["lr"]:
        log.warning(
            f"`schedule` steps once a round, and is rising in the last. Give it a length, such as "
            f"T_max, of the study's {rounds} rounds. {BY_BATCH}"
        )
    return replace(network, optimiser=optimiser, first_state=remembered(optimiser), schedule=table)


def with_batch_schedule(
    network: Network, make: Callable[[int], Any], rounds: int, steps: int
) -> Network:
    """`steps` are the average hospital's in a round, so that all hospitals have one schedule."""
    assert network.optimiser
    for group, first in zip(network.optimiser.param_groups, network.schedule[0][0], strict=True):
        parameters = group["params"]
        group.clear()  # of what an earlier schedule left
        group.update(first, params=parameters)
    table = _played(network.optimiser, make(rounds * steps), rounds, steps)
    return replace(network, schedule=table)


def _played(
    optimiser: torch.optim.Optimizer, schedule: Any, rounds: int, steps: int
) -> list[list[Groups]]:
    """A schedule is played through now, so that any round can be run."""
    if isinstance(schedule, ReduceLROnPlateau) or not isinstance(schedule, LRScheduler):
        raise WardfedError(
            "model.factory: `schedule` must be one of torch.optim.lr_scheduler, but not "
            "ReduceLROnPlateau, which would give each hospital a step of its own"
        )
    if schedule.optimizer is not optimiser:
        raise WardfedError("model.factory: `schedule` must be that of `optimizer`")
    played = [_settings(optimiser)]
    with warnings.catch_warnings(action="ignore"):  # that the optimiser has not stepped
        for _ in range(rounds * steps - 1):
            try:
                schedule.step()
            except ValueError as error:
                raise WardfedError(
                    f"model.factory: `schedule` must last {rounds * steps:,} steps: {error}"
                ) from None
            played.append(_settings(optimiser))
    return [played[start : start + steps] for start in range(0, len(played), steps)]


def _settings(optimiser: torch.optim.Optimizer) -> Groups:
    groups = ({**group, "lr": float(group["lr"])} for group in optimiser.param_groups)
    return [{key: value for key, value in group.items() if key != "params"} for group in groups]


def remembered(optimiser: torch.optim.Optimizer) -> Arrays:
    """Its moments and counts as arrays, so that a restarted hospital goes on exactly.

    They need no copy, as `restore` gives the optimiser new tensors before it steps again.
    """
    arrays = {}
    for index, entries in optimiser.state_dict()["state"].items():
        for name, value in entries.items():
            if isinstance(value, torch.Tensor):
                arrays[f"{_TENSOR}/{index}/{name}"] = value.detach().cpu().numpy()
            elif isinstance(value, int | float):
                dtype = torch.float64 if isinstance(value, float) else torch.int64
                arrays[f"{_NUMBER}/{index}/{name}"] = torch.tensor(value, dtype=dtype).numpy()
            elif value is not None:
                raise WardfedError(
                    f"model.factory: the optimiser's {name} is neither a tensor nor a number, and "
                    "so cannot be saved between rounds"
                )
    return arrays


def restore(optimiser: torch.optim.Optimizer, own: Arrays) -> None:
    state: dict[int, dict[str, object]] = {}
    for key, array in own.items():
        if key.startswith((_TENSOR, _NUMBER)):
            form, index, name = key.split("/", 2)
            value = torch.tensor(array) if form == _TENSOR else array.item()
            state.setdefault(int(index), {})[name] = value
    optimiser.load_state_dict(optimiser.state_dict() | {"state": state})
