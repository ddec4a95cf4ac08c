"""A draft asks the question that the researcher meant, with features that may answer it."""

import tomllib

import numpy as np
import pandas as pd
import polars as pl
import pytest

import harness
from pooled_fits import gaps
from table_files import workbook
from table_studies import patients, run_study
from wardfed_client.settings.study import read_study
from wardfed_common.errors import WardfedError
from wardfed_deploy.draft.study import draft_study

ROWS = 1200
RANDOM = np.random.default_rng(0)
ILL = pl.col("ill") == "yes"
PATIENTS = patients(sizes=[ROWS])["h00"].select("ill", "age", "sex", "stage")
CODED = PATIENTS.with_columns(
    ill=pl.when(pl.int_range(ROWS) < 40)
    .then(pl.int_range(ROWS) % 2 * 9)
    .otherwise(3 - 2 * ILL + pl.int_range(ROWS) % 2)
)


@pytest.fixture
def draft(tmp_path):
    def drafted(frame, **options):
        frame.write_csv(tmp_path / "export.csv")
        text = draft_study(tmp_path / "export.csv", "ill", **options)
        (tmp_path / "study.toml").write_text(text)
        return read_study(tmp_path / "study.toml"), text

    return drafted


def test_a_column_that_follows_from_others_is_left_out(draft):
    total = pl.col("age") / 3 + (pl.col("sex") == "M")
    frame = PATIENTS.select("ill", late=pl.col("stage") == "III").hstack(PATIENTS.drop("ill"))
    study, text = draft(frame.with_columns(total=total))
    assert {*study.data.features} == {"age", "sex", "stage"}
    assert text.count("follows from other columns") == 2


@pytest.mark.long
def test_from_the_stroke_trials_workbook_to_odds_ratios_without_an_edit(tmp_path):
    source, book = harness.shared("data/stroke-trial") / "ist.csv", tmp_path / "IST data.xlsx"
    pl.read_csv(source, infer_schema_length=None).write_excel(book)
    codes = ["--event", "1,2", "--unknown", "0, 9"]
    draft = harness.wardfed("init", book, "--label", "OCCODE", *codes, check=True)
    assert "odds of OCCODE=1 or 2 against 3 or 4" in draft.stderr
    (file := tmp_path / "study.toml").write_text(draft.stdout)
    data, out = tmp_path / "countries", tmp_path / "out"
    harness.wardfed("split", book, "--by", "COUNTRY", "--out", data, check=True)
    options = ["--data", data, "--out", out, "--per-process", 18]
    harness.wardfed("simulate", data / "federation.toml", file, *options, check=True)

    study, rows, results = read_study(file), pd.read_csv(source), out / "UK" / "occode"
    assert set(study.data.features) == set(rows.loc[:, "RDELAY":"RXHEP"])
    classes = rows["OCCODE"].map({1: "1 or 2", 2: "1 or 2", 3: "3 or 4", 4: "3 or 4"})
    rows = rows.assign(OCCODE=classes, site=rows["COUNTRY"]).dropna()
    table = pl.read_csv(results / "coefficients.csv")
    assert max(gaps(table, rows, study)) < 1e-6
    assert table.filter(term="AGE")["odds_ratio"].item() > 1
    page = (results / "report.html").read_text("utf-8")
    assert "Odds of OCCODE=1 or 2 against OCCODE=3 or 4." in page
    assert page.count("ARGE, AUSL") == 1


@pytest.mark.parametrize(
    ("options", "kind"), [({}, "logistic"), *(({"kind": k}, k) for k in ("logistic", "linear"))]
)
def test_a_few_codes_are_listed_with_how_to_group_them(draft, caplog, options, kind):
    study, text = draft(CODED, **options)
    assert study.model.kind == kind
    for told in (text, caplog.text):
        assert "'0', '1', '2', '3', '4', '9'" in told
        assert "--event" in told


