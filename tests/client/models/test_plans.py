"""Several analyses in one study: their failures, their patients and their one report."""

import json
import shutil

import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.formula.api as smf

from in_memory import InMemory, restart_always
from pooled_fits import gaps
from private_studies import world_of
from published import HEART, complete, heart_files, heart_rows
from table_studies import patients, plan_of, run_study, tables_in
from wardfed_client.settings.study import read_study
from wardfed_common.errors import StudyError

ROW = pl.int_range(pl.len())
DATA = {
    "numeric": ["age", "dose", "pressure", "months"],
    "categorical": {"sex": ["F", "M"], "ill": ["no", "yes"], "died": [0, 1]},
    "missing": "drop",
}
TABLE = {"name": "table-1", "kind": "describe", "by": "sex", "columns": ["age", "dose"]}
CURVES = {"name": "curves", "kind": "kaplan_meier", "formula": "Surv(months, died) ~ sex"}


def linear(name, formula="pressure ~ age", **more):
    return {"name": name, "kind": "linear", "formula": formula, **more}


def lacking(frames, column, rows):
    return {
        name: f.with_columns(pl.when(~rows).then(column).alias(column))
        for name, f in frames.items()
    }


def assert_pooled(estimates, formula, frames):
    pooled = smf.ols(formula, pd.DataFrame(pl.concat(frames).to_dicts())).fit()
    np.testing.assert_allclose(sorted(estimates), sorted(pooled.params), atol=1e-8)


def test_one_that_cannot_be_fitted_says_why_and_the_others_finish(tmp_path):
    frames = patients()
    twice, nobody = linear("twice", "pressure ~ age + I(2 * age)"), linear("few", keep="age > 200")
    run = run_study(tmp_path, frames, plan_of(DATA, twice, linear("good"), nobody, TABLE))
    assert_pooled(run.table("good", "coefficients")["estimate"], "pressure ~ age", frames.values())
    index = json.loads((run.save() / "plan.json").read_text())["analyses"]
    assert [name for name, each in index.items() if each["failure"]] == ["twice", "few"]
    assert "collinear" in (run.save() / "analyses/twice/failure.txt").read_text()
    assert 'role="alert">few: No result: there are too few rows' in run.page
    assert run.metrics == {"analyses": 4, "failed_analyses": 2}
    with pytest.raises(StudyError, match=r"twice: collinear.*; few: "):
        run_study(tmp_path, frames, plan_of(DATA, twice, nobody))


def test_each_analysis_has_its_own_complete_rows_and_a_large_loss_is_announced(tmp_path):
    frames = lacking(patients(sizes=(200, 150, 150)), "dose", ROW % 5 < 2)
    old = linear("old", keep="age >= 60")
    run = run_study(
        tmp_path, frames, plan_of(DATA, linear("all"), linear("dose", "age ~ dose"), old)
    )
    assert_pooled(run.table("all", "coefficients")["estimate"], "pressure ~ age", frames.values())
    assert_pooled(run.table("dose", "coefficients")["estimate"], "age ~ dose", frames.values())
    young = sum(frame.select((pl.col("age") < 60).sum()).item() for frame in frames.values())
    assert tables_in(run.page)["Analysis"] == {
        "all": ["0", "0", "500", "500"],
        "dose": ["0", "200", "300", "300"],
        "old": [f"{young}", "0", *[f"{500 - young}"] * 2],
    }
    assert "Many eligible rows were left out: 40% in dose." in run.page


def test_a_few_set_aside_are_counted_but_cannot_be_worked_out(tmp_path):
    frames = lacking(patients(), "dose", ROW == 7)
    run = run_study(tmp_path, frames, plan_of(DATA, linear("a"), linear("b", "age ~ dose")))
    tables = tables_in(run.page)
    assert [*tables["Rows"].values()] == [["about 300"], ["<5"], ["297"]]
    assert tables["Analysis"]["a"] == tables["Analysis"]["b"] == ["0", "0", "297", "297"]
    assert "Column" not in tables and 'role="alert"' not in run.page
    listed = pl.read_csv(run.save("h01") / "rows-of-this-hospital.csv")
    assert listed.filter(a=0).rows() == [(9, 0, 0)]
    used = [frame.drop_nulls() for frame in frames.values()]
    assert_pooled(run.table("a", "coefficients")["estimate"], "pressure ~ age", used)


def test_more_than_a_few_set_aside_are_announced(tmp_path):
    frames = lacking(patients(), "dose", ROW < 3)
    run = run_study(tmp_path, frames, plan_of(DATA, linear("a"), linear("b", "age ~ dose")))
    assert 'role="alert">9 rows were set aside from every analysis' in run.page


@pytest.mark.parametrize(("every", "is_validated"), [(5, False), (2, True), (400, True)])
def test_folds_on_other_patients_cost_the_plan_no_rows(tmp_path, monkeypatch, every, is_validated):
    monkeypatch.setattr("lets_plot.plot.core.PlotSpec.to_svg", lambda _: "<svg plt-container>")
    size = 400 if is_validated else 130
    frames = lacking(patients(sizes=(size,) * 3), "dose", ROW % every == 1)
    both = (
        linear("all", validation="cross"),
        linear("dose", "pressure ~ age + dose", validation="cross"),
    )
    run = run_study(tmp_path, frames, plan_of(DATA, *both))
    complete = [frame.drop_nulls() for frame in frames.values()]
    used = complete if every == size else frames.values()  # three patients are set aside as ever
    assert_pooled(run.table("all", "coefficients")["estimate"], "pressure ~ age", used)
    assert_pooled(run.table("dose", "coefficients")["estimate"], "pressure ~ age + dose", complete)
    assert (run.save() / "analyses/all/validation.csv").exists()
    assert (run.save() / "analyses/dose/validation.csv").exists() == is_validated
    assert ("has folds too, on other patients" in run.page) != is_validated


