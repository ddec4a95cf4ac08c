"""Formulas mean what they mean in R, and a bad one is refused at its place."""

from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from plan_files import DATA, plan
from wardfed_client.data.tables.derived import derive
from wardfed_client.settings.analyses import Analysis
from wardfed_client.settings.data import Data
from wardfed_client.settings.formula import Formula, Variable
from wardfed_client.settings.formula_reading import read_formula
from wardfed_client.settings.syntax import Refusal, parse, written_name, written_text
from wardfed_common.errors import WardfedError

COLUMNS = Data(**DATA)
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)

# attr(terms(y ~ ...), "term.labels")
TERMS = {
    "a*b*c": "a, b, c, a:b, a:c, b:c, a:b:c",
    "(a+b+c)^2": "a, b, c, a:b, a:c, b:c",
    "(a+b+c+d)^3": "a, b, c, d, a:b, a:c, a:d, b:c, b:d, c:d, a:b:c, a:b:d, a:c:d, b:c:d",
    "a*b-a:b": "a, b",
    "a:b+b+a": "b, a, a:b",
    "b:a+a*c": "a, c, b:a, a:c",
    "(a+b)*(c+d)": "a, b, c, d, a:c, a:d, b:c, b:d",
    "(a+b):(c+d)": "a:c, a:d, b:c, b:d",
    "a*b*c-a:b:c": "a, b, c, a:b, a:c, b:c",
    "a+b-a+a": "b, a",
    "c:a+d*b+a": "d, b, a, c:a, d:b",
    "(a+b:c+d)^2": "a, d, a:d, b:c, a:b:c, b:c:d",
    "a:a+1+b": "a, b",
    "(a*b+c)^2-b:c": "a, b, c, a:b, a:c, a:b:c",
    "d:(a+b)^2": "d:a, d:b, d:a:b",
    "+a+(b)*log(c)": "a, b, log(c), b:log(c)",
    "1": "",
    "a*(b+c-b)": "a, c, a:c",
    "a:b:c+c:d+(b+a)^5": "b, a, c:d, a:b, a:b:c",
    "I(a^2)*(b>1)+sqrt(c/d)": "I(a^2), b > 1, sqrt(c/d), I(a^2):b > 1",
}


def formula(text, kind="linear", data=COLUMNS):
    return Analysis(name="a", kind=kind, formula=text).parsed(data)


@pytest.mark.parametrize("right", TERMS)
def test_terms_are_rs(right):
    terms = formula(f"y ~ {right}", data=Data(numeric=[*"yabcd"])).terms
    assert ", ".join(":".join(each.column for each in term) for term in terms) == TERMS[right]


def main(*columns):
    return tuple((Variable(each) if isinstance(each, str) else each,) for each in columns)


@pytest.mark.parametrize(
    ("kind", "text", "meaning"),
    [
        (
            "linear",
            "log( bmi ) ~ `heart rate`+ph.karno",
            ("log(bmi)", main("heart rate", "ph.karno")),
        ),
        ("logistic", "rankin<=2 ~ factor(sex)", ("rankin <= 2", main("sex"))),
        ("logistic", "arm ~ hospital", ("arm", (), None, None, None, (), True)),
        ("poisson", "visits ~ offset(log(days))", ("visits", (), None, None, "log(days)")),
        (
            "poisson",
            "visits ~ offset(age) + offset(bmi - 1)",
            ("visits", (), None, None, "age + (bmi - 1)"),
        ),
        ("linear", "bmi ~ rcs(age, 4)", ("bmi", main(Variable("age", 4)))),
        ("linear", "bmi ~ rcs(age, 50, 65, 75)", ("bmi", main(Variable("age", (50, 65, 75))))),
        (
            "linear",
            "bmi ~ rcs(log(age), c(4, -1, 3))",
            ("bmi", main(Variable("log(age)", (-1, 3, 4)))),
        ),
        ("kaplan_meier", "Surv(days, rankin) ~ 1", ("rankin", (), "days")),
        (
            "cox",
            "Surv(entry, days, status=='dead') ~ arm + strata(sex, hospital) + strata(age > 65)",
            ('status == "dead"', main("arm"), "days", "entry", None, ("sex", "age > 65")),
        ),
        (
            "cox",
            "Surv(event = status, time = seen - admitted) ~ age",
            ("status", main("age"), "seen - admitted"),
        ),
    ],
)
def test_the_parts_of_a_formula(kind, text, meaning):
    study = plan({"kind": kind, "formula": text})
    for data in (study.data, study.table):
        assert study.analysis[0].parsed(data) == Formula(*meaning)
    assert set(Formula(*meaning).columns) <= {*study.table.used, *study.table.derive}


def test_a_spline_may_interact_by_its_line():
    assert formula("bmi ~ rcs(age, 4) + sex + sex:age").terms[2] == (
        Variable("sex"),
        Variable("age"),
    )


