"""FedPD against decent-bench 0.3.0's trajectories, and against numbers worked out by hand."""

import doctest
import json
from types import SimpleNamespace

import numpy as np
import pytest

from harness import parameters, shared, write_data, write_federation, write_study
from sums import summed
from wardfed_client.algorithms import fedpd
from wardfed_client.algorithms.gradient_method import GradientMethod
from wardfed_client.contract import Census
from wardfed_client.program import Progress
from wardfed_common.crypto.fixed_point import Values
from wardfed_common.study import Training
from wardfed_deploy.simulation.run import simulate

RUNS = ["one-step", "five-steps", "uneven-steps", "skipping", "always-skip"]


@pytest.fixture(params=RUNS)
def reference(request):
    runs = json.loads(shared("reference/fedpd-trajectories.json").read_text())
    return next(run for run in runs if run["name"] == request.param)


def settings_of(run):
    steps = {f"h{at}": each for at, each in enumerate(run["num_local_steps"])}
    chosen = {key: run[key] for key in ("step_size", "penalty", "skip_probability", "seed")}
    return chosen | {"local_steps": steps, "rounds": len(run["rounds"]), "weighting": "uniform"}


def objective(a, b, x0, rows=1):
    a, b = np.array(a, float), np.array(b, float)
    return SimpleNamespace(
        rows=rows,
        initial=lambda: np.array(x0, float),
        loss=lambda x: x @ (a @ x if a.ndim == 2 else a * x) / 2 + b @ x,
        gradient=lambda x, batch=None: (a @ x if a.ndim == 2 else a * x) + b,
    )


def plain_sum(parts):
    return Values(sum(p.wide for p in parts), sum(p.narrow for p in parts))


def rounds(objectives, training, add):
    """Yields the progress and every hospital's state after each round."""
    names = [f"h{at}" for at in range(len(objectives))]
    census = Census(np.zeros(0), np.zeros(0), sum(each.rows for each in objectives), tuple(names))
    methods = [
        GradientMethod(o, training, n, census) for o, n in zip(objectives, names, strict=True)
    ]
    progress, states, centre = methods[0].start(Progress()), [{}] * len(names), None
    for round_, communicated in enumerate(training.communicated(), 1):
        states = [m.step(own, centre, round_) for m, own in zip(methods, states, strict=True)]
        centre = None
        while communicated and centre is None:
            parts = [m.candidate(own, progress) for m, own in zip(methods, states, strict=True)]
            progress = methods[0].absorb(progress.notes, add(parts), True)
            centre = progress.centre
        yield progress, states


@pytest.mark.parametrize("add", [plain_sum, summed])
def test_reference_trajectories_at_every_round(reference, add):
    training = Training(**settings_of(reference))
    objectives = [objective(c["A"], c["b"], reference["x0"]) for c in reference["clients"]]
    assert training.communicated() == [each["communicated"] for each in reference["rounds"]]
    trajectory = list(rounds(objectives, training, add))
    for expected, (progress, _) in zip(reference["rounds"], trajectory, strict=True):
        centre = reference["x0"] if progress.centre is None else progress.centre
        np.testing.assert_allclose(centre, expected["server_centre"], atol=1e-12, rtol=0)
    progress, states = trajectory[-1]
    average = progress.centre if training.communicated()[-1] else None
    for expected, own in zip(reference["final"], states, strict=True):
        state = fedpd.recentre(
            fedpd.State(own["primal"], own["dual"], None), average, training.penalty
        )
        for ours, key in ((state.primal, "x"), (state.dual, "dual"), (state.centre, "centre")):
            np.testing.assert_allclose(ours, expected[key], atol=1e-12, rtol=0)


@pytest.mark.parametrize(
    "reference",
    [pytest.param(run, marks=[] if run == "skipping" else pytest.mark.long) for run in RUNS],
    indirect=True,
)
def test_reference_trajectories_through_simulate(reference, tmp_path):
    problems = {
        f"h{at}": each | {"x0": reference["x0"], "rows": 1 + at}
        for at, each in enumerate(reference["clients"])
    }
    names = list(problems)
    summary = simulate(
        write_federation(tmp_path / "f.toml", {"north": names[:2], "server": names[2:]}),
        write_study(tmp_path / "study.toml", tolerance=0, **settings_of(reference)),
        write_data(tmp_path / "data", problems),
        tmp_path / "out",
        per_process=4,
    )
    assert summary["communicated"] == [each["communicated"] for each in reference["rounds"]]
    assert summary["exchanges"] == sum(summary["communicated"]) + 2
    assert (summary["rounds"], summary["converged"]) == (len(reference["rounds"]), False)
    final = reference["rounds"][-1]["server_centre"]
    for name in names:
        np.testing.assert_allclose(parameters(tmp_path / "out" / name), final, atol=1e-12, rtol=0)


