"""A plan of 15 analyses beside one model, and beside ten times its rows and its analyses.

    python benchmarks/plans.py ist.csv

The stroke trial's 36 countries run with real processes, links and encryption, in two processes. The
model is the example's `study.toml`, and the plan its `paper.toml`. Ten times the rows are the trial
drawn again with replacement, and ten times the analyses are the plan's under other names. Each
run has new state folders, and memory is that of its largest process.
"""

import multiprocessing
import resource
import runpy
import sys
import tempfile
import time
import tomllib
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import polars as pl
import tomli_w

from wardfed_deploy.simulation.run import simulate

EXAMPLE = Path(__file__).parents[1] / "examples/stroke-trial"


def measure(trial: Path, study: str, rows: int, copies: int) -> tuple[int, float, float]:
    """Exchanges, seconds and megabytes."""
    settings = tomllib.loads((EXAMPLE / study).read_text())
    if copies > 1:
        settings["analysis"] += [
            each | {"name": f"{each['name']}-{copy}"}
            for copy in range(1, copies)
            for each in settings["analysis"]
        ]
    table = pl.read_csv(trial, infer_schema=False)
    if rows > 1:
        table = pl.concat([table, table.sample(fraction=rows - 1, with_replacement=True, seed=0)])
        # Copies of one row would look like a placeholder, or a real difference between hospitals.
        numbers = settings["data"]["numeric"]
        settings["data"]["differs"] = [*numbers, *settings["data"]["categorical"]]
        seen = {name: table[name].cast(float).drop_nulls().unique().to_list() for name in numbers}
        settings["data"]["measured"] = seen
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        table.write_csv(folder / "trial.csv")
        runpy.run_path(str(EXAMPLE / "split.py"))["split"](folder / "trial.csv", folder / "sites")
        (folder / "study.toml").write_text(tomli_w.dumps(settings))
        files = folder / "sites/federation.toml", folder / "study.toml", folder / "sites"
        start = time.perf_counter()
        summary = simulate(*files, folder / "out", per_process=18)
        seconds = time.perf_counter() - start
    assert summary["converged"] and not summary["metrics"].get("failed_analyses")
    return (
        summary["exchanges"],
        seconds,
        resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e3,
    )


def main(trial: Path) -> None:
    runs = {
        "one model": ("study.toml", 1, 1, "one model"),
        "the plan": ("paper.toml", 1, 1, "one model"),
        "ten times the rows": ("paper.toml", 10, 1, "the plan"),
        "ten times the analyses": ("paper.toml", 1, 10, "the plan"),
    }
    found = {}
    for name, (*arguments, base) in runs.items():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            exchanges, *found[name] = process.submit(measure, trial, *arguments).result()
        (seconds, memory), (base_seconds, base_memory) = found[name], found[base]
        print(
            f"{name}: {exchanges} exchanges, {seconds:.1f} s, {memory:.0f} MB; against {base}, "
            f"{seconds / base_seconds:.1f} times the time and {memory / base_memory:.1f} the memory"
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
