"""The federated fit against the pooled one, over the model contract."""

import numpy as np
import polars as pl
import pytest
from sklearn.linear_model import LogisticRegression, PoissonRegressor, Ridge

from pooled_fits import design, fitted, gaps, pool
from table_studies import OUTCOMES, patient_study, patients, run_study, study_of
from wardfed_common.errors import StudyError, WardfedError

GLMS = [outcome for outcome in OUTCOMES if outcome != "cox"]


def assert_pooled(run, frames, study, within=1e-6):
    assert run.outcome.converged
    assert max(gaps(run.coefficients, pool(frames), study)) < within


@pytest.mark.parametrize("outcome", OUTCOMES)
def test_each_model_is_the_pooled_fit_of_every_row_despite_a_holdout(tmp_path, outcome):
    interactions = [["age", "sex"], ["sex", "stage"], ["dose", "dose"]]
    study = patient_study(outcome, {"holdout": 0.25}, {"interactions": interactions})
    run = run_study(tmp_path, patients(), study)
    assert_pooled(run, patients(), study)
    assert run.outcome.rounds <= 10


@pytest.mark.parametrize("outcome", ["linear", "logistic", "poisson"])
@pytest.mark.parametrize("errors", ["model", "clustered"])
def test_intervals_and_p_values(tmp_path, outcome, errors):
    frames, study = (
        patients(sizes=[60] * 6),
        patient_study(outcome, {}, {"standard_errors": errors}),
    )
    table, fit = run_study(tmp_path, frames, study).coefficients, fitted(pool(frames), study)
    terms = table["term"].to_list()
    np.testing.assert_allclose(table["p_value"], fit.pvalues[terms], atol=1e-5)
    np.testing.assert_allclose(table["ci_low", "ci_high"], fit.conf_int().loc[terms], atol=1e-5)
    if outcome != "linear":
        ratios = table["odds_ratio" if outcome == "logistic" else "rate_ratio"]
        np.testing.assert_allclose(ratios[1:], np.exp(fit.params[terms[1:]]), rtol=1e-6)


@pytest.mark.parametrize("outcome", GLMS)
@pytest.mark.parametrize("errors", ["model", "clustered"])
def test_hospital_intercepts(tmp_path, outcome, errors):
    model = {"hospital_intercepts": True, "standard_errors": errors}
    frames, study = patients(), patient_study(outcome, {"holdout": 0.2}, model)
    run = run_study(tmp_path, frames, study)
    assert_pooled(run, frames, study, 1e-5)
    assert run.coefficients["term"].str.contains("intercept of").sum() >= 3


def test_clustered_cox_errors(tmp_path):
    frames = patients(sizes=[50] * 6)  # lifelines' robust errors are exact only without ties
    study = patient_study("cox", {"time": "exact_months"}, {"standard_errors": "clustered"})
    assert_pooled(run_study(tmp_path, frames, study), frames, study, 1e-5)


@pytest.mark.filterwarnings("ignore:Maximum Likelihood")  # the pooled dummy runs off for ever
@pytest.mark.parametrize("outcome", ["logistic", "poisson", "multinomial"])
def test_a_hospital_without_one_outcome_has_no_finite_intercept(tmp_path, outcome):
    frames = patients(sizes=(150, 90, 60, 40))
    frames["h03"] = frames["h03"].with_columns(
        ill=pl.lit("yes"), visits=0, grade=pl.col("grade").replace("low", "mid")
    )
    label = OUTCOMES[outcome]["label"]
    study = patient_study(outcome, {"differs": [label]}, {"hospital_intercepts": True})
    table = run_study(tmp_path, frames, study).coefficients
    assert "(intercept of h03)" not in table["term"]
    assert gaps(table, pool(frames), study)[0] < 1e-5


