"""Curves against lifelines on the pooled rows, and against R's survival 3."""

import numpy as np
import polars as pl
import pytest
from lifelines import KaplanMeierFitter

from harness import shared
from table_studies import plan_of, run_study, tables_in
from wardfed_common.errors import WardfedError

ROW = pl.int_range(pl.len())


def followed(seed, size, censoring=1.0, is_late=False, grain=None, events=1):
    random = np.random.default_rng(seed)
    arm = random.integers(0, 2, size)
    time = random.weibull(1.3, size) * 10 * np.exp(-0.3 * arm)
    start = random.uniform(0, 8, size) * (random.random(size) < 0.8) * is_late
    stop = np.minimum(time, start + random.exponential(20 / censoring, size))
    event = (stop == time) * random.integers(1, events + 1, size)
    stop = np.ceil(stop / grain) * grain if grain else stop
    rows = pl.DataFrame({"start": start, "stop": stop, "event": event, "arm": arm})
    return rows.filter(stop > start)


def drawn(folder, rows, formula="Surv(stop, event) ~ arm", data=None, **settings):
    levels = {name: sorted(set(rows[name])) for name in ("event", "arm")}
    data = {"numeric": [c for c in ("start", "stop") if c in formula], **(data or {})}
    analysis = {"name": "km", "kind": "kaplan_meier", "formula": formula, **settings}
    frames = {f"h{place}": rows.gather_every(3, place) for place in range(3)}
    run = run_study(folder, frames, plan_of(data | {"categorical": levels}, analysis))
    return run, run.table("km", "curve"), tables_in(run.page)


def assert_like_pooled(curves, rows, within=0.01):
    for (arm,), curve in curves.group_by("group"):
        own = rows.filter(arm=arm)
        start, stop = own["start"].to_numpy(), own["stop"].to_numpy()
        fit = KaplanMeierFitter().fit(stop, own["event"], entry=start if start.any() else None)
        assert len(curve) > 3
        curve = curve.filter(pl.col("time") > 0)
        assert [*curve["estimate"]] == pytest.approx([*fit.predict([*curve["time"]])], abs=within)
        for time, count in curve["time", "at_risk"].drop_nulls().rows():
            assert count == ((start < time) & (time <= stop)).sum() >= 5
        so_far = [own.filter(pl.col("stop") <= time)["event"].sum() for time in curve["time"]]
        assert not set(np.diff([0, *so_far, own["event"].sum()])) & {1, 2, 3, 4}


@pytest.mark.parametrize(
    ("rows", "statistic"),
    [
        # survdiff(Surv(stop, event) ~ arm)$chisq
        (followed(1, 600, censoring=8), 5.4554),
        (followed(6, 3000, censoring=2, grain=1), 56.3258),
        # coxph(Surv(start, stop, event) ~ arm)$score
        (followed(3, 600, is_late=True), 13.1718),
    ],
    ids=["heavy censoring", "ties", "late entry"],
)
def test_curves_are_those_of_the_pooled_rows(tmp_path, rows, statistic):
    formula = f"Surv({'start, ' * bool(rows['start'].max())}stop, event) ~ arm"
    run, curves, tables = drawn(tmp_path, rows, formula)
    assert curves.columns == ["group", "time", "estimate", "ci_low", "ci_high", "at_risk"]
    assert_like_pooled(curves, rows)
    assert float(tables["Log-rank test"]["event=1"][0]) == pytest.approx(statistic, rel=0.02)
    assert sum(any("'km'" in key for key in total) for total in run.totals) <= 9
    assert (run.save("h0") / "report.html").read_bytes() == run.save("h1").joinpath(
        "report.html"
    ).read_bytes()


def test_bands_and_medians(tmp_path):
    """fit <- survfit(Surv(stop, event) ~ 1); summary(fit, times = c(2.5, 12)); print(fit)"""
    rows = followed(2, 400, grain=0.5)
    _, curve, tables = drawn(tmp_path, rows, "Surv(stop, event) ~ 1", times=[2.5, 12])
    found = curve.filter(pl.col("time").is_in([2.5, 12])).drop("group", "time").to_numpy()
    assert found == pytest.approx(
        np.array([[0.7841, 0.7435, 0.827, 306.0], [0.1756, 0.1339, 0.2302, 36.0]]), abs=0.002
    )
    assert tables["Group"]["All patients"] == [
        "400",
        str(rows["event"].sum()),
        "6.00 (5.50 to 6.50)",
    ]


def test_competing_events(tmp_path):
    """summary(survfit(Surv(stop, factor(event)) ~ arm), times = 10), and for each event
    survdiff(Surv(stop, event == k) ~ arm)"""
    _, curves, tables = drawn(tmp_path, followed(4, 900, events=2), times=[10])
    found = curves.filter(time=10).sort("event", "group")["estimate", "ci_low", "ci_high"]
    assert found.to_numpy() == pytest.approx(
        np.array(
            [
                [0.2944, 0.2483, 0.3492],
                [0.4032, 0.3559, 0.4569],
                [0.344, 0.295, 0.4011],
                [0.3432, 0.2979, 0.3955],
            ]
        ),
        abs=0.002,
    )
    statistics = [float(line[0]) for line in tables["Log-rank test"].values()]
    assert statistics == pytest.approx([17.9942, 4.9425], rel=0.03)


def test_a_few_patients_have_no_curve_and_no_sum_of_times(tmp_path):
    rows = followed(5, 300).with_columns(arm=pl.when(ROW < 3).then(2).otherwise("arm"))
    run, curves, tables = drawn(tmp_path, rows)
    assert set(curves["group"]) == {0, 1}
    assert "arm=2 has too few patients for a curve" in run.page
    assert [line[0] for line in tables["Group"].values()].count("–") == 1
    steps = {key.split("'km'")[-1] for total in run.totals for key in total if "'at risk'" in key}
    assert len(steps) == 2


def test_one_patients_repeated_events_make_no_step(tmp_path):
    rows = followed(7, 120).with_columns(record=ROW, event=0)
    again = {"start": np.arange(9.0), "stop": np.arange(1.0, 10), "event": 1, "arm": 0}
    rows = pl.concat([rows, pl.DataFrame(again | {"record": 999})], how="vertical_relaxed")
    formula = "Surv(start, stop, event) ~ 1"
    run, curve, tables = drawn(tmp_path, rows, formula, {"patient": "record"})
    assert set(curve["estimate"]) == {1}
    assert tables["Group"]["All patients"][:2] == ["129", "–"]
    assert "Some patients have several rows" in run.page


def test_too_many_curves_are_refused_before_the_study_starts(tmp_path):
    with pytest.raises(WardfedError, match="the analysis 'km' has more than 60 curves"):
        drawn(tmp_path, followed(5, 300).with_columns(arm=ROW % 61))


def test_lung(tmp_path):
    """summary(survfit(Surv(time, status) ~ sex), times = 400); survdiff gives 8.397."""
    table = pl.read_csv(shared("data/r-tables/lung.csv"))
    rows = table.select(start=0.0, stop="time", event=pl.col("status") - 1, arm="sex")
    _, curves, tables = drawn(tmp_path, rows)
    assert_like_pooled(curves, rows)
    assert [*curves.filter(time=400)["estimate"]] == pytest.approx([0.314, 0.527], abs=0.005)
    assert float(tables["Log-rank test"]["event=1"][0]) == pytest.approx(8.397, rel=0.03)
