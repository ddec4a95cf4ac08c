"""An optimiser's moments and counts as arrays, so that a restarted hospital goes on exactly."""

import torch

from wardfed_client.program import Arrays
from wardfed_common.errors import WardfedError

_TENSOR, _NUMBER = "optimiser-tensor", "optimiser-number"


def remembered(optimiser: torch.optim.Optimizer) -> Arrays:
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
