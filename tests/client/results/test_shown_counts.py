"""No small count can be had by subtraction, within a report's tables or across them."""

from itertools import permutations, product

import numpy as np
import polars as pl
import pytest

from table_studies import FEATURES, patients, plan_of, run_study, tables_in
from wardfed_client.results.small_counts import ShownCounts

ROW = pl.int_range(pl.len())
LEVELS = FEATURES["categorical"] | {"died": ["0", "1"]}
CURVE = {"kind": "kaplan_meier", "formula": "Surv(months, died) ~ sex"}
PLAN = {
    "by-sex": {"kind": "describe", "by": "sex", "columns": ["stage", "died"]},
    "by-stage": {"kind": "describe", "by": "stage", "columns": ["sex", "died"]},
    "curves": CURVE,
    "other-times": CURVE | {"times": [9, 11, 21]},
    "everyone": CURVE | {"formula": "Surv(months, died) ~ 1"},
    "cells": CURVE | {"formula": "Surv(months, died) ~ sex + stage"},
}


def test_a_count_may_not_be_a_few_more_than_its_part():
    report = ShownCounts(5)
    table, curve = report.among(228), report.among(216)
    assert table.may_show_all([({"sex": "M"}, 138), ({"sex": "F"}, 90)])
    assert not table.may_show({"sex": "M", "died": "yes"}, 135)
    assert not curve.may_show({"sex": "F"}, 88)
    assert not curve.may_show({"sex": "M"}, 128), "the women would be the rest"
    assert not report.may_show({"sex": "F"}, 88)
    assert table.may_show({"sex": "M", "days": 100.0}, 120)
    assert not table.may_show({"sex": "M", "days": 110.0}, 118)


def test_counts_that_are_alike_by_chance_are_shown():
    report = ShownCounts(5)
    assert report.among(300).may_show_all([({"sex": "M"}, 151), ({"stage": "I"}, 149)])
    assert report.among(153, "age > 60").may_show({"sex": "M"}, 70)
    assert report.among(147, "age <= 60").may_show({"sex": "M"}, 72)


def test_a_refusal_records_nothing():
    table = ShownCounts(5).among(100)
    assert not table.may_show_all([({"stage": "I"}, 50), ({"stage": "II"}, 47)])
    assert table.may_show({"stage": "II"}, 47)
    assert not table.may_show({"stage": "I"}, 50)


def trapped():
    """Of the twelve who lack follow-up, three are women. So are three of those at stage III."""
    is_woman, place = pl.col("sex") == "F", ROW.over("sex")
    stage = pl.when(is_woman).then(pl.col("stage").replace("III", "II")).otherwise("stage")
    return {
        name: frame.with_columns(
            months=pl.when(place >= pl.when(is_woman).then(1).otherwise(3)).then("months"),
            stage=pl.when(is_woman & (place == 5)).then(pl.lit("III")).otherwise(stage),
        )
        for name, frame in patients().items()
    }


def published(run, rows):
    """Each count in the CSV files, and each curve's events so far, as a set of possible patients.

    A possible patient is a combination of levels and a month, whether anyone has it or not.
    """
    cells = pl.DataFrame(
        [*product(*LEVELS.values(), [None, *range(1, 62)])], [*LEVELS, "months"], orient="row"
    )
    month, found = pl.col("months"), []

    def add(count, *tests):
        if count is not None:
            assert len(rows.filter(*tests)) == count
            found.append(cells.select(pl.all_horizontal(*tests).fill_null(False))[:, 0].to_numpy())

    add(len(rows), pl.col("sex").is_not_null())
    add(rows["months"].count(), month.is_not_null())
    for name, settings in PLAN.items():
        if by := settings.get("by"):
            table = run.table(name, "table")["column", "level", "group", "n"]
            for column, level, group, count in table.rows():
                add(count, pl.col(column) == level, (pl.col(by) == group) | (group == "all"))
            continue
        for group, time, count in run.table(name, "curve")["group", "time", "at_risk"].rows():
            levels = zip(LEVELS, group.split(", ") if group != "all" else (), strict=False)
            among = [pl.col(column) == level for column, level in levels]
            add(count, month >= time, *among)
            if time:
                events = [month <= time, pl.col("died") == "1", *among]
                add(len(rows.filter(*events)), *events)
    sizes = cells.join(rows.group_by(cells.columns).len(), cells.columns, "left", nulls_equal=True)
    return cells, np.array(found), sizes["len"].fill_null(0).to_numpy()


def small_counts_found(run, rows):
    cells, sets, sizes = published(run, rows)
    parts = (a & ~b for a, b in permutations(sets, 2) if not (b & ~a).any())
    differences = sum(0 < sizes[part].sum() < 5 for part in parts)
    # Any sum and difference of any of them, for the two small cells.
    women = cells["sex"] == "F"
    targets = np.array([women & (cells["stage"] == "III"), women & cells["months"].is_null()])
    assert (targets @ sizes).tolist() == [3, 3]
    weights = np.linalg.lstsq(sets.T.astype(float), targets.T.astype(float))[0]
    return differences, np.isclose(sets.T @ weights, targets.T).all(axis=0).sum(), len(sets)


@pytest.mark.parametrize("is_guarded", [True, False])
def test_subtraction_over_a_whole_report(tmp_path, monkeypatch, is_guarded):
    if not is_guarded:
        monkeypatch.setattr(ShownCounts, "_clashes", lambda _, new, others: False)
    frames = trapped()
    data = {"numeric": ["months"], "categorical": LEVELS, "missing": "drop"}
    run = run_study(tmp_path, frames, plan_of(data, *({"name": n} | s for n, s in PLAN.items())))
    rows = pl.concat(frames.values()).cast({"died": pl.String, "months": pl.Int64})
    differences, solved, shown = small_counts_found(run, rows)
    assert shown > 100
    if is_guarded:
        assert (differences, solved) == (0, 0)
    else:
        assert differences and solved
    page, table = tables_in(run.page)["All"], run.table("by-sex", "table")
    for column, level, group, count in table["column", "level", "group", "n"][2:].rows():
        cell = page[f"{column}={level}"][["all", "F", "M"].index(group)]
        assert cell.split()[0] == ("–" if count is None else str(count))
