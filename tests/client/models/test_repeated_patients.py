"""Several rows of one patient: errors are clustered, and every threshold counts patients."""

import numpy as np
import polars as pl
import pytest

from harness import shared
from table_studies import (
    cohort_of,
    held_out,
    patient_study,
    patients,
    run_study,
    study_of,
    write_tables,
)
from wardfed_client.privacy import row_record
from wardfed_common.errors import StudyError, WardfedError


def visits(seed=0, sizes=(150, 90, 60)):
    """Rows that share their illness and their number of visits are taken for one patient's."""
    return {
        name: frame.sort("ill", "visits", "age").with_columns(
            patient_id=(pl.int_range(pl.len()) ** 0.8).cast(int)
        )
        for name, frame in patients(seed, sizes).items()
    }


# With d the pooled rows of visits(), id = paste(hospital, patient_id), and f as below:
#   sqrt(diag(sandwich::vcovCL(glm(ill == "yes" ~ f, binomial, d), ~id))), and the same for
#   lm(pressure ~ f), glm(visits ~ f + offset(log(years)), poisson), glm(... ~ f + hospital), and
#   coxph(Surv(months, died) ~ f + strata(hospital), cluster = id);  f = age + dose + sex + stage
ERRORS = {
    "logistic": [0.017293, 0.063904, 0.269625, 0.278384, 0.284612],
    "linear": [0.051314, 0.324988, 1.232347, 1.377210, 1.275330],
    "poisson": [0.004090, 0.029205, 0.091523, 0.094999, 0.103549],
    "logistic within": [0.017849, 0.063431, 0.268413, 0.278440, 0.285522],
    "cox": [0.006358, 0.037230, 0.151097, 0.167183, 0.164612],
}


@pytest.mark.parametrize("case", ERRORS)
def test_errors_are_clustered_by_patient_as_in_r(tmp_path, case):
    outcome, _, within = case.partition(" ")
    study = patient_study(outcome, model={"hospital_intercepts": bool(within)})
    run = run_study(tmp_path, visits(), study)
    slopes = run.coefficients.filter(~pl.col("term").str.contains("intercept"))
    np.testing.assert_allclose(slopes["std_error"], ERRORS[case], atol=2e-6)
    assert "300 rows of 119 patients" in run.page


def test_recurrent_infections(tmp_path):
    """coxph(Surv(gap, status) ~ age + treat + sex + strata(site), cluster = patient_id)"""
    table = pl.read_csv(shared("data/r-tables/cgd.csv"))
    frames = {site: rows for (site,), rows in table.partition_by("site", as_dict=True).items()}
    data = {"label": "status", "classes": [0, 1], "time": "gap", "numeric": ["age"]}
    data["categorical"] = {"treat": ["placebo", "rIFN-g"], "sex": ["female", "male"]}
    run = run_study(tmp_path, frames, study_of(data, {"kind": "cox"}))
    np.testing.assert_allclose(
        run.coefficients["std_error"], [0.014419, 0.309513, 0.363924], atol=2e-6
    )
    assert "128 patients" in run.page


def test_a_level_of_many_rows_and_few_patients_is_refused(tmp_path):
    frames = {name: frame.with_columns(sex=pl.lit("F")) for name, frame in visits().items()}
    few = pl.when(pl.col("patient_id").is_between(45, 48)).then(pl.lit("M")).otherwise("sex")
    frames["h00"] = frames["h00"].with_columns(sex=few)
    assert (frames["h00"]["sex"] == "M").sum() > 10
    with pytest.raises(StudyError, match="too few patients have sex=M"):
        run_study(tmp_path, frames, patient_study())


def test_a_holdout_keeps_patients_whole(tmp_path):
    file = write_tables(tmp_path, visits())["h00"]
    cohort = cohort_of(patient_study(data={"holdout": 0.3}), file)
    held = held_out(cohort)
    assert 0.15 < held.mean() < 0.45
    assert not set(cohort.patients[held]) & set(cohort.patients[~held])


def test_a_change_of_many_rows_of_one_patient_hides_nobody(tmp_path):
    frame, study = visits()["h00"], patient_study()
    more = frame[:40].with_columns(pl.col("dose") + 0.001, patient_id=pl.lit(1000, pl.Int64))
    files = write_tables(tmp_path, {"before": frame, "after": pl.concat([frame, more])})
    before, after = (cohort_of(study, file) for file in files.values())
    row_record.counted_statistics(before, tmp_path / "added", b"1", is_policed=True)
    assert len(row_record.usable(after, tmp_path / "added").row_keys) == len(frame)
    row_record.counted_statistics(after, tmp_path / "removed", b"1", is_policed=True)
    with pytest.raises(WardfedError, match="to hide one from the others"):
        row_record.usable(before, tmp_path / "removed")
