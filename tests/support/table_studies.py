"""Runs a study over the model contract in one process, with the sums' real arithmetic."""

import html
import random
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

from wardfed_client.contract import Census, Site
from wardfed_client.models.kinds import read_cohort
from wardfed_client.program import Outcome, Progress
from wardfed_client.settings.study import Study
from wardfed_common.config import parse_settings
from wardfed_common.crypto.fixed_point import Values, decode, encode


@dataclass
class Run:
    folder: Path
    problems: dict
    progress: Progress
    outcome: Outcome
    metrics: dict

    def save(self, hospital=None):
        hospital = hospital or next(iter(self.problems))
        folder = self.folder / "saved" / hospital
        if not folder.exists():
            folder.mkdir(parents=True)
            self.problems[hospital].save(folder, self.progress, self.outcome)
        return folder

    @property
    def coefficients(self):
        return pl.read_csv(
            self.save() / "coefficients.csv", schema_overrides={"outcome": pl.String}
        )

    @property
    def page(self):
        return (self.save() / "report.html").read_text("utf-8")

    @property
    def own_page(self):
        return (self.save() / "only-for-this-hospital.html").read_text("utf-8")


def study_of(data, model, **rest):
    return parse_settings({"name": "trial", "data": data, "model": model, **rest}, Study, "study")


def cohort_of(study, file, name="a", columns=None):
    return read_cohort(Site(name, study, Path("study.toml"), file, columns))


def total_of(parts):
    parts = [part if isinstance(part, Values) else Values(part) for part in parts]
    return decode(sum(encode(part) for part in parts), len(parts[0].wide), 0, False)


def write_tables(folder, frames):
    folder.mkdir(parents=True, exist_ok=True)
    for name, frame in frames.items():
        frame.write_csv(folder / f"{name}.csv")
    return {name: folder / f"{name}.csv" for name in frames}


def run_study(folder, frames, study, absent=0.0, before=None):
    """`absent` is the chance that a hospital misses a round; `before` is a run to continue."""
    files = write_tables(folder, frames)
    cohorts = {name: cohort_of(study, file, name) for name, file in files.items()}
    total = total_of(cohort.statistics() for cohort in cohorts.values()).wide
    first = next(iter(before.problems.values())).census.first if before else total
    rows = sum(len(cohort.row_keys) for cohort in cohorts.values())
    census = Census(first, total, rows, tuple(sorted(cohorts)))
    problems = {name: cohort.problem(census) for name, cohort in cohorts.items()}
    methods = {name: problem.method for name, problem in problems.items()}
    method, training = next(iter(methods.values())), study.training
    progress = method.start(before.progress if before else Progress())
    own, held, history, chance = {name: {} for name in cohorts}, {}, [], random.Random(0)
    for round_ in range(1, training.rounds + 1):
        present = [name for name in cohorts if name not in held or chance.random() >= absent]
        for name in present:
            own[name] = methods[name].step(own[name], progress.centre, round_)
            held[name] = methods[name].candidate(own[name], progress)
        all_fresh = len(present) == len(cohorts)
        progress = method.absorb(progress.notes, total_of(held.values()), all_fresh)
        history.append([round_, progress.loss, progress.distance])
        if converged := all_fresh and progress.distance <= training.tolerance:
            break
    evaluation = total_of(problem.evaluation(progress) for problem in problems.values()).wide
    cause = "it converged" if converged else "it reached training.rounds"
    outcome = Outcome(converged, cause, round_, census.hospitals, {}, evaluation, np.array(history))
    metrics = next(iter(problems.values())).metrics(progress, evaluation)
    return Run(folder, problems, progress, outcome, metrics)


def patients(seed=0, sizes=(150, 90, 60)):
    """Synthetic hospitals that differ, with an outcome for each kind of model."""
    random_ = np.random.default_rng(seed)
    frames = {}
    for index, size in enumerate(sizes):
        age = random_.normal(60 + 4 * (index % 4), 10, size).round(1)
        dose = random_.gamma(2, 1.5, size).round(2)
        sex = random_.choice(["F", "M"], size)
        stage = random_.choice(["I", "II", "III"], size)
        eta = 0.04 * (age - 64) - 0.2 * (dose - 3) + 0.5 * (sex == "M") + 0.6 * (stage == "III")
        eta += 0.3 * (index % 3) - 0.6
        years = random_.uniform(0.5, 3, size).round(2)
        event, censoring = random_.exponential(20 / np.exp(eta)), random_.uniform(5, 60, size)
        grade = np.argmax(np.outer(eta, [0, 0.7, 1.4]) + random_.gumbel(size=(size, 3)), axis=1)
        frames[f"h{index:02}"] = pl.DataFrame(
            {
                "age": age,
                "dose": dose,
                "sex": sex,
                "stage": stage,
                "pressure": (130 + 12 * eta + random_.normal(0, 9, size)).round(1),
                "ill": np.where(random_.logistic(size=size) < eta, "yes", "no"),
                "grade": np.array(["low", "mid", "high"])[grade],
                "visits": random_.poisson(years * np.exp(eta)),
                "years": years,
                "months": np.ceil(np.minimum(event, censoring)),
                "exact_months": np.minimum(event, censoring),
                "died": (event < censoring).astype(int),
            }
        )
    return frames


FEATURES = {
    "numeric": ["age", "dose"],
    "categorical": {"sex": ["F", "M"], "stage": ["I", "II", "III"]},
}
OUTCOMES = {
    "linear": {"label": "pressure"},
    "logistic": {"label": "ill", "classes": ["no", "yes"]},
    "multinomial": {"label": "grade", "classes": ["low", "mid", "high"]},
    "poisson": {"label": "visits", "exposure": "years"},
    "cox": {"label": "died", "classes": [0, 1], "time": "months"},
}


def patient_study(outcome="logistic", data=None, model=None, **rest):
    kind = "logistic" if outcome == "multinomial" else outcome
    data = FEATURES | OUTCOMES[outcome] | (data or {})
    return study_of(data, {"kind": kind, **(model or {})}, **rest)


def tables_in(page):
    """Each table under its first heading that is not empty, as rows by their first cell."""
    tables = {}
    for table in re.findall(r"<table>(.*?)</table>", page, re.DOTALL):
        header, *rows = (
            [html.unescape(cell) for cell in re.findall(r"<t[hd]\b[^>]*>(.*?)</t[hd]>", row)]
            for row in re.findall(r"<tr>(.*?)</tr>", table)
        )
        tables.setdefault(header[0] or header[1], {row[0]: row[1:] for row in rows})
    return tables


TABLE_STUDY = """name = "study"
edition = {}
[data]
label = "ill"
classes = ["no", "yes"]
numeric = ["age", "dose"]
missing = "drop"
categorical = {{ sex = ["F", "M"] }}
[model]
kind = "logistic"
"""
