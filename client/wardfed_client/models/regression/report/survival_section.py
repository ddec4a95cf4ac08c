"""The report's Kaplan-Meier curves, numbers at risk and test of proportional hazards."""

import numpy as np

from wardfed_client.algorithms.blocks import Blocks, symmetric
from wardfed_client.algorithms.sweep import sweep
from wardfed_client.models.regression.design import Design
from wardfed_client.models.regression.families import survival
from wardfed_client.results.figures.axes import Axis
from wardfed_client.results.figures.lines import Curve, line_chart
from wardfed_client.results.figures.svg import Figure
from wardfed_client.results.formats import NONE, number, p_value
from wardfed_client.results.page import Section, Table
from wardfed_client.results.small_counts import safe_cuts
from wardfed_common.crypto.fixed_point import Vector


def survival_section(plan: Design, sums: Blocks) -> Section:
    least = plan.smallest_rows
    times = np.concatenate([[0.0], survival.time_grid(plan.data, plan.first, least)])
    names, curves, columns = survival.group_names(plan.data), [], []
    for name, exits in zip(names, sums["exits"], strict=True):
        estimate, at_risk = survival.kaplan_meier(exits)
        cuts = [cut for cut in _cuts(exits, plan, sums, name) if cut == 0 or at_risk[cut - 1]]
        # Steps would claim that nothing happened between two times of the grid.
        curves.append(Curve(name, times[cuts], estimate[cuts]))
        columns.append({cut: (f"{at_risk[cut]:,.0f}", f"{estimate[cut]:.3f}") for cut in cuts})
    grid = ", ".join(f"{time:g}" for time in times[1:])
    caption = f"Kaplan-Meier estimates, joined by lines. Times are rounded up to the grid {grid}."
    axes = Axis(str(plan.data.time), includes=(times[-1],)), Axis("Event-free", includes=(0,))
    figure = line_chart("survival", caption, axes, curves, points=True, width=700)
    at_risk_table = Table(
        [
            str(plan.data.time),
            *(f"{n}: {what}" for n in names for what in ("at risk", "event-free")),
        ],
        [
            [f"{time:g}", *(cell for column in columns for cell in column.get(cut, (NONE, NONE)))]
            for cut, time in enumerate(times)
            if any(cut in column for column in columns)
        ],
        f"Patients still at risk after each time. A time is left out where it would show that "
        f"fewer than {least} had the event or were censored.",
    )
    parts: list[Table | Figure] = [figure, at_risk_table]
    if plan.study.training.weighting == "rows":
        parts += _proportional_hazards(plan, sums)
    return Section("Survival", parts)


def _cuts(exits: Vector, plan: Design, sums: Blocks, name: str) -> list[int]:
    """Events after the grid count too: the cohort table's total would give a few of them away."""
    data = plan.data
    if data.split_by in data.categorical:
        events = sums[f"split {data.label}"][survival.group_names(plan.data).index(name), 1]
    else:
        events = sums["event times"][0]
    late = events - exits[1].sum()
    exits = exits.copy()
    exits[:, -1] += [-late, late]
    return safe_cuts(exits, plan.smallest_rows)[:-1]


def _proportional_hazards(plan: Design, sums: Blocks) -> list[Table]:
    terms = [term.name for term in plan.terms]
    tests = survival.proportional_hazards(terms, sums, sweep(symmetric(sums["hessian"])).inverse)
    lines = [[t.name, number(t.statistic), str(t.degrees), p_value(t.p_value)] for t in tests]
    note = (
        "Grambsch and Therneau's test of scaled Schoenfeld residuals against time. A small p-value "
        "says that the hazard ratio changes during follow-up."
    )
    return [Table(["Proportional hazards", "χ²", "df", "p"], lines, note)] if lines else []
