"""A curious hospital subtracts the totals that it has seen, in a study with default settings.

The model is linear, where the attack is exact: a Hessian is Σxxᵀ at every centre. Each guard is
also taken away once, to show that the attack then finds the record.
"""

from itertools import combinations

import numpy as np
import polars as pl
import pytest

from private_studies import study_table, totals_seen, world_of
from subtraction import ROW, ages_recovered, distinct, one_lacks_a_dose, plan
from table_studies import patients
from wardfed_client.algorithms.blocks import symmetric
from wardfed_client.algorithms.newton import NewtonMethod
from wardfed_client.models.plan.cohort import Plan
from wardfed_client.models.regression import safeguards
from wardfed_client.models.regression.problem import Problem
from wardfed_client.privacy import row_record
from wardfed_client.privacy.differences import lattice
from wardfed_common.wire_pb2 import TRAIN

WIDTH = 6


@pytest.fixture
def recovered(monkeypatch):
    """The ages and doses of others' patients that the spy works out from the Hessians it opens."""
    grams, absorb, problems, newton = {}, NewtonMethod.absorb, [], Problem.newton.fget

    def absorbing(method, notes, total, all_fresh):
        grams[total.wide.tobytes()] = symmetric(total.wide[1 + WIDTH :])
        return absorb(method, notes, total, all_fresh)

    monkeypatch.setattr(NewtonMethod, "absorb", absorbing)
    monkeypatch.setattr(Problem, "newton", property(lambda p: problems.append(p) or newton(p)))

    def attack(frames, spy="h00"):
        if not grams:
            return set()
        own = [each for each in problems if each.hospital == spy]
        scaling = own[-1].design.scaling
        # From standardised terms to the columns' own units.
        units = np.diag([1, *scaling.deviation])
        units[1:, 0] = scaling.mean
        parts = [0, *(x.T @ x for x in (each.local.fits[0].sample.x for each in own))]
        totals = [*grams.values(), *(gram - part for gram in grams.values() for part in parts)]
        guesses = []
        for gram in (units @ (a - b) @ units.T for a, b in combinations([*totals, 0], 2)):
            guesses += [*gram, gram[0] - gram[3], gram[0] - gram[4] - gram[5]]
        guesses = np.array([each[1:3] / each[0] for each in guesses if abs(each[0]) > 1e-6])
        others = pl.concat(f for name, f in frames.items() if name != spy)["age", "dose"].to_numpy()
        return {(*each,) for each in others if np.abs(guesses - each).max(axis=1).min() < 1e-5}

    return attack


def lone_stage_3(frame):
    rest = pl.col("stage").replace("III", "II")
    return frame.with_columns(stage=pl.when(ROW == 0).then(pl.lit("III")).otherwise(rest))


def federation_with(last):
    frames = distinct(patients(sizes=(150, 90, 60, 60)))
    newcomer = frames["h03"]
    cases = {"many": newcomer, "one row": newcomer[:1], "lone level": lone_stage_3(newcomer)}
    return frames | {"h03": cases[last]}


@pytest.fixture
def run(tmp_path, monkeypatch):
    def run(frames, is_away=None, kind="linear", **sections):
        world = world_of(tmp_path, frames, study_table(kind, **sections), monkeypatch)
        world.is_away = is_away or world.is_away
        world.summary = world.run_to_the_end()
        return world

    return run


@pytest.fixture(params=[True, False], ids=["guarded", "unguarded"])
def guarded(request, monkeypatch):
    if not request.param:
        monkeypatch.setattr(lattice, "differences", lambda *_: [])
        monkeypatch.setattr(Plan, "smallest_change", 1)
        monkeypatch.setattr(Plan, "has_lone_patient", lambda *_: False)
        monkeypatch.setattr(safeguards, "objections", lambda *_: {})
        monkeypatch.setattr(row_record, "_lacking", lambda *_: 0)
    return request.param


CHANGES = pytest.mark.parametrize(
    "last", [pytest.param("many", marks=pytest.mark.long), "one row", "lone level"]
)


