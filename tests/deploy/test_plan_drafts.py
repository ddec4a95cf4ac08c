"""A drafted plan runs as it is, and its results come back as frames."""

import json
import re
import tomllib
from datetime import date

import numpy as np
import pandas as pd
import polars as pl
import pytest

import harness
import wardfed
from table_studies import patients, run_study, write_tables
from wardfed_client.results.spreadsheet import as_csv, from_csv
from wardfed_client.settings.study import Study
from wardfed_common.config import parse_settings
from wardfed_deploy.draft.study import draft_study
from wardfed_deploy.outputs import result_edition

ROW = pl.int_range(pl.len())
ADMITTED = pl.lit(date(2019, 1, 1)) + pl.duration(days=ROW * 37 % 700)
ODD = 'dose `mg` \\ "day"'
FRAMES = {
    name: frame.select(
        pl.when(ROW % 7 > 0).then("age").alias("age (years)"),
        pl.col("dose").alias(ODD),
        pl.col("sex").replace({"F": "01", "M": "02"}).alias("if"),
        pl.col("stage").replace({"I": "+", "II": "++", "III": "+++"}),
        "months",
        "died",
        seen=pl.when(ROW % 5 > 0).then((ADMITTED + pl.duration(days=90)).dt.strftime("%d/%m/%Y")),
        admitted=ADMITTED,
    )
    for name, frame in patients(sizes=(200, 150, 120)).items()
}
SURVIVAL = {"label": "died", "time": "months", "event": ["1"]}


@pytest.fixture
def draft(tmp_path):
    def drafted(frame, **options):
        frame.write_csv(tmp_path / "export.csv")
        text = draft_study(tmp_path / "export.csv", **{"plan": True} | options)
        return parse_settings(tomllib.loads(text), Study, "the draft"), text

    return drafted


def test_from_a_drafted_plan_to_frames_and_predictions(tmp_path):
    files = write_tables(tmp_path, FRAMES)
    options = ["--label", "died", "--time", "months", "--event", 1, "--plan", "--by", "STAGE"]
    text = harness.wardfed("init", files["h00"], *options, check=True).stdout
    twice = {"name": "twice", "kind": "linear", "formula": "months ~ `if` + I(`if` == '02')"}
    plan = tomllib.loads(text)
    results = wardfed.simulate(
        plan | {"analysis": [*plan["analysis"], twice]}, FRAMES, tmp_path / "out"
    )

    folder = tmp_path / "out" / "h02" / "died"
    assert result_edition(folder) == 1
    for found in (results, wardfed.load_results(folder)):
        assert found.converged
        assert [*found.analyses] == ["table-1", "curves", "unadjusted", "adjusted", "twice"]
        table, curves, unadjusted, adjusted, failed = found.analyses.values()
        assert {*table.table.filter(column="if")["level"]} == {"01", "02"}
        assert {*curves.curve["group"]} == {"+", "++", "+++"}
        assert adjusted.tests.filter(term="likelihood ratio against unadjusted")["df"].item() == 3
        assert unadjusted.coefficients["term"].to_list() == ["stage=++", "stage=+++"]
        assert adjusted.failure is None
        assert "collinear" in failed.failure
    with pytest.raises(wardfed.WardfedError, match="twice has no model: it could not be fitted"):
        _ = failed.model
    with pytest.raises(wardfed.WardfedError, match=r"\.analyses\[NAME\], .* table-1, curves"):
        _ = results.coefficients
    assert not hasattr(table, "curve")

    ratios = unadjusted.model.predict(pl.DataFrame({"stage": ["+", "+++"]}))["prediction"]
    assert ratios[1] / ratios[0] == pytest.approx(unadjusted.coefficients["hazard_ratio"][1])
    for frame in (pl.DataFrame, pd.DataFrame):
        with pytest.raises(wardfed.WardfedError, match=r"^the data frame, position 1, column 'st"):
            unadjusted.model.predict(frame({"stage": ["+", "?!"]}))
    for wrong in (folder, folder / "model"):
        with pytest.raises(wardfed.WardfedError, match=r"analyses/adjusted/model or .*unadjusted"):
            wardfed.load_model(wrong)
    with pytest.raises(wardfed.WardfedError, match=r"failure\.txt says why"):
        wardfed.load_model(failed.folder / "model")


