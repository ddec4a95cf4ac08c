"""What differential privacy costs in AUC.

    python benchmarks/privacy.py stroke ist.csv
    python benchmarks/privacy.py x-rays pneumoniamnist.npz
    python benchmarks/privacy.py plot

stroke  The example study over the trial's 36 countries, scored on a fifth of the patients that no
        country was given. Five runs at each ε, and five more with a quorum of 30.
x-rays  The example study over 10 hospitals with Dirichlet(0.5) label skew, scored on the published
        test set. Two runs at each ε, each with another split.
plot    Draws docs/images/privacy.svg from the figures that the other two leave beside it.

The hospitals' own code runs in one process, with plain sums: sealing changes no total. The noise
comes from new secrets each time, so no two runs of this script agree exactly.
"""

import json
import sys
import tempfile
import tomllib
from pathlib import Path

import numpy as np
import plain_sums
import polars as pl

from wardfed_client.contract import Site
from wardfed_client.models.kinds import read_cohort
from wardfed_client.prediction.evaluate import evaluate
from wardfed_client.privacy.releases import Releases
from wardfed_client.settings.study import Study
from wardfed_deploy.simulation.split import Deal, split

ROOT = Path(__file__).parent.parent
FIGURES = ROOT / "docs/images/privacy.json"
DELTA = 1e-5
TITLES = {"stroke": "Stroke trial, 36 countries", "x-rays": "Chest X-rays, 10 hospitals"}


def trained(table: dict, files: list[Path], work: Path) -> Path:
    """Returns the model's folder."""
    study, out = Study.model_validate(table), Path(tempfile.mkdtemp(dir=work))
    sites = [Site(file.stem, study, out / "study.toml", file) for file in sorted(files)]
    cohorts = {
        site.name: read_cohort(site, Releases(site, out / site.name) if study.privacy else None)
        for site in sites
    }
    plain_sums.run(cohorts, study.training, out)
    return out / "model"


def private(table: dict, epsilon: float) -> dict:
    return table | {"privacy": {"epsilon": epsilon, "delta": DELTA}}


def stroke(published: Path, work: Path) -> dict:
    table = tomllib.loads((ROOT / "examples/stroke-trial/study.toml").read_text())
    del table["data"]["holdout"]
    trial = pl.read_csv(published, infer_schema=False, encoding="utf8-lossy")
    is_test = pl.Series(np.random.default_rng(0).random(len(trial)) < 0.2)
    trial.filter(is_test).write_csv(work / "test.csv")
    files = []
    for (country,), rows in trial.filter(~is_test).partition_by("COUNTRY", as_dict=True).items():
        rows.write_csv(work / f"{country}.csv")
        files.append(work / f"{country}.csv")

    def auc(study: dict) -> float:
        return evaluate(trained(study, files, work), work / "test.csv")["auc"]

    lines = {"default settings": table, "quorum of 30": table | {"waiting": {"quorum": 30}}}
    return {"without privacy": [auc(table)]} | {
        name: {e: [auc(private(study, e)) for _ in range(5)] for e in (0.1, 0.3, 1, 3, 10)}
        for name, study in lines.items()
    }


def x_rays(published: Path, work: Path) -> dict:
    table = tomllib.loads((ROOT / "examples/chest-xray/study.toml").read_text())
    for seed in range(2):
        split(published, work / str(seed), Deal(10, dirichlet=0.5, seed=seed), 2)

    def aucs(study: dict) -> list[float]:
        models = (
            trained(study | {"training": {"seed": s}}, [*(work / str(s)).glob("*.npz")], work)
            for s in range(2)
        )
        return [evaluate(model, published)["auc"] for model in models]

    curve = {epsilon: aucs(private(table, epsilon)) for epsilon in (0.3, 1, 3, 10)}
    return {"without privacy": aucs(table), "default settings": curve}


def plot(figures: dict) -> None:
    from matplotlib import pyplot

    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "wardfed"}
    figure, panels = pyplot.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
    for panel, (name, title) in zip(panels, TITLES.items(), strict=True):
        lines = dict(figures[name])
        plain = np.mean(lines.pop("without privacy"))
        panel.axhline(plain, color="grey", linestyle="--", label="without privacy")
        for label, curve in lines.items():
            epsilons, runs = [*map(float, curve)], np.array([*curve.values()])
            panel.plot(epsilons, runs.mean(axis=1), marker="o", label=label)
            panel.fill_between(epsilons, runs.min(axis=1), runs.max(axis=1), alpha=0.2)
        panel.set(title=title, xlabel="ε, at δ = 1e-5", ylabel="AUC", xscale="log")
        panel.set_xticks(epsilons, [f"{each:g}" for each in epsilons])
        panel.legend(loc="lower right")
    figure.savefig(FIGURES.with_suffix(".svg"), metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    saved = json.loads(FIGURES.read_text()) if FIGURES.exists() else {}
    match sys.argv[1:]:
        case ["plot"]:
            plot(saved)
        case [name, data] if name in TITLES:
            with tempfile.TemporaryDirectory() as folder:
                found = (stroke if name == "stroke" else x_rays)(Path(data), Path(folder))
            found = json.loads(json.dumps(found), parse_float=lambda text: round(float(text), 4))
            print(json.dumps(found))
            FIGURES.parent.mkdir(exist_ok=True)
            FIGURES.write_text(json.dumps(saved | {name: found}) + "\n")
        case _:
            sys.exit(__doc__)