@CHANGES
def test_a_join_recovers_no_record(run, recovered, guarded, last):
    frames = federation_with(last)
    world = run(frames, lambda n, request, _: n == "h03" and request.exchange < 4)
    assert world.summary["converged"] and "h03" in world.summary["hospitals"]
    assert len(recovered(frames)) == (last != "many" and not guarded)


@CHANGES
def test_a_drop_recovers_no_record(run, recovered, guarded, last):
    frames = federation_with(last)
    world = run(frames, lambda n, request, _: n == "h03" and request.exchange > 3)
    assert world.summary["converged"] and "h03" not in world.summary["hospitals"]
    assert len(recovered(frames)) == (last != "many" and not guarded)


@CHANGES
@pytest.mark.parametrize("way", [1, -1], ids=["added", "withdrawn"])
def test_new_rows_recover_no_record(run, recovered, guarded, last, way):
    frames = federation_with(last)
    new = frames.pop("h03")
    grown = frames | {"h01": pl.concat([frames["h01"], new])}
    for edition, each in enumerate([frames, grown][::way], 1):
        assert run(each, edition=edition).summary["converged"]
    assert len(recovered(grown)) == (last != "many" and not guarded)


def test_two_analyses_recover_no_record(tmp_path, monkeypatch, guarded):
    frames, study = one_lacks_a_dose(), plan("s", "pressure ~ age", "years ~ age + dose")
    world = world_of(tmp_path, frames, study, monkeypatch)
    assert world.run_to_the_end()["converged"]
    assert ages_recovered([world], frames) == (set() if guarded else {frames["h01"]["age"][4]})


def test_two_studies_with_other_columns_recover_no_record(tmp_path, monkeypatch, guarded):
    frames, runs = one_lacks_a_dose(), []
    first = plan("first", "pressure ~ age + sex", numeric=["age", "pressure"])
    for study in (first, plan("second", "years ~ dose + age", numeric=["dose", "years", "age"])):
        runs.append(world_of(tmp_path, frames, study, monkeypatch))
        assert runs[-1].run_to_the_end()["converged"]
        frames = {name: frame.reverse() for name, frame in frames.items()}
    assert ages_recovered(runs, frames) == (set() if guarded else {frames["h01"]["age"][4]})


def test_a_held_candidate_recovers_no_record(run, recovered, guarded):
    """The others settle without it. The next whole round differs by its logistic Hessian alone."""
    frames, away = federation_with("one row"), range(3, 9)
    world = run(
        frames,
        lambda n, request, waited: n == "h03" and request.round in away and waited < 1000,
        "logistic",
    )
    assert world.summary["converged"]
    assert len(recovered(frames)) == (not guarded)


def test_a_level_with_one_patient_outside_the_spys_hospital_ends_the_study(run, recovered, guarded):
    frames = distinct(patients())
    frames["h01"] = lone_stage_3(frames["h01"])
    frames["h02"] = frames["h02"].with_columns(pl.col("stage").replace("III", "II"))
    world = run(frames)
    assert ("too few patients have stage=III" in world.summary["cause"]) == guarded
    assert len(recovered(frames)) == (not guarded)


def test_no_sum_is_made_where_all_hospitals_but_one_are_tiny(run):
    world = run(patients(sizes=(200, 1, 2)))
    assert "h01, h02 have too few rows, even together" in world.summary["cause"]
    assert totals_seen(world) == []


def test_nor_after_a_drop_that_leaves_them_so(run):
    world = run(
        patients(sizes=(200, 1, 2, 100)), lambda n, request, _: n == "h03" and request.exchange > 2
    )
    assert "too few rows, even together" in world.summary["cause"]
    assert all(len(total.hospitals) == 4 for total in totals_seen(world))


def test_no_round_is_run_where_the_others_are_too_few_for_the_models_width(run):
    world = run(patients(sizes=(200, 5, 5)))
    assert "one hospital has so much of the data" in world.summary["cause"]
    assert TRAIN not in [total.step for total in totals_seen(world)]


def test_many_tiny_hospitals_hide_each_other(run, recovered):
    frames = distinct(patients(sizes=(200, *[3] * 12)))
    world = run(frames)
    assert world.summary["converged"]
    assert not recovered(frames)
