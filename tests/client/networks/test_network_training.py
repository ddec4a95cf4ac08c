"""The kinds `mlp` and `cnn`: what they learn, what they refuse, and what they report."""

import json
import subprocess
import sys

import numpy as np
import polars as pl
import pytest
import safetensors.torch
import torch
from sklearn.metrics import confusion_matrix, log_loss, r2_score, roc_auc_score

from harness import ROOT, shared, wardfed, write_federation
from network_studies import (
    CNN,
    MLP,
    NAMES,
    TWO,
    cohort_of,
    hospitals,
    pictures,
    problems_of,
    run,
    saved,
    waves,
    write_study,
)
from wardfed_client.contract import Census
from wardfed_client.networks.method import is_unsettled
from wardfed_client.prediction.evaluate import evaluate
from wardfed_client.prediction.predict import predict
from wardfed_client.results.confusion import confusion_table
from wardfed_client.settings.study import read_agreement
from wardfed_common.errors import StudyError, WardfedError
from wardfed_deploy.simulation.run import simulate
from wardfed_deploy.simulation.split import Deal, split


def test_real_processes_give_the_model_of_one_process_to_hospitals_and_analyst(tmp_path):
    data = {"classes": {"well": 0, "<script>": 1}, "holdout": 0.3}
    files = hospitals(tmp_path / "data", side=16)
    study = write_study(tmp_path, data, analyst="reader", rounds=3, local_steps=4)
    clusters, analysts = {"north": ["a", "b"], "server": ["c"]}, {"north": ["reader"]}
    federation = write_federation(tmp_path / "federation.toml", clusters, analysts=analysts)
    summary = simulate(federation, study, tmp_path / "data", tmp_path / "out", per_process=4)
    assert summary["rounds"] == 3 and summary["metrics"]["auc"] > 0.9
    results = [tmp_path / "out" / name / "trial" for name in (*NAMES, "reader")]
    for file in ("model/model.safetensors", "model/model.json", "report.html"):
        assert len({(result / file).read_bytes() for result in results}) == 1
    page = (results[0] / "report.html").read_text()
    assert "<script>" not in page and "&lt;script&gt;" in page
    alone = run(write_study(tmp_path / "alone", data, rounds=3, local_steps=4), files)
    theirs = safetensors.torch.load_file(results[0] / "model/model.safetensors")
    torch.testing.assert_close(alone.state, theirs, atol=1e-4, rtol=0)


@pytest.mark.parametrize("model", [CNN, MLP], ids=["cnn", "mlp"])
@pytest.mark.parametrize("make", [pictures, waves])
def test_hospitals_that_each_lack_a_class_learn_both(tmp_path, model, make):
    files = {}
    for seed, name in enumerate(NAMES):
        arrays = make(seed, 60)
        keep = arrays["labels"] == seed % 2
        files[name] = saved(tmp_path / f"{name}.npz", {k: v[keep] for k, v in arrays.items()})
    result = run(write_study(tmp_path, TWO, model, rounds=6), files)
    unseen = make(9)
    predicted = predict(result.model, saved(tmp_path / "unseen.npz", unseen))
    assert predicted["prediction"].to_list() == [str(label) for label in unseen["labels"]]
    if make is waves:  # a table with no header, with and without its labels
        for columns in ([unseen["labels"], unseen["signals"]], [unseen["signals"]]):
            np.savetxt(tmp_path / "unseen.csv", np.column_stack(columns), delimiter=",")
            assert predict(result.model, tmp_path / "unseen.csv").equals(predicted)
    assert "optimistic" in result.text and "diverged" not in result.text


