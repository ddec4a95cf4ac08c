"""Writes a regression's report: which sections it has, and its warnings."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from wardfed_client.algorithms.blocks import Blocks
from wardfed_client.models.analysis import Chapter
from wardfed_client.models.regression.design import Design
from wardfed_client.models.regression.inference import Coefficient
from wardfed_client.models.regression.report.coefficients import (
    as_table,
    coefficient_section,
    write_coefficients,
)
from wardfed_client.models.regression.report.cohort_table import cohort_section
from wardfed_client.models.regression.report.methods_paragraph import methods_paragraph
from wardfed_client.models.regression.report.survival_section import survival_sections
from wardfed_client.program import Outcome
from wardfed_client.results.figures.convergence import convergence_figures
from wardfed_client.results.page import Section, Table
from wardfed_client.results.performance import exact_performance, metric_table
from wardfed_common.crypto.fixed_point import Vector

FEW_CLUSTERS = 20


@dataclass(frozen=True)
class Findings:
    design: Design
    outcome: Outcome
    sums: Blocks | None
    coefficients: Sequence[Coefficient]
    edges: Vector
    hospital: str
    comparison: tuple[dict[str, float], dict[str, float]] | None
    own_intercepts: Sequence[Coefficient]


def write_report(folder: Path, findings: Findings) -> Chapter:
    design, outcome, sums = findings.design, findings.outcome, findings.sums
    sections = [cohort_section(design, sums), coefficient_section(design, findings.coefficients)]
    if sums is not None:
        task, least, is_held_out = design.task, design.smallest_rows, design.data.holdout > 0
        found, classes, edges = task.figures(sums), task.classes, findings.edges
        sections.append(exact_performance(found, sums, least, is_held_out, "rows", classes, edges))
        if design.study.training.weighting == "rows":
            terms = {term.name: [place] for place, term in enumerate(design.terms)}
            sections += survival_sections(folder, terms, sums)
    ending = f"The study ended after {outcome.rounds} rounds: {outcome.cause}."
    sections += [
        Section("Convergence", [ending, *convergence_figures(outcome.history)]),
        Section("Methods", [methods_paragraph(design, outcome)]),
        *_private_section(findings),
    ]
    rows = f"{design.rows:,} rows of " * (design.patients < design.rows)
    summary = (
        f"{design.family.title} regression of {design.data.label}, on {rows}{design.patients:,} "
        f"patients of {len(outcome.hospitals)} hospitals. {design.family.contrast}"
    ).strip()
    write_coefficients(folder, design, findings.coefficients, outcome.converged)
    return Chapter(summary, sections, _warnings(findings))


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
    if findings.design.is_clustered and len(findings.design.hospitals) < FEW_CLUSTERS:
        warnings.append(
            f"Clustered standard errors are unreliable with fewer than {FEW_CLUSTERS} hospitals."
        )
    return warnings


def _private_section(findings: Findings) -> list[Section]:
    parts: list[Table] = []
    if findings.comparison is not None:
        shared, own = findings.comparison
        which = "held-out rows" if findings.design.data.holdout else "training rows"
        note = f"On this hospital's {shared['evaluated_rows']:,.0f} {which}."
        if not findings.design.data.holdout:
            note += " These flatter its own model: set data.holdout for a fair comparison."
        note += " Its own model has a slight L2 penalty, so that it always exists."
        parts.append(metric_table({"Shared model": shared, "Trained here alone": own}, note))
    if findings.own_intercepts:
        parts.append(as_table(findings.design, findings.own_intercepts))
    return [Section(f"Only for {findings.hospital}", parts, True)] if parts else []
