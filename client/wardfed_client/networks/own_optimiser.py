"""A factory's optimiser: its schedule as the settings of every round, and its state as arrays."""

import warnings
from dataclasses import replace
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from wardfed_client.networks.local_round import fading
from wardfed_client.networks.network import Network
from wardfed_client.program import Arrays
from wardfed_client.settings.study import Study
from wardfed_common.errors import WardfedError

_TENSOR, _NUMBER = "optimiser-tensor", "optimiser-number"


def with_optimiser(network: Network, optimiser: Any, schedule: Any, study: Study) -> Network:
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


def remembered(optimiser: torch.optim.Optimizer) -> Arrays:
    """Its moments and counts as arrays, so that a restarted hospital goes on exactly."""
    arrays = {}
    for index, entries in optimiser.state_dict()["state"].items():
        for name, value in entries.items():
            if isinstance(value, torch.Tensor):
                arrays[f"{_TENSOR}/{index}/{name}"] = value.detach().cpu().numpy().copy()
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
