"""What a regression in a plan must not fit or test, and that the other analyses stand."""

import json

import numpy as np
import polars as pl
import pytest

from harness import shared
from table_studies import (
    cohort_of,
    patient_study,
    patients,
    plan_of,
    run_study,
    study_of,
    write_tables,
)
from wardfed_client.data.tables.rows import Rows
from wardfed_client.models.regression import magnitudes
from wardfed_client.models.regression.splines import bend
from wardfed_client.prediction.evaluate import evaluate
from wardfed_client.prediction.predict import predict
from wardfed_client.runtime.runner import Runner
from wardfed_common.errors import StudyError, WardfedError

ROW = pl.int_range(pl.len())
DATA = {
    "numeric": ["age", "dose", "pressure"],
    "categorical": {"sex": ["F", "M"], "stage": ["I", "II", "III"]},
    "missing": "drop",
}


def linear(name, terms, **rest):
    return {"name": name, "kind": "linear", "formula": f"pressure ~ {terms}", **rest}


def failures(run):
    analyses = json.loads((run.save() / "plan.json").read_bytes())["analyses"]
    return {name: each["failure"] for name, each in analyses.items() if each["failure"]}


def test_a_term_that_rests_on_a_few_patients_is_refused_before_any_sum_of_it(tmp_path):
    frames = patients()
    rows = pl.concat(frames.values())
    age, dose = rows.sort("age")["age", "dose"].row(-1)
    oldest = f"dose * (age == {age})"
    terms = {
        "steep": "exp(age - 75)",
        "alone": f"I({oldest})",
        "raised": f"I(1000.5 + {oldest})",
        "tail": f"rcs(age, 50, 60, {age - 0.1}, 110, 120)",
        "huge": "exp(age)",
    }
    plan = [linear(name, term) for name, term in terms.items()]
    run = run_study(tmp_path, frames, plan_of(DATA, *plan, linear("fine", "I(age^2)")))
    causes = failures(run)
    assert "too large to be summed" in causes.pop("huge")
    assert causes.keys() == {"steep", "alone", "raised", "tail"}
    assert all("rests on a few patients" in cause for cause in causes.values())
    opened = np.concatenate([part.wide.ravel() for sums in run.totals for part in sums.values()])
    assert not np.isclose(opened, dose, 0, 1e-9).any()


@pytest.mark.parametrize(("spread", "most"), [(1.0, 0), (1.5, 0.02)])
def test_costs_and_laboratory_values_pass(spread, most):
    draws, term = np.random.default_rng(0), {"x": lambda columns: columns["x"]}
    samples = (Rows({"x": draws.lognormal(7, spread, 300)}, np.zeros(1)) for _ in range(200))
    sums = (magnitudes.sums(term, rows)[magnitudes.key("x")] for rows in samples)
    assert np.mean([magnitudes.rests_on_few(each, 5) for each in sums]) <= most


def test_a_hospitals_objection_fails_one_analysis_before_its_products_are_sealed(tmp_path):
    """Outside h00, one patient has stage III."""
    frames = patients()
    for name in ("h01", "h02"):
        is_lone, others = (ROW == 0) & (name == "h01"), pl.col("stage").replace("III", "II")
        frames[name] = frames[name].with_columns(
            stage=pl.when(is_lone).then(pl.lit("III")).otherwise(others)
        )
    plan = linear("staged", "stage"), linear("sexes", "sex", subgroups=["stage"])
    run = run_study(tmp_path, frames, plan_of(DATA, *plan))
    assert "outside one hospital too few patients have stage=III" in failures(run)["staged"]
    assert "There are no subgroups by stage" in run.page
    assert len(run.table("sexes", "coefficients")) == 2
    assert len(run.state.progress) == 1
    with pytest.raises(StudyError, match="outside one hospital too few patients have stage=III"):
        run_study(tmp_path, frames, patient_study("linear"))


