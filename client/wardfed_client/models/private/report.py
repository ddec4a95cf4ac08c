"""A private study's report: what was paid for, and what is therefore not there."""

from collections.abc import Sequence
from pathlib import Path

from wardfed_client.models.private.scoring import Score
from wardfed_client.privacy.budget import honest_hospitals, schedule_of
from wardfed_client.program import Outcome
from wardfed_client.results.page import Report, Section, Table, write_page
from wardfed_client.results.performance import performance_section
from wardfed_client.settings.study import Study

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
    parts = [*sections, *([_performance(study, score)] if score else []), _privacy(study)]
    write_page(folder, Report(study.name, summary, warnings, parts, outcome.provenance))


def _performance(study: Study, score: Score) -> Section:
    note = {
        "auc": (
            f"From bins of risk, which understates it: about {score.ties:.0%} of pairs "
            "share a bin and count as ties."
        ),
        "mae": "An error counts for at most three standard deviations of the label.",
    }
    columns = {
        "Value": {score.name: score.value},
        "Standard deviation of its noise": {score.name: score.noise},
    }
    is_held_out = bool(study.data and study.data.holdout)
    return performance_section(columns, is_held_out, "patients", note.get(score.name, ""))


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
