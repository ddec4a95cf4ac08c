"""Regressions in a plan, against R on the pooled rows `d` of `patients()`."""

import json

import numpy as np
import polars as pl
import pytest

import wardfed
from table_studies import patients, plan_of, run_study, tables_in
from wardfed_client.models.regression.splines import bend
from wardfed_client.prediction.evaluate import evaluate
from wardfed_client.prediction.predict import predict

DATA = {
    "numeric": ["age", "dose", "pressure", "visits", "years", "months"],
    "categorical": {
        "sex": ["F", "M"],
        "stage": ["I", "II", "III"],
        "ill": ["no", "yes"],
        "grade": ["low", "mid", "high"],
        "died": [0, 1],
        "region": ["north", "south"],
    },
    "display": {"age": "Age", "sex": "Sex", "sex=M": "male", "stage": "Stage", "stage=I": "early"},
    "per": {"age": 10},
}
SPLINE = "rcs(age, 50, 60, 68, 80)"
PLAN = {
    "spline": ("logistic", f"ill ~ sex + {SPLINE} + log(dose) + stage", {"compare": "line"}),
    "line": ("logistic", "ill ~ sex + age", {"subgroups": ["stage"], "compare": "null"}),
    "null": ("logistic", "ill ~ 1", {}),
    "three": ("linear", "pressure ~ sex * stage * dose + offset(age / 10)", {"compare": "one"}),
    "one": ("linear", "pressure ~ sex + offset(age / 10)", {}),
    "robust": ("linear", "pressure ~ age + stage", {"standard_errors": "robust"}),
    "rate": ("poisson", "visits ~ sex + stage + sqrt(dose) + offset(log(years))", {"compare": "r"}),
    "r": ("poisson", "visits ~ sex + offset(log(years))", {}),
    "cox": (
        "cox",
        "Surv(months, died) ~ sex + rcs(age, 50, 65, 80) + offset(dose / 10)",
        {"standard_errors": "robust"},
    ),
    "regions": ("cox", "Surv(months, died) ~ sex + age", {"subgroups": ["region"]}),
    "within": ("logistic", "ill ~ sex + age + hospital", {"compare": "hospitals"}),
    "hospitals": ("logistic", "ill ~ hospital", {}),
    "classes": ("logistic", "grade ~ stage + age", {}),
    "quantiles": ("linear", "pressure ~ rcs(age, 4) * sex", {}),
}


def frames():
    return {
        name: frame.with_columns(region=pl.lit("north" if name == "h00" else "south"))
        for name, frame in patients().items()
    }


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    plan = [{"name": n, "kind": kind, "formula": f, **rest} for n, (kind, f, rest) in PLAN.items()]
    study = plan_of(DATA, *plan, analyst="office")
    return run_study(tmp_path_factory.mktemp("plan"), frames(), study)


def close(found, expected):
    np.testing.assert_allclose(np.ravel(found), np.ravel(expected), rtol=2e-5, atol=1e-7)


def assert_tests(run, analysis, expected):
    """Each term's statistic, degrees of freedom and, if it is given, p-value."""
    found = {term: rest for term, *rest in run.table(analysis, "tests").rows()}
    for term, figures in expected.items():
        close(found[term][: len(figures)], figures)


def test_a_column_of_0_and_1_is_an_event_or_a_count_and_levels_give_a_trend(tmp_path):
    """glm(died ~ as.numeric(factor(stage)), poisson, d), with sandwich::sandwich, and

    coxph(Surv(pmin(months, 20), ifelse(months > 20, 0, died)) ~ sex + strata(site), d)
    """
    formulas = {
        "risk": ("poisson", "died ~ as.numeric(stage)"),
        "coded": ("cox", "Surv(pmin(months, 20), ifelse(months > 20, 0, died)) ~ sex"),
        "derived": ("cox", "survival::Surv(pmin(months, 20), early) ~ sex"),
    }
    data = DATA | {"derive": {"early": "ifelse(died == 1 & months <= 20, 1, 0)"}}
    plan = ({"name": n, "kind": kind, "formula": f} for n, (kind, f) in formulas.items())
    run = run_study(tmp_path, frames(), plan_of(data, *plan))
    found = {name: run.table(name, "coefficients")["estimate", "std_error"] for name in formulas}
    close(found["risk"], [[-0.66577049, 0.114104352], [0.15280478, 0.046265883]])
    close([found["coded"], found["derived"]], [0.83005619, 0.15903532] * 2)
    assert "Hazard of early == 1, with not (early == 1) as censored" in run.page


