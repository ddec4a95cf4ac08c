"""The steadied iteration against FedAvg, through absences and restarts, and after an upgrade."""

import doctest
from itertools import islice

import numpy as np
import pytest
import safetensors.numpy
from sklearn.datasets import load_digits

from factories import LINEAR, regression
from network_studies import TWO, cohort_of, hospitals, problems_of, saved, write_study
from wardfed_client.contract import Census
from wardfed_client.networks import pace
from wardfed_client.networks.local_round import dual_weight
from wardfed_client.program import Progress
from wardfed_common.crypto.fixed_point import Values

PERCEPTRON = """
def build(path):
    arrays = np.load(path)
    model = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))
    return dict(model=model, data=(arrays["x"], arrays["y"]), loss=nn.CrossEntropyLoss(),
                optimizer=torch.optim.AdamW(model.parameters(), {}))
"""


def digits(folder, is_skewed):
    """Over three hospitals, which each have their own digits if skewed."""
    x, y = (each[:360] for each in load_digits(return_X_y=True))
    home = (y if is_skewed else np.random.default_rng(0).permutation(len(y))) % 3
    return {
        name: saved(folder / f"{name}.npz", {"x": np.float32(x / 8 - 0.6)[is_in], "y": y[is_in]})
        for name, is_in in zip("abc", home == np.arange(3)[:, None], strict=True)
    }


def rounds_of(study, files, is_away=lambda name, round_: False):
    """With plain sums. Yields each round's opened progress, and the hospitals' saved states."""
    methods = {name: problem.method for name, problem in problems_of(study, files).items()}
    first, owns, parts = methods["a"], dict.fromkeys(methods, ()), {}
    progress = first.start(Progress())
    for round_ in range(1, first.local.study.training.rounds + 1):
        present = [name for name in methods if not is_away(name, round_)]
        for name in present:
            owns[name] = methods[name].step(dict(owns[name]), progress.centre, round_)
            parts[name] = methods[name].candidate(owns[name], progress)
        total = Values(sum(p.wide for p in parts.values()), sum(p.narrow for p in parts.values()))
        progress = first.absorb(progress.notes, total, len(present) == len(methods))
        assert not progress.repeat
        yield progress, owns


def curves(folder, is_skewed, rate, rounds):
    files, factory = digits(folder, is_skewed), PERCEPTRON.format(rate)
    for algorithm in ("fedavg", "fedpd"):
        study = write_study(folder, factory=factory, algorithm=algorithm, rounds=rounds)
        yield np.array([progress.loss for progress, _ in rounds_of(study, files)])


def test_the_rules_own_example():
    assert doctest.testmod(pace) == (0, 3)


def test_fedpd_keeps_up_where_hospitals_are_alike_and_the_optimisers_step_is_long(tmp_path):
    fedavg, fedpd = curves(tmp_path, False, 0.05, rounds=12)
    assert fedpd[-1] < fedavg[-1] + 0.003 < 0.02


def test_fedpd_needs_a_third_of_the_rounds_where_each_hospital_has_its_own_classes(tmp_path):
    fedavg, fedpd = curves(tmp_path, True, 0.001, rounds=28)
    assert fedpd[9] < fedavg[-1] and fedpd[-1] < fedavg[-1] / 2


def weight_in(method, own, progress):
    """The κ of z = x + κλ, from a sealed vector."""
    z = method.candidate(own, progress).wide[-3:] / method.share
    return np.median((z - own["primal"]) / own["dual"])


def test_a_held_candidates_dual_keeps_its_weight_at_the_other_hospitals(tmp_path):
    """It leaves just as the pace goes from three strides to ten."""
    files = hospitals(tmp_path, regression)
    study = write_study(tmp_path, factory=LINEAR, rounds=20, step_size=0.002, batch_size=100)
    method, strides, before = problems_of(study, files)["a"].method, [], Progress()
    rounds = rounds_of(study, files, lambda name, round_: name == "c" and 3 <= round_ < 6)
    for progress, owns in islice(rounds, 7):
        strides.append(weight_in(method, owns["a"], before if strides else progress) / 0.02)
        before = progress
    # In round 3 nobody knew yet, and in round 6 nobody knew that it would be back.
    held = [3 * 1.05**rounds for rounds in (1, 2, 3)]
    assert strides[:6] == pytest.approx([3, 3, 10, *held]) and strides[6] > 4


def test_a_held_weight_lags_the_fading_but_never_passes_the_penalty():
    held = pace.after(pace.Pace(4.0, weight=4.2), 0.0, 1.0, weight=6.0, all_fresh=False)
    assert pace.dual_weight(held, stride=0.5, penalty=5.0, fading=0.5) == pytest.approx(4)
    assert pace.dual_weight(held, stride=0.1, penalty=1.0, fading=0.1) == 1


def test_a_hospital_that_starts_afresh_seals_the_same_bits(tmp_path):
    files = hospitals(tmp_path, regression)
    study = write_study(tmp_path, factory=LINEAR, rounds=20, step_size=0.002)
    steady = problems_of(study, files)["b"].method
    progress, owns = next(islice(rounds_of(study, files), 4, None))
    assert progress.notes["pace"][0] > 2
    notes, own = (
        safetensors.numpy.load(safetensors.numpy.save(e)) for e in (progress.notes, owns["b"])
    )
    fresh = problems_of(study, files)["b"].method
    np.testing.assert_array_equal(
        fresh.candidate(fresh.step(own, progress.centre, 6), Progress(notes=notes)).wide,
        steady.candidate(steady.step(owns["b"], progress.centre, 6), progress).wide,
    )
    newcomer = fresh.step({}, progress.centre, 6)
    assert weight_in(fresh, newcomer, progress) == pytest.approx(
        weight_in(steady, own, progress), 1e-3
    )


def test_a_total_and_a_saved_round_of_the_first_release_are_taken_up(tmp_path):
    """They have no persistence among their figures, and the notes have no pace."""
    files = hospitals(tmp_path, regression)
    method = problems_of(write_study(tmp_path, factory=LINEAR), files)["a"].method
    notes = {"curve": np.zeros((0, 4)), "scales": np.array([3])}
    figures, centre = [7, 0.5, 1, 0, 0, 0], [0.1, 0.2, 0.3]
    progress = method.absorb(notes, Values(np.array([1, *figures, *centre])), all_fresh=False)
    assert progress.centre.tolist() == centre and progress.loss == 0.5
    own = method.step({}, progress.centre, 8)
    earlier = own | {"figures": own["figures"][:6]}
    assert len(method.candidate(earlier, progress).wide) == len(
        method.candidate(own, progress).wide
    )
    assert weight_in(method, earlier, progress) == pytest.approx(0.5)


def test_an_analyst_follows_a_study_whose_step_table_does_not_name_it(tmp_path):
    files, steps = hospitals(tmp_path), {"a": 1, "b": 2, "c": 3}
    study = write_study(tmp_path, TWO, analyst="reader", local_steps=steps, rounds=2)
    total = sum(cohort_of(study, file, name).statistics() for name, file in files.items())
    problem = cohort_of(study, None, "reader").problem(Census(total, total, 120, (*files,)))
    assert dual_weight(problem.method.local, 1, pace.Pace()) == pytest.approx(0.05 * 3)