def test_the_example_in_the_docstring():
    assert doctest.testmod(fedpd) == (0, 3)


def test_two_rounds_by_hand_with_row_weights_and_different_starts():
    objectives = [objective([1], [-1], [0], rows=1), objective([1], [1], [2], rows=3)]
    training = Training(step_size=0.5, penalty=1.0, local_steps=1, rounds=2)
    (first, _), (second, states) = rounds(objectives, training, plain_sum)
    # x = 0.5 and 0.5; λ = 0.5 and -1.5; z = 1 and -1.
    assert first.centre[0] == (1 * 1 + 3 * -1) / 4
    assert [(s["primal"][0], s["dual"][0]) for s in states] == [(0.0, 1.0), (0.0, -1.0)]
    assert second.centre[0] == -0.5


def test_fedavg_has_no_dual_and_stays_biased():
    objectives = [objective([1], [-1], [0]), objective([5], [5], [0])]
    steps = {"step_size": 0.1, "penalty": 1.0, "local_steps": 10, "rounds": 100}
    *_, (fedavg, states) = rounds(objectives, Training(algorithm="fedavg", **steps), plain_sum)
    *_, (primal_dual, _) = rounds(objectives, Training(**steps), plain_sum)
    pull = 1 - np.array([0.9, 0.5]) ** 10
    assert fedavg.centre[0] == pytest.approx(pull @ [1, -1] / pull.sum())
    assert not any(own["dual"].any() for own in states)
    assert fedavg.distance > 0.1
    assert primal_dual.centre[0] == pytest.approx(-4 / 6, abs=1e-9)


def test_tiny_steps_do_not_pass_for_convergence():
    objectives = [objective([1], [-1], [0]), objective([1], [-2], [0])]
    training = Training(step_size=1e-9, penalty=1.0, local_steps=1, rounds=3)
    assert all(progress.distance > 1 for progress, _ in rounds(objectives, training, plain_sum))


def test_batches_follow_the_seed_the_hospital_and_the_round():
    def batches(seed, hospital, round_):
        seen = []
        watched = objective([1], [0], [0], rows=100)
        watched.gradient = lambda x, batch: seen.append(tuple(batch)) or x
        training = Training(batch_size=8, local_steps=3, seed=seed)
        GradientMethod(watched, training, hospital, None).step({}, None, round_)
        return tuple(seen)

    drawn = batches(0, "a", 1)
    assert drawn == batches(0, "a", 1)
    assert [len(set(batch)) for batch in drawn] == [8, 8, 8]
    assert len({drawn, batches(1, "a", 1), batches(0, "b", 1), batches(0, "a", 2)}) == 4


def test_one_tiny_hospital_far_above_the_mean_does_not_repeat_a_round_for_ever():
    ones, zeros = np.ones(900), np.zeros(900)
    objectives = [objective(ones, -100 * ones, zeros), *[objective(ones, zeros, zeros, 10**5)] * 2]
    sums = []

    def counted_sum(parts):
        sums.append(plain_sum(parts))
        assert len(sums) < 9
        return sums[-1]

    training = Training(step_size=0.5, penalty=1.0, local_steps=1, rounds=1)
    ((progress, _),) = rounds(objectives, training, counted_sum)
    np.testing.assert_allclose(progress.centre, 100 / 200_001)
    assert len(sums) == 2


@pytest.mark.parametrize("size", [1e-9, 1.0, 1e7])
def test_a_large_model_finds_its_scale_and_keeps_the_exact_iteration(size):
    draws = np.random.default_rng(0)
    objectives = [
        objective(draws.uniform(1, 2, 900), size * draws.normal(size=900), np.zeros(900))
        for _ in range(3)
    ]
    training = Training(step_size=0.2, penalty=1.0, local_steps=2, rounds=4, tolerance=0)
    states, rule = [fedpd.start(np.zeros(900))] * 3, fedpd.Rule(0.2, 1.0, 2)
    for progress, _ in rounds(objectives, training, summed):
        states = [
            fedpd.local_round(s, o.gradient, rule) for s, o in zip(states, objectives, strict=True)
        ]
        centre = np.mean([fedpd.candidate(state, 1.0) for state in states], axis=0)
        states = [fedpd.recentre(state, centre, 1.0) for state in states]
        np.testing.assert_allclose(progress.centre, centre, atol=1e-11 * size, rtol=0)
