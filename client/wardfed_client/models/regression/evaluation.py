"""Everything in the last sealed sum, and the comparison that a hospital keeps to itself."""

from dataclasses import dataclass, replace

import numpy as np

from wardfed_client.algorithms import tasks
from wardfed_client.algorithms.blocks import Blocks
from wardfed_client.data.tables.rows import Mask, Rows
from wardfed_client.models.regression.design import Plan
from wardfed_client.models.regression.families import glm
from wardfed_client.models.regression.families.glm import Sample
from wardfed_client.models.regression.fits import Fit
from wardfed_client.models.regression.inference import inference_sums
from wardfed_client.models.regression.report.cohort_table import split_sums
from wardfed_client.models.regression.summary import level_counts
from wardfed_client.models.regression.survival import survival_sums
from wardfed_common.crypto.fixed_point import Vector


@dataclass(frozen=True)
class Part:
    """One hospital's rows, ready for the fits."""

    hospital: str
    rows: Rows
    held: Mask
    fits: tuple[Fit, ...]
    weight: float


def part_of(plan: Plan, hospital: str, rows: Rows, held: Mask) -> Part:
    model, sample = plan.model, plan.sample(rows)
    samples = (sample, sample.only(~held)) if plan.data.holdout else (sample,)
    fits = tuple(Fit(plan.family, s, model.l2, model.hospital_intercepts) for s in samples)
    return Part(hospital, rows, held, fits, plan.weight(len(rows)))


def evaluation_sums(plan: Plan, part: Part, centre: Vector, inverse: Vector) -> Blocks:
    centres, everyone = np.split(centre, len(part.fits)), part.fits[0]
    coefficients = part.fits[-1].coefficients(centres[-1])
    blocks = {
        **inference_sums(
            plan, everyone, centres[0], part.weight, inverse, part.hospital, part.rows.patients
        ),
        **split_sums(plan, part.rows),
        **_score_sums(plan, _evaluated(plan, part), coefficients, shared_edges(plan, centre)),
    }
    if plan.model.kind == "cox":
        blocks |= survival_sums(plan, part.rows, everyone.sample, centres[0])
    return blocks


def shared_edges(plan: Plan, centre: Vector) -> Vector:
    bins = tasks.bin_count(plan.latest["rows"][1 if plan.data.holdout else 0], plan.smallest_rows)
    if not plan.has_intercept:
        return _edges(plan, bins, 1.0)
    # Slopes on standardised terms tell roughly how far the log odds spread.
    slopes = centre[-len(plan.shared_terms) :].reshape(plan.family.outputs, -1)[:, 1:]
    return _edges(plan, bins, float(np.clip(0.6 * np.linalg.norm(slopes), 0.02, 1.0)))


def private_comparison(
    plan: Plan, part: Part, centre: Vector
) -> tuple[dict[str, float], dict[str, float]] | None:
    """The shared model's figures on this hospital's rows, and those of a model made here alone."""
    training, evaluated = part.fits[-1], _evaluated(plan, part)
    if not len(training.sample) or not len(evaluated):
        return None
    shared = training.coefficients(np.split(centre, len(part.fits))[-1])
    # One hospital's rows are often separable or collinear; one row's worth of L2 gives a fit.
    l2 = max(training.l2, 1 / len(training.sample))
    alone = replace(training, l2=l2, own_intercepts=plan.model.kind != "cox")
    start = np.zeros(np.count_nonzero(~alone.is_intercept))
    own = alone.coefficients(glm.minimise(alone.derivatives, start))
    edges = _edges(plan, 100_000, 2.0)
    ours, mine = (
        figures(plan, _score_sums(plan, evaluated, coefficients, edges))
        for coefficients in (shared, own)
    )
    return ours, mine


def figures(plan: Plan, sums: Blocks) -> dict[str, float]:
    return tasks.figures(sums, plan.model.kind, plan.scaling.label_deviation)


def _evaluated(plan: Plan, part: Part) -> Sample:
    everyone = part.fits[0].sample
    return everyone.only(part.held) if plan.data.holdout else everyone


def _edges(plan: Plan, bins: int, spread: float) -> Vector:
    if plan.model.kind != "logistic":
        return np.zeros(0)
    counts = level_counts(plan.first, plan.data.label)
    odds = np.log(counts / (counts.sum() - counts))
    return tasks.bin_edges(bins, odds[1:] if len(counts) == 2 else odds, spread)


def _score_sums(plan: Plan, sample: Sample, coefficients: Vector, edges: Vector) -> Blocks:
    eta = glm.predictors(sample.x, coefficients)
    if plan.model.kind == "logistic":
        return tasks.classification_sums(eta, sample.y, edges)
    if plan.model.kind == "cox":
        return tasks.concordance_sums(eta[0], sample)
    if plan.model.kind == "poisson":
        return tasks.regression_sums(tasks.expected_counts(eta[0], sample.time), sample.y)
    return tasks.regression_sums(eta[0], sample.y)
