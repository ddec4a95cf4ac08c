"""Applies a saved model to new data."""

import json
from collections.abc import Iterator, Sequence
from math import inf
from numbers import Real
from pathlib import Path

import numpy as np
import polars as pl

from wardfed_client.data.tables.rows import Columns, read_features
from wardfed_client.models.regression.families.flexible import Flexible
from wardfed_client.models.regression.model_file import SavedModel, read_model
from wardfed_client.networks import MAPS, needing_torch
from wardfed_common.crypto.fixed_point import Vector
from wardfed_common.errors import WardfedError
from wardfed_common.logs import log
from wardfed_common.names import listed

_NO_TIMES = 'only a model of kind = "flexible_survival" gives a risk by a time: leave out --time'


def predict(
    model_dir: Path,
    data: Path,
    columns: Path | None = None,
    hospital: str | None = None,
    study: Path | None = None,
    times: Sequence[float] = (),
    out: Path | None = None,
) -> pl.DataFrame:
    """A row for each row of `data`, empty where a value is missing.

    `prediction` is a class, a value, an expected count, or a hazard ratio against the average
    patient. `hospital` picks that hospital's own intercept, in a model that has them. `study`
    names the factory of a custom network. Each of the `times` adds a column of the risk by then.
    A `unet` writes masks into `out`, and the rows list them.
    """
    return pl.concat(predictions(model_dir, data, columns, hospital, study, times, out))


def predictions(
    model_dir: Path,
    data: Path,
    columns: Path | None,
    hospital: str | None,
    study: Path | None,
    times: Sequence[float],
    out: Path | None,
) -> Iterator[pl.DataFrame]:
    """The rows of `predict` in parts, so that a network's need not all be in memory."""
    fields = _fields(model_dir)
    if times and is_network(model_dir):
        raise WardfedError(_NO_TIMES)
    has_own_masks = fields.get("task") in MAPS
    if out is None and (has_own_masks or gives_masks(model_dir)):
        raise WardfedError("this model gives masks: name a folder for them with --out")
    with needing_torch():
        if out and has_own_masks:
            from wardfed_client.prediction.own_masks import predict_own_masks

            yield from predict_own_masks(model_dir, data, study, out)
        elif out and gives_masks(model_dir):
            from wardfed_client.prediction.masks import predict_masks

            yield predict_masks(model_dir, data, columns, out)
        elif out and fields:
            raise WardfedError(
                "--out is for masks, and this model prints CSV: use `> FILE` instead"
            )
        elif is_network(model_dir):
            from wardfed_client.prediction.network import predict_network

            yield from predict_network(model_dir, data, columns, study)
        else:
            yield _predict_table(model_dir, data, columns, hospital, times)


def _predict_table(
    model_dir: Path, data: Path, columns: Path | None, hospital: str | None, times: Sequence[float]
) -> pl.DataFrame:
    saved = read_model(model_dir)
    if not (saved.converged or saved.is_private):
        log.warning("the study that made this model did not converge")
    values = read_features(data, saved.spec.data, columns, saved.spec.inputs)
    incomplete = np.logical_or.reduce([np.isnan(column) for column in values.values()])
    if incomplete.any():
        log.warning("%s of %s rows lack a value: no prediction", incomplete.sum(), len(incomplete))
    values = {name: np.where(incomplete, 0.0, column) for name, column in values.items()}
    eta = linear_predictors(saved, values, hospital)
    with np.errstate(over="ignore"):
        frame = saved.family.predictions(eta).with_columns(_risks(saved, eta, times))
    return frame.select(pl.when(pl.Series(~incomplete)).then(pl.all()).name.keep())


def _risks(saved: SavedModel, eta: Vector, times: Sequence[float]) -> list[pl.Series]:
    if not times:
        return []
    if not isinstance(family := saved.family, Flexible):
        raise WardfedError(_NO_TIMES)
    if family.fault:
        raise WardfedError(f"this model gives no risks: {family.fault}")
    if saved.lacks_intercept:
        raise WardfedError("this model gives no risks: no hospital could share its intercept")
    column, (low, high) = family.spec.formula.time, family.spec.baseline.span
    for time in times:
        if not isinstance(time, Real) or not 0 < time < inf:
            raise WardfedError(f"a time must be a number above 0 in the unit of {column}: {time!r}")
        if not low <= time <= high:
            log.warning(
                "nine events in ten had %s between %g and %g, so the risk by %g rests on few or "
                "none: check its unit",
                *(column, low, high, time),
            )
    return [pl.Series(f"risk_{t:.15g}", family.risk(eta, t)) for t in dict.fromkeys(times)]


def is_network(model_dir: Path) -> bool:
    return "form" in _fields(model_dir)


def gives_masks(model_dir: Path) -> bool:
    return _fields(model_dir).get("kind") == "unet"


def _fields(model_dir: Path) -> dict[str, object]:
    try:
        return dict(json.loads((model_dir / "model.json").read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}  # `read_model` names the fault


def linear_predictors(saved: SavedModel, values: Columns, hospital: str | None) -> Vector:
    eta = np.tile(_bias(saved, hospital)[:, None], len(next(iter(values.values()))))
    for term, weight in zip(saved.spec.terms, saved.weight.T, strict=True):
        eta += weight[:, None] * term.values(values)
    with np.errstate(divide="ignore"):  # no exposure gives no events
        offset = saved.spec.offset(values)
    return eta if offset is None else eta + offset


def _bias(saved: SavedModel, hospital: str | None) -> Vector:
    if hospital is None:
        if saved.spec.formula.hospital_intercepts:
            log.warning("no hospital is named, so the mean of the hospitals' intercepts is used")
        return saved.bias
    if saved.spec.formula.random_intercepts:
        raise WardfedError(
            "a model with (1 | hospital) holds no hospital's own intercept, and predicts for a "
            "typical one: leave out --hospital, or fit + hospital"
        )
    if hospital not in saved.hospital_bias:
        others = f", only for {listed(saved.hospital_bias)}" if saved.hospital_bias else ""
        raise WardfedError(f"the model has no intercept for {hospital!r}{others}")
    return saved.hospital_bias[hospital]