def test_sealed_and_outside_figures_are_scikit_learns(tmp_path):
    files, held = {}, []
    for seed, name in enumerate(NAMES):
        training, validation = pictures(seed, classes=3), pictures(seed + 5, 200, classes=3)
        validation["labels"][:80] = np.random.default_rng(seed).integers(3, size=80)
        held.append(validation)
        arrays = {f"train_{key}": value for key, value in training.items()}
        arrays |= {f"val_{key}": value for key, value in validation.items()}
        files[name] = saved(tmp_path / f"{name}.npz", arrays)
    result = run(write_study(tmp_path, {"classes": [0, 1, 2]}, rounds=3), files)
    pooled = {key: np.concatenate([each[key] for each in held]) for key in held[0]}
    test = saved(tmp_path / "test.npz", pooled)
    p = predict(result.model, test).select("^probability_.*$").to_numpy()
    confusion = confusion_matrix(pooled["labels"], p.argmax(axis=1))
    outside, auc = (
        evaluate(result.model, test),
        roc_auc_score(pooled["labels"], p, multi_class="ovr"),
    )
    assert outside["confusion"] == confusion.tolist()
    assert outside["auc"] == pytest.approx(auc, abs=1e-4)
    assert result.summary["metrics"]["auc"] == pytest.approx(auc, abs=0.01)
    for figures in (outside, result.summary["metrics"]):
        assert figures["accuracy"] == pytest.approx(confusion.trace() / 600, abs=1e-4)
        assert figures["log_loss"] == pytest.approx(log_loss(pooled["labels"], p), abs=1e-5)
    assert f"1 {' '.join(map(str, confusion[1]))} 2" in result.text
    assert "On 600 held-out examples" in result.text and "Held out" in result.text


def test_an_mlp_regresses_on_columns_of_very_different_scales(tmp_path):
    def table(seed, count=150):
        draws = np.random.default_rng(seed)
        u, v, sex = *draws.uniform(-1, 1, (2, count)), draws.choice(["F", "M"], count)
        y = 5000 + 100 * (np.abs(u) + v * (sex == "M"))
        return pl.DataFrame({"y": y, "sex": sex, "u": 1e6 * u, "v": 3 + 1e-2 * v})

    files = {name: tmp_path / f"{name}.csv" for name in NAMES}
    for seed, file in enumerate(files.values()):
        table(seed).write_csv(file)
    data = {"label": "y", "numeric": ["u", "v"], "categorical": {"sex": ["F", "M"]}}
    result = run(write_study(tmp_path, data, MLP, rounds=12), files)
    unseen = table(9)
    unseen.write_csv(tmp_path / "unseen.csv")
    score = r2_score(unseen["y"], predict(result.model, tmp_path / "unseen.csv")["prediction"])
    assert score > 0.95
    assert evaluate(result.model, tmp_path / "unseen.csv")["r_squared"] == pytest.approx(
        score, 1e-4
    )
    (tmp_path / "gap.csv").write_text("u,v,sex\n0,3,F\n,3,M\n0,3,M\n")
    gaps = predict(result.model, tmp_path / "gap.csv")["prediction"].is_null()
    assert gaps.to_list() == [False, True, False]


def test_an_mlp_does_not_learn_a_small_noisy_table_by_heart(tmp_path):
    def table(seed, count):
        draws = np.random.default_rng(seed)
        x = draws.normal(size=(count, 10))
        frame = pl.DataFrame(x).with_columns(y=1 * (2 * x[:, 0] + draws.logistic(size=count) > 0))
        frame.write_csv(file := tmp_path / f"{seed}.csv")
        return file

    data = TWO | {"label": "y", "numeric": [f"column_{k}" for k in range(10)]}
    files = {name: table(seed, 150) for seed, name in enumerate(NAMES)}
    result = run(write_study(tmp_path, data, MLP), files)
    # The true probabilities give 0.46, and a coin 0.69.
    assert evaluate(result.model, table(9, 2000))["log_loss"] < 0.52


