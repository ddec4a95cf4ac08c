"""A curious hospital subtracts the totals that it has seen, in a study with default settings.

The model is linear, where the attack is exact: a Hessian is Σxxᵀ at every centre. Each guard is
also taken away once, to show that the attack then finds the record.
"""

from itertools import combinations

import numpy as np
import polars as pl
import pytest

from private_studies import study_table, totals_seen, world_of
from table_studies import patients
from wardfed_client.algorithms.blocks import symmetric
from wardfed_client.models.regression import safeguards
from wardfed_client.models.regression.cohort import Regression
from wardfed_client.privacy import row_record
from wardfed_common.errors import WardfedError
from wardfed_common.wire_pb2 import SET_UP, TRAIN

WIDTH = 6
ROW = pl.int_range(pl.len())


def recovered(runs, frames, spy="h00"):
    """The ages and doses of other hospitals' patients that the spy can work out."""
    world = runs[-1]
    totals = [total for run in runs for total in totals_seen(run, spy)]
    rounds = [np.split(t.values, [1, 1 + WIDTH]) for t in totals if t.step == TRAIN]
    if not rounds:
        return set()
    hospital = world.hospitals[spy]
    problem = hospital.cohort.problem(hospital._known.census)
    scaling, own = problem.design.scaling, problem.local.fits[0].sample.x
    # From standardised terms to the columns' own units.
    units = np.diag([1, *scaling.deviation])
    units[1:, 0] = scaling.mean
    grams = [symmetric(parts[2]) for parts in rounds]
    differences = [a - b for a, b in combinations([*grams, own.T @ own], 2)]
    guesses = []
    for gram in (units @ each @ units.T for each in differences):
        guesses += [*gram, gram[0] - gram[3], gram[0] - gram[4] - gram[5]]
    records = pl.concat(f for name, f in frames.items() if name != spy)["age", "dose"].to_numpy()
    return {
        tuple(record)
        for guess in guesses
        if abs(guess[0]) > 1e-6
        for record in records[np.abs(records - guess[1:3] / guess[0]).max(axis=1) < 1e-5]
    }


def distinct(frames):
    """No mean of several patients' ages and doses is then some other patient's."""
    draws = np.random.default_rng(0)
    return {n: f.with_columns(age=pl.col("age") + draws.random(len(f))) for n, f in frames.items()}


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
        monkeypatch.setattr(Regression, "smallest_change", 1)
        monkeypatch.setattr(safeguards, "lone_patient", lambda *_, **__: None)
        monkeypatch.setattr(safeguards, "check_others", lambda *_: None)
        monkeypatch.setattr(row_record, "_lacking", lambda *_: 0)
    return request.param


CHANGES = pytest.mark.parametrize("last", ["many", "one row", "lone level"])


@CHANGES
def test_a_join_recovers_no_record(run, guarded, last):
    frames = federation_with(last)
    world = run(frames, lambda n, request, _: n == "h03" and request.exchange < 3)
    assert ("h03" in world.summary["hospitals"]) == (last == "many" or not guarded)
    assert len(recovered([world], frames)) == (last != "many" and not guarded)


@CHANGES
def test_a_drop_recovers_no_record(run, guarded, last):
    frames = federation_with(last)
    world = run(frames, lambda n, request, _: n == "h03" and request.exchange > 2)
    assert world.summary["converged"] == (last == "many" or not guarded)
    assert len(recovered([world], frames)) == (last != "many" and not guarded)


@CHANGES
def test_new_rows_recover_no_record(run, guarded, last):
    frames = federation_with(last)
    new = frames.pop("h03")
    grown = frames | {"h01": pl.concat([frames["h01"], new])}
    runs = [run(frames), run(grown, edition=2)]
    counted = [total.values[0] for total in totals_seen(runs[1], "h00") if total.step == SET_UP]
    assert counted == [300 + len(new) * (last == "many" or not guarded)]
    assert len(recovered(runs, grown)) == (last != "many" and not guarded)


def test_a_lone_patient_among_removed_rows_stops_the_hospital(run):
    frames = federation_with("lone level")
    leaving = frames.pop("h03")
    run(frames | {"h01": pl.concat([frames["h01"], leaving])})
    with pytest.raises(WardfedError, match="just one of the removed rows has stage=III"):
        run(frames, edition=2)


def test_a_held_candidate_recovers_no_record(run, guarded):
    """The others settle without it. The next whole round differs by its logistic Hessian alone."""
    frames, away = federation_with("one row"), range(2, 9)
    world = run(
        frames,
        lambda n, request, waited: n == "h03" and request.round in away and waited < 1000,
        "logistic",
    )
    assert world.summary["converged"]
    assert len(recovered([world], frames)) == (not guarded)


def test_a_level_with_one_patient_outside_the_spys_hospital_ends_the_study(run, guarded):
    frames = distinct(patients())
    frames["h01"] = lone_stage_3(frames["h01"])
    frames["h02"] = frames["h02"].with_columns(pl.col("stage").replace("III", "II"))
    world = run(frames)
    assert ("too few patients have stage=III" in world.summary["cause"]) == guarded
    assert len(recovered([world], frames)) == (not guarded)


def test_no_sum_is_made_where_all_hospitals_but_one_are_tiny(run):
    world = run(patients(sizes=(200, 1, 2)))
    assert "h01, h02 have too few rows, even together" in world.summary["cause"]
    assert totals_seen(world, "h00") == []


def test_nor_after_a_drop_that_leaves_them_so(run):
    world = run(
        patients(sizes=(200, 1, 2, 100)), lambda n, request, _: n == "h03" and request.exchange > 2
    )
    assert "too few rows, even together" in world.summary["cause"]
    assert all(len(total.hospitals) == 4 for total in totals_seen(world, "h00"))


def test_no_round_is_run_where_the_others_are_too_few_for_the_models_width(run):
    world = run(patients(sizes=(200, 5, 5)))
    assert "one hospital has so much of the data" in world.summary["cause"]
    assert [total.step for total in totals_seen(world, "h00")] == [SET_UP]


def test_many_tiny_hospitals_hide_each_other(run):
    frames = distinct(patients(sizes=(200, *[3] * 12)))
    world = run(frames)
    assert world.summary["converged"]
    assert not recovered([world], frames)