def test_no_comparison_across_different_patients_and_its_advice_works(tmp_path):
    frames = {
        n: f.with_columns(dose=pl.when(ROW % 4 > 0).then("dose")) for n, f in patients().items()
    }
    plan = [
        linear("all", "age"),
        linear("same", "age", keep="!is.na(dose)"),
        linear("wrong", "age + log(dose)", compare="all"),
        linear("right", "age + log(dose)", compare="same"),
    ]
    run = run_study(tmp_path, frames, plan_of(DATA, *plan))
    assert "same patients. Give all keep = &#34;!is.na(dose)&#34;" in run.page
    assert run.table("wrong", "tests")["term"].to_list() == ["age", "log(dose)"]
    tests = dict(run.table("right", "tests")["term", "statistic"].rows())
    assert tests["F against same"] == pytest.approx(tests["log(dose)"])
    model = run.save() / "analyses/same/model"
    assert evaluate(model, tmp_path / "h00.csv")["evaluated_rows"] == 112
    frames["h00"].select("age").write_csv(tmp_path / "new.csv")
    assert predict(model, tmp_path / "new.csv")["prediction"].count() == 150


def test_clustered_covariances_are_sealed_only_among_many_hospitals(tmp_path):
    """m = lm(pressure ~ age + stage, d); linearHypothesis(m, ..., vcov. = vcovCL(m, ~hospital))"""
    study = plan_of(DATA, linear("m", "age + stage", standard_errors="clustered"))
    many = run_study(tmp_path / "many", patients(sizes=[40] * 12), study)
    assert many.table("m", "tests")["statistic"][1] == pytest.approx(19.86486)
    few = run_study(tmp_path / "few", patients(), study)
    assert few.table("m", "tests")["statistic"].is_null().to_list() == [False, True]
    assert few.table("m", "covariance").null_count().sum_horizontal().item() == 12
    assert "joint tests and bands need 10 hospitals" in few.page


def test_a_hospital_with_no_rows_in_an_analysis_is_no_cluster_and_has_no_intercept(tmp_path):
    frames = patients(sizes=(90, 80, 70, 60))
    frames["h03"] = frames["h03"].with_columns(sex=pl.lit("F"))
    men = linear("men", "age + hospital", keep='sex == "M"', standard_errors="clustered")
    study = plan_of(DATA | {"differs": ["sex"]}, men)
    with_empty = run_study(tmp_path / "4", frames, study)
    without = run_study(tmp_path / "3", dict([*frames.items()][:3]), study)
    for name, columns in {"coefficients": ["std_error", "p_value"], "fit": ["aic"]}.items():
        np.testing.assert_allclose(*(r.table("men", name)[columns] for r in (with_empty, without)))


def test_knots_stay_where_they_were_when_a_hospital_joins(tmp_path):
    frames, study = patients(sizes=(150, 90, 80, 120)), plan_of(DATA, linear("m", "rcs(age, 3)"))
    before = run_study(tmp_path / "3", dict([*frames.items()][:3]), study)
    after = run_study(tmp_path / "4", frames, study, before=before)
    files = (run.save() / "analyses/m/model/model.json" for run in (before, after))
    old, new = (json.loads(file.read_bytes()) for file in files)
    assert old["formula"] == new["formula"]
    assert after.table("m", "fit")["rows", "converged"].row(0) == (440, True)


def test_each_analysis_judges_its_own_convergence(tmp_path):
    data = DATA | {"categorical": {"ill": ["no", "yes"]}}
    slow = {"name": "slow", "kind": "logistic", "formula": "ill ~ age + dose"}
    study = plan_of(data, linear("fast", "age"), slow, training={"rounds": 3})
    run = run_study(tmp_path, patients(), study)
    assert [run.table(name, "fit")["converged"].item() for name in ("fast", "slow")] == [
        True,
        False,
    ]
    assert run.page.count("Not converged") == 1


def test_subgroups_need_a_plain_first_term(tmp_path):
    with pytest.raises(WardfedError, match="one column, and no spline"):
        run_study(tmp_path, patients(), plan_of(DATA, linear("m", "rcs(age)", subgroups=["sex"])))