def test_a_hospital_may_miss_rounds_or_have_nothing_to_train_on(tmp_path):
    files = hospitals(tmp_path, names="abcd")
    nothing = {f"train_{key}": value[:0] for key, value in pictures(5).items()}
    files["e"] = saved(
        tmp_path / "e.npz", nothing | {f"val_{k}": v for k, v in pictures(5).items()}
    )
    study = write_study(tmp_path, TWO, rounds=6, local_steps=5)
    result = run(
        study,
        files,
        lambda _, name, request, waited: name == "b" and request.round in (2, 3) and waited < 200,
    )
    assert result.summary["hospitals"] == [*"abcde"]
    assert result.summary["metrics"]["accuracy"] == 1


def test_training_that_blows_up_ends_the_study_and_says_why(tmp_path):
    settings = {"step_size": 3.0, "penalty": 1.0, "local_steps": 2, "rounds": 12}
    result = run(write_study(tmp_path, TWO, **settings), hospitals(tmp_path))
    assert "diverged" in result.summary["cause"] and result.summary["rounds"] < 12
    assert not result.model.exists()


def test_training_that_ends_far_above_its_best_is_marked(tmp_path):
    study = write_study(tmp_path, TWO, rounds=1, step_size=2.0, local_steps=1)
    files = hospitals(tmp_path)
    result = run(study, files)
    assert result.summary["metrics"]["diverged"] == 1 and "do not use this model" in result.text
    assert json.loads((result.model / "model.json").read_text())["diverged"]
    for losses, verdict in [
        ([0.7, 0.1, 0.15], False),
        ([0.7, 0.1, 0.5], True),
        ([0.69, 0.71], False),
    ]:
        assert is_unsettled(np.column_stack([range(len(losses)), losses])) == verdict


def test_hospitals_must_start_from_the_same_file_of_weights(tmp_path):
    files, model = hospitals(tmp_path), CNN | {"weights": "start.safetensors"}
    first = run(write_study(tmp_path / "first", TWO, rounds=2), files)
    studies = [write_study(tmp_path / name, TWO, model) for name in NAMES]
    for study in studies:
        safetensors.torch.save_file(first.state, study.parent / "start.safetensors")
    module = problems_of(studies[0], files)["a"].method.local.network.module
    torch.testing.assert_close(
        dict(module.state_dict()), first.state, atol=0, rtol=0, check_stride=False
    )
    changed = first.state
    changed["0.bias"][0] += 1e-6
    safetensors.torch.save_file(changed, studies[2].parent / "start.safetensors")
    cohorts = [cohort_of(study, files[name]) for study, name in zip(studies, NAMES, strict=True)]
    total = sum(cohort.statistics() for cohort in cohorts)
    with pytest.raises(StudyError, match="do not start from the same weights"):
        cohorts[0].problem(Census(total, total, 120, NAMES))


def test_images_of_another_size_or_depth_are_refused_until_the_study_allows_them(tmp_path):
    files = hospitals(tmp_path, side=14) | {"c": saved(tmp_path / "c.npz", pictures(2, side=16))}
    with pytest.raises(StudyError, match=r"data\.size"):
        problems_of(write_study(tmp_path, TWO), files)
    assert problems_of(write_study(tmp_path, TWO | {"size": [12, 12]}), files)["c"].form.size == (
        12,
        12,
    )
    deep = pictures(2, side=14)
    saved(files["c"], deep | {"images": deep["images"].astype(np.uint16) * 257})
    assert "seems to be in another unit" in run(write_study(tmp_path, TWO), files).summary["cause"]
    network = problems_of(write_study(tmp_path, TWO | {"scaling": "each"}), files)[
        "c"
    ].method.local.network
    image = deep["images"][0]
    expected = (image - image.mean()) / image.std()
    np.testing.assert_allclose(network.batch(np.array([0]))[0][0, 0], expected, atol=1e-5)


