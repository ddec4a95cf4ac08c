"""Settings that cannot work are refused by name, and a draft study can be run as it is."""

import numpy as np
import polars as pl
import pytest

from table_studies import patient_study, patients, run_study
from wardfed_client.settings.study import read_study
from wardfed_common.errors import WardfedError
from wardfed_deploy.draft.study import draft_study


@pytest.mark.parametrize(
    ("outcome", "data", "model", "message"),
    [
        ("logistic", {"classes": None}, {}, "needs data.classes"),
        ("logistic", {"classes": ["yes"]}, {}, "two or more levels"),
        ("logistic", {"classes": {"no": [0, 1], "yes": ["1.0"]}}, {}, "'1' is listed twice"),
        ("logistic", {"numeric": ["age", "ILL "]}, {}, "'ill' is used twice"),
        ("logistic", {"exposure": "years"}, {}, "data.exposure goes with"),
        ("logistic", {"split_by": "age"}, {}, "split_by must name"),
        ("logistic", {"missing_codes": {"agee": 0}}, {}, "names 'agee'"),
        ("logistic", {"keep": [{"column": "age"}]}, {}, "data.keep.0: give one_of"),
        ("logistic", {"keep": ["age > 18"]}, {}, "data.keep.0"),
        ("logistic", {}, {"interactions": [["age", "bmi"]]}, "names 'bmi'"),
        ("logistic", {}, {"interactions": [["age", "sex"], ["sex", "age"]]}, "twice"),
        ("logistic", {"measured": {"sex": 0}}, {}, "names 'sex', which is no column of numbers"),
        ("logistic", {"allowed": {"age": [110, 18]}}, {}, "lowest 'age' and then the highest"),
        ("logistic", {"beyond_limit": {"dose": "twice"}}, {}, "must be 'limit', 'half'"),
        ("logistic", {"measured": {"age": 0}, "missing_codes": {"age": 0}}, {}, "0 is under"),
        ("logistic", {"patient": "AGE"}, {}, "cannot also be the label or a feature"),
        ("linear", {"classes": [0, 1]}, {}, "leave out data.classes"),
        ("linear", {"numeric": [], "categorical": {}}, {}, "at least one column"),
        ("linear", {"numeric": [f"x{i}" for i in range(1000)]}, {}, "the limit is 1000"),
        ("cox", {"time": None}, {}, "needs data.time"),
        ("cox", {"time_grid": [2, 1]}, {}, "must rise"),
        ("cox", {}, {"hospital_intercepts": True}, "stratified by hospital"),
    ],
)
def test_bad_settings(outcome, data, model, message):
    with pytest.raises(WardfedError, match=message):
        patient_study(outcome, data, model)


def drafted(folder, frame, label, **options):
    frame.write_csv(folder / "export.csv", separator=";", decimal_comma=True, null_value="?")
    (folder / "study.toml").write_text(draft_study(folder / "export.csv", label, **options))
    return read_study(folder / "study.toml")


@pytest.mark.parametrize(
    ("label", "options", "kind"),
    [
        ("ILL", {}, "logistic"),
        ("pressure", {}, "linear"),
        ("visits", {"kind": "poisson"}, "poisson"),
        ("died", {"time": "months", "event": ["1"]}, "cox"),
    ],
)
def test_a_draft_runs_as_it_is(tmp_path, label, options, kind):
    frames = {name: frame.drop("exact_months") for name, frame in patients().items()}
    study = drafted(tmp_path, frames["h00"], label, **options)
    assert study.model.kind == kind
    assert study.data.categorical["stage"] == ("I", "II", "III")
    assert run_study(tmp_path, frames, study).outcome.converged


def test_a_draft_leaves_out_what_names_a_patient(tmp_path):
    frame = patients()["h00"].select(
        "ill",
        pl.col("dose").shift(3).alias('dose "mg"\n# a day'),
        patient_id=np.arange(150) * 7 + 880011,
        row=np.arange(150),
        name=pl.format("Surname{}", pl.int_range(150)),
        born=pl.format("{}-01-02", pl.int_range(1850, 2000)),
        ward=pl.lit("north"),
    )
    data = drafted(tmp_path, frame, "ill").data
    assert (data.features, data.classes) == (('dose "mg"\n# a day',), ("no", "yes"))
    assert (data.missing, data.missing_codes) == ("drop", {"*": ("?",)})
    assert "Surname" not in (tmp_path / "study.toml").read_text()


@pytest.mark.parametrize(
    ("label", "options", "message"),
    [
        ("sick", {}, "no column 'sick', only 'age'"),
        ("age", {"kind": "logistic"}, "must hold 2 to 12 classes"),
        ("sex", {"kind": "linear"}, "must hold numbers"),
        ("died", {"kind": "cox"}, "needs --time"),
    ],
)
def test_a_draft_that_cannot_be_made(tmp_path, label, options, message):
    with pytest.raises(WardfedError, match=message):
        drafted(tmp_path, patients()["h00"], label, **options)
