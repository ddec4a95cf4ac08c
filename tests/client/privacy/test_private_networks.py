"""DP-SGD: what one patient can change, and whole studies through the real hospitals."""

import json
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
import torch
from sklearn.metrics import roc_auc_score

from in_memory import InMemory
from private_studies import BUDGET, PRIVATE, private_cohort, study_table, world_of, written
from table_studies import patients
from wardfed_client.algorithms.averaging import Averaging
from wardfed_client.contract import Census
from wardfed_client.models.private.report import write_report
from wardfed_client.models.private.scoring import score_of, score_sums
from wardfed_client.prediction.evaluate import evaluate
from wardfed_client.privacy import spending
from wardfed_client.privacy.budget import Release
from wardfed_client.privacy.noise import Noise
from wardfed_client.program import Outcome, Progress
from wardfed_client.settings.study import read_study
from wardfed_common.crypto.fixed_point import Values
from wardfed_common.wire_pb2 import TRAIN

QUICK = {"rounds": 6, "local_steps": 2}


def pictures(path, seed, count, **more):
    """Noise, with a bright band whose place gives the class."""
    draws = np.random.default_rng(seed)
    labels, images = draws.integers(0, 2, count), draws.integers(0, 120, (count, 8, 8), np.uint8)
    images[labels == 0, :3] += 130
    images[labels == 1, 5:] += 130
    np.savez(path, images=images, labels=labels, **more)
    return path


def cnn_study(folder, privacy=BUDGET, **data):
    table = {"name": "study", "data": {"classes": [0, 1], **data}, "model": {"kind": "cnn"}}
    return written(folder / "study.toml", table | {"training": QUICK, "privacy": privacy})


def problem_of(cohort):
    total = cohort.statistics()
    return cohort.problem(Census(total, total, 0, ("a",)))


def test_each_examples_gradient_is_autograds_cut_to_length_one(tmp_path):
    cohort = private_cohort(cnn_study(tmp_path), pictures(tmp_path / "a.npz", 0, 9), tmp_path)
    method = problem_of(cohort).method
    x, network = method.point(None).astype(float), method.network
    found, expected, lengths = method.clipped_sum(x, np.arange(9)), 0, []
    for index in range(9):
        inputs, target = network.batch(np.array([index]))
        parts = torch.autograd.grad(
            network.loss(network.module(inputs), target), [*network.module.parameters()]
        )
        gradient = torch.cat([part.reshape(-1) for part in parts]).numpy()
        lengths.append(np.linalg.norm(gradient))
        expected = expected + gradient / max(1, lengths[-1])
    assert max(lengths) > 1
    np.testing.assert_allclose(found, expected, atol=1e-5)
    assert not method.clipped_sum(x, np.arange(0)).any()


def test_a_patient_with_many_images_moves_each_sum_by_at_most_one(tmp_path, monkeypatch):
    """Everyone is in every batch here, so that neighbours have the same batches."""
    sums = []
    monkeypatch.setattr(Noise, "added", lambda _, *given: sums.append(given) or 0 * given[-1])
    study = cnn_study(tmp_path, BUDGET | {"sampling_rate": 1.0}, patient="who")
    who = np.array([f"p{n:02}" for n in range(20)] + ["x"] * 30)
    with np.load(pictures(tmp_path / "with.npz", 0, 50, who=who)) as arrays:
        np.savez(tmp_path / "without.npz", **{name: each[:20] for name, each in arrays.items()})
    for name in ("without", "with"):
        problem = problem_of(private_cohort(study, tmp_path / f"{name}.npz", tmp_path / name))
        for round_ in range(1, QUICK["rounds"] + 1):
            problem.method.step({}, None, round_)
        problem.cohort.noise.added("checks", 1, problem.agreement(Progress()))
        problem.noisy_scores(Progress())
    schedule = problem.cohort.noise.schedule
    paid = [(name, n) for name, each in schedule.items() for n in range(each.times)]
    paid.remove(("checks", 0))  # of the columns with bounds, which pictures do not have
    without, with_ = sums[: len(paid)], sums[len(paid) :]
    assert sorted(each[:2] for each in with_) == sorted(paid)
    for (*_, before), (*_, after) in zip(without, with_, strict=True):
        assert 0.1 < np.linalg.norm(after - before) <= 1 + 1e-4


def test_a_hospital_adds_all_of_the_noise_from_its_own_secret(tmp_path):
    study, file = cnn_study(tmp_path), pictures(tmp_path / "a.npz", 0, 30)
    method = problem_of(private_cohort(study, file, tmp_path / "one")).method
    again = problem_of(private_cohort(study, file, tmp_path / "one")).method
    other = problem_of(private_cohort(study, file, tmp_path / "other")).method
    start, after = method.point(None), method.step({}, None, 1)["candidate"]
    np.testing.assert_array_equal(again.step({}, None, 1)["candidate"], after)
    assert np.std(other.step({}, None, 1)["candidate"] - after) > np.std(after - start)
    release = method.noise.schedule["gradients"]
    two_steps = 0.5 * np.sqrt(2) * release.multiplier / (release.rate * method.noisy_count)
    assert np.std(after - start) == pytest.approx(two_steps, rel=0.1)
    quiet = replace(method.noise, schedule={"gradients": Release(1e-9, 12, release.rate)})
    assert (
        np.std(replace(method, noise=quiet).step({}, None, 1)["candidate"] - start) < two_steps / 4
    )


