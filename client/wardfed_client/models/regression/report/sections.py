"""Writes a regression's report and its table of coefficients."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import nan
from pathlib import Path

import numpy as np
import polars as pl

from wardfed_client.algorithms.blocks import Blocks
from wardfed_client.contract import Outcome
from wardfed_client.models.regression.design import Design
from wardfed_client.models.regression.inference import Coefficient
from wardfed_client.models.regression.report.cohort_table import cohort_section
from wardfed_client.models.regression.report.methods_paragraph import methods_paragraph
from wardfed_client.models.regression.report.survival_section import survival_section
from wardfed_client.results import curves
from wardfed_client.results.formats import NAMES, NONE, number, p_value, with_interval
from wardfed_client.results.page import Report, Section, Table, render
from wardfed_client.results.performance import performance_section
from wardfed_client.results.plots import Estimate, Plot, forest_plot
from wardfed_client.results.spreadsheet import as_csv
from wardfed_common.crypto.fixed_point import Vector

RATIOS = {"logistic": "Odds ratio", "poisson": "Rate ratio", "cox": "Hazard ratio"}
FEW_CLUSTERS = 20
_TITLES = {"linear": "Linear", "logistic": "Logistic", "poisson": "Poisson", "cox": "Cox"}


@dataclass(frozen=True)
class Findings:
    plan: Design
    outcome: Outcome
    sums: Blocks | None
    coefficients: Sequence[Coefficient]
    edges: Vector
    hospital: str
    comparison: tuple[dict[str, float], dict[str, float]] | None
    own_intercepts: Sequence[Coefficient]


def write_report(folder: Path, findings: Findings) -> None:
    plan, outcome, sums = findings.plan, findings.outcome, findings.sums
    sections = [cohort_section(plan, sums), _coefficient_section(findings)]
    if sums is not None:
        classes = [*plan.data.levels[plan.data.label]] if "confusion" in sums else []
        found, is_held_out = plan.task.figures(sums), plan.data.holdout > 0
        sections.append(
            performance_section(
                found, sums, plan.smallest_rows, is_held_out, "rows", classes, findings.edges
            )
        )
        if plan.model.kind == "cox":
            sections.append(survival_section(plan, sums))
    ending = f"The study ended after {outcome.rounds} rounds: {outcome.cause}."
    sections += [
        Section("Convergence", [ending, *curves.convergence_plots(outcome.history)]),
        Section("Methods", [methods_paragraph(plan, outcome)]),
        *_private_section(findings),
    ]
    rows = f"{plan.rows:,} rows of " * (plan.patients < plan.rows)
    summary = (
        f"{_TITLES[plan.model.kind]} regression of {plan.data.label}, on {rows}{plan.patients:,} "
        f"patients of {len(outcome.hospitals)} hospitals. {_contrast(plan)}"
    ).strip()
    report = Report(plan.study.name, summary, _warnings(findings), sections)
    (folder / "report.html").write_text(render(report), "utf-8")
    (folder / "coefficients.csv").write_text(as_csv(_coefficient_frame(findings)), "utf-8")


def _contrast(plan: Design) -> str:
    """Which class is set against which: listed the other way round, every ratio is inverted."""
    if not plan.data.classes:
        return ""
    reference, *others = (f"{plan.data.label}={name}" for name in plan.data.classes)
    if plan.model.kind == "cox":
        return f"Hazard of {others[0]}, with {reference} as censored."
    return f"Odds of {', and of '.join(others)}{', each' * (len(others) > 1)} against {reference}."


def _warnings(findings: Findings) -> list[str]:
    warnings = []
    if not findings.outcome.converged:
        warnings.append(
            f"Not converged: {findings.outcome.cause}. These coefficients are not known to be the "
            "pooled fit. Do not publish them."
        )
    if findings.sums is None:
        warnings.append(
            "The study ended before its evaluation, so there are no standard errors and no "
            "figures of performance."
        )
    if findings.plan.is_clustered and len(findings.plan.hospitals) < FEW_CLUSTERS:
        warnings.append(
            f"Clustered standard errors are unreliable with fewer than {FEW_CLUSTERS} hospitals."
        )
    return warnings


def _effect(plan: Design, coefficient: Coefficient) -> Estimate:
    values, is_ratio = np.array([coefficient.estimate, *coefficient.interval]), _has_ratios(plan)
    with np.errstate(over="ignore"):
        value, low, high = np.exp(values) if is_ratio else values
    several = plan.family.outputs > 1
    name = f"{coefficient.outcome}: {coefficient.term}" if several else coefficient.term
    return Estimate(name, value, low, high, with_interval(value, low, high, float(is_ratio)))


def _has_ratios(plan: Design) -> bool:
    return plan.model.kind in RATIOS


def _coefficient_frame(findings: Findings) -> pl.DataFrame:
    plan, lines = findings.plan, []
    for row in findings.coefficients:
        line = {
            "term": row.term,
            "outcome": row.outcome,
            "estimate": row.estimate,
            "std_error": row.error,
            "ci_low": row.interval[0],
            "ci_high": row.interval[1],
            "p_value": row.p_value,
        }
        if _has_ratios(plan):
            effect, ratio = _effect(plan, row), RATIOS[plan.model.kind].lower().replace(" ", "_")
            values = [nan] * 3 if row.is_intercept else [effect.value, effect.low, effect.high]
            line |= zip((ratio, f"{ratio}_low", f"{ratio}_high"), values, strict=True)
        lines.append(line | {"converged": findings.outcome.converged})
    return pl.DataFrame(lines).fill_nan(None)


def _coefficient_table(plan: Design, coefficients: Sequence[Coefficient], note: str = "") -> Table:
    lines = []
    for row in coefficients:
        effect = _effect(plan, row)
        text = "" if row.is_intercept and _has_ratios(plan) else effect.text
        cells = [number(row.estimate, 4), number(row.error), text, p_value(row.p_value)]
        lines.append([effect.name, *cells])
    effects = f"{RATIOS.get(plan.model.kind, 'Difference')} (95% CI)"
    return Table(["", "Coefficient", "Standard error", effects, "p"], lines, note)


def _coefficient_section(findings: Findings) -> Section:
    plan, title = findings.plan, RATIOS.get(findings.plan.model.kind, "Difference")
    effects = [_effect(plan, row) for row in findings.coefficients if not row.is_intercept]
    caption = (
        f"{_contrast(plan)} {title}s with 95% intervals: for one unit of a number, and for a level "
        "against its reference."
    ).strip()
    if plan.model.interactions:
        caption += (
            " For a column in an interaction, that holds only where its partner is 0 or at its "
            "reference level."
        )
    note = f"{_contrast(plan)} The same table is in coefficients.csv, unrounded.".strip()
    if plan.model.hospital_intercepts:
        least = plan.smallest_rows
        note += (
            f" A hospital shares its intercept only if it has {2 * least} patients, and {least} "
            "with each outcome. The intercepts' errors are never clustered."
        )
    table = _coefficient_table(plan, findings.coefficients, note)
    return Section("Coefficients", [forest_plot(caption, title, effects, _has_ratios(plan)), table])


def _private_section(findings: Findings) -> list[Section]:
    parts: list[str | Table | Plot] = []
    if findings.comparison is not None:
        shared, own = findings.comparison
        which = "held-out rows" if findings.plan.data.holdout else "training rows"
        note = f"On this hospital's {shared['evaluated_rows']:,.0f} {which}."
        if not findings.plan.data.holdout:
            note += " These flatter its own model: set data.holdout for a fair comparison."
        note += " Its own model has a slight L2 penalty, so that it always exists."
        lines = [
            [title, *(number(found[name]) if name in found else NONE for found in (shared, own))]
            for name, title in NAMES.items()
            if name in shared
        ]
        parts.append(Table(["", "Shared model", "Trained here alone"], lines, note))
    if findings.own_intercepts:
        parts.append(_coefficient_table(findings.plan, findings.own_intercepts))
    lead = "This section never left this hospital, and is not printed. Small counts are not hidden."
    return [Section(f"Only for {findings.hospital}", [lead, *parts], True)] if parts else []
