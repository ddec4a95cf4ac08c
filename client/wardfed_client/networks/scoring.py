"""Runs a network over examples without training it, and sums how well it did."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from wardfed_client.algorithms.blocks import Blocks
from wardfed_client.algorithms.tasks import Bins, Classes, Numbers, Task
from wardfed_client.data.examples.form import Indices
from wardfed_client.networks.network import Gives, Network, forward, set_mode
from wardfed_common.crypto.fixed_point import Vector
from wardfed_common.errors import WardfedError

_NEVER = 1e-30


def _passes(network: Network, indices: Indices) -> Iterator[tuple[int, Any, Tensor]]:
    set_mode(network.module, training=False)
    for chunk in network.chunks(indices):
        with torch.no_grad():
            outputs, targets = forward(network, network.batch(chunk))
        yield len(chunk), outputs, targets


def loss_and_accuracy(network: Network, indices: Indices) -> tuple[float, float]:
    loss = right = 0.0
    for count, outputs, targets in _passes(network, indices):
        loss += count * float(network.loss(outputs, targets).detach())
        if network.classes:
            called = logits_of(rows_of(outputs, count), network.gives).argmax(1)
            right += int((called == targets.reshape(-1).round()).sum())
    return loss / max(len(indices), 1), right / max(len(indices), 1)


def rows_of(outputs: Any, count: int) -> Tensor:
    """Several tensors, such as a mean and a variance, go side by side."""
    parts = outputs if isinstance(outputs, tuple | list) else [outputs]
    if not all(isinstance(each, Tensor) and each.numel() % count == 0 for each in parts):
        raise WardfedError(
            "model.factory: to predict, the model must give tensors with a row for each example"
        )
    return torch.cat([each.reshape(count, -1) for each in parts], 1)


def logits_of(outputs: Tensor, gives: Gives) -> Tensor:
    """A column for each class. A single output is that of the second."""
    if gives == "probabilities":
        chances = outputs if outputs.shape[1] > 1 else torch.cat([1 - outputs, outputs], 1)
        return chances.clamp(min=_NEVER).log()
    return outputs if outputs.shape[1] > 1 else torch.cat([torch.zeros_like(outputs), outputs], 1)


def outputs_of(network: Network, indices: Indices) -> tuple[Vector, Vector]:
    """A row of logits or values for each example, and its first target."""
    found, truth = [], []
    for count, outputs, targets in _passes(network, indices):
        rows = rows_of(outputs, count)
        rows = logits_of(rows, network.gives) if network.classes else rows
        found.append(rows.double().cpu().numpy())
        truth.append(targets.reshape(count, -1)[:, 0].double().cpu().numpy())
    if not found:
        return np.zeros((0, len(network.classes) or 1)), np.zeros(0)
    if len({rows.shape[1] for rows in found}) > 1:
        raise WardfedError("model.factory: to predict, each example's output must be of one size")
    return np.concatenate(found), np.concatenate(truth)


def task_of(classes: tuple[str, ...], label_deviation: float = 1.0) -> Task:
    return Classes(classes) if classes else Numbers(label_deviation)


def score_sums(network: Network, indices: Indices, bins: int) -> Blocks:
    outputs, truth = outputs_of(network, indices)
    if network.classes:
        outputs, truth = outputs[:, 1:] - outputs[:, :1], _as_classes(truth, network)
    return task_of(network.classes).sums(outputs.T, truth, np.ones(len(truth)), Bins(bins))


def figures_of(sums: Blocks, classes: tuple[str, ...], label_deviation: float) -> dict[str, float]:
    """Empty for a factory's network without classes, of which only the loss is summed."""
    return task_of(classes, label_deviation).figures(sums) if set(sums) - {"losses"} else {}


def _as_classes(truth: Vector, network: Network) -> Vector:
    if (odd := ~np.isin(truth.round(), range(len(network.classes)))).any():
        raise WardfedError(
            f"model.factory: a target is {truth[odd][0]:g}, and the classes count from 0 to "
            f"{len(network.classes) - 1}. Leave out the examples that have no class"
        )
    return truth.round()
