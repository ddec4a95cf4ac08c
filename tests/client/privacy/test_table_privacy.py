"""What totals and reports must not give away."""

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from table_studies import (
    cohort_of,
    held_out,
    patient_study,
    patients,
    run_study,
    tables_in,
    write_tables,
)
from wardfed_client.results.small_counts import hidden_rows, safe_cuts
from wardfed_common.errors import StudyError

ROW = pl.int_range(pl.len())
COUNTS = arrays(float, st.tuples(st.integers(1, 5), st.integers(1, 6)), elements=st.integers(0, 9))


def with_stage_3_for(count):
    """Only the first `count` patients of the first hospital have stage III."""
    frames = {
        n: f.with_columns(pl.col("stage").replace("III", "II")) for n, f in patients().items()
    }
    stage = pl.when(count > ROW).then(pl.lit("III")).otherwise("stage")
    return frames | {"h00": frames["h00"].with_columns(stage=stage)}


def test_a_level_of_a_few_patients_ends_the_study_before_any_round(tmp_path):
    with pytest.raises(StudyError, match="too few patients have stage=III") as error:
        run_study(tmp_path, with_stage_3_for(4), patient_study("linear"))
    assert "4" not in str(error.value)
    study = patient_study("linear", {"smallest_count": 4})
    assert run_study(tmp_path, with_stage_3_for(4), study).outcome.converged


def test_so_does_a_rare_pair_of_levels_that_interact(tmp_path):
    study = patient_study("linear", {}, {"interactions": [["sex", "stage"]]})
    with pytest.raises(StudyError, match=r"too few patients have sex=. with stage=III"):
        run_study(tmp_path, with_stage_3_for(8), study)


@pytest.mark.parametrize("dose", [ROW == 0, ROW != 0])
def test_and_a_number_that_is_a_rare_level_in_disguise(tmp_path, dose):
    frames = {name: frame.with_columns(dose=dose * 1) for name, frame in patients().items()}
    with pytest.raises(StudyError, match="dose is the same for all but a few"):
        run_study(tmp_path, frames, patient_study("linear"))


def test_the_two_fits_never_differ_by_a_few_patients_of_a_level(tmp_path):
    study = patient_study("linear", {"holdout": 0.2})
    run = run_study(tmp_path, with_stage_3_for(9), study)
    drawn = np.concatenate([held_out(cohort) for cohort in run.cohorts.values()])
    assert 0 < drawn[:9].sum() < 5
    assert run.metrics["evaluated_rows"] == drawn[9:].sum()


def test_a_holdout_of_a_few_rows_is_refused(tmp_path):
    with pytest.raises(StudyError, match="holdout leaves too few rows"):
        run_study(tmp_path, patients(), patient_study("linear", {"holdout": 0.02}))


def test_a_small_hospitals_intercept_stays_at_home(tmp_path):
    study = patient_study("linear", {}, {"hospital_intercepts": True})
    run = run_study(tmp_path, patients(sizes=(90, 80, 70, 9)), study)
    assert "intercept of h03" not in run.page
    assert "(intercept of h03)" not in run.coefficients["term"]
    assert "intercept of h03" in (run.save("h03") / "only-for-this-hospital.html").read_text()


def test_a_rows_key_and_holdout_follow_its_values_and_the_seed(tmp_path):
    frame, study = patients()["h00"], patient_study(data={"holdout": 0.3})
    files = write_tables(tmp_path, {"all": frame, "some": frame[:100].reverse()})
    whole, part = (cohort_of(study, file) for file in files.values())
    np.testing.assert_array_equal(whole.row_keys[:100], part.row_keys[::-1])
    np.testing.assert_array_equal(held_out(whole)[:100], held_out(part)[::-1])
    reseeded = patient_study(data={"holdout": 0.3}, training={"seed": 1})
    assert (held_out(cohort_of(reseeded, files["all"])) != held_out(whole)).any()


