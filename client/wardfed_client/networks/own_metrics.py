"""A factory's own figures. Each is a ratio of two sums over examples, so hospitals can add them."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from math import hypot, nan
from typing import Any

import numpy as np
import torch
from torch import Tensor

from wardfed_client.networks.tasks.task import NetworkTask
from wardfed_client.networks.tasks.voxels import Voxels
from wardfed_client.results.formats import number
from wardfed_client.results.page import Section, Table
from wardfed_client.results.small_counts import is_small
from wardfed_common.crypto.fixed_point import Vector
from wardfed_common.errors import WardfedError

Metrics = Mapping[str, Callable[[Any, Any], Any]]

MOST_METRICS = 100
SUMS = 5
"""Of a metric: its numerator and denominator, and the examples in each and in their difference."""


def checked(metrics: Any, task: NetworkTask) -> Metrics:
    is_sound = isinstance(metrics, Mapping) and all(
        isinstance(name, str) and re.fullmatch(r"\w{1,40}", name) and callable(function)
        for name, function in metrics.items()
    )
    if not is_sound or len(metrics) > MOST_METRICS:
        raise WardfedError(
            f"model.factory: `metrics` must be a dictionary of up to {MOST_METRICS} functions of "
            "outputs and targets, named in up to 40 letters, digits or underscores"
        )
    return {name: _adapted(name, metrics[name], task) for name in sorted(metrics)}


def _adapted(name: str, metric: Any, task: NetworkTask) -> Any:
    """MONAI's metrics take whatever they are given for a mask, and logits make nonsense of them."""
    kinds = {kind.__name__ for kind in type(metric).__mro__ if kind.__module__.startswith("monai.")}
    if "Metric" not in kinds or "RegressionMetric" in kinds:
        return metric
    return partial(_of_maps, name, metric, task)


def _of_maps(name: str, metric: Any, task: NetworkTask, outputs: Any, targets: Any) -> Tensor:
    values = None
    if isinstance(task, Voxels):
        values = metric(*(each.float() for each in task.maps(outputs, targets)))
        getattr(metric, "reset", bool)()  # or it keeps every batch's
    if not isinstance(values, Tensor) or values.ndim > 2:
        raise WardfedError(
            f"model.factory: the metric {name} is MONAI's {type(metric).__name__}. Of those, "
            'wardfed takes the ones for numbers, and with the task "masks" or "regions" the ones '
            "that give a figure for each case and class. Leave it out, or give your own function"
        )
    return values.nan_to_num(nan, posinf=hypot(*outputs.shape[2:]))  # the way to an empty mask


def sums_of(metrics: Metrics, outputs: Any, targets: Any, count: int) -> Vector:
    sums = np.zeros((len(metrics), SUMS))
    for row, (name, function) in zip(sums, metrics.items(), strict=True):
        given = function(outputs, targets)
        if isinstance(given, tuple) and len(given) == 2:
            above, below = (_by_example(name, each, count).nansum(1) for each in given)
        else:
            means = _by_example(name, given, count).nanmean(1)
            above, below = means.nan_to_num(), 1.0 - means.isnan().double()
        counts = (each.count_nonzero() for each in (above, below, above - below))
        row[:] = [float(each) for each in (above.sum(), below.sum(), *counts)]
    return sums


def _by_example(name: str, given: Any, count: int) -> Tensor:
    values = torch.as_tensor(given).detach().cpu().double()
    if values.shape[:1].numel() != count or values.isinf().any():
        raise WardfedError(
            f"model.factory: the metric {name} must give a finite number or NaN for each example "
            "of a batch, and not their mean. For a ratio of sums, give a pair of such"
        )
    return values.reshape(count, -1)


def figures_of(metrics: Metrics, sums: Vector, least: int) -> dict[str, float]:
    """Without those that rest on a few examples, or would give away a small count of them."""
    return {
        f"own_{name}": float(f"{above / below:.4g}")
        for name, (above, below, *counts) in zip(metrics, sums, strict=True)
        if below and not is_small(np.rint(counts), least).any()
    }


def sections_of(metrics: Metrics, sums: Vector, least: int) -> list[Section]:
    shown = figures_of(metrics, sums, least)
    rows = [[name, number(shown.get(f"own_{name}", nan))] for name in metrics]
    note = f"On the same examples. A dash hides a figure that rests on fewer than {least} of them."
    return [Section("The study's own metrics", [Table(["", "Value"], rows, note)])] * bool(rows)