def test_a_spline_beside_a_logarithm(run):
    """m = glm(ill ~ sex + rcs(age, c(50, 60, 68, 80)) + log(dose) + stage, binomial, d)

    car::Anova(m, type = 3, test = "Wald"); anova(glm(ill ~ sex + age, binomial, d), m)
    """
    table = run.table("spline", "coefficients")
    assert table["term"][1:6].to_list() == ["sex=M", "age", "age'", "age''", "log(dose)"]
    close(
        table["estimate"][:6], [1.807145, 0.5677722, -0.0406634, 0.2581718, -0.7911214, -0.454227]
    )
    close(table["std_error"][:5], [2.009608, 0.2430234, 0.03765885, 0.1459088, 0.4931181])
    tests = {
        SPLINE: [8.18082, 3, 0.0424188],
        f"{SPLINE}: non-linear": [3.55713, 2],
        "stage": [4.03522, 2, 0.1329732],
        "likelihood ratio against line": [15.515503, 5, 0.0083725],
    }
    assert_tests(run, "spline", tests)
    close(run.table("spline", "fit")["log_likelihood", "aic"], [-193.9776, 403.9553])
    close(run.table("spline", "covariance").filter(term="age")["age'"], -0.004753523)


def test_the_basis_is_that_of_rms():
    """Hmisc::rcspline.eval(c(1, 3, 6, 20), knots = c(2, 4, 5, 9))"""
    x, knots = np.array([1.0, 3, 6, 20]), (2, 4, 5, 9)
    close(bend(x, knots, 0), [0, 0.02040816327, 1.27040816327, 18.85714285714])
    close(bend(x, knots, 1), [0, 0, 0.137755102, 4.285714286])


def test_default_knots_are_at_harrells_quantiles_and_are_saved(run):
    """attr(rms::rcs(d$age, 4), "parms")"""
    saved = json.loads((run.save() / "analyses/quantiles/model/model.json").read_bytes())
    knots = saved["formula"]["terms"][0][0]["knots"]
    np.testing.assert_allclose(knots, [47.195, 58.83, 66.47, 78.535], atol=0.5)
    assert ", ".join(f"{knot:.6g}" for knot in knots) in run.page


def test_a_curve_is_the_difference_of_two_predictions_within_the_usual_ages(run, tmp_path):
    curve, ages = run.table("spline", "splines"), pl.concat(frames().values())["age"]
    new = curve.select(age="value", dose=1, sex=pl.lit("F"), stage=pl.lit("I"))
    p = wardfed.load_model(run.save() / "analyses/spline/model").predict(new)["probability"]
    odds, reference = p / (1 - p), curve["value"] == curve["reference"]
    close(curve["odds_ratio"], odds / odds.filter(reference).item())
    assert curve.filter(reference)["std_error"].item() == 0
    assert (ages < curve["value"].min()).sum() >= 5 <= (ages > curve["value"].max()).sum()


def test_an_interaction_of_three_with_an_offset(run):
    """m = lm(pressure ~ sex * stage * dose + offset(age / 10), d); car::Anova(m, type = 3)"""
    table = run.table("three", "coefficients")
    close(table["estimate"].gather([0, -2, -1]), [124.9452, 0.9094073, -2.381556])
    close(table["std_error"].gather([0, -2, -1]), [3.297381, 1.597532, 1.604393])
    tests = {"sex:stage": [0.88354, 2, 0.4144346], "sex:stage:dose": [2.01927, 2, 0.1346278]}
    assert_tests(run, "three", tests | {"F against one": [13.89161, 10]})
    close(run.table("three", "fit")["log_likelihood", "aic"], [-1135.183, 2296.366])


def test_robust_errors(run):
    """sandwich::sandwich(lm(pressure ~ age + stage, d)), and

    coxph(Surv(months, died) ~ sex + rcs(age, c(50, 65, 80)) + offset(dose / 10)
          + strata(hospital), d, robust = TRUE)
    """
    errors = run.table("robust", "coefficients")["std_error"]
    close(errors, [4.375986, 0.06421116, 1.633702, 1.648638])
    assert_tests(run, "robust", {"stage": [25.78461, 2, 4.754e-11]})
    cox = run.table("cox", "coefficients")
    close(cox["estimate"], [0.9108441, 0.03059664, 0.01251646])
    close(cox["std_error"], [0.1502907, 0.01754308, 0.02082547])
    close(run.table("cox", "fit")["log_likelihood", "aic"], [-813.733, 1633.466])


