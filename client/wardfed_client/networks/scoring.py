"""Runs a network over examples without training it, and sums how well it did."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from wardfed_client.networks.form import Indices
from wardfed_client.networks.network import Network, forward, set_mode
from wardfed_client.tables import scores
from wardfed_client.tables.blocks import Blocks
from wardfed_common.errors import WardfedError
from wardfed_common.fixed_point import Vector

_SPREAD = 2.0  # of the bins' edges in log odds: networks are surer than regressions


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
            right += int((logits_of(outputs).argmax(1) == targets.reshape(-1).round()).sum())
    return loss / max(len(indices), 1), right / max(len(indices), 1)


def logits_of(outputs: Tensor) -> Tensor:
    """A column for each class. A single output is the log odds of the second."""
    outputs = outputs.reshape(len(outputs), -1)
    return outputs if outputs.shape[1] > 1 else torch.cat([torch.zeros_like(outputs), outputs], 1)


def outputs_of(network: Network, indices: Indices) -> tuple[Vector, Vector]:
    """A row of logits or values for each example, and its first target."""
    found, truth = [], []
    for count, outputs, targets in _passes(network, indices):
        if not isinstance(outputs, Tensor):
            raise WardfedError("model.factory: to predict, the model must give one tensor")
        rows = logits_of(outputs) if network.classes else outputs.reshape(count, -1)
        found.append(rows.double().cpu().numpy())
        truth.append(targets.reshape(count, -1)[:, 0].double().cpu().numpy())
    if not found:
        return np.zeros((0, len(network.classes) or 1)), np.zeros(0)
    return np.concatenate(found), np.concatenate(truth)


def edges_for(classes: int, bins: int) -> Vector:
    return scores.bin_edges(bins, np.zeros(1 if classes == 2 else classes), _SPREAD)


def score_sums(network: Network, indices: Indices, bins: int) -> Blocks:
    outputs, truth = outputs_of(network, indices)
    if not network.classes:
        return scores.regression_sums(outputs[:, 0], truth)
    if (odd := ~np.isin(truth.round(), range(len(network.classes)))).any():
        raise WardfedError(
            f"model.factory: a target is {truth[odd][0]:g}, and the classes count from 0 to "
            f"{len(network.classes) - 1}. Leave out the examples that have no class"
        )
    edges = edges_for(len(network.classes), bins)
    return scores.classification_sums((outputs[:, 1:] - outputs[:, :1]).T, truth.round(), edges)


def figures_of(sums: Blocks, label_deviation: float) -> dict[str, float]:
    if "confusion" in sums:
        return scores.figures(sums, "logistic")
    return scores.figures(sums, "linear", label_deviation) if "regression" in sums else {}
