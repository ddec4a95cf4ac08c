"""The page and the CSV, as a reader gets them."""

import csv
from html.parser import HTMLParser

import polars as pl
import pytest

from pooled_fits import pool
from table_studies import patient_study, patients, run_study, study_of, tables_in
from wardfed_client.results.spreadsheet import as_csv


class Tags(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.names, self.attributes, self.text = set(), set(), []
        self.feed(page)

    def handle_starttag(self, tag, attrs):
        self.names.add(tag)
        self.attributes |= {name for name, _ in attrs}

    def handle_data(self, data):
        self.text.append(data)


def test_the_cohort_table_is_that_of_the_pooled_rows(tmp_path):
    frames = patients()
    frames["h01"] = frames["h01"].with_columns(pl.col("dose").shift(7))
    data = {"split_by": "ill", "missing": "drop", "keep": [{"column": "age", "above": 0}]}
    page, rows = run_study(tmp_path, frames, patient_study(data=data)).page, pool(frames).dropna()
    parts, cohort = [rows, *(part for _, part in rows.groupby("ill"))], tables_in(page)["All"]
    assert cohort["Patients"][:3] == [str(len(part)) for part in parts]
    assert cohort["dose"] == [f"{p.dose.mean():.3f} ({p.dose.std():.2f})" for p in parts]
    men = [part["sex"] == "M" for part in parts]
    assert cohort["sex=M"][:3] == [f"{is_man.sum()} ({is_man.mean():.1%})" for is_man in men]
    assert "age above 0" in page
    assert tables_in(page)["Column"]["dose"] == ["7"]
    assert "training rows, so these figures are optimistic" in page


@pytest.mark.parametrize("kind", ["logistic", "cox"])
def test_hostile_names_stay_text(tmp_path, kind):
    names = {"age": "<script>", "dose": "=1+1", "sex": '"><img src=x>', "months": "</svg><b>"}
    frames = {name: frame.rename(names) for name, frame in patients().items()}
    data = {
        "label": "died",
        "classes": {"{{ 7 * 7 }}": 0, "@SUM(1)": 1},
        "numeric": ["<script>", "=1+1"],
        "categorical": {names["sex"]: {"<i>": "F", "<u>": "M"}},
        "split_by": names["sex"],
        "time": names["months"] if kind == "cox" else None,
    }
    run = run_study(tmp_path, frames, study_of(data, {"kind": kind}))
    page = Tags(run.page)
    assert not page.names & {"script", "img", "i", "u", "b", "link"}
    assert not page.attributes & {"src", "href"}
    assert {"<script>", "=1+1", "died={{ 7 * 7 }}"} <= set(page.text)
    for figure in (run.save() / "figures").iterdir():
        assert figure.read_text("utf-8") in run.page
    with (run.save() / "coefficients.csv").open(encoding="utf-8", newline="") as file:
        cells = {cell for row in csv.reader(file) for cell in row}
    assert {"<script>", "'=1+1"} <= cells
    assert not any(cell.startswith(("=", "@")) for cell in cells)


@pytest.mark.parametrize(
    ("kind", "figures"), [("logistic", {"roc", "calibration"}), ("cox", {"survival"})]
)
def test_every_hospital_saves_the_same_figures(tmp_path, kind, figures):
    run = run_study(tmp_path, patients(), patient_study(kind))
    one, other = (
        {file.name: file.read_bytes() for file in (run.save(name) / "figures").iterdir()}
        for name in ("h00", "h01")
    )
    assert one == other
    assert set(one) == {f"{name}.svg" for name in figures | {"forest", "loss", "distance"}}


def test_only_formulas_are_escaped():
    frame = pl.DataFrame({"text": ["-1", "-1+1", " =A1", "a=b", None], "number": [-1.5] * 5})
    lines = as_csv(frame).splitlines()[1:]
    assert lines == ["-1,-1.5", "'-1+1,-1.5", "' =A1,-1.5", "a=b,-1.5", ",-1.5"]


@pytest.mark.parametrize(
    ("outcome", "data", "contrast"),
    [
        ("logistic", {}, "Odds of ill=yes against ill=no."),
        ("logistic", {"classes": ["yes", "no"]}, "Odds of ill=no against ill=yes."),
        ("multinomial", {}, "Odds of grade=mid, and of grade=high, each against grade=low."),
        ("cox", {}, "Hazard of died=1, with died=0 as censored."),
    ],
)
def test_the_summary_and_both_captions_name_the_event(tmp_path, outcome, data, contrast):
    page = run_study(tmp_path, patients(), patient_study(outcome, data)).page
    assert f"hospitals. {contrast}</p>" in page
    assert f"<figcaption>{contrast}" in page
    assert f'<p class="note">{contrast}' in page


def test_the_text_rounds_no_setting_and_says_what_an_interaction_does(tmp_path):
    data = {"holdout": 0.125, "keep": [{"column": "age", "below": 20240131}]}
    study = patient_study("linear", data, {"interactions": [["age", "sex"]]})
    page = run_study(tmp_path, patients(), study).page
    assert "age below 20240131." in page
    assert "a random 12.5% of rows" in page
    assert "only where its partner is 0 or at its reference level" in page
