"""Coefficients in the original units, with standard errors, intervals and p-values."""

from dataclasses import dataclass
from math import inf, nan

import numpy as np
from scipy.special import stdtr, stdtrit

from wardfed_client.algorithms.blocks import Blocks, symmetric, upper
from wardfed_client.algorithms.sweep import sweep, times
from wardfed_client.contract import Keys
from wardfed_client.models.regression.design import Design
from wardfed_client.models.regression.fits import Fit
from wardfed_common.crypto.fixed_point import Vector

INTERCEPT = "(intercept)"


@dataclass(frozen=True)
class Coefficient:
    term: str
    outcome: str
    """The class that a logistic coefficient sets against the reference; otherwise the label."""
    estimate: float
    error: float
    """NaN where the study's settings give none."""
    degrees: float
    """Of Student's t; infinite for the normal distribution."""
    is_intercept: bool

    @property
    def interval(self) -> tuple[float, float]:
        reach = float(stdtrit(self.degrees, 0.975)) * self.error
        return self.estimate - reach, self.estimate + reach

    @property
    def p_value(self) -> float:
        if not self.error > 0:
            return nan
        return float(2 * stdtr(self.degrees, -abs(self.estimate) / self.error))


def to_original(design: Design, with_intercept: bool) -> Vector:
    """The matrix from standardised coefficients to those in the columns' own units."""
    mean, deviation = np.array([design.scaling.mean, design.scaling.deviation])
    matrix = np.diag(np.concatenate([[1.0], 1 / deviation]))
    matrix[0, 1:] = -mean / deviation
    one_output = matrix if with_intercept else matrix[1:, 1:]
    return design.scaling.label_deviation * np.kron(np.eye(design.family.outputs), one_output)


def in_original_units(design: Design, coefficients: Vector, with_intercept: bool) -> Vector:
    """A row for each output."""
    original = times(to_original(design, with_intercept), coefficients)
    original = original.reshape(design.family.outputs, -1)
    if with_intercept:
        original[:, 0] += design.scaling.label_mean
    return original


def inference_sums(
    design: Design,
    fit: Fit,
    centre: Vector,
    weight: float,
    inverse: Vector,
    hospital: str,
    patients: Keys | None,
) -> Blocks:
    """`inverse` is that of the last round's pooled Hessian.

    With it a hospital seals its part of each reported variance and no more. The usual sum of
    squared scores would show, among a few hospitals, the score of each.
    """
    coefficients = fit.coefficients(centre)
    plain = fit.unpenalised(coefficients)
    at = fit.penalised(plain, coefficients)
    blocks = {"loss": np.array([plain.loss]), "hessian": weight * upper(at.hessian)}
    if design.is_clustered:
        influence = to_original(design, design.has_intercept) @ (inverse @ (weight * at.gradient))
        # In standardised units, where the wide format has the resolution for it.
        blocks["clustered"] = np.square(influence / _units(design))
    if design.model.hospital_intercepts:
        slots = np.zeros((len(design.hospitals), 3, design.family.outputs))
        if _hides_a_patient(design, fit):
            slots[design.hospitals.index(hospital)] = own_intercepts(design, fit, centre, inverse)
        blocks["intercepts"] = slots
    if design.is_by_patient:
        scores = weight * fit.row_scores(coefficients, plain)
        if patients is not None:
            order = np.argsort(patients, kind="stable")
            scores = np.add.reduceat(
                scores[order], np.unique(patients[order], return_index=True)[1]
            )
        blocks["by patient"] = upper(scores.T @ scores)
    return blocks


def own_intercepts(design: Design, fit: Fit, centre: Vector, inverse: Vector) -> Vector:
    """Rows of ones, estimates, and variances before the dispersion; a column for each output."""
    coefficients, own = fit.coefficients(centre), fit.is_intercept
    variance, follow = fit.intercepts_follow(fit.unpenalised(coefficients))
    matrix = to_original(design, True)[own] / design.scaling.label_deviation
    moves = follow + matrix[:, ~own]
    estimates = in_original_units(design, coefficients, True)[:, 0]
    variances = (variance + moves @ inverse @ moves.T).diagonal()
    return np.array([np.ones(len(estimates)), estimates, variances])


