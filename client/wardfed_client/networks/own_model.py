"""`kind = "custom"` where the factory gives a `torch.nn.Module`, with its data and its loss."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from wardfed_client.contract import Census, Site
from wardfed_client.custom import SMALLEST_CHANGE
from wardfed_client.networks import set_up
from wardfed_client.networks.factory import Parts, built, dataset_of, network_over
from wardfed_client.networks.network import Network, forward, seeded
from wardfed_client.networks.own_optimiser import with_optimiser
from wardfed_client.networks.prepare import Scaling
from wardfed_client.networks.problem import NetworkProblem, problem_of
from wardfed_client.networks.weights import Weights, digest_of, load_weights
from wardfed_client.tables.row_keys import held_out
from wardfed_common.errors import WardfedError
from wardfed_common.fixed_point import Vector
from wardfed_common.study import Study
from wardfed_common.study_model import MOST_CLASSES

_ODDS_LOSS = nn.functional.binary_cross_entropy_with_logits
_CHANCE_LOSS = nn.functional.binary_cross_entropy


@dataclass(frozen=True)
class OwnModel:
    site: Site
    network: Network
    weights: Weights
    digest: bytes

    smallest_change = SMALLEST_CHANGE

    @property
    def row_keys(self) -> NDArray[np.uint64]:
        """A factory's examples may be drawn at random, so a change is judged by their number."""
        return np.arange(len(self.network.training) + len(self.network.held), dtype=np.uint64)

    @property
    def width(self) -> int:
        return sum(self.weights.sizes)

    def only(self, keep: NDArray[np.bool_]) -> None:
        return None

    def statistics(self) -> Vector:
        rows = len(self.network.training), len(self.network.held)
        return set_up.statistics(None, self.digest, rows, np.zeros((2, 0)), np.zeros(2), 1)

    def problem(self, census: Census) -> NetworkProblem:
        totals, scaling = set_up.totals_of(census, 1), Scaling((), ())
        return problem_of(self.site, self.network, self.weights, census, totals, None, scaling)


def read_own_model(site: Site) -> OwnModel:
    assert site.data
    study, training = site.study, site.study.training
    with seeded(training.seed):
        network = _network(built(study, site.study_file, site.data), study)
        if study.model.weights:
            load_weights(network.module, site.study_file.parent / study.model.weights)
    if share := study.data.holdout if study.data else 0:
        if len(network.held):
            raise WardfedError("model.factory gives validation data: leave out data.holdout")
        held = held_out(network.training.astype(np.uint64), share, training.seed, site.name)
        network = replace(network, training=network.training[~held], held=network.training[held])
    return OwnModel(site, network, Weights(network.module), digest_of(network.module))


def _network(parts: Parts, study: Study) -> Network:
    held = dataset_of(parts, "validation") if "validation" in parts else ()
    network = network_over(parts, "data", dataset_of(parts, "data"), study, held)
    if "optimiser" in parts:
        network = with_optimiser(network, parts["optimiser"], parts.get("schedule"), study)
    elif "schedule" in parts:
        raise WardfedError("model.factory: a `schedule` needs its `optimizer` beside it")
    return replace(network, classes=_classes(network, study))


def _classes(network: Network, study: Study) -> tuple[str, ...]:
    """Tries one batch. Whole targets, a loss of log odds or the study's word make a classifier."""
    named = (*((study.data and study.data.classes) or ()),)
    with torch.no_grad():
        network.module.eval()
        outputs, targets = forward(network, network.batch(np.resize(network.training[:2], 2)))
        if np.ndim(network.loss(outputs, targets)):
            raise WardfedError("model.factory: `loss` must give one number, the batch's mean")
    count = 0
    if isinstance(outputs, Tensor) and outputs.ndim <= 2 and targets.numel() == len(outputs):
        width = outputs[0].numel()
        is_odds = isinstance(network.loss, nn.BCEWithLogitsLoss) or network.loss is _ODDS_LOSS
        is_chance = isinstance(network.loss, nn.BCELoss) or network.loss is _CHANCE_LOSS
        if 1 < width <= MOST_CLASSES and (named or not targets.is_floating_point()):
            count = width
        elif width == 1 and (is_odds or (named and not is_chance)):
            count = 2
    if named and len(named) != count:
        raise WardfedError(
            f"data.classes lists {len(named)} classes, and the model of model.factory does not "
            "give a logit for each, or one logit for two"
        )
    return named or tuple(map(str, range(count)))