def test_row_keys_never_change(tmp_path):
    def mixed(key):
        key = (key + 0x9E3779B97F4A7C15) % 2**64
        key = (key ^ key >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        key = (key ^ key >> 27) * 0x94D049BB133111EB % 2**64
        return key ^ key >> 31

    (tmp_path / "a.csv").write_text("sex,age,dose,stage,ill\nM,63,-0.0,III,no\n")
    key = 0
    for value in (63.0, 0.0, 0.0, 1.0, 2.0):  # by column name
        key = mixed(key ^ int(np.float64(value).view(np.uint64)))
    assert cohort_of(patient_study(), tmp_path / "a.csv").row_keys.tolist() == [mixed(key)]


def test_patients_who_look_alike_are_held_out_one_by_one(tmp_path):
    files = write_tables(tmp_path, {"a": pl.concat([patients()["h00"][:1]] * 400)})
    assert 60 < held_out(cohort_of(patient_study(data={"holdout": 0.2}), files["a"])).sum() < 100


def test_leaving_new_rows_out_gives_the_earlier_statistics(tmp_path):
    frame, study = patients()["h00"], patient_study(data={"holdout": 0.2})
    before, after = (
        cohort_of(study, file)
        for file in write_tables(tmp_path, {"a": frame[3:], "b": frame}).values()
    )
    earlier = after.only(np.isin(after.row_keys, before.row_keys))
    np.testing.assert_array_equal(earlier.statistics(), before.statistics())


def test_the_cohort_table_hides_a_small_cell_and_its_complement(tmp_path):
    frames = with_stage_3_for(8)
    frames["h00"] = frames["h00"].with_columns(age=pl.when(ROW < 148).then("age"))
    study = patient_study("linear", {"split_by": "sex", "missing": "drop"})
    page = run_study(tmp_path, frames, study).page
    cohort = tables_in(page)["All"]
    assert cohort["stage=III"][:3] == ["8 (2.7%)", "–", "–"]
    assert sum(cohort[f"stage={level}"][1] == "–" for level in ("I", "II")) == 1
    assert tables_in(page)["Column"]["age"] == ["<5"]


@given(COUNTS)
def test_subtraction_from_the_margins_gives_no_small_count(counts):
    hidden = hidden_rows(counts, 5)
    assert not set(counts[~hidden].ravel()) & {1, 2, 3, 4}
    assert hidden.all() or not set(counts[hidden].sum(axis=0)) & {1, 2, 3, 4}


@given(COUNTS)
def test_no_piece_of_a_curve_is_a_small_count(counts):
    cuts = safe_cuts(counts, 5)
    pieces = np.add.reduceat(counts, cuts[:-1], axis=1)
    assert len(cuts) == 2 or not set(pieces.ravel()) & {1, 2, 3, 4}
    assert safe_cuts(counts, 1) == [*range(counts.shape[1] + 1)]


@pytest.mark.parametrize(("column", "usual"), [("dose", 2), ("pressure", 1)])
def test_a_number_in_two_codes_with_a_rare_one_ends_the_study(tmp_path, column, usual):
    coded = {column: usual - (ROW == 0)}
    frames = {name: frame.with_columns(**coded) for name, frame in patients().items()}
    with pytest.raises(StudyError, match=f"{column} is the same for all but a few"):
        run_study(tmp_path, frames, patient_study("linear"))


def test_a_groups_mean_gives_away_no_small_count(tmp_path):
    is_man, is_first = pl.col("sex") == "M", ROW.over("sex") == 0
    frames = {
        name: frame.with_columns(
            dose=1 + pl.when(is_man).then(is_first).otherwise(ROW % 2),
            visits=pl.when(is_man).then(2 * (is_first & (name == "h00"))).otherwise("visits"),
        )
        for name, frame in patients().items()
    }
    page = run_study(tmp_path, frames, patient_study("poisson", {"split_by": "sex"})).page
    cohort = tables_in(page)["All"]
    assert cohort["dose"][1:3] == cohort["visits"][1:3] == ["–", "–"]
    assert "–" not in cohort["age"]
