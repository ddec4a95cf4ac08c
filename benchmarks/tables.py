"""How long a hospital takes to read and prepare a table, and how that grows with the rows.

    python benchmarks/tables.py [ROWS]

Preparing is everything before the first round: parsing, checks, the record of the rows, the first
sums and the standardised design matrix. The synthetic table has 50 columns: 39 numbers, 10 with
levels and the label. Each measurement is a process of its own, and the best of two.
"""

import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np
import polars as pl

from wardfed_client.checks import compare
from wardfed_client.contract import Census, Site
from wardfed_client.models.plan.cohort import read_plan
from wardfed_client.privacy.differences.released import Released
from wardfed_client.program import Kept, Progress, Rounds
from wardfed_client.runtime.replay import Replay
from wardfed_client.settings.study import Study

NUMERIC = [f"number{i}" for i in range(39)]
CATEGORICAL = {f"level{i}": ["low", "middle", "high"] for i in range(10)}
DATA = {"label": "ill", "classes": ["no", "yes"], "missing": "drop"}
STUDY = Study.model_validate(
    {
        "name": "benchmark",
        "data": DATA | {"numeric": NUMERIC, "categorical": CATEGORICAL},
        "model": {"kind": "logistic"},
    }
)
FORMS = ("comma.csv", "semicolon.csv", "table.parquet")
T = TypeVar("T")


def write(folder: Path, rows: int) -> None:
    random = np.random.default_rng(0)
    numbers = {name: np.abs(random.normal(100, 20, rows)).round(2) for name in NUMERIC}
    numbers[NUMERIC[0]][::100] = np.nan
    levels = {
        name: pl.Series(names).gather(random.integers(len(names), size=rows))
        for name, names in (CATEGORICAL | {"ill": ["no", "yes"]}).items()
    }
    table = pl.DataFrame(numbers | levels).fill_nan(None)
    table.write_csv(folder / "comma.csv")
    table.write_csv(folder / "semicolon.csv", separator=";", decimal_comma=True)
    table.write_parquet(folder / "table.parquet")


def prepare(file: Path) -> tuple[float, float, float]:
    """Seconds to prepare, the peak gigabytes that it added, and seconds for one round."""
    idle, start = peak_gigabytes(), time.perf_counter()
    cohort = read_plan(Site("a", STUDY, Path("study.toml"), file))
    cohort = cohort.remembering(Released(state=Path(tempfile.mkdtemp(dir=file.parent))))
    # It stands for three hospitals, so it would find that it has twins.
    compare.check, total, totals = lambda *_: None, 3 * cohort.statistics(), {}
    replay = Replay(cohort.program(Census(total, total, 0, ("a", "b", "c"))))
    while not (rounds := [s for s in replay.advance(totals).values() if isinstance(s, Rounds)]):
        for key, step in replay.advance(totals).items():
            totals[key] = step.value if isinstance(step, Kept) else 3 * np.asarray(step.make())
    first = partial(rounds[0].method.candidate, {}, Progress())
    first()
    prepared, memory = time.perf_counter(), peak_gigabytes() - idle
    first()
    round_ = time.perf_counter() - prepared
    return prepared - start - round_, memory, round_


def parse_only(file: Path) -> float:
    start = time.perf_counter()
    pl.read_csv(file)
    return time.perf_counter() - start


def peak_gigabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def apart(function: Callable[..., T], *arguments: object) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def main(rows: int) -> None:
    measured = {}
    for size in (rows // 10, rows):
        with tempfile.TemporaryDirectory() as name:
            apart(write, Path(name), size)
            bare = min(apart(parse_only, Path(name) / FORMS[0]) for _ in range(3))
            for form in FORMS:
                runs = [apart(prepare, Path(name) / form) for _ in range(2)]
                seconds, memory, round_ = measured[size, form] = min(runs)
                print(
                    f"{size:>10,} rows  {form:<14} {seconds:5.2f} s ({seconds / bare:.1f} times a "
                    f"bare parse of comma.csv)  {memory:.2f} GB  a round {round_:.2f} s"
                )
    for form in FORMS:
        slower, larger, _ = np.divide(measured[rows, form], measured[rows // 10, form])
        print(
            f"ten times the rows, {form:<14} {slower:4.1f} times the time, {larger:.1f} the memory"
        )


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1_000_000)
