"""Derived columns come out as in R, and a row that cannot be used stops its hospital."""

import math
from functools import partial
from math import nan

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from plan_files import plan, plan_rows
from wardfed_client.data.row_keys import row_keys
from wardfed_client.data.tables.derived import derive
from wardfed_client.data.tables.rows import read_features, read_rows
from wardfed_client.settings.data import Data
from wardfed_common.errors import WardfedError

COLUMNS = {"x": np.array([-2, 0, 0.5, 2.5, 3, nan]), "z": np.array([1, nan, nan, 2, -7, 4])}
# as.numeric(eval(parse(text = ...))), less 1 for a factor, and then its levels()
FROM_R = {
    "-2^2 + x": [-6, -4, -3.5, -1.5, -1, nan],
    "2^3^2 + x": [510, 512, 512.5, 514.5, 515, nan],
    "2^-x": [4, 1, 0.7071067812, 0.1767766953, 0.125, nan],
    "x / 2 / z": [-1, nan, nan, 0.625, -0.2142857143, nan],
    "x %/% 2": [-1, 0, 0, 1, 1, nan],
    "-x %% 2 * 3": [0, 0, 4.5, 4.5, 3, nan],
    "round(x)": [-2, 0, 0, 2, 3, nan],
    "round(x / 3, 2)": [-0.67, 0, 0.17, 0.83, 1, nan],
    "floor(x) + ceiling(x)": [-4, 0, 1, 5, 6, nan],
    "pmin(x, z)": [-2, nan, nan, 2, -7, nan],
    "pmax(x, z, 1, na.rm = TRUE)": [1, 1, 1, 2.5, 3, 4],
    "x > 0 & z > 0": [0, 0, nan, 1, 0, nan],
    "x > 0 | z > 0": [1, nan, 1, 1, 1, 1],
    "!x > 0 & z > 0": [1, nan, 0, 0, 0, nan],
    "x > 2 | x < 0 & z < 0": [0, 0, 0, 1, 1, nan],
    "is.na(z)": [0, 1, 1, 0, 0, 0],
    "ifelse(x > 0, log(x), z)": [1, nan, -0.6931471806, 0.9162907319, 1.098612289, nan],
    "ifelse(is.na(z), NA, x)": [-2, nan, nan, 2.5, 3, nan],
    "(x > 0) + (z > 0)": [1, nan, nan, 2, 1, nan],
    "x %in% 0:2 & !is.na(x)": [0, 1, 0, 0, 0, 0],
    "!x %in% c(-2, 1/2) | is.na(x)": [0, 1, 0, 1, 1, 1],
    "log(abs(x) + 1, base = 3)": [1, 0, 0.3690702464, 1.140313996, 1.261859507, nan],
    "as.integer(x - 0.75) + base::trunc(x)": [-4, 0, 0, 3, 5, nan],
    "as.numeric(cut(x, seq(-3, 3, by = 1.5)))": [1, 2, 3, 4, 4, nan],
    "1 >= x": [1, 1, 1, 0, 0, nan],
    "cut(x, c(-Inf, 0, 2.5, 4))": [0, 0, 1, 1, 2, nan, "(-Inf,0]", "(0,2.5]", "(2.5,4]"],
    "cut(x, c(-2, 0, 2.5, 4), right = FALSE)": [0, 1, 1, 2, 2, nan, "[-2,0)", "[0,2.5)", "[2.5,4)"],
    "cut(x, c(-2, 0, 3), include.lowest = TRUE)": [0, 0, 1, 1, 1, nan, "[-2,0]", "(0,3]"],
    "cut(x, c(3, -2, 0), right = F, include.lowest = T)": [0, 1, 1, 1, 1, nan, "[-2,0)", "[0,3]"],
    "ifelse(x > 1, 'old', ifelse(x > 0, 'Young', 'a'))": [0, 0, 2, 1, 1, nan, "a", "old", "Young"],
    "relevel(cut(x, c(-3, 0, 1, 3), c('a', 'b', 'c')), ref = 'b')": [1, 1, 0, 2, 2, nan, *"bac"],
    "factor(z, levels = c(4, 2, 1, -7))": [2, nan, nan, 1, 3, 0, "4", "2", "1", "-7"],
}


def computed(text, columns=COLUMNS, **listed):
    data = Data(**listed or {"numeric": [*columns]}, derive={"y": text}, missing="drop")
    return derive(columns, data, ["y"])["y"], data.levels_of("y")


@pytest.mark.parametrize("text", FROM_R)
def test_values_are_rs(text):
    values, levels = computed(text)
    np.testing.assert_allclose(values, FROM_R[text][:6], rtol=1e-9)
    assert levels in ((*FROM_R[text][6:],), ("FALSE", "TRUE"))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("arm == 'Drug '", [0, 1, nan]),
        ("0 != arm", [0, 1, nan]),
        ("arm %in% 1:2", [0, 1, nan]),
        ("arm >= 1", [0, 1, nan]),
        ("grade <= 1", [0, 1, 1]),
        ("ifelse(grade == 0, 'none', arm)", [0, 2, nan]),
        ("as.numeric(grade)", [2, 0, 1]),
        ("as.numeric(factor(grade))", [1, 2, 3]),
        ("as.numeric(ifelse(arm == 0, 1, grade))", [1, 0, nan]),
    ],
)
def test_levels_go_by_name_or_by_code(text, expected):
    columns = {"arm": np.array([0, 1, nan]), "grade": np.arange(3.0)}
    categorical = {"arm": {"placebo": 0, "drug": [1, 2]}, "grade": [2, 0, 1]}
    np.testing.assert_array_equal(computed(text, columns, categorical=categorical)[0], expected)