@pytest.mark.parametrize("outcome", ["linear", "logistic", "poisson"])
def test_l2_is_scikit_learns_on_standardised_columns(tmp_path, outcome):
    study, rows = patient_study(outcome, {"exposure": None}, {"l2": 0.1}), pool(patients())
    x = design(rows, study).drop(columns="(intercept)")
    reference = {
        "linear": Ridge(alpha=0.1 * len(x)),
        "logistic": LogisticRegression(C=1 / (0.1 * len(x)), tol=1e-12, solver="newton-cholesky"),
        "poisson": PoissonRegressor(alpha=0.1, tol=1e-12, solver="newton-cholesky"),
    }[outcome].fit((x - x.mean()) / x.std(ddof=0), rows[study.data.label])
    slopes = run_study(tmp_path, patients(), study).coefficients["estimate"][1:]
    np.testing.assert_allclose(slopes, reference.coef_.ravel() / x.std(ddof=0), atol=1e-7)


def test_uniform_weighting_counts_each_hospital_once(tmp_path):
    study, rows = patient_study(training={"weighting": "uniform"}), pool(patients())
    x = design(rows, study).drop(columns="(intercept)")
    reference = LogisticRegression(C=np.inf, tol=1e-12, solver="newton-cholesky")
    reference.fit(x, rows["ill"], 1 / rows.groupby("site")["age"].transform("size"))
    table = run_study(tmp_path, patients(), study).coefficients
    np.testing.assert_allclose(table["estimate"][1:], reference.coef_[0], atol=1e-7)
    assert table["std_error"].is_null().all()


@pytest.mark.parametrize("seed", range(5))
def test_awkward_hospitals_and_scales_need_no_tuning(tmp_path, seed):
    frames = patients(seed + 1, sizes=(400, 5, 60, 30))
    frames["h02"] = frames["h02"].filter(ill="yes")
    scaled = (pl.col("age") * 1e4, pl.col("dose") * 1e-2)
    frames = {name: frame.with_columns(scaled) for name, frame in frames.items()}
    run = run_study(tmp_path, frames, patient_study())
    assert_pooled(run, frames, patient_study())
    assert run.outcome.rounds + 2 <= 12


def heavy_tailed_counts():
    random_ = np.random.default_rng(3)
    x = random_.exponential(1, (3, 200)) ** 2
    x[0, 0] = 60
    counts = random_.poisson(np.exp(0.2 * x - 1))
    frames = {f"h{i}": pl.DataFrame({"x": x[i], "y": counts[i]}) for i in range(3)}
    return frames, study_of({"label": "y", "numeric": ["x"]}, {"kind": "poisson"})


def test_a_step_that_overshoots_is_taken_back(tmp_path):
    frames, study = heavy_tailed_counts()
    run = run_study(tmp_path, frames, study)
    assert np.diff(run.progress.history[:, 1]).max() > 0
    assert_pooled(run, frames, study)


def test_an_overshoot_among_absences_still_ends_at_the_pooled_fit(tmp_path):
    frames, study = heavy_tailed_counts()
    assert_pooled(run_study(tmp_path, frames, study, absent=0.3), frames, study)


@pytest.mark.parametrize("outcome", OUTCOMES)
def test_absences_do_not_move_the_fit(tmp_path, outcome):
    frames, study = patients(sizes=[50] * 8), patient_study(outcome)
    assert_pooled(run_study(tmp_path, frames, study, absent=0.2), frames, study)


def test_a_continued_study_reaches_the_new_pooled_fit_sooner(tmp_path):
    frames, study = patients(sizes=(900, 700, 600, 40)), patient_study()
    before = run_study(tmp_path / "a", dict([*frames.items()][:3]), study)
    after = run_study(tmp_path / "b", frames, study, before=before)
    assert_pooled(after, frames, study)
    assert after.outcome.rounds < before.outcome.rounds


