"""`kind = "custom"` where the factory gives a `torch.nn.Module`, with its data and its loss."""

import hashlib
from dataclasses import dataclass, replace
from math import isfinite
from typing import Any

import numpy as np
import torch

from wardfed_client.algorithms.blocks import pack
from wardfed_client.algorithms.moments import Scaling
from wardfed_client.contract import Census, Cohort, Keys, Site
from wardfed_client.data import repeats
from wardfed_client.data.examples.patients import keyed
from wardfed_client.data.row_keys import held_out
from wardfed_client.data.tables.rows import Mask
from wardfed_client.networks import factory, own_metrics, set_up
from wardfed_client.networks.local_layers import local_places
from wardfed_client.networks.local_round import usual_steps
from wardfed_client.networks.network import Network, seeded
from wardfed_client.networks.own_batches import Parts
from wardfed_client.networks.own_classes import first_pass
from wardfed_client.networks.own_optimiser import BY_BATCH, with_batch_schedule, with_optimiser
from wardfed_client.networks.own_task import with_task
from wardfed_client.networks.program import NetworkProblem, problem_of
from wardfed_client.networks.published import published_in
from wardfed_client.networks.scoring import scored
from wardfed_client.networks.weights import Weights, digest_of, load_weights
from wardfed_client.program import Program, Result
from wardfed_client.settings.data import Data
from wardfed_client.settings.spelling import folded_code
from wardfed_common.crypto.fixed_point import Vector
from wardfed_common.errors import StudyError, WardfedError
from wardfed_common.logs import log
from wardfed_common.study import HANDFUL

_MARK = 2  # bytes of a schedule's digest: too few to tell the hospitals' lengths from
_TRIAL_STEPS = 1000
_LENGTHS = ("T_max", "T_0", "total_steps", "total_iters", "total_size", "step_size", "milestones")


@dataclass(frozen=True)
class OwnModel(Cohort):
    site: Site
    network: Network
    weights: Weights
    digest: bytes
    whose: Keys | None
    """Each example's patient, where the factory gives them."""
    schedule: Any
    """The factory's part. One that steps with each batch is a function of the number of steps."""

    smallest_change = HANDFUL

    @property
    def row_keys(self) -> Keys:
        """A factory's examples may be drawn at random, so a change is judged by their number:
        each patient's, where those are known."""
        if (patients := self.patients) is not None:
            return repeats.distinct(patients)
        return np.arange(len(self.network.training) + len(self.network.held), dtype=np.uint64)

    @property
    def patients(self) -> Keys | None:
        used = np.concatenate([self.network.training, self.network.held])
        return None if self.whose is None else self.whose[used]

    @property
    def width(self) -> int:
        return sum(self.weights.sizes)

    def fewest_summed(self, patients: int) -> int:
        """What a factory calls an example need not be a patient."""
        return HANDFUL if self.whose is None else patients

    def only(self, keep: Mask) -> "OwnModel | None":
        """New patients can wait. Which of a known patient's examples is new cannot be told."""
        patients, network = self.patients, self.network
        if patients is None or np.isin(patients[~keep], patients[keep]).any():
            return None
        trains, is_held = np.split(keep, [len(network.training)])
        kept = replace(network, training=network.training[trains], held=network.held[is_held])
        return replace(self, network=kept)

    def statistics(self) -> Vector:
        """The block `values`, which only built-in networks standardise by, marks the schedule."""
        rows = len(self.network.training), len(self.network.held)
        blocks, mark = set_up.blocks_of(None, self.digest, rows, 1), self._schedule_mark()
        blocks["values"][:, 0] = mark, mark**2
        if (patients := self.patients) is not None:
            blocks |= repeats.sums(patients, np.arange(len(patients)) >= rows[0])
        return pack(blocks)

    def program(self, census: Census) -> Program[Result]:
        return self.problem(census).program()

    def problem(self, census: Census) -> NetworkProblem:
        totals, scaling = set_up.totals_of(census, 1), Scaling((), ())
        totals.check_same_start()
        count, study, network = len(census.hospitals), self.site.study, self.network
        # A study that began in release 0.1 has no marks.
        if totals.first["values"].any() and not set_up.all_equal(totals.latest["values"], count):
            raise StudyError(f"the hospitals' step sizes or schedules differ. {BY_BATCH}")
        if callable(self.schedule):
            steps = usual_steps(study.training, totals.census.rows / count)
            network = with_batch_schedule(network, self.schedule, study.training.rounds, steps)
        patients = None if self.whose is None else self.whose[network.held]
        return problem_of(self.site, network, self.weights, totals, None, scaling, patients)

    def _schedule_mark(self) -> int:
        """η follows the schedule, and must be the same everywhere. The mark does not hang on the
        number of rounds, which a study may raise."""
        table, numbers = self.network.schedule, []
        if callable(self.schedule):
            table = with_batch_schedule(self.network, self.schedule, 1, _TRIAL_STEPS).schedule
        elif self.schedule is None:
            table = table[:1]
        else:
            table, state = table[:3], vars(self.schedule)
            numbers = [value for name, value in state.items() if name in _LENGTHS]
        steps = [group["lr"] for round_ in table for groups in round_ for group in groups]
        text = repr([*numbers, *(f"{step:.10g}" for step in steps)])
        return 1 + int.from_bytes(hashlib.sha256(text.encode()).digest()[:_MARK])