def test_counts_have_robust_errors_and_a_dispersion(run):
    """m = glm(visits ~ sex + stage + sqrt(dose) + offset(log(years)), poisson, d)

    sandwich(m); lmtest::waldtest(the model of sex alone, m, vcov = sandwich, test = "Chisq")
    """
    table = run.table("rate", "coefficients")
    close(table["estimate"], [0.8041015, 0.4708273, 0.1403376, 0.6662528, -0.7274583])
    close(table["std_error"], [0.1900074, 0.1109688, 0.1448975, 0.1380865, 0.08993419])
    assert_tests(run, "rate", {"stage": [27.61383, 2], "Wald against r": [92.66792, 3]})
    fit = run.table("rate", "fit")["log_likelihood", "aic", "dispersion"]
    close(fit, [-584.3688, 1178.738, 1.899554])


def test_models_of_intercepts_alone_and_of_three_classes(run):
    """glm(ill ~ 1), glm(ill ~ hospital), glm(ill ~ sex + age + hospital), and nnet::multinom"""
    close(run.table("null", "coefficients")["estimate"], 0.1335314)
    aics = [run.table(name, "fit")["aic"] for name in ("null", "hospitals", "within", "classes")]
    close(aics, [416.554, 419.1004, 413.055, 642.2955])
    assert_tests(run, "within", {"likelihood ratio against hospitals": [10.045432, 2]})
    assert_tests(run, "classes", {"stage": [12.56205, 4]})


def test_effects_within_subgroups(run):
    """glm(ill ~ stage + stage:sex + age, binomial, d), and the Wald test of sex:stage"""
    table = run.table("line", "subgroups")
    assert table["level", "n"].rows() == [("I", 99), ("II", 101), ("III", 100)]
    close(table["estimate"], [-0.04130517, 0.93817720, 0.92214335])
    close(table["std_error"], [0.40658835, 0.41293324, 0.42637242])
    close(
        table["interaction_statistic", "interaction_df", "p_interaction"][0], [3.72457, 2, 0.155318]
    )
    shown = tables_in(run.page)["Subgroup"]
    assert shown["Stage"][-1] == "0.155"
    assert shown["\u2003early"][:2] == ["99", "0.960 (0.432 to 2.13)"]


def test_subgroups_of_whole_hospitals_in_a_stratified_model(run):
    """coxph(Surv(months, died) ~ I(man & north) + I(man & south) + age + strata(hospital), d)"""
    table = run.table("regions", "subgroups")
    close(table["estimate", "std_error"], [[1.09261778, 0.220992313], [0.71517067, 0.199328644]])


def test_the_report_has_display_names_and_units_and_the_file_has_neither(run):
    estimate = run.table("robust", "coefficients").filter(term="age")["estimate"].item()
    close(estimate, 0.5235164)
    assert '<th scope="row">Age (per 10)</th><td>5.235</td><td>0.642</td>' in run.page
    assert "Sex=male" in run.page
    assert "Convergence" not in run.page


def test_a_saved_model_needs_only_its_own_columns(run, tmp_path):
    """predict(m, d[1:3, ], type = "response")"""
    first, file = frames()["h00"][:3], tmp_path / "new.csv"
    first["sex", "age", "dose", "stage"].write_csv(file)
    found = predict(run.save() / "analyses/spline/model", file)["probability"]
    close(found, [0.3827161, 0.6605855, 0.7037544])
    first.select("sex", "dose", "stage", aar="years").write_csv(file)
    (own := tmp_path / "columns.toml").write_text('names = { years = "aar", age = "alder" }')
    found = predict(run.save() / "analyses/rate/model", file, own)["prediction"]
    close(found, [2.189568, 6.836975, 3.478686])
    pl.concat(frames().values())["sex", "age", "dose", "stage", "ill"].write_csv(file)
    close(evaluate(run.save() / "analyses/spline/model", file)["log_loss"], 193.9776 / 300)


def test_the_analyst_writes_what_a_hospital_does_and_the_plan_is_short(run):
    ours, theirs = (
        {f.relative_to(top): f.read_bytes() for f in top.rglob("*") if f.is_file()}
        for top in (run.save(), run.save("office"))
    )
    assert theirs.items() <= ours.items()
    assert all("this-hospital" in file.name for file in ours.keys() - theirs.keys())
    assert len(run.totals) <= 22