@pytest.mark.parametrize("outcome", ["logistic", "cox"])
def test_gradient_steps_reach_the_same_two_fits(tmp_path, outcome):
    training = {"step_size": 0.4, "penalty": 2.0, "local_steps": 5, "rounds": 500}
    data = {"holdout": 0.2}
    by_gradient = run_study(
        tmp_path / "a", patients(), patient_study(outcome, data, training=training)
    )
    by_newton = run_study(tmp_path / "b", patients(), patient_study(outcome, data))
    assert by_gradient.outcome.converged
    np.testing.assert_allclose(by_gradient.progress.centre, by_newton.progress.centre, atol=1e-4)


def test_fedavg_on_batches_comes_near_and_is_marked_unconverged(tmp_path):
    training = {"algorithm": "fedavg", "batch_size": 32, "rounds": 60}
    study = patient_study(data={"holdout": 0.2}, training=training)
    run = run_study(tmp_path, patients(), study)
    assert 1e-3 < gaps(run.coefficients, pool(patients()), study)[0] < 0.6
    assert not run.coefficients["converged"].any()
    assert "Not converged" in run.page


def changed(*columns, **named):
    return {name: frame.with_columns(*columns, **named) for name, frame in patients().items()}


ILL, STAGE_3 = pl.col("ill"), pl.col("stage") == "III"


@pytest.mark.parametrize(
    ("outcome", "frames", "message"),
    [
        ("logistic", changed(dose=(ILL == "yes") * 5 + pl.col("dose") / 9), "separation: dose can"),
        (
            "logistic",
            changed(pl.when(STAGE_3).then(pl.lit("no")).otherwise(ILL).alias("ill")),
            "separation: stage=III can",
        ),
        ("poisson", changed(visits=pl.col("visits") * ~STAGE_3), "separation: stage=III can"),
        ("cox", changed(died=pl.col("died") * ~STAGE_3), "separation: stage=III can"),
        ("linear", changed(dose=pl.col("age") * 12 + 3), "collinear columns: age, dose\\."),
        ("logistic", changed(dose=STAGE_3 * 2), "collinear columns: dose, stage=III\\."),
        ("cox", changed(dose=pl.col("age").mean()), "dose is constant within each hospital"),
        ("linear", changed(dose=0.1), "dose is constant"),
        ("linear", changed(pl.col("stage").replace("II", "I")), "no complete row has stage=II:"),
        ("logistic", changed(ill=pl.lit("no")), "no complete row has ill=yes"),
    ],
)
def test_what_cannot_be_fitted_is_named(tmp_path, outcome, frames, message):
    with pytest.raises(StudyError, match=message):
        run_study(tmp_path, frames, patient_study(outcome, {"holdout": 0.2}))


def test_l2_fits_what_is_separated_and_collinear(tmp_path):
    frames = changed(dose=(ILL == "yes") * 1.0, age=(ILL == "yes") * 2.0)
    run = run_study(tmp_path, frames, patient_study(model={"l2": 0.01}))
    assert run.outcome.converged
    assert run.metrics["accuracy"] == 1


def test_gradient_steps_refuse_what_only_newton_gives(tmp_path):
    study = patient_study(model={"hospital_intercepts": True}, training={"algorithm": "fedavg"})
    with pytest.raises(WardfedError, match="need the default training"):
        run_study(tmp_path, patients(), study)


@pytest.mark.parametrize(
    "remedy",
    [
        {"categorical": {"stage": {"I": "I", "later": ["II", "III"]}}},
        {"categorical": {"stage": ["I", "II"]}, "keep": [{"column": "stage", "none_of": "III"}]},
    ],
)
def test_the_advice_for_a_level_with_no_complete_row_works(tmp_path, remedy):
    frames, drop = changed(age=pl.when(~STAGE_3).then("age")), {"missing": "drop"}
    with pytest.raises(StudyError, match=r"no complete row has stage=III: group .* data\.keep"):
        run_study(tmp_path, frames, patient_study(data=drop))
    assert run_study(tmp_path, frames, patient_study(data=drop | remedy)).outcome.converged