def coefficient_table(
    design: Design, centre: Vector, sums: Blocks | None, has_inverse: bool
) -> list[Coefficient]:
    estimates = in_original_units(design, centre, design.has_intercept)
    errors = np.sqrt(_variances(design, sums, has_inverse)).reshape(estimates.shape)
    degrees = len(design.hospitals) - 1 if design.is_clustered else _degrees(design)
    names = design.shared_terms[: estimates.shape[1]]
    table = [
        Coefficient(name or INTERCEPT, outcome, estimate, error, degrees, name is None)
        for outcome, row, row_errors in zip(design.family.outcomes, estimates, errors, strict=True)
        for name, estimate, error in zip(names, row, row_errors, strict=True)
    ]
    if sums is not None and design.model.hospital_intercepts:
        for hospital, slot in zip(design.hospitals, sums["intercepts"], strict=True):
            if slot[0, 0]:
                table += intercept_rows(design, hospital, slot, sums if has_inverse else None)
    return table


def intercept_rows(
    design: Design, hospital: str, slot: Vector, sums: Blocks | None
) -> list[Coefficient]:
    """Errors are the model's: a hospital is one cluster, which says nothing of its own spread."""
    factor = design.scaling.label_deviation**2 * _dispersion(design, sums)
    name = f"(intercept of {hospital})"
    return [
        Coefficient(name, outcome, estimate, np.sqrt(factor * variance), _degrees(design), True)
        for outcome, (_, estimate, variance) in zip(design.family.outcomes, slot.T, strict=True)
    ]


def _variances(design: Design, sums: Blocks | None, has_inverse: bool) -> Vector:
    if sums is None or (design.is_clustered and not has_inverse):
        return np.full(len(design.shared_terms), nan)
    if design.is_clustered:
        clusters, rows, correction = len(design.hospitals), design.rows, 1.0
        if design.family.corrects_clusters:  # as Stata and statsmodels do
            correction = clusters / (clusters - 1) * (rows - 1) / max(1, _spare_rows(design))
        return correction * sums["clustered"] * np.square(_units(design))
    matrix = to_original(design, design.has_intercept)
    bread = matrix @ sweep(symmetric(sums["hessian"])).inverse
    if not design.is_by_patient:
        return _dispersion(design, sums) * (bread @ matrix.T).diagonal()
    correction = design.patients / (design.patients - 1) if design.family.corrects_clusters else 1.0
    if design.family.has_dispersion:  # as R's sandwich and survival correct
        correction *= (design.rows - 1) / max(1, _spare_rows(design))
    return correction * (bread @ symmetric(sums["by patient"]) @ bread.T).diagonal()


def _dispersion(design: Design, sums: Blocks | None) -> float:
    # With hospitals weighted equally, the inverse Hessian is not the estimate's variance.
    if sums is None or design.study.training.weighting == "uniform":
        return nan
    if not design.family.has_dispersion:
        return 1.0
    return 2 * sums["loss"][0] / _spare_rows(design) if _spare_rows(design) > 0 else nan


def _units(design: Design) -> Vector:
    return to_original(design, design.has_intercept).diagonal()


def _spare_rows(design: Design) -> int:
    own = len(design.hospitals) * design.family.outputs * design.model.hospital_intercepts
    return design.rows - len(design.shared_terms) - own


def _degrees(design: Design) -> float:
    return _spare_rows(design) if design.family.has_dispersion else inf


def _hides_a_patient(design: Design, fit: Fit) -> bool:
    least = design.smallest_rows
    return len(fit.sample) >= 2 * least and design.family.rarest_outcome(fit.sample.y) >= least
