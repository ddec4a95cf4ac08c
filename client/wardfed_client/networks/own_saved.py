"""A factory's saved network, built again over the examples that it is to score."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch.utils import data as loading

from wardfed_client.data.examples.form import Indices
from wardfed_client.networks import factory, own_metrics
from wardfed_client.networks.factory import built, dataset_of, network_over
from wardfed_client.networks.model_file import Description
from wardfed_client.networks.network import Batch, Network, forward, seeded
from wardfed_client.networks.own_batches import Parts, are_crops
from wardfed_client.networks.own_classes import are_probabilities, first_pass
from wardfed_client.networks.own_task import TASKS
from wardfed_client.networks.weights import load_weights
from wardfed_client.results.model_file import WEIGHTS
from wardfed_client.settings.study import Study, read_study
from wardfed_common.errors import WardfedError
from wardfed_common.logs import log

Named = Callable[[Indices, Batch], list[str]]
"""What to call the examples of a batch."""

_ADVICE = (
    'also return "test": the examples at the path given, in its order and without augmentation'
)
_NOTHING_TO_TRAIN_ON = (
    "The factory was called to apply the model. If the path has nothing to train on, have it "
    'return just "model", "test" and any "inferer", and for `evaluate` also "loss".'
)


def network_to_score(
    folder: Path, description: Description, study_file: Path | None, data: Path, is_by_row: bool
) -> tuple[Network, Named]:
    """`is_by_row` where each result must line up with an example at the path, as in `predict`."""
    parts, study = _rebuilt(folder, description, study_file, data)
    name, examples, source = _chosen(parts, is_by_row)
    network = network_over(parts, name, examples, study, needs_target=not is_by_row)
    if are_crops(examples[0]) and len(examples[0]) > 1:
        raise WardfedError(
            f"model.factory: each example of `{name}` is several crops, so {_ADVICE}"
        )
    if name != "test":
        if factory.changes_at_random(network, same_seed=False):
            raise WardfedError(
                f"model.factory: the examples of `{name}` change at random, so {_ADVICE}"
            )
        log.warning(f"the factory gives no `test`: using {len(examples):,} examples of {source}")
    names = (
        factory.for_each(parts, "names", name, examples) if is_by_row and "names" in parts else ()
    )

    def named(indices: Indices, batch: Batch) -> list[str]:
        if names:
            return [str(names[index]) for index in indices]
        images = batch[0] if file_of(batch[0]) else [None] * len(indices)
        return [file_of(images[row]) or str(index) for row, index in enumerate(indices)]

    network = factory.with_inferer(_as_saved(network, folder, description), parts)
    metrics = own_metrics.checked(parts.get("metrics", {}), network.task)
    return replace(network, metrics=metrics), named


def file_of(image: Any) -> str:
    """The file that MONAI read it from, if any."""
    return str(getattr(image, "meta", {}).get("filename_or_obj", ""))


def network_to_export(
    folder: Path, description: Description, study_file: Path | None, data: Path
) -> Network:
    """Only the shape of its examples matters. With an inferer, they are the model's windows."""
    parts, study = _rebuilt(folder, description, study_file, data)
    name = next(name for name in ("test", "validation", "data") if name in parts)
    network = network_over(parts, name, dataset_of(parts, name), study, needs_target=False)
    network = _as_saved(network, folder, description)
    if "inferer" not in parts:
        return network
    return replace(network, batch=partial(_windows, factory.with_inferer(network, parts)))


class _Called(Exception):
    """Ends an inferer's work at its first call of the model, with that call's inputs."""


def _windows(network: Network, indices: Indices) -> Batch:
    def stop(_: object, inputs: tuple[Any, ...]) -> None:
        raise _Called(*inputs)

    try:
        with network.module.register_forward_pre_hook(stop):
            forward(network, batch := network.batch(indices))
    except _Called as called:
        return *(each[[0] * len(indices)] for each in called.args), None
    return batch


def _as_saved(network: Network, folder: Path, description: Description) -> Network:
    is_assumed = description.classes and "gives" not in description.model_fields_set
    if is_assumed and are_probabilities(first_pass(network)[0]):
        log.warning(
            "this model gives probabilities, which release 0.1 took for logits. To have its own, "
            f'add "gives": "probabilities" to {folder / "model.json"}'
        )
    if not (task := TASKS.get(description.task or ("classes" if description.classes else "loss"))):
        raise WardfedError(
            f"the model in {folder} has the task {description.task!r}: upgrade wardfed"
        )
    return replace(network, task=task(description.classes, description.gives))


def _rebuilt(
    folder: Path, description: Description, study_file: Path | None, data: Path
) -> tuple[Parts, Study]:
    """A model folder holds no code, so that one from elsewhere is safe to open."""
    if study_file is None:
        raise WardfedError(
            f"the network in {folder} is built by {description.model.factory}: name its study "
            "file with --study, as no code is ever taken from a model's folder"
        )
    study = read_study(study_file)
    if study.model.factory is None:
        raise WardfedError(f"{study_file} has no model.factory, so it did not make this model")
    try:
        with seeded(study.training.seed):
            parts = built(study, study_file, data, is_to_train=False)
    except Exception as error:  # the factory's own code, whose traceback is its author's to read
        error.add_note(_NOTHING_TO_TRAIN_ON)
        raise
    load_weights(parts["model"].eval(), folder / WEIGHTS)
    return parts, study


def _chosen(parts: Parts, is_by_row: bool) -> tuple[str, Any, str]:
    """`test`; or else the one data set that the other parts share out; or else the last of them.

    Gives the part, the examples, and what to call them.
    """
    if "test" in parts:
        return "test", dataset_of(parts, "test"), "`test`"
    sets = {name: dataset_of(parts, name) for name in ("data", "validation") if name in parts}
    name, last = [*sets.items()][-1]
    if all(isinstance(each, loading.Subset) for each in sets.values()):
        taken = sorted(int(index) for each in sets.values() for index in each.indices)
        if taken == [*range(len(last.dataset))]:
            return name, last.dataset, "the whole data set"
    if is_by_row and (len(sets) > 1 or isinstance(last, loading.Subset)):
        raise WardfedError(
            f"model.factory: `data` is only a part of the examples, so to predict {_ADVICE}"
        )
    return name, last, f"`{name}`"
