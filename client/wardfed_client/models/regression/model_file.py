"""The saved model: tensors in the columns' own units, and a description of how to use them."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save

from wardfed_client.algorithms.blocks import Blocks
from wardfed_client.algorithms.sweep import times
from wardfed_client.models.regression.design import Design
from wardfed_client.models.regression.families import family_of
from wardfed_client.models.regression.inference import in_original_units
from wardfed_client.models.regression.terms import terms_of
from wardfed_client.program import Outcome
from wardfed_client.results.model_file import DESCRIPTION, WEIGHTS, open_model, save_model
from wardfed_client.settings.kinds import TABLE_KINDS
from wardfed_client.settings.sections import Data, Model
from wardfed_client.settings.study import Study
from wardfed_common.config import parse_settings
from wardfed_common.crypto.fixed_point import Vector
from wardfed_common.errors import WardfedError

FORMAT = 1


@dataclass(frozen=True)
class SavedModel:
    data: Data
    model: Model
    weight: Vector
    """A row for each output, a column for each term."""
    bias: Vector
    hospital_bias: dict[str, Vector]
    converged: bool
    is_private: bool
    """Its study had [privacy], and so no test of convergence."""


def write_model(
    folder: Path, plan: Design, centre: Vector, sums: Blocks | None, outcome: Outcome
) -> None:
    original = in_original_units(plan, centre, plan.has_intercept)
    weight = original[:, plan.has_intercept :]
    tensors = {"weight": weight, "bias": original[:, 0]}
    if not plan.has_intercept:  # the average patient has the overall rate, or a hazard ratio of 1
        overall = plan.null_intercepts() + plan.scaling.label_mean
        tensors["bias"] = overall - times(weight, np.array(plan.scaling.mean))
    hospitals: list[str] = []
    if sums is not None and plan.model.hospital_intercepts:
        is_shared, intercepts = sums["intercepts"][:, 0, 0] > 0, sums["intercepts"][:, 1]
        if hospitals := [h for h, shared in zip(plan.hospitals, is_shared, strict=True) if shared]:
            tensors["hospital_bias"] = intercepts[is_shared]
            tensors["bias"] = times(intercepts.T, is_shared / len(hospitals))
    fields = {
        "format": FORMAT,
        "terms": [term.name for term in plan.terms],
        "hospital_intercepts": hospitals,
        "data": plan.data.model_dump(mode="json", exclude_defaults=True),
        "model": plan.model.model_dump(mode="json", exclude_defaults=True),
    }
    weights = save({name: np.ascontiguousarray(each) for name, each in tensors.items()})
    save_model(folder, plan.study, outcome, weights, fields)


def read_model(folder: Path) -> SavedModel:
    file = folder / DESCRIPTION
    with open_model(folder, FORMAT) as description:
        if description["kind"] not in TABLE_KINDS:
            raise WardfedError(
                f"a {description['kind']} model cannot predict from a table: load the tensor "
                f"'parameters' from {folder / WEIGHTS} in your own code"
            )
        sections = {"name": description["study"]} | {k: description[k] for k in ("data", "model")}
        study = parse_settings(sections, Study, str(file))
        data, model = parse_settings(sections["data"], Data, str(file)), study.model
        tensors = load_file(folder / WEIGHTS)
        outputs = family_of(data, model).outputs
        names, biases = description["hospital_intercepts"], tensors.get("hospital_bias", ())
        return SavedModel(
            data,
            model,
            tensors["weight"].reshape(outputs, len(terms_of(data, model))),
            tensors["bias"].reshape(outputs),
            dict(zip(names, biases, strict=True)),
            description["converged"],
            bool(description.get("provenance", {}).get("privacy")),
        )