def test_a_lasso_whose_folds_would_cost_rows_has_no_result(tmp_path):
    frames = lacking(patients(), "dose", ROW % 5 == 1)
    first, second = (
        linear("a", validation="cross"),
        linear("b", "pressure ~ age + dose", l1="cross"),
    )
    run = run_study(tmp_path, frames, plan_of(DATA, first, second))
    assert run.metrics == {"analyses": 2, "failed_analyses": 1}
    assert "'a' has folds too" in (run.save() / "analyses/b/failure.txt").read_text()
    assert run.table("a", "fit")["rows"].item() == 300


def test_a_gap_in_a_column_that_only_table_1_has_costs_no_patient(tmp_path):
    frames = lacking(patients(), "dose", ROW == 7)
    run = run_study(tmp_path, frames, plan_of(DATA, TABLE, linear("a", "pressure ~ age + sex")))
    assert [row[2] for row in tables_in(run.page)["Analysis"].values()] == ["300", "300"]


def test_every_table_and_figure_is_a_file_and_text_stays_text(tmp_path):
    data = DATA | {"display": {"age": "=1+1", "sex": "<b>Sex"}}
    run = run_study(
        tmp_path, patients(), plan_of(data, TABLE, CURVES, linear("a"), analyst="office")
    )
    tables, figures = ([*(run.save() / name).iterdir()] for name in ("tables", "figures"))
    assert (len(tables), len(figures)) == (run.page.count("<table>"), run.page.count("<figure"))
    assert "<b>" not in run.page
    cells = [line for path in tables for line in path.read_text("utf-8-sig").splitlines()]
    assert any("'=1+1" in line for line in cells) and not any(line[0] == "=" for line in cells)
    ours, theirs = ({*map(str, run.save(name).rglob("*.*"))} for name in ("h00", "office"))
    assert len(ours) == len(theirs) + 1
    assert (run.save("office") / "report.html").read_text("utf-8") == run.page


def test_a_plan_is_the_same_through_restarts_and_a_late_join(tmp_path, monkeypatch):
    frames = lacking(patients(sizes=(150, 90, 60, 80)), "dose", ROW == 7)
    study = {"name": "s", "data": DATA, "analysis": [TABLE, linear("a", "pressure ~ age")]}
    study["analysis"] += [linear("b", "age ~ dose")]
    world = world_of(tmp_path, frames, study | {"waiting": {"start_after": 100.0}}, monkeypatch)
    restart = restart_always(world)
    world.is_away = lambda name, request, waited: (
        restart(name, request, waited) or (name == "h03" and request.exchange < 6)
    )
    assert world.run_to_the_end()["converged"]
    used = [frame.drop_nulls() for frame in frames.values()]
    table = pl.read_csv(tmp_path / "h03/s/analyses/b/coefficients.csv")
    assert_pooled(table["estimate"], "age ~ dose", used)
    assert len({(tmp_path / name / "s/report.html").read_bytes() for name in frames}) == 1


def test_a_plan_that_ends_early_keeps_the_analyses_that_had_finished(tmp_path, monkeypatch):
    logistic = {"name": "slow", "kind": "logistic", "formula": "ill ~ rcs(age, 4)"}
    study = {"name": "s", "data": DATA, "analysis": [TABLE | {"columns": ["ill"]}, logistic]}
    world = world_of(tmp_path, patients(), study | {"waiting": {"drop_after": 500.0}}, monkeypatch)
    world.is_away = lambda name, request, _: name == "h02" and request.exchange > 3
    summary = world.run_to_the_end()
    assert not summary["failed"] and summary["metrics"]["failed_analyses"] == 1
    assert (tmp_path / "h00/s/analyses/table-1/table.csv").exists()


@pytest.mark.parametrize("change", ["leaves", "joins"])
def test_switzerland_leaves_the_heart_disease_study_or_joins_it_late(tmp_path, monkeypatch, change):
    """One kind of chest pain has a single Swiss patient."""
    study = shutil.copy(HEART / "study.toml", tmp_path)
    files = heart_files()
    world = InMemory(tmp_path, tmp_path / "study.toml", files, monkeypatch)
    world.is_away = lambda name, request, _: (
        name == "switzerland" and (request.exchange > 4) == (change == "leaves")
    )
    summary, rows = world.run_to_the_end(), heart_rows()
    assert summary["converged"] and ("switzerland" in summary["hospitals"]) == (change == "joins")
    used = []
    for name in summary["hospitals"]:
        listed = pl.read_csv(tmp_path / name / "heart-disease/rows-of-this-hospital.csv")
        numbers = listed.filter(model=1)["row of the file"].to_numpy()
        used += [*rows.index[rows["site"] == name][numbers - 1]]
    settings = read_study(tmp_path / study)
    eligible = complete(rows[rows["site"].isin(summary["hospitals"])], settings.data)
    print(change, len(eligible) - len(used), "set aside;", summary["exchanges"], "exchanges")
    assert 0 < len(eligible) - len(used) < (4 if change == "joins" else 45)
    table = pl.read_csv(tmp_path / "va/heart-disease/coefficients.csv")
    assert max(gaps(table, eligible.loc[used], settings)) < 1e-6