@pytest.mark.parametrize(
    ("outcome", "model"), [("cox", {}), ("linear", {"hospital_intercepts": 1})]
)
@pytest.mark.parametrize("column", ["dose", "stage=I"])
def test_no_penalty_makes_up_the_effect_of_a_hospitals_own_column(tmp_path, outcome, model, column):
    def constant(place):
        stage = pl.col("stage").replace("I", "II") if place else pl.lit("I")
        return {"dose": place + 0.5} if column == "dose" else {"stage": stage}

    frames = {n: f.with_columns(**constant(at)) for at, (n, f) in enumerate(patients().items())}
    study = patient_study(outcome, {"differs": ["dose", "stage"]}, model | {"l2": 0.01})
    with pytest.raises(StudyError, match=f"{column} is constant within each hospital") as error:
        run_study(tmp_path, frames, study)
    assert "l2" not in str(error.value)


def test_overdispersed_visits(tmp_path):
    """m = glm(visits ~ chronic + school + health + gender + insurance + afam + married, poisson)"""
    table = pl.read_csv(shared("data/r-tables/nmes.csv"))
    frames = {
        region: rows for (region,), rows in table.partition_by("region", as_dict=True).items()
    }
    levels = {"health": ["average", "excellent", "poor"], "gender": ["female", "male"]}
    levels |= dict.fromkeys(["insurance", "afam", "married"], ("no", "yes"))
    data = {"label": "visits", "numeric": ["chronic", "school"], "categorical": levels}
    robust = run_study(tmp_path / "a", frames, study_of(data, {"kind": "poisson"}))
    assert robust.coefficients["p_value"][-1] == pytest.approx(0.1948709, abs=1e-6)  # sandwich(m)
    assert pl.read_csv(robust.save() / "fit.csv")["dispersion"].item() == pytest.approx(6.96705)
    study = study_of(data, {"kind": "poisson", "standard_errors": "model"})
    plain = run_study(tmp_path / "b", frames, study)
    assert plain.coefficients["p_value"][-1] < 0.001
    assert "The dispersion is 6.97" in plain.page


def test_a_study_that_ends_during_a_splines_quantiles_keeps_its_other_fits(tmp_path):
    short = plan_of(DATA, linear("line", "age"))
    sums = len(run_study(tmp_path / "short", patients(), short).totals) - 1
    study = plan_of(DATA, linear("line", "age"), linear("bent", "rcs(age)"))
    run = run_study(tmp_path, patients(), study, most_sums=sums)
    assert run.table("line", "coefficients")["estimate"][1] > 0
    assert failures(run) == {"bent": "the study ended before it did"}


def test_a_spline_of_a_skewed_column_with_tied_quantiles_is_fitted(tmp_path):
    """Its bends are all but collinear. The answer is least squares by the singular values."""
    skewed = (pl.col("dose") ** 3.5 / 10).floor()
    frames = {name: frame.with_columns(dose=skewed) for name, frame in patients().items()}
    run = run_study(tmp_path, frames, plan_of(DATA, linear("m", "rcs(dose, 7)")))
    saved = json.loads((run.save() / "analyses/m/model/model.json").read_bytes())
    knots, rows = saved["formula"]["terms"][0][0]["knots"], pl.concat(frames.values())
    x, y = rows["dose"].to_numpy(), rows["pressure"].to_numpy()
    basis = np.column_stack([x**0, x, *(bend(x, knots, k) for k in range(len(knots) - 2))])
    estimates, (squares,), *_ = np.linalg.lstsq(basis, y)
    assert 3 < len(knots) < 7
    np.testing.assert_allclose(run.table("m", "coefficients")["estimate"], estimates, rtol=1e-6)
    ratio = (y.var() * 300 / squares - 1) * (300 - len(knots)) / (len(knots) - 1)
    assert run.table("m", "tests")["statistic"][0] == pytest.approx(ratio)


def test_a_large_hospital_that_was_no_member_replays_a_model_without_objecting(tmp_path):
    study = patient_study("linear")
    run = run_study(tmp_path, patients(), study)
    (file,) = write_tables(tmp_path / "late", patients(1, [400])).values()
    replayed = Runner(cohort_of(study, file, "late").program).result(run.state, "it converged")
    assert replayed.metrics == run.metrics
