"""A private study's report: what was paid for, and what is therefore not there."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import polars as pl

from wardfed_client.contract import Outcome
from wardfed_client.models.private.scoring import Score
from wardfed_client.models.regression.design import Design
from wardfed_client.models.regression.inference import INTERCEPT, in_original_units
from wardfed_client.privacy.budget import honest_hospitals, schedule_of
from wardfed_client.results.formats import NAMES, number
from wardfed_client.results.page import Report, Section, Table, render
from wardfed_client.results.spreadsheet import as_csv
from wardfed_client.settings.study import Study
from wardfed_common.crypto.fixed_point import Vector

_MOST_TIES = 0.4  # from about here on, bins take 0.05 or more off a useful model's AUC

_TITLES = {
    "ranges": "Ranges of columns without bounds",
    "moments": "Means, spreads and shares of levels",
    "curvature": "Products of terms",
    "count": "Each hospital's number of patients",
    "gradients": "Gradients",
    "checks": "Each hospital's checks of its own data",
    "evaluation": "Performance",
}


def coefficient_section(folder: Path, plan: Design, coefficients: Vector) -> Section:
    """Also writes coefficients.csv."""
    estimates = in_original_units(plan, coefficients, with_intercept=True)
    terms = [INTERCEPT, *(term.name for term in plan.terms)]
    outcomes = plan.family.outcomes
    columns = {"term": terms * len(outcomes), "outcome": np.repeat(outcomes, len(terms))}
    frame = pl.DataFrame(columns | {"estimate": estimates.ravel()})
    header = ["", "Coefficient"]
    if plan.data.classes:
        ratio = pl.when(pl.col("term") != INTERCEPT).then(pl.col("estimate").exp())
        frame, header = frame.with_columns(odds_ratio=ratio), [*header, "Odds ratio"]
    (folder / "coefficients.csv").write_text(as_csv(frame), "utf-8")
    lines = [
        [
            f"{outcome}: {term}" if len(outcomes) > 1 else term,
            *("" if value is None else number(value) for value in values),
        ]
        for term, outcome, *values in frame.iter_rows()
    ]
    note = (
        "These carry noise and, where it is large, are shrunk towards no effect. They serve "
        "prediction: with no standard errors, they cannot show that an effect exists."
    )
    return Section("Coefficients", [Table(header, lines, note)])


def write_report(
    folder: Path, study: Study, outcome: Outcome, score: Score | None, sections: Sequence[Section]
) -> None:
    assert study.privacy
    summary = (
        f"A model of the kind {study.model.kind}, from {len(outcome.hospitals)} hospitals, with "
        f"differential privacy at ε = {study.privacy.epsilon:g} and δ = {study.privacy.delta:g}."
    )
    warnings = []
    if outcome.evaluation is None:
        warnings.append(f"The study ended after {outcome.rounds} rounds: {outcome.cause}.")
    elif score is None:
        warnings.append(
            "The noise hides how well this model predicts, as too few patients were evaluated. "
            "Do not use it before `wardfed evaluate` has scored it on other data."
        )
    elif score.ties > _MOST_TIES:
        warnings.append(
            "The AUC may be far too low, as most patients lie in one or two of its bins of risk. "
            "`wardfed evaluate` gives the exact figure on other data."
        )
    parts = [
        *sections,
        *([_performance(study, score)] if score else []),
        _privacy(study),
    ]
    page = render(Report(study.name, summary, warnings, parts))
    (folder / "report.html").write_text(page, "utf-8")


def _performance(study: Study, score: Score) -> Section:
    lead = "On the training rows, so this figure is optimistic."
    if study.data and study.data.holdout:
        lead = "On held-out patients, whom the model was not trained on."
    line = [NAMES[score.name], number(score.value), number(score.noise, 2)]
    note = {
        "auc": (
            f"From bins of risk, which understates it: about {score.ties:.0%} of pairs "
            "share a bin and count as ties."
        ),
        "mae": "An error counts for at most three standard deviations of the label.",
    }
    table = Table(
        ["", "Value", "Standard deviation of its noise"], [line], note.get(score.name, "")
    )
    return Section("Performance", [lead, table])


def _privacy(study: Study) -> Section:
    who = "Each hospital added all of the noise for its own patients."
    if study.shares_noise:
        who = (
            f"Hospitals shared the noise: that of any {honest_hospitals(study)} is enough, and "
            f"every total had at least {study.waiting.quorum}."
        )
    if study.edition > 1:
        who += " Each earlier edition spent as much again."
    lines = [
        [_TITLES[name], str(each.times), f"{each.multiplier:g}", f"{each.rate:g}"]
        for name, each in schedule_of(study).items()
    ]
    return Section(
        "Privacy",
        [
            f"The guarantee is for one patient added or removed. {who}",
            Table(["Release", "Times", "Noise multiplier", "Sampling rate"], lines),
            "Nothing else was made from the patients' records. So there are no counts, cohort "
            "table, standard errors, p-values or curves of the loss. Nor is there a test of "
            "convergence: a private study runs all of its rounds.",
        ],
    )
