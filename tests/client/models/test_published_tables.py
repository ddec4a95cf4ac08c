"""Real hospitals' tables, encrypted, against the pooled fit.

With `-s`, each test prints the figures that docs/tables.md gives.
"""

import sys
import tomllib
from subprocess import run

import numpy as np
import pandas as pd
import polars as pl
import pytest
import tomli_w
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split

import wardfed
from harness import shared, write_federation
from in_memory import InMemory
from pooled_fits import design, gaps
from published import HEART, STROKE, complete, heart_files, heart_rows
from wardfed_client.settings.study import read_study
from wardfed_deploy.simulation.run import simulate

OWN, CLUSTERED = {"hospital_intercepts": True}, {"standard_errors": "clustered"}
NUMBER = {"classes": None, "split_by": None, "missing_codes": {}}

# The heart files have no follow-up. The heart rate that a patient reached stands in for a time.
HEART_NUMBERS = {
    "numeric": ["age", "trestbps", "oldpeak"],
    "missing_codes": {"*": "?", "trestbps": 0},
}
HEART_DATA = {
    "logistic": {},
    "linear": NUMBER | HEART_NUMBERS | {"label": "thalach"},
    "poisson": NUMBER | HEART_NUMBERS,
    "cox": HEART_NUMBERS | {"time": "thalach"},
}
STROKE_DATA = {
    "logistic": {},
    "linear": NUMBER | {"label": "RSBP", "numeric": ["AGE", "RDELAY"]},
    "poisson": NUMBER | {"label": "DIED", "exposure": "TD", "keep": [{"column": "TD", "above": 0}]},
    "cox": {"label": "DIED", "classes": [0, 1], "time": "TD", "missing_codes": {}},
}
VARIANTS = [
    *(pytest.param(kind, {}, id=kind) for kind in HEART_DATA),
    *(
        pytest.param(kind, model, id=f"{kind}-{name}")
        for kind in ("logistic", "linear", "poisson")
        for name, model in (("intercepts", OWN), ("clustered", CLUSTERED))
    ),
]


def varied(example, folder, data, model):
    study = tomllib.loads((example / "study.toml").read_text())
    study["data"] = {k: v for k, v in (study["data"] | data).items() if v is not None}
    study["model"] |= model
    (folder / "study.toml").write_text(tomli_w.dumps(study))
    return folder / "study.toml"


def assert_pooled(title, out, summary, rows, study):
    results = [out / hospital / study.name for hospital in summary["hospitals"]]
    table = pl.read_csv(results[0] / "coefficients.csv")
    estimates, errors = gaps(table, complete(rows, study.data), study)
    print(f"\n{title}: {summary['exchanges']} exchanges, {estimates:.0e} and {errors:.0e} apart")
    assert summary["converged"]
    assert max(estimates, errors) < 1e-4
    assert summary["exchanges"] <= 12
    assert len({(folder / "model" / "model.safetensors").read_bytes() for folder in results}) == 1


@pytest.mark.parametrize(("kind", "model"), VARIANTS)
def test_heart_disease(tmp_path, monkeypatch, request, kind, model):
    file = varied(HEART, tmp_path, HEART_DATA[kind], {"kind": kind, **model})
    summary = InMemory(tmp_path, file, heart_files(), monkeypatch).run_to_the_end()
    assert_pooled(request.node.name, tmp_path, summary, heart_rows(), read_study(file))


@pytest.mark.long
def test_heart_disease_with_fedpd_and_with_fedavg(tmp_path, monkeypatch):
    fedavg = '[training]\nalgorithm = "fedavg"\nrounds = 150\nstep_size = 0.5\nlocal_steps = 5'
    apart = {}
    for name, training in (("fedpd", ""), ("fedavg", fedavg)):
        (file := tmp_path / f"{name}.toml").write_text(
            (HEART / "study.toml").read_text() + training
        )
        summary = InMemory(tmp_path / name, file, heart_files(), monkeypatch).run_to_the_end()
        table = pl.read_csv(tmp_path / name / "va/heart-disease/coefficients.csv")
        study = read_study(file)
        apart[name], _ = gaps(table, complete(heart_rows(), study.data), study)
        print(f"{name}: {summary['rounds']} rounds, {apart[name]:.2g} from the pooled fit")
    assert apart["fedpd"] < 1e-4 < 0.02 < apart["fedavg"]


@pytest.mark.long
@pytest.mark.parametrize(("kind", "model"), VARIANTS)
def test_stroke_trial_by_country(tmp_path, request, kind, model):
    published, sites, out = (
        shared("data/stroke-trial/ist.csv"),
        tmp_path / "sites",
        tmp_path / "out",
    )
    run([sys.executable, STROKE / "split.py", published, sites], check=True)
    file = varied(STROKE, tmp_path, STROKE_DATA[kind], {"kind": kind, **model})
    summary = simulate(sites / "federation.toml", file, sites, out, per_process=18)
    rows = pd.read_csv(published).rename(columns={"COUNTRY": "site"})
    assert_pooled(request.node.name, out, summary, rows, read_study(file))


@pytest.mark.long
def test_stroke_trial_by_hospital(tmp_path):
    study, rows = (
        read_study(STROKE / "study.toml"),
        pd.read_csv(shared("data/stroke-trial/ist.csv")),
    )
    rows["site"] = "h" + rows["HOSPNUM"].astype(str)
    names = sorted(set(complete(rows, study.data)["site"]))
    (sites := tmp_path / "sites").mkdir()
    for name in names:
        rows[rows["site"] == name].to_csv(sites / f"{name}.csv", index=False)
    federation = write_federation(tmp_path / "f.toml", {f"l{i}": names[i::4] for i in range(4)})
    summary = simulate(federation, STROKE / "study.toml", sites, tmp_path / "out", per_process=116)
    assert_pooled(f"{len(names)} hospitals", tmp_path / "out", summary, rows, study)


def test_flambys_split_gives_the_pooled_models_accuracy(tmp_path):
    as_published = {  # which takes every 0 for a measurement
        "numeric": ["age", "trestbps", "chol", "thalach", "oldpeak"],
        "missing_codes": {"*": "?"},
        "measured": {"chol": 0, "trestbps": 0},
        "differs": ["chol"],
    }
    file = varied(HEART, tmp_path, as_published, {})
    study, rows = read_study(file), heart_rows()
    training, tests = {}, []
    for name, part in rows.dropna(subset=list(study.data.used)).groupby("site"):
        strata = None if name == "switzerland" else part["num"] > 0
        training[name], test = train_test_split(
            part, train_size=0.66, test_size=1.0 - 0.66, random_state=43, stratify=strata
        )
        tests.append(test)
    test = pd.concat(tests)
    results = wardfed.simulate(file, training, tmp_path / "out")
    predicted = results.model.predict(test)["prediction"].to_numpy()
    seen, unseen = complete(pd.concat(training.values()), study.data), complete(test, study.data)
    pooled = LogisticRegression(C=np.inf, solver="newton-cholesky", fit_intercept=False, tol=1e-10)
    pooled.fit(design(seen, study), seen["num"])
    print(f"\nFLamby's split: accuracy {np.mean(predicted == unseen['num']):.3f}")
    assert (len(seen), len(unseen)) == (486, 254)
    np.testing.assert_array_equal(predicted, pooled.predict(design(unseen, study)))
