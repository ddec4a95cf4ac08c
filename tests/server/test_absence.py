"""Deadlines, held candidates, the quorum, drops and joins, with time under the test's control."""

import json
import logging
import random
import re

import numpy as np
import polars as pl
import pytest

import in_memory
from harness import STEPS, optimum, parameters, quadratic, write_data, write_study
from in_memory import InMemory
from pooled_fits import gaps
from published import HEART, complete, heart_files, heart_rows
from wardfed_client.algorithms import fedpd
from wardfed_client.settings.study import read_study
from wardfed_common.wire_pb2 import FINISH, SET_UP, TRAIN, Request

DAY = 86_400
BY_GRADIENTS = "[training]\nrounds = 900\nstep_size = 0.5\npenalty = 20.0\nlocal_steps = 60"


@pytest.fixture(autouse=True)
def _logging(caplog):
    caplog.set_level(logging.INFO, "wardfed")


@pytest.fixture
def quadratics(tmp_path, monkeypatch):
    def make(names="abcde", changes=None, **study):
        problems = {name: quadratic(name, **(changes or {}).get(name, {})) for name in names}
        write_data(tmp_path / "data", problems)
        data = {name: tmp_path / "data" / f"{name}.json" for name in names}
        world = InMemory(tmp_path, write_study(tmp_path / "study.toml", **study), data, monkeypatch)
        world.problems = problems
        return world

    return make


def error(world, names):
    expected = optimum([world.problems[name] for name in names])
    return np.max(np.abs(parameters(world.folder / names[0]) - expected))


def training_totals(world):
    requests = [Request.FromString(payload.body) for payload in world.requests]
    totals = {total.exchange: total for request in requests for total in request.totals}
    return [total for total in totals.values() if total.layout.step == TRAIN]


@pytest.mark.parametrize("training", ["", pytest.param(BY_GRADIENTS, marks=pytest.mark.long)])
def test_heart_disease_with_a_fifth_absent_in_each_round(tmp_path, monkeypatch, training):
    study = tmp_path / "study.toml"
    study.write_text(f"{(HEART / 'study.toml').read_text()}\n{training}\n")
    world = InMemory(tmp_path, study, heart_files(), monkeypatch)
    world.is_away = lambda name, request, waited: (
        request.step == TRAIN
        and waited < 500
        and random.Random(f"{name}{request.exchange}").random() < 0.2
    )
    summary = world.run_to_the_end()
    table = pl.read_csv(tmp_path / "va/heart-disease/coefficients.csv")
    gap, _ = gaps(table, complete(heart_rows(), read_study(study).data), read_study(study))
    held = sum(len(total.hospitals) < 4 for total in training_totals(world))
    print(
        f"{summary['rounds']} rounds, {held} with a held candidate, {gap:.0e} from the pooled fit"
    )
    assert summary["converged"]
    assert held >= summary["rounds"] / 5
    assert gap < 1e-4


def test_a_missed_deadline_is_waited_for_once(quadratics, caplog):
    world = quadratics()
    world.is_away = lambda name, request, _: (
        name == "e" and request.step == TRAIN and 3 <= request.round < 15
    )
    assert world.run_to_the_end()["converged"]
    assert [len(total.hospitals) for total in training_totals(world)][:15] == [5, 5, *[4] * 12, 5]
    assert 120 < world.now < 240
    assert (
        caplog.text.count("e missed the deadline of 120 s") == caplog.text.count("e is back") == 1
    )
    assert error(world, "abcde") < 1e-5


def test_the_deadline_allows_for_a_hospitals_usual_round(quadratics, caplog):
    world = quadratics(rounds=6)
    world.is_away = lambda name, request, waited: (
        name == "e" and request.step == TRAIN and waited < 300 + 50 * request.round
    )
    world.run_to_the_end()
    assert all(len(total.hospitals) == 5 for total in training_totals(world))
    assert caplog.text.count("missed") == 1  # in round 1, which waits for everyone anyway


@pytest.mark.parametrize("absent", ["hold", "omit"])
def test_below_the_quorum_a_round_pauses_and_the_centre_stays(quadratics, caplog, absent):
    world = quadratics(absent=absent)
    world.is_away = lambda name, request, waited: (
        request.round == 4 and name in "cde" and waited < 5000
    )
    summary = world.run_to_the_end()
    assert "round 4 is paused, below the quorum of 3: waiting for c, d, e" in caplog.text
    assert [total.round for total in training_totals(world)] == [*range(1, summary["rounds"] + 1)]
    assert min(len(total.hospitals) for total in training_totals(world)) >= 3
    assert error(world, "abcde") < 1e-5


def test_a_round_in_which_nothing_arrives_changes_nothing(quadratics, tmp_path):
    world = quadratics("abc", rounds=3)
    world.is_away = lambda name, request, waited: request.round == 2 and waited < 5000
    world.run_to_the_end()
    np.testing.assert_allclose(parameters(tmp_path / "a"), textbook(world, 3, {}), atol=1e-12)