@pytest.mark.parametrize(
    ("kind", "marked", "message"),
    [
        ("linear", "bmi ~ sex + ▸agee", "Did you mean 'age'"),
        ("linear", "bmi ~ ▸weight", "no column 'weight' under data.numeric"),
        ("linear", "bmi ~ age +▸", "a column or a value is needed at the end"),
        ("linear", "bmi ~ heart ▸rate", "an operator such as"),
        ("linear", "bmi ~ log(age▸", r"log\( needs its \)"),
        ("linear", "bmi ~ age▸)", "closes nothing"),
        ("linear", "bmi ~ I(sex == ▸'F)", "never closed"),
        ("linear", "bmi ~ I(sex == ▸“F”)", "left double quotation mark"),
        ("linear", "bmi ~ I((sex ▸= 'F'))", "write == to compare"),
        ("linear", "bmi ~ I(sex == ▸F)", "A level goes in quotes"),
        ("linear", "bmi ~ I(sex == ▸'W')", "only 'F', 'M'"),
        ("linear", "bmi ~ I(arm == ▸1)", "'drug' has other codes too"),
        ("linear", "bmi ~ I(sex > ▸1)", "cannot place the level 'F'"),
        ("linear", "bmi ~ I(18 < age ▸< 65)", "cannot be chained"),
        ("linear", "bmi ~ I(rankin ▸+ 1)", "'rankin' has levels, and is no number"),
        ("linear", "bmi ~ I(▸age & bmi > 1)", "a comparison such as"),
        ("linear", "bmi ~ I(age ▸== NA)", "is.na"),
        ("linear", "bmi ~ ▸__import__('os')", "has no meaning here"),
        ("linear", "bmi ~ ▸system('ls')", r"system\(\) cannot be used"),
        ("linear", "bmi ~ ▸ns(age, 3)", r"write rcs\(x, 4\)"),
        ("linear", "bmi ~ age + age▸^2", r"write I\(age\^2\)"),
        ("linear", "bmi ~ age ▸- days", r"write I\(a - b\)"),
        ("linear", "bmi ~ age ▸- 1", "always has its intercept"),
        ("linear", "bmi ~ ▸0 + age", "always has its intercept"),
        ("linear", "bmi ~ ▸.", "name each"),
        ("linear", "bmi ~ sex▸/age", "/ is not supported"),
        ("linear", "bmi ~ age ▸%in% sex", "%in% is not supported"),
        ("linear", "bmi ~ age + (age ▸| hospital)", "only random effect .* no slopes"),
        ("linear", "bmi ~ age + (1 ▸| sex)", "only random effect .* no other groups"),
        ("linear", "bmi ~ age + 1 ▸| hospital", "goes in brackets"),
        ("linear", "bmi ~ hospital + (1 ▸| hospital)", "fixed or random"),
        ("linear", "bmi ~ age * (1 ▸| hospital)", "cannot be part of an interaction"),
        ("linear", "bmi ~ sex + age ▸> 65", "goes inside I"),
        ("linear", "bmi ~ age*▸hospital", "cannot be part of an interaction"),
        ("linear", "bmi ~ ▸sex + sex:age", "needs the term age too"),
        ("linear", "bmi ~ age + ▸bmi", "is the outcome"),
        ("linear", "bmi ~ ▸admitted", "is a date"),
        ("linear", "bmi ~ I(admitted ▸> 2020-01-01)", "is quoted as"),
        ("linear", "bmi ~ I(admitted ▸+ seen)", "subtract another date"),
        ("linear", "bmi ~ factor(▸visits)", "levels must be agreed"),
        ("linear", "bmi ~ cut(age, ▸3)", "three or more different edges"),
        ("linear", "bmi ~ cut(age, c(0, 1, 2), labels = ▸'a')", "2 labels are needed"),
        ("linear", "bmi ~ cut(age, c(0, 1, 2), ▸rigth = FALSE)", "takes x, breaks"),
        ("linear", "bmi ~ rcs(age, ▸50, 60)", "number of knots"),
        ("linear", "bmi ~ rcs(age, ▸df = 4)", "takes x, parms"),
        ("linear", "bmi ~ age + ▸rcs(age, 4)", "has a term already"),
        ("linear", "bmi ~ rcs(▸sex, 3)", "a spline needs a number"),
        ("linear", "bmi ~ as.numeric(▸sex)", "compare it, as in x == 'M'"),
        ("linear", "bmi ~ cut(age, ▸seq(0, 90, 0))", "rising numbers"),
        ("linear", "bmi ~ age + ▸cluster(id)", "by patient, name data.patient. To cluster by hos"),
        ("logistic", "▸ifelse(age > 1, 2, 0) ~ bmi", "needs levels"),
        ("poisson", "▸rankin ~ age", r"write as.numeric\(\)"),
        ("linear", "bmi ~ ▸strata(sex)", "goes with kind"),
        ("linear", "▸bmi + age", "an outcome, then ~"),
        ("linear", "▸sex ~ age", "needs a number"),
        ("poisson", "▸Surv(days, status) ~ age", "Surv.. goes with"),
        ("logistic", "▸visits ~ age", "needs levels. List it under data.categorical"),
        ("cox", "▸status ~ age", r"is Surv\(time, event\)"),
        ("cox", "Surv(days, ▸visits) ~ age", "an event needs levels"),
        ("cox", "Surv(▸seen, status) ~ age", "is a date"),
        ("cox", "Surv(days, status) ~ age + ▸hospital", "stratified by hospital"),
        ("cox", "Surv(days, status) ~ age + strata(▸bmi)", "a stratum needs levels"),
        ("cox", "Surv(days, status) ~ ▸sex + strata(sex)", "has no effect"),
        ("cox", "Surv(days, status) ▸~ 1", "needs a term"),
        ("kaplan_meier", "Surv(days, status) ~ ▸age", "needs levels"),
        ("kaplan_meier", "Surv(days, status) ~ ▸sex*arm", "no interaction"),
        ("kaplan_meier", "Surv(days, status) ~ ▸hospital", "curves are drawn for"),
    ],
)
def test_a_bad_formula_is_refused_at_its_place(kind, marked, message):
    text = marked.replace("▸", "")
    with pytest.raises(WardfedError, match=message) as refusal:
        plan({"kind": kind, "formula": text})
    assert f"'a0': formula {text!r}, character {marked.index('▸') + 1}: " in str(refusal.value)


