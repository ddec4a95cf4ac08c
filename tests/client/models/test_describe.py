"""Table 1 against pandas on the pooled rows. Its quantile is R's type 7."""

import numpy as np
import polars as pl
import pytest

from pooled_fits import pool
from table_studies import FEATURES, patient_study, patients, plan_of, run_study, tables_in
from wardfed_client.models.describe import differences
from wardfed_client.models.describe.table import _certain

ROW = pl.int_range(pl.len())
DATA = FEATURES | {"missing": "drop"}


def described(folder, frames, data=DATA, **settings):
    plan = plan_of(data, {"name": "one", "kind": "describe", **settings})
    run = run_study(folder, frames, plan)
    return run, run.table("one", "table"), tables_in(run.page)["All"]


def changed(**columns):
    return {name: frame.with_columns(**columns) for name, frame in patients().items()}


def test_the_table_is_that_of_the_pooled_rows(tmp_path):
    frames = changed(dose=pl.when(ROW % 5 > 0).then("dose"), sex=pl.when(ROW % 6 > 0).then("sex"))
    data = DATA | {"derive": {"root": "sqrt(age)"}, "display": {"age": "Age", "sex=M": "male"}}
    run, table, page = described(tmp_path, frames, data, by="stage")
    assert table.columns[:9] == [
        "column",
        "level",
        "group",
        "n",
        "mean",
        "sd",
        "q1",
        "median",
        "q3",
    ]
    rows = pool(frames).assign(root=lambda rows: rows["age"] ** 0.5)
    for line in table.iter_rows(named=True):
        values = rows[(rows["stage"] == line["group"]) | (line["group"] == "all")][line["column"]]
        assert line["missing"] == values.isna().sum()
        if line["level"]:
            assert line["n"] == (values == line["level"]).sum()
            assert line["percent"] == pytest.approx(100 * line["n"] / values.count())
            continue
        right = values.count(), values.mean(), values.std()
        assert (line["n"], line["mean"], line["sd"]) == pytest.approx(right)
        found = line["q1"], line["median"], line["q3"]
        error = 1.01 * line["quartile_error"] + 1e-9
        assert found == pytest.approx([*values.quantile([0.25, 0.5, 0.75])], abs=error)
        assert error < values.std() / 10
    assert len(table) == 3 + 4 * 5
    assert page["Age, median"][0] == "{1:g} [{0:g}, {2:g}]".format(
        *rows["age"].quantile([0.25, 0.5, 0.75])
    )
    men = (rows["sex"] == "M").sum()
    assert page["sex=male"][0] == f"{men} ({men / rows['sex'].count():.1%})"
    assert page["dose"][4] == "60"
    files = (run.save(name) / "analyses/one/table.csv" for name in frames)
    assert len({file.read_bytes() for file in files}) == 1


def test_standardised_differences():
    """By hand: 2/√((9 + 16)/2); the mean of 1, 3 and 2; and 0.2/√((0.21 + 0.25)/2).

    For three levels, in R: p <- c(.3, .2); q <- c(.4, .4); S <- (diag(p) - p %o% p + diag(q) -
    q %o% q) / 2; sqrt((p - q) %*% solve(S, p - q))
    """
    assert differences.of_numbers(np.array([5, 7]), np.array([3, 4])) == pytest.approx(0.5656854)
    assert differences.of_numbers(np.array([0, 1, 3]), np.ones(3)) == pytest.approx(2)
    assert differences.of_levels(np.array([[70, 30], [25, 25]])) == pytest.approx(0.4170288)
    with_unused = np.array([[50, 30, 20, 0], [10, 20, 20, 0], [0, 0, 0, 0]])
    assert differences.of_levels(with_unused) == pytest.approx(0.6841675)
    assert np.isnan(differences.of_levels(np.array([[10, 0], [0, 10]])))


@pytest.mark.parametrize(
    ("low", "high", "deviation", "text"),
    [
        (62.25, 62.25, 9, "62.25"),
        (27.3, 27.35, 4, "27.3"),
        (27.3, 27.4, 4, "27"),
        (27.4, 27.6, 4, "27.4 to 27.6"),
        (240, 245, 200, "240 to 245"),
        (-1.22, -1.21, 2, "−1.2"),
        (10, 100, 9, "–"),
    ],
)
def test_a_quartile_has_only_digits_that_are_certain(low, high, deviation, text):
    assert _certain(low, high, deviation) == text