def textbook(world, rounds, missed):
    """Averages those received; whoever misses the average keeps its own candidate."""
    rule = fedpd.Rule(**STEPS)
    states = {name: fedpd.start(np.zeros(3)) for name in world.problems}
    for round_ in range(1, rounds + 1):
        here = [name for name in states if name != missed.get(round_)]
        for name in here:
            a, b = (np.array(world.problems[name][key]) for key in "Ab")
            states[name] = fedpd.local_round(states[name], lambda x, a=a, b=b: a @ x + b, rule)
        candidates = [fedpd.candidate(states[name], 1.0) for name in here]
        centre = np.average(candidates, axis=0, weights=[world.problems[n]["rows"] for n in here])
        states = {
            n: fedpd.recentre(s, centre if n in here else None, 1.0) for n, s in states.items()
        }
    return centre


def test_the_textbook_rule_for_a_hospital_that_misses_the_average(quadratics, tmp_path):
    world = quadratics("abcd", rounds=6, absent="omit")
    world.is_away = lambda name, request, _: name == "d" and request.round == 3
    world.run_to_the_end()
    assert [len(total.hospitals) + len(total.held) for total in training_totals(world)] == [
        4,
        4,
        3,
        4,
        4,
        4,
    ]
    np.testing.assert_allclose(parameters(tmp_path / "d"), textbook(world, 6, {3: "d"}), atol=1e-12)


def gone_from(round_, names):
    gone = set()

    def is_away(name, request, _):
        gone.update(names if request.round >= round_ else "")
        return name in gone

    return is_away


def test_a_hospital_gone_for_good_is_dropped_and_the_rest_reach_their_own_fit(quadratics, caplog):
    world = quadratics()
    world.is_away = gone_from(3, "e")
    summary = world.run_to_the_end()
    assert (summary["converged"], summary["hospitals"]) == (True, list("abcd"))
    assert summary["rounds"] <= 200
    assert DAY < world.now < DAY + 300
    assert "dropped e: it has not answered for 86400 s" in caplog.text
    assert error(world, "abcd") < 1e-5


def test_stale_candidates_never_count_as_convergence(quadratics):
    """The absent hospital's last candidate is already as good as final."""
    rounds = quadratics().run_to_the_end()["rounds"]
    world = quadratics(name="again", rounds=rounds + 1)
    world.is_away = lambda name, request, _: (
        name == "e" and (request.step, request.round) == (TRAIN, rounds)
    )
    summary = world.run_to_the_end()
    assert [len(total.hospitals) for total in training_totals(world)[-2:]] == [4, 5]
    assert (summary["converged"], summary["rounds"]) == (False, rounds + 1)


def test_hospitals_that_start_at_their_own_optima_have_not_converged(quadratics):
    own = {name: {"x0": optimum([quadratic(name)]).tolist()} for name in "abc"}
    world = quadratics("abc", changes=own)
    assert world.run_to_the_end()["converged"]
    assert error(world, "abc") < 1e-5


def test_below_three_members_a_study_ends_unconverged_with_its_last_model(quadratics, tmp_path):
    world = quadratics("abc")
    world.is_away = gone_from(4, "c")
    summary = world.run_to_the_end()
    assert (summary["converged"], summary["cause"]) == (False, "fewer than 3 hospitals are left")
    assert (summary["rounds"], summary["hospitals"]) == (3, list("abc"))
    np.testing.assert_allclose(parameters(tmp_path / "a"), textbook(world, 3, {}), atol=1e-12)


def for_a_while(names, when, seconds):
    return lambda name, request, waited: name in names and when(request) and waited < seconds


@pytest.mark.parametrize(
    ("lost", "step"), [("abcde", TRAIN), ("cde", TRAIN), ("bcde", SET_UP), ("abcde", FINISH)]
)
def test_a_server_that_may_be_cut_off_drops_nobody(quadratics, caplog, lost, step):
    """The hospitals that it still hears may be on its own side of the fault."""
    world = quadratics(rounds=2, waiting={"drop_after": 600.0})
    world.is_away = for_a_while(lost, lambda request: request.step == step, 5000)
    summary = world.run_to_the_end()
    assert (summary["failed"], summary["rounds"], summary["hospitals"]) == (False, 2, [*"abcde"])
    assert not re.search("dropped [a-e]|missed|gave up", caplog.text)
    assert all((world.folder / name / "study/model").exists() for name in "abcde")


def test_after_an_outage_the_last_hospital_back_has_time_to_dial(quadratics, monkeypatch):
    monkeypatch.setattr(in_memory, "STEP", 1.0)
    world = quadratics(rounds=3, waiting={"deadline": 5.0, "drop_after": 5.0})
    world.is_away = lambda name, request, waited: (
        request.round == 2 and waited < 100 + 20 * (name == "e")
    )
    assert world.run_to_the_end()["hospitals"] == list("abcde")
    assert [len(total.hospitals) for total in training_totals(world)] == [5, 5, 5]


