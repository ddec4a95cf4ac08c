"""The task of a factory's model: the one that it states, or else a clear classifier's."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd import grad

from wardfed_client.networks import MAPS
from wardfed_client.networks.network import Network, forward
from wardfed_client.networks.own_batches import Parts
from wardfed_client.networks.own_classes import classifying, each_is_probability, first_pass
from wardfed_client.networks.tasks.classes import Classifying, Gives
from wardfed_client.networks.tasks.findings import Detecting
from wardfed_client.networks.tasks.numbers import Measuring
from wardfed_client.networks.tasks.task import NetworkTask
from wardfed_client.networks.tasks.voxels import Regions, Voxels
from wardfed_client.settings.data import MOST_FINDINGS, Data
from wardfed_common.errors import WardfedError
from wardfed_common.logs import log

Names = tuple[str, ...]

TASKS: dict[str, Callable[[Names, Gives], NetworkTask]] = {
    "classes": Classifying,
    "findings": Detecting,
    "numbers": lambda classes, gives: Measuring(),
    "masks": lambda classes, gives: Voxels(classes, gives=gives),
    "regions": lambda classes, gives: Regions(classes, gives=gives),
    "loss": lambda classes, gives: NetworkTask(),
}
_MOST_TRIED = 1000  # examples, in search of an unknown finding
_STATE = f'State it as "task": one of {", ".join(TASKS)}'


def with_task(network: Network, parts: Parts, data: Data) -> Network:
    """A study that names findings has stated the task."""
    stated = parts.get("task", "findings" if data.findings else "")
    named = (*(data.findings or data.classes or ()),)
    setting = "data.findings" if data.findings else "data.classes"
    if not isinstance(stated, str) or stated not in ("", *TASKS):
        raise WardfedError(f"model.factory: {stated!r} is no task. {_STATE}")
    if named and stated not in (("findings",) if data.findings else ("", "classes", *MAPS)):
        raise WardfedError(f'model.factory states the task "{stated}": leave out {setting}')
    if stated in ("", "classes"):
        task = _classes(network, named, is_stated=bool(stated or named))
    else:
        outputs, targets = first_pass(network)
        scores = network.scores(outputs)
        count = _count(stated, scores, targets)
        if named and len(named) != count:
            raise WardfedError(f"{setting} lists {len(named)}, and the model gives {count}")
        is_bounded = count > 0 and each_is_probability(network.loss, scores, targets)
        gives: Gives = "probabilities" if is_bounded else "logits"
        if stated == "findings" and scores.requires_grad:
            _check_unknowns_left_out(network)
        task = TASKS[stated](named or tuple(map(str, range(count))), gives)
    if task.classes:
        log.info(f"the model gives {getattr(task, 'gives', '')} for {len(task.classes)} classes")
    return replace(network, task=task, task_name=stated)


def _classes(network: Network, named: Names, is_stated: bool) -> NetworkTask:
    task = classifying(network, named, is_stated)
    if is_stated and not task:
        said = f"data.classes lists {len(named)} classes" if named else 'the task is "classes"'
        raise WardfedError(
            f"{said}, but the model and loss of model.factory are not those of a classifier with "
            "one output for each class, or one for two. If each output is judged by itself, as by "
            "a sigmoid, name them in data.findings. If it is not meant to be one, leave that "
            f"out, or have the factory give another task. {_STATE}"
        )
    if not task:
        log.info(f"the model's task is not known, so only its loss is reported. {_STATE}")
    elif not is_stated:
        log.info(f"by its loss, the model is taken for a classifier. Is it not? {_STATE}")
    return task or NetworkTask()


def _check_unknowns_left_out(network: Network) -> None:
    """PyTorch's losses take a target of -1 without a word, and learn it as far more than absent."""
    for chunk in network.chunks(network.training[:: 1 + len(network.training) // _MOST_TRIED]):
        if (torch.as_tensor((batch := network.batch(chunk))[-1]) >= 0).all():
            continue
        outputs, targets = forward(network, batch)
        scores = network.scores(outputs)
        (slopes,) = grad(network.loss(outputs, targets), scores, materialize_grads=True)
        if slopes[~(targets >= 0).view_as(scores)].any():
            raise WardfedError(
                "model.factory: a target is -1 or NaN, which is unknown, and the loss does not "
                "leave it out. Take the loss of outputs[targets >= 0] and targets[targets >= 0], "
                "or have the Dataset give 0 or 1 there"
            )
        return


def _count(task: str, scores: Any, targets: Any) -> int:
    """Of the classes, once the shapes are seen to be the task's."""
    if task == "loss":
        return 0
    if not (isinstance(scores, Tensor) and isinstance(targets, Tensor)):
        raise WardfedError(
            f'model.factory: the task "{task}" needs a target, and a tensor from the model. If '
            'that gives several, name one, as in "output": 0'
        )
    if task == "numbers" and scores.numel() == targets.numel() and scores.shape[1:].numel() == 1:
        return 0
    if task in MAPS and scores.ndim > 2:
        return max(scores.shape[1], 2) if task == "masks" else scores.shape[1]
    is_row = scores.ndim == 2 and scores.numel() == targets.numel()
    if task == "findings" and is_row and scores.shape[1] <= MOST_FINDINGS:
        return scores.shape[1]
    findings = f"a value for each finding, of {MOST_FINDINGS} at most,"
    needs = {"numbers": "one number", "findings": findings}.get(task, "a map for each class")
    raise WardfedError(
        f'model.factory: for the task "{task}" the model must give {needs} for each example. It '
        f"gives the shape {(*scores.shape,)}, for targets of {(*targets.shape,)}"
    )