def test_a_cnn_learns_through_an_outage(tmp_path, monkeypatch):
    files = {n: pictures(tmp_path / f"{n}.npz", seed, 800) for seed, n in enumerate("abcd")}
    # With fewer held out, the noise sometimes leaves no AUC to report.
    world = InMemory(tmp_path, cnn_study(tmp_path, holdout=0.5), files, monkeypatch)
    world.is_away = lambda name, request, waited: (
        name == "d" and (request.step, request.round) == (TRAIN, 3) and waited < 1000
    )
    summary = world.run_to_the_end()
    model = tmp_path / "d/study/model"
    assert evaluate(model, pictures(tmp_path / "test.npz", 9, 200))["auc"] > 0.9
    assert set(summary["metrics"]) == {"auc", "auc_noise"}
    description = json.loads((model / "model.json").read_text())
    assert description["provenance"]["privacy"]["mechanism"] == "DP-SGD"
    assert (description["data"]["scaling"], description["scaling"]["mean"]) == ("each", [])
    assert spending.spent(tmp_path / "d") == spending.Cost(3, 1e-5)


def test_an_mlp_on_a_table_is_scaled_by_public_bounds(tmp_path, monkeypatch):
    privacy = PRIVATE | {"bounds": PRIVATE["bounds"] | {"pressure": [80, 180]}}
    table = study_table("linear", {}, {"kind": "mlp", "layers": [16]}, privacy=privacy)
    frames = patients(sizes=(1500, 900, 600))
    world = world_of(tmp_path, frames, table | {"training": {"rounds": 8}}, monkeypatch)
    summary, model = world.run_to_the_end(), tmp_path / "h00/study/model"
    scaling = json.loads((model / "model.json").read_text())["scaling"]
    assert (scaling["mean"], scaling["label_mean"]) == ([60, 6], 130)
    found = evaluate(model, world.data["h00"])
    assert found["rmse"] < 0.95 * pl.concat(frames.values())["pressure"].std()
    assert abs(summary["metrics"]["mae"] - found["mae"]) < 1 + 6 * summary["metrics"]["mae_noise"]


def risks(odds):
    draws = np.random.default_rng(0)
    eta = draws.normal(odds, 1.2, 40_000)
    return eta, (draws.random(len(eta)) < 1 / (1 + np.exp(-eta))).astype(float)


@pytest.mark.parametrize("odds", [-6, -4.5, 0, 4.5])
def test_a_networks_auc_holds_however_rare_a_class_is(odds):
    eta, y = risks(odds)
    score = score_of(score_sums(eta[None], y, 2), 1.0, 2, 1.0)
    assert score.value == pytest.approx(roc_auc_score(y, eta), abs=0.015)


@pytest.mark.parametrize(("sharpness", "is_coarse"), [(1.0, False), (0.05, True)])
def test_the_report_warns_where_risks_lie_too_close_for_its_bins(tmp_path, sharpness, is_coarse):
    eta, y = risks(0)
    score = score_of(score_sums(0.3 + sharpness * eta[None], y, 2), 1.0, 2, 1.0)
    lost = roc_auc_score(y, eta) - score.value
    assert 0 < lost < score.ties / 2
    outcome = Outcome(False, "", 6, ("a",), evaluation=np.zeros(48))
    write_report(tmp_path, read_study(cnn_study(tmp_path)), outcome, score, [])
    assert ("far too low" in (tmp_path / "report.html").read_text()) == (lost > 0.05) == is_coarse


def test_a_small_hospitals_large_values_overflow_a_scale_only_once():
    """Its noise makes its tensors far larger than the mean, which the scales follow."""
    averaging, shares = Averaging([500, 500]), (0.99, 0.01)
    candidates = np.full(1000, 0.1, np.float32), np.full(1000, 4.0, np.float32)
    progress = Progress(notes={"scales": np.array([0, 5])})
    repeats = []
    for _ in range(2):
        parts = [
            averaging.seal(z, share, np.zeros(0), progress.notes)
            for z, share in zip(candidates, shares, strict=True)
        ]
        total = Values(sum(p.wide for p in parts), sum(p.narrow for p in parts))
        progress = averaging.open(total, progress.notes, True).progress
        repeats.append(progress.repeat)
    assert repeats == [True, False]
    np.testing.assert_allclose(progress.centre, 0.139, rtol=1e-5)