def test_a_count_of_a_few_patients_cannot_be_worked_out_from_the_confusion_matrix():
    one, other = (np.array([[118.0 - few, few], [12, 304]]) for few in (1, 3))
    assert confusion_table("ab", one, 5) == confusion_table("ab", other, 5)
    assert confusion_table("ab", one, 5).rows == [["a", "120", "<5"], ["b", "10", "300"]]
    assert confusion_table("ab", np.array([[118.0, 0], [7, 9]]), 5).rows[1] == ["b", "7", "9"]


def test_a_class_of_a_few_patients_has_no_curve_in_the_report(tmp_path):
    files = hospitals(tmp_path)
    rare = pictures(7)
    rare["labels"][:2] = 2
    saved(files["c"], rare)
    study = write_study(tmp_path, {"classes": {"well": 0, "ill": 1, "rare": 2}}, rounds=2)
    plots = run(study, files).text.partition("Confusion matrix")[0]
    assert "has no curves" in plots and "rare" not in plots


def test_rounds_given_at_their_default_are_the_same_study(tmp_path):
    def prints(**training):
        study = write_study(tmp_path, TWO, **training)
        return read_agreement(study).fingerprints

    assert prints() == prints(rounds=40) != prints(rounds=200)


@pytest.mark.parametrize(
    ("data", "model", "message"),
    [
        (TWO | {"time": "days"}, CNN, "data.time does not go with"),
        (TWO | {"label": "y", "numeric": ["x"]}, CNN, 'go with kind = "mlp"'),
        (TWO | {"numeric": ["x"]}, MLP, "data.label: it is required"),
        (TWO | {"window": [5, 1]}, CNN, "data.window"),
        (TWO | {"label": "y", "numeric": ["x"], "size": [8]}, {"kind": "logistic"}, "data.size"),
        (TWO, CNN | {"weights": "start.pt"}, "model.weights"),
        (TWO | {"size": [5000, 5000]}, CNN, "over the limit"),
        (TWO | {"size": [2000, 2000]}, MLP, "the limit is 150,000,000"),
        (TWO | {"size": [32]}, CNN, r"\[height, width\]"),
    ],
)
def test_settings_that_cannot_work_are_named(tmp_path, data, model, message):
    with pytest.raises(WardfedError, match=message):
        cohort_of(write_study(tmp_path, data, model), saved(tmp_path / "a.npz", pictures(0)))


def test_without_pytorch_servers_and_tables_work_and_networks_say_what_to_install(tmp_path):
    script = """
import sys
sys.modules["torch"] = None
import wardfed_client.prediction.evaluate, wardfed_client.runtime.hospital
import wardfed_client.models.regression.analysis
import wardfed_deploy.simulation.split, wardfed_local_server.app, wardfed_server.app
from pathlib import Path
from wardfed_client.contract import Site
from wardfed_client.models.kinds import read_cohort
from wardfed_client.settings.study import read_study
from wardfed_common.errors import WardfedError
for study in map(Path, sys.argv[1:]):
    try:
        read_cohort(Site("a", read_study(study), study, study))
    except WardfedError as error:
        print(error)
"""
    studies = write_study(tmp_path, TWO), write_study(tmp_path / "own", factory="build = print")
    done = subprocess.run([sys.executable, "-c", script, *studies], capture_output=True, text=True)
    assert done.stdout.count("wardfed[torch]") == 2, done.stderr


@pytest.mark.long
def test_the_x_ray_example_beats_pooled_logistic_regression(tmp_path):
    data, study = (
        shared("data/chest-xray/pneumoniamnist.npz"),
        ROOT / "examples/chest-xray/study.toml",
    )
    split(data, tmp_path / "data", Deal(10, dirichlet=0.5), local_servers=2)
    federation = tmp_path / "data/federation.toml"
    simulate(federation, study, tmp_path / "data", tmp_path / "out", per_process=5)
    done = wardfed("evaluate", tmp_path / "out/hospital-01/pneumonia/model", data)
    figures = json.loads(done.stdout)
    assert (
        figures["evaluated_rows"] == 624 and figures["auc"] > 0.944 and figures["accuracy"] > 0.832
    )