# Python gives these signs R's precedence, so its own parser is the oracle.
ARITHMETIC = st.recursive(
    st.sampled_from(["x", "z", "2.0", "0.5", "3.0"]),
    lambda inner: st.one_of(
        st.builds("{} {} {}".format, inner, st.sampled_from([*"+-*/", "**"]), inner),
        st.builds("{}({})".format, st.sampled_from(["", "-", "log", "sqrt", "exp", "abs"]), inner),
        inner.map("-{}".format),
    ),
    max_leaves=6,
)


@settings(derandomize=True, deadline=None, database=None, max_examples=150)
@given(ARITHMETIC, st.sampled_from([-1.5, 0.0, 0.25, 2.0]), st.sampled_from([-2.0, 1.0, 1.75]))
def test_arithmetic_is_pythons(text, x, z):
    (value,), _ = computed(text.replace("**", "^"), {"x": np.array([x]), "z": np.array([z])})
    functions = {"log": math.log, "sqrt": math.sqrt, "exp": math.exp, "abs": math.fabs}
    try:
        expected = float(eval(text, {"x": x, "z": z} | functions))
    except (ArithmeticError, ValueError, TypeError):
        expected = math.inf
    assert value == pytest.approx(expected if abs(expected) < 1e100 else math.inf, rel=1e-9)


TABLE = "id,dose,entry,days,sex,dead\n1,2,0,5,F,0\n2,0,3,3,M,1\n3,4,1,2.5,M,1\n4,,0,7,,0\n"
LISTED = {
    "numeric": ["dose", "entry", "days"],
    "categorical": {"sex": ["F", "M"], "dead": [0, 1]},
    "missing": "drop",
}


@pytest.fixture
def read(tmp_path):
    return partial(plan_rows, tmp_path, TABLE, **LISTED)


@pytest.mark.parametrize(
    ("kind", "formula", "message", "keep"),
    [
        (
            "linear",
            "days ~ log(dose)",
            r"row 3, 'log\(dose\)' from 'dose': .*undefined",
            "dose > 0",
        ),
        ("linear", "days ~ I(rate + 1)", "row 3, .*: 1/dose is infinite", "dose != 0"),
        ("linear", "days ~ cut(dose, c(0, 2, 9))", "row 3, .* no band for its value", "dose > 0"),
        ("linear", "days ~ factor(dose, c(2, 4))", "row 3, .* no level for its", "dose > 0"),
        ("poisson", "days ~ sex", "row 4, column 'days': 2.5 must be a whole number", "dose < 4"),
        ("cox", "Surv(days - 3, dead) ~ sex", "row 4, .*-0.5 must be 0 or more", "days >= 3"),
        ("cox", "Surv(entry, days, dead) ~ sex", "row 3, .*above its start", "days > entry"),
    ],
)
def test_a_row_stops_only_the_analysis_that_keeps_it(read, kind, formula, message, keep):
    analysis, derived = {"kind": kind, "formula": formula}, {"rate": "1 / dose"}
    with pytest.raises(WardfedError, match=f"{message}.*leave such rows out with keep"):
        read(analysis, derive=derived)
    rows = read(analysis | {"keep": keep}, derive=derived)
    assert len(rows) == 4
    assert not any(np.isinf(values).any() for values in rows.columns.values())


def test_what_is_guarded_is_not_undefined(read):
    derived = {"log": "log(dose)", "safe": "ifelse(dose > 0, log, 0)", "high": "dose > 0 & log > 1"}
    rows = read({"kind": "describe", "columns": ["safe", "high"]}, derive=derived)
    np.testing.assert_allclose(rows.columns["safe"], np.log([2, 1, 4, nan]))
    np.testing.assert_array_equal(rows.columns["high"], [0, 0, 1, nan])
    with pytest.raises(WardfedError, match=r"row 3, 'keep\(a0\)' from 'dose': log\(dose\) is"):
        read({"kind": "describe", "columns": ["sex"], "keep": "log > 1"}, derive=derived)


@pytest.mark.parametrize(
    ("keep", "expected"),
    [
        ("dose >= 2 & sex == 'F'", [1, 0, 0, nan]),
        ([{"column": "dose", "at_least": 2}, {"column": "sex", "one_of": "F"}], [1, 0, 0, nan]),
        ([{"column": "sex", "none_of": ["F"]}], [0, 1, 1, nan]),
        ([{"column": "sex", "one_of": "M"}, {"column": "days", "below": 6}], [0, 1, 1, 0]),
        ([{"column": "dose", "one_of": [0, 4]}], [0, 1, 1, nan]),
        ([{"column": "long", "one_of": True}], [1, 0, 0, 1]),
    ],
)
def test_an_analysis_keeps_rows(read, keep, expected):
    rows = read({"kind": "describe", "keep": keep}, derive={"long": "days > 4"})
    np.testing.assert_array_equal(rows.columns["keep(a0)"], expected)


