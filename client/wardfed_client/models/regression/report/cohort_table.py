"""Who was studied: counts, means, deviations and missing values, split by a column if asked."""

from math import sqrt

import numpy as np

from wardfed_client.algorithms.blocks import Blocks
from wardfed_client.algorithms.moments import level_counts, mean_and_variance, two_codes
from wardfed_client.models.regression.design import Design
from wardfed_client.results.formats import NONE, number
from wardfed_client.results.page import Section, Table
from wardfed_client.results.small_counts import hidden_rows, is_small, shown
from wardfed_common.crypto.fixed_point import Vector


def cohort_section(plan: Design, sums: Blocks | None) -> Section:
    data, total, least = plan.data, plan.latest, plan.smallest_rows
    split = data.split_by if sums is not None else None
    sizes = level_counts(total, split) if split else np.zeros(0)
    groups = [f"{split}={level}" for level in data.levels[split]] if split else []
    unit = "Rows" if plan.patients < plan.rows else "Patients"
    lines = [[unit, f"{plan.rows:,}", *(f"{size:,.0f}" for size in sizes), ""]]
    for column, missing in zip(data.used, total["missing"], strict=True):
        by_group = sums[f"split {column}"] if sums and split else None
        if column in data.levels:
            first, *others = _level_lines(plan, column, by_group, sizes)
            lines += [[*first, shown(missing, least)], *([*line, ""] for line in others)]
        else:
            lines.append([*_number_line(plan, column, by_group, sizes), shown(missing, least)])
    note = f"Numbers are mean (standard deviation); levels are {unit.lower()} (percent)."
    if any(NONE in line[2:] for line in lines):
        note += f" A dash hides a count under {least}, or one that would give such a count away."
    table = Table(["", "All", *groups, "Missing"], lines, note)
    return Section("Cohort", [_left_out(plan), table])


def _left_out(plan: Design) -> str:
    least, (_, _, excluded, dropped) = plan.smallest_rows, plan.latest["rows"]
    text = f"Every eligible row is used, {plan.rows:,} in all."
    if plan.data.keep:
        text += f" Rows that failed the study's conditions: {shown(excluded, least)}."
    count = shown(dropped, least)
    if dropped >= least and is_small(plan.latest["missing"], least).any():
        count = f"about {2 * least * np.floor(dropped / (2 * least) + 0.5):,.0f}"
    return f"{text} Rows left out for a missing value: {count}. No value was filled in."


def _level_lines(
    plan: Design, column: str, by_group: Vector | None, sizes: Vector
) -> list[list[str]]:
    counts = level_counts(plan.latest, column)
    cells = np.zeros((len(counts), 0)) if by_group is None else by_group.T
    hidden = hidden_rows(cells, plan.smallest_rows)
    lines = []
    for place, level in enumerate(plan.data.levels[column]):
        parts = [_share(cell, size) for cell, size in zip(cells[place], sizes, strict=True)]
        parts = [NONE] * len(parts) if hidden[place] else parts
        lines.append([f"{column}={level}", _share(counts[place], plan.rows), *parts])
    return lines


def _number_line(plan: Design, column: str, by_group: Vector | None, sizes: Vector) -> list[str]:
    mean, variance = mean_and_variance(plan.latest, column)
    parts = []
    if by_group is not None:
        for (total, squares), size in zip(by_group, sizes, strict=True):
            parts.append(_mean(total / size, squares / size - (total / size) ** 2, size))
        if _shows_a_small_count(plan, column, by_group, sizes):
            parts = [NONE] * len(parts)
    return [column, _mean(mean, variance, plan.rows), *parts]


def _shows_a_small_count(plan: Design, column: str, by_group: Vector, sizes: Vector) -> bool:
    """The mean of a group's events, or of two codes such as 0 and 1, is a count in disguise."""
    counts = [two_codes(sums, size) for sums, size in zip(by_group, sizes, strict=True)]
    if plan.model.kind == "poisson" and column == plan.data.label:
        counts.append(by_group[:, 0])
    return bool(is_small(np.concatenate(counts), plan.smallest_rows).any())


def _share(count: float, size: float) -> str:
    return f"{count:,.0f} ({100 * count / size:.1f}%)"


def _mean(mean: float, variance: float, size: float) -> str:
    return f"{number(mean, 4)} ({number(sqrt(max(0.0, variance) * size / max(1, size - 1)))})"