@pytest.mark.parametrize(
    ("label", "kind", "groups"),
    [
        ("ill", None, "ill"),
        ("grade", None, "grade"),
        ("pressure", None, None),
        ("visits", "poisson", None),
    ],
)
def test_each_kind_of_outcome_runs_without_an_edit(draft, tmp_path, caplog, label, kind, groups):
    frames = {name: rows.select("age", "sex", label) for name, rows in patients().items()}
    study, text = draft(frames["h00"], label=label, kind=kind)
    table, unadjusted, _ = study.analysis
    assert (table.by, unadjusted.formula, unadjusted.keep) == (groups, f"{label} ~ age", ())
    assert all("'age' only because that column comes first" in told for told in (text, caplog.text))
    tests = run_study(tmp_path / "run", frames, study).table("adjusted", "tests")
    assert "likelihood ratio against unadjusted" in tests["term"]


def test_dates_are_listed_and_their_difference_is_only_suggested(draft):
    study, text = draft(FRAMES["h00"], **SURVIVAL)
    assert (study.data.dates, study.data.derive) == (("seen", "admitted"), {})
    assert study.analysis[1].formula == "Surv(months, died) ~ 1"
    edited = tomllib.loads(re.sub("# derive", "derive", text))
    assert parse_settings(edited, Study, "").data.derive == {"follow_up_days": "seen - admitted"}
    assert not re.search(r"20(19|20)", text)


@pytest.mark.parametrize("form", ["%Y%m%d", "%d%b%Y", "%B %d, %Y", "%m/%d/%y 08:30", "%d.%m.%Y"])
def test_dates_in_many_forms_are_no_features(draft, form):
    frame = FRAMES["h00"].select(
        "died", "stage", day=ADMITTED.dt.strftime(form), cost=30000 + ROW % 90 * 37
    )
    study, _ = draft(frame, label="died")
    assert (study.data.dates, study.data.numeric) == (("day",), ("cost",))


def test_ambiguous_dates_are_left_out_unless_another_column_settles_them(draft, caplog):
    frame = FRAMES["h00"].select(
        "died", "stage", day=pl.format("{}/{}/2020", ROW % 12 + 1, ROW % 11 + 1)
    )
    study, text = draft(frame, label="died")
    assert study.data.dates == ()
    assert 'Left out: "day" looks like dates' in text
    assert "date_order" in caplog.text
    study, _ = draft(frame.with_columns(FRAMES["h00"]["seen"]), label="died")
    assert study.data.dates == ("day", "seen")


def test_a_wide_table_with_gaps_gives_a_plan_that_parses(draft):
    values = np.random.default_rng(0).normal(size=(200, 160)).round(2)
    frame = FRAMES["h00"].select("died", "age (years)").hstack(pl.DataFrame(values))
    assert draft(frame, label="died")[0].analysis[1].keep.count("is.na") == 160


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": "stage", "plan": False}, "--by goes with --plan"),
        ({"by": "died"}, "cannot be the outcome"),
        ({"by": "stage", "without": ["stage"]}, "or left out"),
        ({"by": ODD}, "needs a column with 2 to 12 levels"),
        ({"by": "arm"}, "no column 'arm'"),
    ],
)
def test_an_exposure_that_cannot_be_meant(draft, options, message):
    with pytest.raises(wardfed.WardfedError, match=message):
        draft(FRAMES["h00"], **SURVIVAL, **options)


def test_text_comes_back_from_a_file_as_it_was():
    levels = ["01", "-1", "=1+1", "- none", "'quoted", "NA", "", None]
    frame = pl.DataFrame({"level": levels, "n": range(8), "sd": pl.Series([None] * 8, dtype=float)})
    found = from_csv(as_csv(frame).encode(), {"level", "group"})
    assert (found.schema, found.rows()) == (frame.schema, frame.rows())


def test_a_folder_that_holds_no_results_is_named(tmp_path):
    with pytest.raises(wardfed.WardfedError, match="holds no finished study"):
        wardfed.load_results(tmp_path)
    (tmp_path / "plan.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(wardfed.WardfedError, match="format 99: upgrade wardfed"):
        wardfed.load_results(tmp_path)
    (tmp_path / "plan.json").write_text("{")
    with pytest.raises(wardfed.WardfedError, match="cannot read the results"):
        wardfed.load_results(tmp_path)
