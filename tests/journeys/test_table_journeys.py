"""What a researcher does, from a first table to a prediction, through real processes."""

import json

import numpy as np
import pandas as pd
import polars as pl
import pytest

import harness
import wardfed
from pooled_fits import design, fitted, gaps, pool
from table_studies import FEATURES, OUTCOMES, patient_study, patients, write_tables
from wardfed_client.settings.study import read_study


def test_from_a_draft_to_predictions_with_a_different_file_at_each_hospital(tmp_path):
    frames = patients(11, sizes=(300, 5, 80, 60))
    frames["h02"] = frames["h02"].filter(ill="yes")
    columns = [pl.col("age") * 1e4, pl.col("dose") / 100, "sex", "stage", "ill"]
    frames = {name: frame.select(columns) for name, frame in frames.items()}
    (data := tmp_path / "data").mkdir()
    frames["h00"].write_excel(data / "h00.xlsx", position="B3")
    frames["h01"].write_parquet(data / "h01.parquet")
    frames["h02"].write_csv(data / "h02.tsv", separator="\t")
    german = frames["h03"].rename({"age": "Alter"}).with_columns(pl.col("sex").replace("F", "w"))
    german.write_csv(data / "h03.csv", separator=";", decimal_comma=True, include_bom=True)
    (data / "h03.columns.toml").write_text('names.age = "Alter"\nlevels.sex.F = "w"')
    draft = harness.wardfed("init", data / "h00.xlsx", "--label", "ill", check=True)
    (file := tmp_path / "study.toml").write_text(draft.stdout)
    federation = harness.write_federation(tmp_path / "federation.toml", {"server": [*frames]})
    out = tmp_path / "out"
    harness.wardfed("simulate", federation, file, "--data", data, "--out", out, check=True)

    study, rows, results = read_study(file), pool(frames), out / "h01" / "ill"
    assert max(gaps(pl.read_csv(results / "coefficients.csv"), rows, study)) < 1e-6
    assert json.loads((out / "server" / "ill" / "summary.json").read_text())["exchanges"] <= 12
    own = ["--columns", data / "h03.columns.toml"]
    printed = harness.wardfed("predict", results / "model", data / "h03.csv", *own, check=True)
    expected = fitted(rows, study).predict(design(rows, study))[rows["site"] == "h03"]
    np.testing.assert_allclose(pl.read_csv(printed.stdout.encode())["probability"], expected)


def test_from_python_with_an_analyst(tmp_path):
    frames = patients(sizes=[60] * 5)
    data = FEATURES | OUTCOMES["cox"] | {"time": "exact_months", "split_by": "sex"}
    model = {"kind": "cox", "standard_errors": "clustered"}
    study = {"name": "trial", "analyst": "office", "data": data, "model": model}
    files = write_tables(tmp_path, {"h00": frames["h00"]})
    hospitals = frames | files | {"h01": pd.DataFrame(frames["h01"].to_dict(as_series=False))}
    results = wardfed.simulate(study, hospitals, tmp_path / "out")
    assert results.converged
    assert max(gaps(results.coefficients, pool(frames), patient_study("cox", data, model))) < 1e-5
    own = results.reports["h00"].with_name("only-for-this-hospital.html")
    assert "Only for h00" in own.read_text()
    page = results.reports["office"].read_text()
    assert "Kaplan-Meier" in page
    assert "Only for" not in page
    loaded = wardfed.load_model(results.reports["office"].parent / "model")
    new = pd.concat([pd.DataFrame([{}]), hospitals["h01"]])
    assert loaded.predict(new)["prediction"].to_list() == [
        None,
        *results.model.predict(frames["h01"])["prediction"],
    ]


def test_from_python_a_private_study_runs_the_rounds_that_it_names(tmp_path):
    study = {
        "name": "trial",
        "data": FEATURES | OUTCOMES["logistic"],
        "model": {"kind": "logistic"},
        "training": {"rounds": 200, "batch_size": None},  # the default of a study without privacy
        "privacy": {"epsilon": 3, "delta": 1e-5, "bounds": {"age": [20, 100], "dose": [0, 12]}},
    }
    assert wardfed.simulate(study, patients(sizes=[60] * 3), tmp_path).exchanges == 202


def test_separation_ends_the_study_by_name_and_without_a_model(tmp_path):
    frames = {n: f.with_columns(dose=(pl.col("ill") == "yes") * 3) for n, f in patients().items()}
    study = {
        "name": "trial",
        "data": FEATURES | OUTCOMES["logistic"],
        "model": {"kind": "logistic"},
    }
    with pytest.raises(wardfed.WardfedError, match="separation: dose can predict"):
        wardfed.simulate(study, frames, tmp_path)
    assert not [*tmp_path.rglob("model.json")]


def test_a_bad_cell_is_named_at_its_hospital_alone(tmp_path):
    frames = patients()
    frames["h01"] = frames["h01"].with_columns(pl.col("stage").replace("II", "free text"))
    study = {"name": "trial", "data": FEATURES | OUTCOMES["linear"], "model": {"kind": "linear"}}
    first = frames["h01"]["stage"].index_of("free text")
    named = f"h01: the data frame, position {first}, column 'stage': 'free text'"
    with pytest.raises(wardfed.WardfedError, match=named):
        wardfed.simulate(study, frames, tmp_path)
    told = [
        file for file in tmp_path.rglob("*") if file.is_file() and b"free text" in file.read_bytes()
    ]
    assert told == [tmp_path / "h01" / "node.log"]