def test_incomplete_rows_stay_unless_their_eligibility_is_unknown(read):
    rows = read({"kind": "describe"})
    assert (len(rows), rows.dropped, rows.missing.tolist()) == (4, 0, [1, 0, 0, 1, 0])
    for column in ("dose", "twice"):
        keep = [{"column": column, "above": 0}]
        rows = read({"kind": "describe"}, keep=keep, derive={"twice": "2 * dose"})
        assert (rows.excluded, rows.dropped, rows.columns["twice"].tolist()) == (1, 1, [4, 8])


def test_a_derived_column_has_its_allowed_range(read):
    with pytest.raises(WardfedError, match=r"row 4, 'twice' from 'dose': 8 must be within"):
        read({"kind": "describe"}, derive={"twice": "2 * dose"}, allowed={"twice": [0, 5]})


def test_a_gap_is_refused_unless_a_derivation_fills_it(tmp_path):
    text = "start,died,seen\n2020-01-01,,2020-03-01\n2020-01-01,2020-01-11,2020-02-01\n"
    derived = {"dead": "!is.na(died)", "days": "pmin(died, seen, na.rm = TRUE) - start"}
    read = partial(plan_rows, tmp_path, dates=["start", "died", "seen"])
    curves = {"kind": "kaplan_meier", "formula": "Surv(days, dead) ~ 1"}
    rows = read(text, curves, derive=derived)
    assert (rows.columns["days"].tolist(), rows.columns["dead"].tolist()) == ([60, 10], [0, 1])
    with pytest.raises(WardfedError, match="row 4, column 'start': the value is missing"):
        read(f"{text},,2020-02-01\n", curves, derive=derived)
    for other in ({"days": "died - start"}, {"dead": "died %in% '2020-01-11'"}):
        with pytest.raises(WardfedError, match="row 2, column 'died': the value is missing"):
            read(text, curves, derive=derived | other)


@pytest.mark.parametrize("time", ["days", "days / 365.25"])
def test_ordinary_follow_up_is_no_placeholder(tmp_path, time):
    days = np.r_[[0] * 30, np.random.default_rng(0).integers(200, 365, 60), [365] * 200]
    text = "days,dead\n" + "".join(f"{each},{int(each < 365)}\n" for each in days)
    read = partial(plan_rows, tmp_path, numeric=["days"], categorical={"dead": [0, 1]})
    curves = {"kind": "kaplan_meier", "formula": f"Surv({time}, dead) ~ 1"}
    assert len(read(text, curves)) == len(days)
    with pytest.raises(WardfedError, match="'0' stands apart"):
        read(text, {"kind": "describe"})
    with pytest.raises(WardfedError, match="'9999' stands apart"):
        read(text + "9999,0\n" * 3, curves)


def test_keys_rest_on_the_files_values_alone(tmp_path):
    def identities(gap, formula):
        frame = pl.DataFrame({"id": [None, "b", None], "x": [gap, 2, 1], "y": [1.0, 2, 3]})
        frame.write_parquet(tmp_path / "t.parquet")
        analysis, data = {"kind": "linear", "formula": formula}, {"numeric": ["x", "y"]}
        rows = plan_rows(tmp_path, None, analysis, name="t.parquet", missing="drop", **data)
        return row_keys(rows).tolist(), rows.patients.tolist()

    assert identities(None, "y ~ x") == identities(-nan, "y ~ log(x)") != identities(1.0, "y ~ x")


def test_single_precision_is_compared_as_it_was_typed(tmp_path):
    pl.DataFrame({"x": pl.Series([0.1, 0.2], dtype=pl.Float32)}).write_parquet(tmp_path / "t.pq")
    rows = plan_rows(
        tmp_path, None, {"kind": "describe", "keep": "x > 0.1"}, name="t.pq", numeric=["x"]
    )
    assert rows.columns["keep(a0)"].tolist() == [0, 1]


def test_a_saved_model_derives_what_it_needs(tmp_path, caplog):
    table = plan({"kind": "linear", "formula": "days ~ log(dose)"}, data=LISTED).table
    saved = Data(**table.needed_for(["days", "log(dose)"]).model_dump(exclude_defaults=True))
    (file := tmp_path / "new.csv").write_text("id,dose\n1,1\n2,0\n3,\n")
    values = read_features(file, saved, None, ["log(dose)"])
    np.testing.assert_equal(values, {"log(dose)": [0, nan, nan]})
    assert "row 3, 'log(dose)' from 'dose'" in caplog.text
    file.write_text("dose,days\n1,5\n,6\n")
    assert read_rows(file, saved, None).columns["log(dose)"].tolist() == [0]
