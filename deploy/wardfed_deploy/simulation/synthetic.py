"""The demo's federation and study, and its generated patients. None of them is a real person."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

FEDERATION = """\
name = "demo"

[server]
address = "server:9400"

[local_servers.north]
address = "north:9400"
hospitals = ["alder", "birch", "cedar"]

[local_servers.south]
address = "south:9400"
hospitals = ["elm", "hazel", "willow"]
"""

STUDY = """\
name = "synthetic-stroke"

[data]
label = "outcome"
classes = ["good", "poor"]
numeric = ["age", "pressure", "severity"]
categorical = { sex = ["F", "M"], diabetes = ["no", "yes"] }

[model]
kind = "logistic"
"""


@dataclass(frozen=True)
class CaseMix:
    rows: int
    age: float
    severity: float
    diabetes: float
    hidden_risk: float
    """What no column records. It is why a model from one hospital does badly at the next."""


HOSPITALS = {
    "alder": CaseMix(900, age=61, severity=5, diabetes=0.12, hidden_risk=-0.9),
    "birch": CaseMix(150, age=82, severity=8, diabetes=0.30, hidden_risk=0.8),
    "cedar": CaseMix(400, age=70, severity=16, diabetes=0.20, hidden_risk=-0.7),
    "elm": CaseMix(120, age=52, severity=6, diabetes=0.45, hidden_risk=1.2),
    "hazel": CaseMix(600, age=75, severity=11, diabetes=0.18, hidden_risk=0.6),
    "willow": CaseMix(250, age=66, severity=3, diabetes=0.25, hidden_risk=1.0),
}


def patients(seed: int) -> dict[str, pl.DataFrame]:
    draws = np.random.default_rng(seed)
    return {name: _patients(mix, draws) for name, mix in HOSPITALS.items()}


def write_demo(folder: Path) -> None:
    (folder / "data").mkdir(parents=True, exist_ok=True)
    (folder / "federation.toml").write_text(FEDERATION)
    (folder / "study.toml").write_text(STUDY)
    for name, table in patients(seed=0).items():
        table.write_csv(folder / "data" / f"{name}.csv")


def _patients(mix: CaseMix, draws: np.random.Generator) -> pl.DataFrame:
    age = draws.normal(mix.age, 7, mix.rows).round()
    pressure = draws.normal(110 + 0.6 * age, 20).round()
    severity = draws.poisson(mix.severity, mix.rows)
    male, diabetic = draws.random(mix.rows) < 0.5, draws.random(mix.rows) < mix.diabetes
    risk = 0.06 * (age - 70) + 0.01 * (pressure - 150) + 0.2 * (severity - 9)
    risk += mix.hidden_risk - 0.2 * male + 0.5 * diabetic
    return pl.DataFrame(
        {
            "age": age,
            "pressure": pressure,
            "severity": severity,
            "sex": np.where(male, "M", "F"),
            "diabetes": np.where(diabetic, "yes", "no"),
            "outcome": np.where(draws.logistic(size=mix.rows) < risk, "poor", "good"),
        }
    )
