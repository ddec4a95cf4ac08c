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


def write_coefficients(
    folder: Path, design: Design, coefficients: Sequence[Coefficient], converged: bool
) -> None:
    """A private study has no standard errors and no test of convergence, so it lacks those."""
    ratio, lines = design.family.ratio.lower().replace(" ", "_"), []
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
            effect = _effect(design, row)
            values = [nan] * 3 if row.is_intercept else [effect.value, effect.low, effect.high]
            line |= zip((ratio, f"{ratio}_low", f"{ratio}_high"), values, strict=True)
        lines.append(line | {"converged": converged})
    frame = pl.DataFrame(lines).fill_nan(None)
    if design.study.privacy:
        frame = frame.select("term", "outcome", "estimate", *[ratio] * bool(ratio))
    (folder / "coefficients.csv").write_text(as_csv(frame), "utf-8")


def coefficient_section(design: Design, coefficients: Sequence[Coefficient]) -> Section:
    note = f"{design.family.contrast} The same table is in coefficients.csv, unrounded.".strip()
    if design.study.privacy:
        note += (
            " These carry noise and, where it is large, are shrunk towards no effect. They serve "
            "prediction: with no standard errors, they cannot show that an effect exists."
        )
        return Section("Coefficients", [as_table(design, coefficients, note)])
    if design.model.hospital_intercepts:
        least = design.smallest_rows
        note += (
            f" A hospital shares its intercept only if it has {2 * least} patients, and {least} "
            "with each outcome. The intercepts' errors are never clustered."
        )
    title = design.family.ratio or "Difference"
    caption = (
        f"{design.family.contrast} {title}s with 95% intervals: for one unit of a number, "
        "and for a level against its reference."
    ).strip()
    if design.model.interactions:
        caption += (
            " For a column in an interaction, that holds only where its partner is 0 or at its "
            "reference level."
        )
    effects = [_effect(design, row) for row in coefficients if not row.is_intercept]
    forest = forest_plots(caption, f"{title} (95% CI)", effects, bool(design.family.ratio))
    return Section("Coefficients", [*forest, as_table(design, coefficients, note)])


def as_table(design: Design, coefficients: Sequence[Coefficient], note: str = "") -> Table:
    ratio, effects = design.family.ratio, [_effect(design, row) for row in coefficients]
    columns = {
        "": [effect.name for effect in effects],
        "Coefficient": [number(row.estimate, 4) for row in coefficients],
    }
    if not design.study.privacy:
        columns["Standard error"] = [number(row.error) for row in coefficients]
        columns[f"{ratio or 'Difference'} (95% CI)"] = [effect.text for effect in effects]
        columns["p"] = [p_value(row.p_value) for row in coefficients]
    elif ratio:
        columns[ratio] = [effect.text for effect in effects]
    return Table([*columns], [*zip(*columns.values(), strict=True)], note)


def _effect(design: Design, row: Coefficient) -> Estimate:
    values, is_ratio = np.array([row.estimate, *row.interval]), bool(design.family.ratio)
    with np.errstate(over="ignore"):
        value, low, high = np.exp(values) if is_ratio else values
    name = f"{row.outcome}: {row.term}" if design.family.outputs > 1 else row.term
    text = with_interval(value, low, high, float(is_ratio))
    return Estimate(name, value, low, high, "" if is_ratio and row.is_intercept else text)
