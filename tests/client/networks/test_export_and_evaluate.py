"""ONNX Runtime against `predict`, and `evaluate` on tables against other libraries."""

import json

import numpy as np
import onnxruntime
import polars as pl
import pytest
from lifelines.utils import concordance_index
from PIL import Image
from sklearn import metrics

from factories import BATCH_NORM
from network_studies import (
    CNN,
    MLP,
    NAMES,
    TWO,
    hospitals,
    pictures,
    run,
    saved,
    waves,
    write_study,
)
from wardfed_client.prediction.predict import predict
from wardfed_deploy import cli


def command(capsys, *arguments):
    capsys.readouterr()
    assert cli.run([*map(str, arguments)]) == 0
    return capsys.readouterr().out


def exported(capsys, result, *options):
    file = result.study.parent / "model.onnx"
    command(capsys, "export", result.model, "--out", file, *options)
    assert b"wardfed_client" not in file.read_bytes()
    session = onnxruntime.InferenceSession(file)
    return lambda x: session.run(None, {session.get_inputs()[0].name: x.astype(np.float32)})[0]


def coloured(seed):
    given = pictures(seed, side=16)
    return given | {"images": np.stack([given["images"] // k for k in (1, 2, 3)], axis=-1)}


def leads(seed):
    given = waves(seed)
    return given | {"signals": np.stack([given["signals"], 5 + 3 * given["signals"] ** 2], axis=1)}


@pytest.mark.parametrize(
    ("make", "data"),
    [(coloured, {"window": [10, 200]}), (leads, {"size": [24], "scaling": "each"})],
    ids=["images", "signals"],
)
def test_onnx_runtime_matches_predict_on_raw_examples(tmp_path, capsys, make, data):
    study = write_study(tmp_path, TWO | data, CNN, rounds=1, local_steps=2, step_size=0.005)
    result = run(study, hospitals(tmp_path, make))
    onnx, (key, values) = exported(capsys, result), next(iter(make(9).items()))
    for x in (values, values[:1], values.repeat(3, axis=2), values[:, :, :12]):
        expected = predict(result.model, saved(tmp_path / "new.npz", {key: x}))["probability"]
        np.testing.assert_allclose(onnx(x)[:, 1], expected, atol=1e-5, rtol=0)
        assert expected.min() > 1e-4 and expected.max() < 1 - 1e-4
    if key == "images":
        (tmp_path / "new").mkdir()
        Image.fromarray(values[0]).save(tmp_path / "new/=1+1.png")
        header, row = command(capsys, "predict", result.model, tmp_path / "new").split()
        assert header == "prediction,probability,file" and row.endswith(",'=1+1.png")
        assert float(row.split(",")[1]) == pytest.approx(onnx(values[:1])[0, 1], abs=1e-5)


def test_onnx_runtime_matches_predict_for_a_factorys_network(tmp_path, capsys):
    files = hospitals(tmp_path)
    result = run(write_study(tmp_path, factory=BATCH_NORM, rounds=1, local_steps=2), files)
    onnx = exported(capsys, result, "--study", result.study, "--data", files["a"])
    expected = predict(result.model, files["a"], study=result.study)["probability"]
    found = onnx(pictures(0)["images"][:, None] / 255)[:, 1]
    np.testing.assert_allclose(found, expected, atol=1e-5, rtol=0)


def tables(folder):
    files = {name: folder / f"{name}.csv" for name in (*NAMES, "test")}
    for seed, file in enumerate(files.values()):
        draws = np.random.default_rng(seed)
        x, arm = draws.normal(size=200), draws.integers(3, size=200)
        columns = {
            "x": x,
            "arm": np.array([*"PQR"])[arm],
            "value": x + arm + draws.normal(size=200),
            "event": (x + draws.logistic(size=200) > 0).astype(int),
            "count": draws.poisson(np.exp(x / 2)),
            "days": draws.exponential(np.exp(-x)),
        }
        pl.DataFrame(columns).write_csv(file)
    return files, files.pop("test")


FEATURES = {"numeric": ["x"], "categorical": {"arm": [*"PQR"]}}


def test_onnx_runtime_matches_predict_for_a_table(tmp_path, capsys):
    files, test = tables(tmp_path)
    result = run(write_study(tmp_path, FEATURES | {"label": "value"}, MLP, rounds=1), files)
    rows = pl.read_csv(test).select("x", pl.col("arm").cast(pl.Enum([*"PQR"])).to_physical())
    found = exported(capsys, result)(rows.to_numpy())[:, 0]
    np.testing.assert_allclose(found, predict(result.model, test)["prediction"], atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("kind", "data", "figure", "expected"),
    [
        (
            "linear",
            {"label": "value"},
            "r_squared",
            lambda t: metrics.r2_score(t["value"], t["prediction"]),
        ),
        (
            "logistic",
            TWO | {"label": "event"},
            "auc",
            lambda t: metrics.roc_auc_score(t["event"], t["probability"]),
        ),
        (
            "poisson",
            {"label": "count", "exposure": "days"},
            "mae",
            lambda t: metrics.mean_absolute_error(t["count"], t["prediction"]),
        ),
        (
            "cox",
            TWO | {"label": "event", "time": "days"},
            "concordance",
            lambda t: concordance_index(t["days"], -t["prediction"], t["event"]),
        ),
    ],
)
def test_evaluate_scores_a_regression_on_an_outside_table(
    tmp_path, capsys, kind, data, figure, expected
):
    files, test = tables(tmp_path)
    result = run(write_study(tmp_path, FEATURES | data, {"kind": kind}), files)
    found = json.loads(command(capsys, "evaluate", result.model, test))
    scored = pl.read_csv(test).hstack(predict(result.model, test))
    assert found[figure] == pytest.approx(expected(scored), abs=1e-4)
    assert found["evaluated_rows"] == 200
    assert cli.run(["export", str(result.model)]) == 1
