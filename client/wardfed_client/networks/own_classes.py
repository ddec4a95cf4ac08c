"""Whether a factory's model is a classifier, and whether it gives logits or probabilities.

The loss is tried on made-up outputs for one example of each class. So it does not matter how the
loss is written or wrapped, and the answer does not hang on a hospital's own labels.
"""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from math import isclose, isfinite, nan
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from wardfed_client.networks.network import Network, forward, set_mode
from wardfed_client.networks.tasks.classes import Classifying, Gives, is_one_hot
from wardfed_client.settings.model import MOST_CLASSES

Trial = Callable[[Tensor], float]
"""The loss of these outputs, which have a row for each class. NaN where it refuses them."""


def classifying(network: Network, named: tuple[str, ...], is_stated: bool) -> Classifying | None:
    """`named` are the study's classes. Unless it is stated, only a clear classifier counts."""
    outputs, targets = first_pass(network)
    scores = network.scores(outputs)
    if not (isinstance(scores, Tensor) and isinstance(targets, Tensor) and scores.ndim <= 2):
        return None
    rows = scores if scores.ndim else scores[None]
    is_sized = len(rows) == targets.numel() or (is_stated and is_one_hot(targets, scores))
    if not is_sized or not 0 < (width := rows[0].numel()) <= MOST_CLASSES:
        return None
    gives = _gives(network.loss, scores, targets, width, is_named=is_stated)
    is_untried = not gives and scores is not outputs
    if is_untried and (
        is_stated or _is_cross_entropy(network.loss(outputs, targets), scores, targets)
    ):
        gives = "probabilities" if are_probabilities(scores) else "logits"
    classes = named or tuple(map(str, range(max(width, 2))))
    if not gives or len(classes) != max(width, 2):
        return None
    return Classifying(classes, gives, is_guess=not is_stated)


def _is_cross_entropy(loss: Tensor, scores: Tensor, targets: Tensor) -> bool:
    """For a loss that cannot be tried on made-up outputs, as a model's own."""
    if scores.ndim < 2 or scores.shape[1] < 2 or targets.is_floating_point():
        return False
    usual = nn.functional.cross_entropy(scores.float(), targets.long().reshape(-1))
    return isclose(loss.item(), usual.item(), rel_tol=1e-3)


def first_pass(network: Network) -> tuple[Any, Tensor]:
    """Of two examples, unless they go one at a time. The outputs keep their graph."""
    set_mode(network.module, training=False)
    examples = np.resize(network.training[:2], min(network.batch_size, 2))
    return forward(network, network.batch(examples))


def are_probabilities(outputs: Tensor) -> bool:
    """Whether the model ends in a softmax or a sigmoid, whatever its loss makes of that."""
    if outputs.ndim == 2 and outputs.shape[1] > 1:
        return bool((outputs >= 0).all()) and _add_up_to_one(outputs)
    return _ends_bounded(outputs)


def each_is_probability(loss: Any, outputs: Tensor, targets: Tensor) -> bool:
    """Whether the model ends in a sigmoid, or its loss takes a half and refuses less than 0, or
    finds no fault with outputs that are the targets themselves, as Dice's does."""
    on_cpu = _on_cpu(loss, outputs)

    def at(value: float, truth: int = 1) -> float:
        try:
            made = torch.full_like(outputs, value, device="cpu")
            return float(on_cpu(made, torch.full_like(targets, truth, device="cpu")))
        except Exception:  # the factory's own code, which may refuse in any way
            return nan

    is_exact = abs(at(1)) + abs(at(0, truth=0)) < 1e-3 * at(0)
    return _ends_bounded(outputs) or is_exact or (isfinite(at(0.5)) and not isfinite(at(-2)))


def _ends_bounded(outputs: Tensor) -> bool:
    last = (outputs if outputs._base is None else outputs._base).grad_fn  # under any reshaping
    return last is not None and last.name().startswith(("Sigmoid", "Softmax"))


def _gives(loss: Any, outputs: Tensor, targets: Tensor, width: int, is_named: bool) -> Gives | None:
    right = torch.eye(max(width, 2))[:, -width:]
    sure = 0.01 + 0.98 * right  # a loss may take the log of a probability
    trial = _trial(loss, outputs.detach(), targets, sure)
    if not _is_better(trial, sure, than=_each_row(sure, torch.full_like(sure, 1 / len(sure)))):
        return None
    if are_probabilities(outputs):
        gives: Gives = "probabilities"
    else:
        beyond = 2 * right - 0.5  # no probability lies out there
        takes_any = isfinite(trial(1 - beyond)) and isfinite(trial(right))
        is_unbounded = takes_any and _is_better(trial, beyond, than=_each_row(beyond, right))
        gives = "logits" if is_unbounded else "probabilities"
    is_spread = is_one_hot(targets, outputs)
    if is_named and not is_spread:
        return gives
    # A softmax ignores a shift of all outputs, and so does a loss that only ranks the examples.
    ignores_shift = gives == "logits" and isclose(trial(sure + 1), trial(sure), rel_tol=1e-4)
    if width == 1:
        return gives if gives == "logits" and not ignores_shift else None
    is_softmax = ignores_shift or _add_up_to_one(outputs.exp()) or are_probabilities(outputs)
    return gives if is_softmax and (is_spread or not targets.is_floating_point()) else None


def _trial(loss: Any, outputs: Tensor, targets: Tensor, fair: Tensor) -> Trial:
    """On the CPU where the loss can run there: a value that a GPU refuses ends all work on it."""
    on_cpu = _on_cpu(loss, outputs)

    def trial(loss: Any, place: torch.device, rows: Tensor) -> float:
        made = rows.to(place, outputs.dtype, copy=True).view(len(rows), *outputs.shape[1:])
        classes = torch.eye(len(rows)) if is_one_hot(targets, outputs) else torch.arange(len(rows))
        truth = classes.to(place, targets.dtype).view(-1, *targets.shape[1:])
        try:
            with torch.no_grad():
                return float(loss(made, truth))
        except Exception:  # the factory's own code, which may refuse in any way
            return nan

    safe = partial(trial, on_cpu, torch.device("cpu"))
    return safe if isfinite(safe(fair)) else partial(trial, loss, outputs.device)


def _on_cpu(loss: Any, outputs: Tensor) -> Any:
    return deepcopy(loss).cpu() if outputs.is_cuda and isinstance(loss, nn.Module) else loss


def _each_row(rows: Tensor, others: Tensor) -> list[Tensor]:
    """Copies of `rows`, each with one row from `others`."""
    return [torch.where(is_it[:, None], others, rows) for is_it in torch.eye(len(rows)).bool()]


def _is_better(trial: Trial, rows: Tensor, than: list[Tensor]) -> bool:
    """A class may have no weight, so that it makes no difference."""
    least, losses = trial(rows), [*map(trial, than)]
    return all(loss >= least for loss in losses) and max(losses) > least


def _add_up_to_one(rows: Tensor) -> bool:
    return bool(((rows.sum(1) - 1).abs() < 1e-5).all())