WIDE = Data(numeric=["y", *(f"x{n}" for n in range(999))])


@pytest.mark.parametrize(
    ("right", "message"),
    [
        ("(" * 5000 + "x1" + ")" * 5000, "nested over the limit"),
        ("-" * 5000 + "x1", "nested over the limit"),
        ("I(" + "x1+" * 3000 + "1)", "over 100 steps"),
        ("x1 + " * 5000, "over the limit of 20,000 characters"),
        ("*".join(WIDE.numeric[1:60]), "too many terms"),
        (f"({'+'.join(WIDE.numeric[1:])})^999999999", "too many terms"),
    ],
    ids=range(6),
)
def test_limits(right, message):
    with pytest.raises(ValueError, match=message) as refusal:
        formula(f"y ~ {right}", data=WIDE)
    assert len(str(refusal.value)) < 400


def test_what_is_just_within_the_limits():
    assert len(formula(f"y ~ {' + '.join(WIDE.numeric[1:])}", data=WIDE).terms) == 999
    deep = "".join(f"ifelse(age > {n}, 'over {n}', " for n in range(97, 0, -1)) + "sex" + ")" * 97
    study = plan({"kind": "linear", "formula": f"bmi ~ {deep}"})
    (name,) = study.analysis[0].parsed(study.table).computed
    values = derive({"age": np.array([0.0, 3]), "sex": np.ones(2)}, study.table, [name])[name]
    assert [study.table.levels_of(name)[int(place)] for place in values] == ["M", "over 2"]


SIGNS = [*"+-*/^:~|&<>", "==", "!=", "<=", ">=", "%in%", "%%", "%/%", "**", "&&", "||"]
ATOMS = st.one_of(
    st.text(max_size=4).map(written_name),
    st.text(max_size=4).map(written_text),
    st.floats(0, allow_infinity=False).map(repr),
    st.sampled_from(["NA", "TRUE", "1L", ".5", "a.b", "'it\\'s'"]),
)
TEXTS = st.recursive(
    ATOMS,
    lambda inner: st.one_of(
        st.builds("{} {} ({})".format, ATOMS, st.sampled_from(SIGNS), inner),
        st.builds("{}{}{}".format, inner, st.sampled_from("+-*/^:|&"), inner),
        st.builds("({}{})".format, st.sampled_from("+-!"), inner),
        st.builds("f( {},n={})".format, inner, inner),
    ),
    max_leaves=8,
)


@seeded
@given(TEXTS)
def test_what_is_printed_reads_back_the_same(text):
    try:
        tree = parse(text)
    except Refusal as refusal:
        assert "chained" in str(refusal)
    else:
        assert parse(str(tree)) == tree


PIECES = [
    *(*SIGNS, *"()(),,=!", "1", "0", "3", "1e308", "Inf", "NA", "TRUE", "'F'", "'2020-01-01'"),
    *("age", "sex", "arm", "rankin", "seen", "hospital", "levels =", "na.rm =", "right ="),
    *("I(", "c(", "log(", "cut(", "rcs(", "pmin(", "ifelse(", "factor(", "offset(", "strata("),
]


@seeded
@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=2), max_size=12).map(" ".join))
def test_any_text_is_a_formula_or_is_refused_at_a_place_in_it(right):
    for kind, left in (("linear", "bmi ~ "), ("cox", "Surv(days, status) ~ age + I("), ("cox", "")):
        text = left + right + ")" * (left + right).count("(")
        with suppress(Refusal):
            assert read_formula(text, kind, COLUMNS.scope).outcome
        try:
            read_formula(left + right, kind, COLUMNS.scope)
        except Refusal as refusal:
            assert 0 <= refusal.at <= len(left + right)
