"""A regression's coefficients: in coefficients.csv, in the report's table and as a forest plot."""

from collections.abc import Sequence
from math import nan
from pathlib import Path

import numpy as np
import polars as pl

from wardfed_client.models.regression.design import Design
from wardfed_client.models.regression.inference import Coefficient
from wardfed_client.results.figures.forest import Estimate, forest_plots
from wardfed_client.results.formats import number, p_value, with_interval
from wardfed_client.results.page import Section, Table
from wardfed_client.results.spreadsheet import as_csv

RATIOS = {"logistic": "Odds ratio", "poisson": "Rate ratio", "cox": "Hazard ratio"}


def write_coefficients(
    folder: Path, plan: Design, coefficients: Sequence[Coefficient], converged: bool
) -> None:
    """A private study has no standard errors and no test of convergence, so it lacks those."""
    ratio, lines = RATIOS.get(plan.model.kind, "").lower().replace(" ", "_"), []
    for row in coefficients:
        line = {
            "term": row.term,
            "outcome": row.outcome,
            "estimate": row.estimate,
            "std_error": row.error,
            "ci_low": row.interval[0],
            "ci_high": row.interval[1],
            "p_value": row.p_value,
        }
        if ratio:
            effect = _effect(plan, row)
            values = [nan] * 3 if row.is_intercept else [effect.value, effect.low, effect.high]
            line |= zip((ratio, f"{ratio}_low", f"{ratio}_high"), values, strict=True)
        lines.append(line | {"converged": converged})
    frame = pl.DataFrame(lines).fill_nan(None)
    if plan.study.privacy:
        frame = frame.select("term", "outcome", "estimate", *[ratio] * bool(ratio))
    (folder / "coefficients.csv").write_text(as_csv(frame), "utf-8")


def coefficient_section(plan: Design, coefficients: Sequence[Coefficient]) -> Section:
    note = f"{contrast(plan)} The same table is in coefficients.csv, unrounded.".strip()
    if plan.study.privacy:
        note += (
            " These carry noise and, where it is large, are shrunk towards no effect. They serve "
            "prediction: with no standard errors, they cannot show that an effect exists."
        )
        return Section("Coefficients", [as_table(plan, coefficients, note)])
    if plan.model.hospital_intercepts:
        least = plan.smallest_rows
        note += (
            f" A hospital shares its intercept only if it has {2 * least} patients, and {least} "
            "with each outcome. The intercepts' errors are never clustered."
        )
    title = RATIOS.get(plan.model.kind, "Difference")
    caption = (
        f"{contrast(plan)} {title}s with 95% intervals: for one unit of a number, and for a level "
        "against its reference."
    ).strip()
    if plan.model.interactions:
        caption += (
            " For a column in an interaction, that holds only where its partner is 0 or at its "
            "reference level."
        )
    effects = [_effect(plan, row) for row in coefficients if not row.is_intercept]
    forest = forest_plots(caption, f"{title} (95% CI)", effects, plan.model.kind in RATIOS)
    return Section("Coefficients", [*forest, as_table(plan, coefficients, note)])


def as_table(plan: Design, coefficients: Sequence[Coefficient], note: str = "") -> Table:
    ratio = RATIOS.get(plan.model.kind)
    effects = [_effect(plan, row) for row in coefficients]
    pairs = zip(coefficients, effects, strict=True)
    texts = ["" if row.is_intercept and ratio else effect.text for row, effect in pairs]
    columns = {
        "": [effect.name for effect in effects],
        "Coefficient": [number(row.estimate, 4) for row in coefficients],
    }
    if not plan.study.privacy:
        columns["Standard error"] = [number(row.error) for row in coefficients]
        columns[f"{ratio or 'Difference'} (95% CI)"] = texts
        columns["p"] = [p_value(row.p_value) for row in coefficients]
    elif ratio:
        columns[ratio] = texts
    return Table([*columns], [*zip(*columns.values(), strict=True)], note)


def contrast(plan: Design) -> str:
    """Which class is set against which: listed the other way round, every ratio is inverted."""
    if not plan.data.classes:
        return ""
    reference, *others = (f"{plan.data.label}={name}" for name in plan.data.classes)
    if plan.model.kind == "cox":
        return f"Hazard of {others[0]}, with {reference} as censored."
    return f"Odds of {', and of '.join(others)}{', each' * (len(others) > 1)} against {reference}."


def _effect(plan: Design, coefficient: Coefficient) -> Estimate:
    values, is_ratio = (
        np.array([coefficient.estimate, *coefficient.interval]),
        plan.model.kind in RATIOS,
    )
    with np.errstate(over="ignore"):
        value, low, high = np.exp(values) if is_ratio else values
    several = plan.family.outputs > 1
    name = f"{coefficient.outcome}: {coefficient.term}" if several else coefficient.term
    return Estimate(name, value, low, high, with_interval(value, low, high, float(is_ratio)))