@pytest.mark.parametrize(
    "few", [{"h00": 2, "h01": 1}, {"h00": 20, "h01": 1}, {"h00": 20, "h01": 1, "h02": 1}]
)
def test_no_sum_of_values_rests_on_a_few_patients_even_to_a_hospital(tmp_path, few):
    stage = pl.when(ROW % 3 == 0).then(pl.lit("II")).otherwise(pl.lit("I"))
    frames = {
        name: frame.with_columns(
            stage=pl.when(few.get(name, 0) > ROW).then(pl.lit("III")).otherwise(stage)
        )
        for name, frame in patients().items()
    }
    data = DATA | {"differs": ["stage"]}
    run, table, _ = described(tmp_path, frames, data, by="stage", columns=["age"])
    opened = np.concatenate([part.wide.ravel() for total in run.totals for part in total.values()])
    sums = pool(frames).groupby("stage")["age"].sum()
    assert [np.isclose(opened, each, rtol=1e-12).any() for each in sums] == [True, False, False]
    assert table.filter(column="age")["mean"].is_null().to_list() == [False, False, True, True]


@pytest.mark.parametrize(
    "coded",
    [
        (ROW == 0).cast(int),
        2 - (ROW == 0),
        100 * (ROW > 0),
        pl.when(ROW == 0).then(10.5).otherwise(5),
        pl.when(ROW == 0).then(3).otherwise(1 + ROW % 2),
    ],
)
def test_a_rare_code_in_disguise_has_no_mean(tmp_path, coded):
    _, table, page = described(tmp_path, changed(dose=coded), columns=["dose", "age"])
    assert page["dose"] == page["dose, median"] == ["–"]
    assert table["mean"].is_null().to_list() == table["q1"].is_null().to_list() == [True, False]


def test_a_groups_few_missing_values_cannot_be_worked_out(tmp_path):
    is_gap = (ROW.over("sex") < 6) & ((pl.col("sex") == "M") | (ROW.over("sex") == 0))
    frames = changed(age=pl.when(~is_gap).then("age"), stage=pl.when(~is_gap).then("stage"))
    _, table, page = described(tmp_path, frames, by="sex", columns=["age", "stage"])
    ages = table.filter(column="age")
    assert ages["n"].to_list() == [279, None, None]
    assert ages["mean"][1:].to_list() == [*pool(frames).groupby("sex")["age"].mean().round()]
    exact = pool(frames).groupby("sex")["age"]
    low, high = map(float, page["age"][-1].split(" to "))
    assert low <= np.ptp(exact.mean()) / np.sqrt(exact.var().mean()) <= high < low + 0.25
    assert ages["smd"].null_count() == 3 and page["age"][1].startswith("about ")
    stages = table.filter(column="stage", group="F")
    assert stages["percent"].null_count() == 3
    assert stages["n"].null_count() == 1
    assert not any("%" in page[f"stage={level}"][1] for level in ("I", "II", "III"))


def test_repeated_rows_are_not_called_patients_and_hide_none(tmp_path):
    stage = pl.when(ROW < 4).then(pl.lit("III")).otherwise(pl.col("stage").replace("III", "I"))
    frames = {
        name: frame.with_columns(record=name + (ROW // 5).cast(str), stage=stage)
        for name, frame in patients().items()
    }
    run, _, page = described(tmp_path, frames, DATA | {"patient": "record"})
    assert "300 rows of 60 patients." in run.page
    assert page["Rows"] == ["300"]
    assert page["stage=III"] == page["stage=II"] == ["–"]


def test_a_models_cohort_table_takes_two_exchanges(tmp_path):
    run = run_study(tmp_path, patients(), patient_study(data={"split_by": "sex"}))
    assert sum(any("'cohort'" in key for key in total) for total in run.totals) == 2
    page = tables_in(run.page)["All"]
    assert [*page][:5] == ["Patients", "ill=no", "ill=yes", "age", "dose"]
    assert page["sex=F"][1:] == [f"{page['Patients'][1]} (100.0%)", "0 (0.0%)"]