def test_the_event_of_a_cox_model_may_have_several_codes(draft):
    study, _ = draft(CODED, time="age", event=["2", "01"], unknown=["0", "9"])
    assert [*study.data.classes.values()] == [("3", "4"), ("1", "2")]
    assert (study.data.missing, study.data.missing_codes) == ("drop", {"ill": ("0", "9")})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"event": ["1", "22"]}, "lists '22', but the known codes"),
        ({"event": ["9"], "unknown": ["9"]}, "lists '9', but the known codes"),
        ({"event": [*"012349"]}, "leaves no code"),
        ({"event": ["1"], "kind": "linear"}, "goes with a logistic or cox"),
        ({"time": "age"}, "holds '0', .*with --event"),
        ({"without": ["agee"]}, "no column 'agee'"),
    ],
)
def test_options_that_cannot_be_meant(draft, options, message):
    with pytest.raises(WardfedError, match=message):
        draft(CODED, **options)


@pytest.mark.parametrize(
    ("name", "values", "reason"),
    [
        ("Centre No", pl.int_range(ROWS) % 3, "looks like a site"),
        ("x", RANDOM.choice(40, ROWS, p=RANDOM.dirichlet([0.6] * 40)), "looks like codes"),
        ("patient_no", pl.int_range(ROWS) // 2, "looks like an identifier"),
        ("x", RANDOM.permutation(ROWS) * 37 + 5_000_000, "looks like an identifier"),
        ("x", ILL & (pl.int_range(ROWS) % 3 == 0), "nearly determines"),
        ("x", pl.Series(RANDOM.uniform(0, 90, ROWS)) + 50 * ~ILL, "nearly determines"),
    ],
)
def test_a_misleading_column_is_left_out_unless_asked_for(draft, name, values, reason):
    frame = PATIENTS.with_columns(**{name: values})
    study, text = draft(frame)
    assert study.data.features == ("age", "sex", "stage")
    assert f'# Left out: "{name}" {reason}' in text
    assert draft(frame, features=["AGE", name])[0].data.features == ("age", name)


def test_strong_predictors_and_rounded_measurements_stay(draft):
    random = np.random.default_rng(1)
    pressure = random.normal(150, 25, ROWS).round()
    frame = PATIENTS.with_columns(
        marker=pl.Series(random.normal(size=ROWS)) + ILL,
        pressure=np.where(random.random(ROWS) < 0.8, pressure.round(-1), pressure),
        hospital_days=random.poisson(9, ROWS),
    )
    study, _ = draft(frame, without=["Sex"])
    assert study.data.features == ("age", "marker", "pressure", "hospital_days", "stage")


def test_a_draft_leaves_out_no_patient_for_a_rare_level(draft, tmp_path):
    row = pl.int_range(ROWS)
    frame = PATIENTS.with_columns(
        ecg=pl.when(row < 3).then(1).otherwise(row % 2 * 2), flag=row == 9
    )
    study, _ = draft(frame)
    assert (study.data.features, study.data.keep) == (("age", "sex", "stage", "ecg"), ())
    frames = {"a": frame, "b": frame[::2].with_columns(ecg=pl.int_range(ROWS // 2) % 3)}
    assert run_study(tmp_path / "run", frames, study).metrics["evaluated_rows"] == 1.5 * ROWS


def test_a_rare_word_is_named_only_in_the_log(draft, caplog):
    stage = pl.when(pl.int_range(ROWS) == 7).then(pl.lit("ask Dr Berg")).otherwise("stage")
    study, text = draft(PATIENTS.with_columns(stage=stage))
    assert (study.data.categorical["stage"], study.data.keep) == (("I", "II", "III"), ())
    assert ("Berg" in caplog.text, "Berg" in text) == (True, False)


def test_a_draft_asks_about_placeholders_and_limits_and_decides_neither(draft, caplog):
    row = pl.int_range(ROWS)
    age = pl.when(row < 9).then(999).when(row < 12).then(-9).otherwise("age")
    crp = pl.Series([f"{v:.1f}" if v > 0.5 else "<0.5" for v in RANDOM.lognormal(size=ROWS)])
    study, text = draft(PATIENTS.with_columns(age=age, crp=crp))
    data = study.data
    assert data.numeric == ("age", "crp")
    assert (data.missing_codes, data.measured, data.beyond_limit) == ({}, {}, {})
    for line in ("missing_codes = { age = [-9, 999] }", "measured = { age = [-9, 999] }"):
        assert f"# {line}\n" in text
        assert line in caplog.text
    assert '# beyond_limit = { crp = "half" }' in text


def test_the_cell_that_keeps_a_column_out_is_named_only_in_the_log(draft, caplog):
    bmi = pl.Series([*map(str, RANDOM.normal(26, 4, ROWS - 1).round(1)), "refused"])
    _, text = draft(PATIENTS.with_columns(bmi=bmi))
    assert "row 1201, column 'bmi': 'refused' is not a number" in caplog.text
    assert ('Left out: "bmi"' in text, "refused" in text) == (True, False)


def test_totals_and_notes_are_no_patients_of_a_draft(tmp_path):
    text = PATIENTS.with_row_index("row").write_csv() + "Total,,77000,,\nSource: the registry\n"
    (tmp_path / "a.csv").write_text(text)
    assert tomllib.loads(draft_study(tmp_path / "a.csv", "ill"))["data"]["missing"] == "refuse"


def test_a_draft_notices_repeated_patients(draft):
    visits = [PATIENTS.with_row_index("pid").with_columns(visit=k) for k in (1, 2)]
    study, text = draft(pl.concat(visits))
    assert study.data.features == ("age", "sex", "stage")
    assert "by the column 'pid', 2,400 rows are 1,200 patients" in text


@pytest.mark.parametrize(
    ("classes", "options"),
    [
        (("0", "1"), {"time": "age"}),
        (("alive", "dead"), {"time": "age"}),
        (("Dead", "Discharged"), {}),
        (("1", "2"), {}),
        (("negative", "no"), {}),
    ],
)
def test_the_event_is_never_guessed(draft, classes, options):
    frame = PATIENTS.with_columns(pl.col("ill").replace(["no", "yes"], classes))
    with pytest.raises(WardfedError, match="add --event {} or --event {}".format(*classes)):
        draft(frame, **options)
    assert draft(frame, event=classes[:1], **options)[0].data.classes == classes[::-1]


@pytest.mark.parametrize(
    "classes", [("Unchecked", "Checked"), ("living", "deceased"), ("Nein", "Ja")]
)
def test_the_event_comes_last_whatever_the_alphabet_says(draft, classes):
    frame = PATIENTS.with_columns(pl.col("ill").replace(["no", "yes"], classes))
    assert draft(frame)[0].data.classes == classes


def test_the_label_tells_the_table_from_headings_and_notes(tmp_path):
    frame = PATIENTS[:200].with_columns(**{"Unnamed: 0": RANDOM.permutation(900)[:200]})
    (tmp_path / "a.csv").write_text("Outcome,Baseline,Baseline,Tumour,\n" + frame.write_csv())
    sheets = {"notes": [[*"abcdefg"]], "data": [frame.columns, *frame.rows()]}
    (tmp_path / "a.xlsx").write_bytes(workbook(**sheets))
    frame.with_columns(scan=pl.lit(b"\xff")).write_parquet(tmp_path / "a.parquet")
    for name in ("a.csv", "a.xlsx", "a.parquet"):
        data = tomllib.loads(draft_study(tmp_path / name, "ill"))["data"]
        assert (data["numeric"], [*data["categorical"]]) == (["age"], ["sex", "stage"])


@pytest.mark.parametrize(("kind", "plan"), [("ordinal", True), ("negative_binomial", False)])
def test_a_few_numbers_may_be_a_scale_or_a_count(tmp_path, kind, plan):
    table = pl.concat(patients().values()).select("age", "sex", score=pl.col("visits").clip(0, 3))
    table.write_csv(tmp_path / "all.csv")
    (file := tmp_path / "s.toml").write_text(
        draft_study(tmp_path / "all.csv", "score", kind, plan=plan)
    )
    study = read_study(file)
    assert (study.analysis[-1] if plan else study.model).kind == kind
    assert study.data.levels_of("score") == (("0", "1", "2", "3") if plan else ())
