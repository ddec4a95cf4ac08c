"""Coefficients in the original units, with standard errors, intervals and p-values."""

from dataclasses import dataclass
from math import inf, nan

import numpy as np
from scipy.special import stdtr, stdtrit

from wardfed_client.algorithms.blocks import Blocks, symmetric, upper
from wardfed_client.algorithms.sweep import sweep, times
from wardfed_client.contract import Keys
from wardfed_client.models.regression.design import Plan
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


def to_original(plan: Plan, with_intercept: bool) -> Vector:
    """The matrix from standardised coefficients to those in the columns' own units."""
    scaling = plan.scaling
    matrix = np.diag(np.concatenate([[1.0], 1 / scaling.deviation]))
    matrix[0, 1:] = -scaling.mean / scaling.deviation
    one_output = matrix if with_intercept else matrix[1:, 1:]
    return scaling.label_deviation * np.kron(np.eye(plan.family.outputs), one_output)


def in_original_units(plan: Plan, coefficients: Vector, with_intercept: bool) -> Vector:
    """A row for each output."""
    original = times(to_original(plan, with_intercept), coefficients)
    original = original.reshape(plan.family.outputs, -1)
    if with_intercept:
        original[:, 0] += plan.scaling.label_mean
    return original


def inference_sums(
    plan: Plan,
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
    if plan.is_clustered:
        influence = to_original(plan, plan.has_intercept) @ (inverse @ (weight * at.gradient))
        # In standardised units, where the wide format has the resolution for it.
        blocks["clustered"] = np.square(influence / _units(plan))
    if plan.model.hospital_intercepts:
        slots = np.zeros((len(plan.hospitals), 3, plan.family.outputs))
        if _hides_a_patient(plan, fit):
            slots[plan.hospitals.index(hospital)] = own_intercepts(plan, fit, centre, inverse)
        blocks["intercepts"] = slots
    if plan.is_by_patient:
        scores = weight * fit.row_scores(coefficients, plain)
        if patients is not None:
            order = np.argsort(patients, kind="stable")
            scores = np.add.reduceat(
                scores[order], np.unique(patients[order], return_index=True)[1]
            )
        blocks["by patient"] = upper(scores.T @ scores)
    return blocks


def own_intercepts(plan: Plan, fit: Fit, centre: Vector, inverse: Vector) -> Vector:
    """Rows of ones, estimates, and variances before the dispersion; a column for each output."""
    coefficients, own = fit.coefficients(centre), fit.is_intercept
    variance, follow = fit.intercepts_follow(fit.unpenalised(coefficients))
    matrix = to_original(plan, True)[own] / plan.scaling.label_deviation
    moves = follow + matrix[:, ~own]
    estimates = in_original_units(plan, coefficients, True)[:, 0]
    variances = (variance + moves @ inverse @ moves.T).diagonal()
    return np.array([np.ones(len(estimates)), estimates, variances])


def rarest_outcome(plan: Plan, fit: Fit) -> float:
    """How many of this hospital's patients its intercept rests on."""
    y = fit.sample.y
    if plan.model.kind == "logistic":
        return float(np.bincount(y.astype(int), minlength=plan.family.outputs + 1).min())
    return float(np.count_nonzero(y) if plan.model.kind == "poisson" else len(y))


def coefficient_table(
    plan: Plan, centre: Vector, sums: Blocks | None, has_inverse: bool
) -> list[Coefficient]:
    estimates = in_original_units(plan, centre, plan.has_intercept)
    errors = np.sqrt(_variances(plan, sums, has_inverse)).reshape(estimates.shape)
    degrees = len(plan.hospitals) - 1 if plan.is_clustered else _degrees(plan)
    names = plan.shared_terms[: estimates.shape[1]]
    table = [
        Coefficient(name or INTERCEPT, outcome, estimate, error, degrees, name is None)
        for outcome, row, row_errors in zip(outcomes_of(plan), estimates, errors, strict=True)
        for name, estimate, error in zip(names, row, row_errors, strict=True)
    ]
    if sums is not None and plan.model.hospital_intercepts:
        for hospital, slot in zip(plan.hospitals, sums["intercepts"], strict=True):
            if slot[0, 0]:
                table += intercept_rows(plan, hospital, slot, sums if has_inverse else None)
    return table


def intercept_rows(
    plan: Plan, hospital: str, slot: Vector, sums: Blocks | None
) -> list[Coefficient]:
    """Errors are the model's: a hospital is one cluster, which says nothing of its own spread."""
    factor = plan.scaling.label_deviation**2 * _dispersion(plan, sums)
    name = f"(intercept of {hospital})"
    return [
        Coefficient(name, outcome, estimate, np.sqrt(factor * variance), _degrees(plan), True)
        for outcome, (_, estimate, variance) in zip(outcomes_of(plan), slot.T, strict=True)
    ]


def outcomes_of(plan: Plan) -> list[str]:
    classes = plan.data.classes
    return [*classes][1:] if plan.model.kind == "logistic" and classes else [plan.data.label]


def _variances(plan: Plan, sums: Blocks | None, has_inverse: bool) -> Vector:
    if sums is None or (plan.is_clustered and not has_inverse):
        return np.full(len(plan.shared_terms), nan)
    if plan.is_clustered:
        clusters, rows, correction = len(plan.hospitals), plan.rows, 1.0
        if plan.model.kind != "cox":  # as Stata and statsmodels correct; R and lifelines do not
            correction = clusters / (clusters - 1) * (rows - 1) / max(1, _spare_rows(plan))
        return correction * sums["clustered"] * np.square(_units(plan))
    matrix = to_original(plan, plan.has_intercept)
    bread = matrix @ sweep(symmetric(sums["hessian"])).inverse
    if not plan.is_by_patient:
        return _dispersion(plan, sums) * (bread @ matrix.T).diagonal()
    correction = 1.0 if plan.model.kind == "cox" else plan.patients / (plan.patients - 1)
    if plan.model.kind == "linear":  # as R's sandwich and survival correct
        correction *= (plan.rows - 1) / max(1, _spare_rows(plan))
    return correction * (bread @ symmetric(sums["by patient"]) @ bread.T).diagonal()


def _dispersion(plan: Plan, sums: Blocks | None) -> float:
    # With hospitals weighted equally, the inverse Hessian is not the estimate's variance.
    if sums is None or plan.study.training.weighting == "uniform":
        return nan
    if plan.model.kind != "linear":
        return 1.0
    return 2 * sums["loss"][0] / _spare_rows(plan) if _spare_rows(plan) > 0 else nan


def _units(plan: Plan) -> Vector:
    return to_original(plan, plan.has_intercept).diagonal()


def _spare_rows(plan: Plan) -> int:
    own = len(plan.hospitals) * plan.family.outputs * plan.model.hospital_intercepts
    return plan.rows - len(plan.shared_terms) - own


def _degrees(plan: Plan) -> float:
    return _spare_rows(plan) if plan.model.kind == "linear" else inf


def _hides_a_patient(plan: Plan, fit: Fit) -> bool:
    least = plan.smallest_rows
    return len(fit.sample) >= 2 * least and rarest_outcome(plan, fit) >= least