def test_a_study_that_ends_before_its_first_average_has_no_model(quadratics):
    world = quadratics("abc")
    world.is_away = gone_from(1, "c")
    summary = world.run_to_the_end()
    assert (summary["failed"], summary["hospitals"]) == (True, [])
    assert not list(world.folder.glob("*/study/model"))


def test_an_unconverged_model_names_everyone_who_trained_it_in_any_edition(quadratics):
    for edition in (1, 2):
        world = quadratics(rounds=4, absent="omit", edition=edition)
        world.is_away = gone_from(3 if edition == 1 else 0, "e")
        assert world.run_to_the_end()["hospitals"] == list("abcde")
        assert len(training_totals(world)[-1].hospitals) == 4
        saved = json.loads((world.folder / "a/study/model/model.json").read_text())
        assert saved["hospitals"] == saved["provenance"]["hospitals"] == list("abcde")


def test_a_study_whose_result_nobody_saves_has_failed(quadratics):
    world = quadratics("abc", rounds=1)

    def is_away(name, request, _):
        if request.step == FINISH:
            (world.folder / "kits" / name / "policy.toml").write_text("privacy_required = true")
            world.start(name)
        return False

    world.is_away = is_away
    summary = world.run_to_the_end()
    assert summary["failed"]
    assert summary["cause"].startswith("no hospital saved the result")


def test_the_departure_of_a_tiny_hospital_ends_the_study_rather_than_expose_it(quadratics):
    world = quadratics(changes={"e": {"rows": 2}})
    world.is_away = gone_from(3, "e")
    summary = world.run_to_the_end()
    assert not summary["converged"]
    assert "without e would change too few rows" in summary["cause"]
    assert all(len(total.hospitals) + len(total.held) == 5 for total in training_totals(world))


def test_a_round_pauses_rather_than_show_one_hospital_only_tiny_ones(quadratics):
    world = quadratics(changes={name: {"rows": 1} for name in "de"})
    world.is_away = lambda name, request, waited: (
        request.round == 4 and name in "bc" and waited < 5000
    )
    world.run_to_the_end()
    assert all(len({*total.hospitals} & set("abc")) >= 2 for total in training_totals(world))
    assert world.now >= 5000


def test_a_return_that_would_expose_a_tiny_hospital_waits(quadratics, caplog):
    """d and e go together. With d back, the totals before and after would differ by e alone."""
    world = quadratics(changes={"e": {"rows": 2}})
    away = gone_from(3, "de")
    world.is_away = lambda name, request, _: (
        away(name, request, 0)
        and not (
            name == "d"
            and world.now > DAY
            and request.step == TRAIN
            and len(request.totals[-1].hospitals) == 3
        )
    )
    summary = world.run_to_the_end()
    assert (summary["converged"], summary["hospitals"]) == (True, list("abc"))
    assert "d waits: joining now would change too few rows" in caplog.text


@pytest.mark.parametrize(("rows", "members"), [(50, "abcde"), (9, "abcd")])
def test_a_late_hospital_joins_if_it_has_rows_enough(quadratics, rows, members):
    world = quadratics(changes={"e": {"rows": rows}}, waiting={"start_after": 100.0})
    world.is_away = lambda name, request, _: name == "e" and request.exchange < 10
    summary = world.run_to_the_end()
    assert (summary["converged"], summary["hospitals"]) == (True, list(members))
    assert error(world, members) < 1e-5


def c_leaves(world, when):
    """Gives the policy by which it does so."""
    policy = world.folder / "kits/c/policy.toml"

    def is_away(name, request, _):
        if name == "c" and when(request) and not policy.exists():
            policy.write_text("privacy_required = true")
            world.start("c")
        return False

    world.is_away = is_away
    return policy


def test_the_end_does_not_wait_for_a_hospital_that_leaves_without_its_result(quadratics, caplog):
    world = quadratics("abc", rounds=2)
    c_leaves(world, lambda request: request.step == FINISH)
    assert world.run_to_the_end()["hospitals"] == list("abc")
    assert "c declined or left the study" in caplog.text
    assert "gave up waiting" not in caplog.text
    assert not (world.folder / "c/study/model").exists()


@pytest.mark.parametrize("returns", [True, False])
def test_an_edition_waits_for_a_hospital_whose_leaving_ended_the_last(quadratics, returns):
    world = quadratics("abc")
    policy = c_leaves(world, lambda request: request.round == 3)
    assert world.run_to_the_end()["cause"] == "fewer than 3 hospitals are left"
    if returns:
        policy.unlink()
    world = quadratics("abc", edition=2)
    assert world.run_to_the_end()["converged"] == returns
    assert world.now < read_study(world.study).waiting.start_after
