"""Scores a saved model on a labelled data set that it has not seen."""

from pathlib import Path
from typing import Any

import numpy as np

from wardfed_client.algorithms import tasks
from wardfed_client.data.tables.rows import read_rows
from wardfed_client.models.regression.families.glm import Sample
from wardfed_client.models.regression.model_file import read_model
from wardfed_client.networks import needing_torch
from wardfed_client.prediction.predict import is_network, linear_predictors

BINS = 50_000  # of predicted risk: fine enough that the AUC is right to four places or more
_SPREAD = 2.0

Scored = tuple[dict[str, float], tuple[str, ...], list[list[int]]]


def evaluate(
    model_dir: Path,
    data: Path,
    columns: Path | None = None,
    hospital: str | None = None,
    study: Path | None = None,
) -> dict[str, Any]:
    """The figures by name; for a classifier also `classes` and `confusion`, by true class.

    Nothing leaves this machine, so small counts are not hidden.
    """
    if is_network(model_dir):
        with needing_torch():
            from wardfed_client.networks.inference import evaluate_network

            figures, classes, confusion = evaluate_network(model_dir, data, columns, study, BINS)
    else:
        figures, classes, confusion = _evaluate_table(model_dir, data, columns, hospital)
    counts = {"classes": classes, "confusion": confusion} if classes else {}
    return figures | {"evaluated_rows": round(figures["evaluated_rows"])} | counts


def _evaluate_table(
    model_dir: Path, path: Path, columns: Path | None, hospital: str | None
) -> Scored:
    saved = read_model(model_dir)
    data, kind = saved.data, saved.model.kind
    values = read_rows(path, data, kind, columns).columns
    eta, y = linear_predictors(saved, values, hospital), values[data.label]
    time = values.get(data.time or data.exposure or "", np.ones(len(y)))
    if kind == "logistic":
        classes = (*data.levels[data.label],)
        edges = tasks.bin_edges(BINS, np.zeros(1 if len(classes) == 2 else len(classes)), _SPREAD)
        sums = tasks.classification_sums(eta, y, edges)
        return tasks.figures(sums, kind), classes, sums["confusion"].astype(int).tolist()
    if kind == "cox":
        sums = tasks.concordance_sums(eta[0], Sample(eta.T, y, time))
    else:
        expected = tasks.expected_counts(eta[0], time) if kind == "poisson" else eta[0]
        sums = tasks.regression_sums(expected, y)
    return tasks.figures(sums, kind), (), []
