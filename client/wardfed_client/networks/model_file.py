"""The saved network: its whole `state_dict`, and a description of how to use it."""

from pathlib import Path
from typing import Literal

from pydantic import ValidationError
from safetensors.torch import save
from torch import nn

from wardfed_client.algorithms.moments import Scaling
from wardfed_client.data.examples.form import Form
from wardfed_client.networks.architectures import saved_architecture
from wardfed_client.networks.network import Gives
from wardfed_client.networks.weights import state_of
from wardfed_client.settings.sections import Data, Model
from wardfed_common.config import Settings
from wardfed_common.errors import WardfedError

WEIGHTS = "model.safetensors"


class Description(Settings):
    format: Literal[1, 2] = 2
    kind: str
    study: str
    converged: bool
    diverged: bool
    rounds: int
    hospitals: tuple[str, ...]
    classes: tuple[str, ...]
    gives: Gives = "logits"
    form: Form | None
    """None for a factory's network."""
    scaling: Scaling
    data: Data
    model: Model
    provenance: dict[str, object] | None = None


def write_model(folder: Path, module: nn.Module, description: Description) -> None:
    folder.mkdir()
    (folder / WEIGHTS).write_bytes(save(state_of(module)))
    (folder / "model.json").write_text(description.model_dump_json(indent=2) + "\n", "utf-8")


def read_description(folder: Path) -> Description:
    try:
        return Description.model_validate_json((folder / "model.json").read_bytes())
    except ValidationError as error:
        problem = error.errors()[0]
        raise WardfedError(
            f"the model in {folder} is damaged, or is from a newer wardfed: "
            f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}"
        ) from None


def load_network(folder: Path) -> nn.Module:
    """A saved `mlp` or `cnn`. It takes inputs that are already sized and standardised."""
    description = read_description(folder)
    if description.form is None:
        raise WardfedError(f"only its own factory can build the network in {folder}")
    form, data, model = description.form, description.data, description.model
    return saved_architecture(form, data, model, folder / WEIGHTS).eval()
