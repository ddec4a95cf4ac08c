"""Writes a saved network as ONNX, from an example's own values to the prediction."""

import json
import logging
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.export import Dim

from wardfed_client.algorithms.thresholds import or_half
from wardfed_client.data.examples.form import Form
from wardfed_client.data.examples.prepare import sized, standardised
from wardfed_client.networks import MAPS
from wardfed_client.networks.model_file import Description, description_to_apply, load_network
from wardfed_client.networks.network import Network, moved
from wardfed_client.networks.own_saved import network_to_export
from wardfed_client.networks.tasks.classes import Classifying
from wardfed_client.networks.tasks.findings import Detecting
from wardfed_client.networks.tasks.task import NetworkTask
from wardfed_client.networks.tasks.voxels import Voxels
from wardfed_common.errors import WardfedError

OPSET = 18


class _Whole(nn.Module):
    def __init__(self, network: nn.Module, description: Description, own: Network | None) -> None:
        super().__init__()
        self.network, self.description, self.own = network, description, own

    def forward(self, *inputs: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        saved = self.description
        if form := saved.form:
            x = _channels_first(inputs[0], form)
            x = x if form.kind == "table" else sized(x, form, saved.data, *inputs[1:])
            inputs = (standardised(x, form, saved.data, saved.scaling),)
        own, count = self.own, inputs[0].shape[0]
        outputs: Tensor = (
            own.scores(own.call(self.network, [*inputs, None])) if own else self.network(*inputs)
        )
        if own and isinstance(own.task, Voxels):
            return own.task.labels(outputs), own.task.probabilities(outputs)
        if saved.data.findings or saved.task == "findings":
            return Detecting(saved.classes, saved.gives).rows(outputs, count).sigmoid()
        if saved.classes:
            return Classifying(saved.classes, saved.gives).rows(outputs, count).softmax(1)
        if not isinstance(outputs, Tensor):
            outputs = NetworkTask().rows(outputs, count)
        return outputs * saved.scaling.label_deviation + saved.scaling.label_mean


def _channels_first(x: Tensor, form: Form) -> Tensor:
    if form.channels == 1:
        return x[:, None]
    return x.permute(0, 3, 1, 2) if form.kind == "images" else x


def export(folder: Path, out: Path, study: Path | None, data: Path | None) -> None:
    description = description_to_apply(folder)
    if description.form and description.form.spacing:
        raise WardfedError(
            "a unet cannot be exported, as its resampling and sliding windows follow each case's "
            "header. Use `wardfed predict --out`, or load it into MONAI: see docs/segmentation.md"
        )
    inputs: Sequence[Tensor]
    names: list[str]
    network = None
    if form := description.form:
        module, (inputs, axes) = load_network(folder), _example(form, description)
        names = ["features" if form.kind == "table" else form.kind]
        shapes = [dict.fromkeys(axes, Dim.DYNAMIC)]
        if form.kind == "volumes":
            inputs, names, shapes = [*inputs, torch.ones(3)], [*names, "spacing"], [*shapes, {}]
    elif data is None:
        raise WardfedError("a factory builds this network from data: give --study and --data")
    else:
        network = network_to_export(folder, description, study, data)
        is_alone = _differ_in_size(network)
        example = network.training[[0] if is_alone else [0, 0, 0]]
        module, inputs = (
            network.module.cpu(),
            moved(network.batch(example)[:-1], torch.device("cpu")),
        )
        if not all(isinstance(each, Tensor) for each in inputs):
            raise WardfedError("model.factory: to export, the model must take tensors alone")
        shapes = [
            dict.fromkeys(range(1, each.ndim), Dim.AUTO) if is_alone else {0: Dim.DYNAMIC}
            for each in inputs
        ]
        names = ["input"] if len(inputs) == 1 else [f"input_{k}" for k in range(len(inputs))]
    outputs = ["mask"] * (description.task in MAPS)
    outputs.append("probabilities" if description.classes else "prediction")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it lists optional packages
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                _Whole(module, description, network).eval(),
                tuple(inputs),
                input_names=names,
                output_names=outputs,
                dynamic_shapes=(tuple(shapes),),
                opset_version=OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        first, *rest = str(error.__cause__ or error).strip().splitlines()
        cause = " ".join([first, *rest[: first.endswith(":")]])
        if network and _differ_in_size(network):
            cause += ". It may take only some sizes: give examples of one size, or an `inferer`"
        raise WardfedError(f"PyTorch cannot express this network in ONNX: {cause}") from None
    assert program
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    program.model.metadata_props["classes"] = json.dumps(description.classes)
    if description.thresholds:
        program.model.metadata_props["thresholds"] = json.dumps(
            [*map(or_half, description.thresholds)]
        )
    if form and form.kind == "table":
        levels = {name: [*each] for name, each in description.data.categorical.items()}
        program.model.metadata_props["features"] = json.dumps(description.data.features)
        program.model.metadata_props["levels"] = json.dumps(levels)
    program.save(out)


def _differ_in_size(network: Network) -> bool:
    """Such examples go one at a time, and so they do into the export."""
    first = network.first_batches() if network.batch_size == 1 else []
    return len({tuple(np.shape(each) for each in batch) for batch in first}) > 1


def _example(form: Form, description: Description) -> tuple[list[Tensor], list[int]]:
    """Inputs laid out as in an .npz, and their axes that may have any length."""
    channels = [form.channels] * (form.channels > 1)
    if form.kind == "images":
        return [torch.zeros(5, form.size[0] + 7, form.size[1] + 9, *channels)], [0, 1, 2]
    if form.kind == "volumes":
        sides = [side + 7 + 2 * axis for axis, side in enumerate(form.size)]
        return [torch.zeros(5, *channels, *sides)], [0, *(len(channels) + k for k in (1, 2, 3))]
    is_cut = form.kind == "signals" and bool(description.data.size)
    return [torch.zeros(5, *channels, *form.size)], [0, *[1 + len(channels)] * is_cut]