def read_own_model(site: Site) -> OwnModel:
    assert site.data
    study, training = site.study, site.study.training
    with seeded(training.seed):
        parts = factory.built(study, site.study_file, site.data)
        network = _network(parts, site)
        if study.model.weights:
            load_weights(network.module, site.study_file.parent / study.model.weights)
    whose = _patients(parts) if "patients" in parts else None
    if share := study.data.holdout if study.data else 0:
        if len(network.held):
            raise WardfedError("model.factory gives validation data: leave out data.holdout")
        fates = network.training.astype(np.uint64) if whose is None else whose
        held = held_out(fates, share, training.seed, site.name)
        network = replace(network, training=network.training[~held], held=network.training[held])
    weights, digest = Weights(network.module), digest_of(network.module)
    _rehearse(network, training.seed)
    local_places(network.module, weights, study.model.local)  # so that `check` finds a wrong name
    return OwnModel(site, network, weights, digest, whose, parts.get("schedule"))


def _network(parts: Parts, site: Site) -> Network:
    study, schedule = site.study, parts.get("schedule")
    network = factory.network_over(parts, "data", factory.dataset_of(parts, "data"), study)
    if "validation" in parts:
        network = factory.with_validation(network, parts, study)
    if "optimiser" in parts:
        by_round = None if callable(schedule) else schedule
        network = with_optimiser(network, parts["optimiser"], by_round, study)
    elif schedule is not None:
        raise WardfedError("model.factory: a `schedule` needs its `optimizer` beside it")
    with torch.no_grad():
        if np.ndim(network.loss(*first_pass(network))):
            raise WardfedError("model.factory: `loss` must give one number, the batch's mean")
    network = with_task(network, parts, study.data or Data())
    return replace(
        factory.with_inferer(network, parts),
        chances=factory.chances_of(parts),
        metrics=own_metrics.checked(parts.get("metrics", {}), network.task),
        published=published_in(
            network.module, parts.get("published", True), site.study_file.parent
        ),
    )


def _patients(parts: Parts) -> Keys:
    found = []
    for name in (name for name in ("data", "validation") if name in parts):
        given = factory.for_each(parts, "patients", name, factory.dataset_of(parts, name))
        values = (each.item() if hasattr(each, "item") else each for each in given)
        codes = ["" if each is None or each != each else folded_code(str(each)) for each in values]
        if "" in codes:
            raise WardfedError(
                f"model.factory: example {codes.index('')} of `{name}` has no patient"
            )
        found.append(keyed(codes, np.zeros(len(codes), np.uint64)))
    if len(found) > 1 and np.isin(found[0], found[1]).any():
        raise WardfedError(
            "model.factory: some patients are in both `data` and `validation`, which flatters the "
            "model. Split by patient, or leave out `validation` and set data.holdout"
        )
    return np.concatenate(found)


def _rehearse(network: Network, seed: int) -> None:
    """Runs the final evaluation now, so that no study trains for a result that it cannot have."""
    with seeded(seed):
        found = scored(network, network.held if len(network.held) else network.training, True)
    if not isfinite(found.loss):
        raise WardfedError(
            "model.factory: the loss is NaN or infinite before any training. Leave out the "
            "examples that lack a value"
        )
    if factory.changes_at_random(replace(network, training=network.training[:4]), same_seed=True):
        log.warning(
            "the factory's examples draw on a generator that wardfed cannot seed, so a restart "
            "will not repeat them. Make it once, when the Dataset is built"
        )
    elif factory.changes_at_random(replace(network, training=network.held[:4]), same_seed=False):
        log.warning(
            "the held-out examples change at random, so the report's figures will be those of "
            "crops or augmented copies. Give `validation`, without random transforms"
        )
