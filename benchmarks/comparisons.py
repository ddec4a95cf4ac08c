"""How often the checks between hospitals stop sound data, and how many planted faults they catch.

python benchmarks/comparisons.py DATA [SEED]    DATA has stroke-trial/, heart-disease/ and r-tables/

Sound data: each table by its own sites, and dealt at random to 3 to 12 hospitals: evenly, with a
Dirichlet(0.3) skew of the label or of a level, or leaning towards high values of a number. A fault
is planted at one hospital of such a deal, in a column drawn at random.
"""

import logging
import sys
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

from wardfed_client.checks import compare
from wardfed_client.checks.columns import Columns
from wardfed_common.errors import StudyError

DEALS = 100
HEART = "age,sex,cp,trestbps,chol,fbs,restecg,thalach,exang,oldpeak,slope,ca,thal,num"
SIGNS = ["RXASP", "SEX", "RCONSC", "STYPE", "RSLEEP", "RATRIAL", "RCT", "RVISINF", "RASP3"]
SIGNS += [f"RDEF{k}" for k in range(1, 9)]


def tables(data: Path):
    """Each with its sites, label, numbers and levels."""
    ist = pl.read_csv(data / "stroke-trial/ist.csv", infer_schema_length=None)
    ist = ist.with_columns(
        poor=pl.when(pl.col("OCCODE").is_between(1, 4)).then(pl.col("OCCODE") < 3)
    )
    stroke = ["AGE", "RSBP", "RDELAY"]
    yield "stroke", ist, ["COUNTRY", "HOSPNUM"], "poor", stroke, ["poor", *SIGNS]
    yield "stroke, survival", ist, ["COUNTRY", "HOSPNUM"], "DIED", [*stroke, "TD"], ["DIED", *SIGNS]
    heart = pl.concat(
        pl.read_csv(
            file,
            has_header=False,
            new_columns=HEART.split(","),
            infer_schema=False,
            null_values="?",
        )
        .cast(pl.Float64)
        .with_columns(site=pl.lit(file.name), ill=pl.col("num") > 0)
        for file in sorted((data / "heart-disease").glob("*.data"))
    ).filter(pl.col("trestbps").ne_missing(0))
    levels = ["ill", "sex", "cp", "fbs", "restecg", "exang"]
    yield "heart", heart, ["site"], "ill", ["age", "trestbps", "thalach", "oldpeak"], levels
    for name, sites, label, numbers, levels in [
        ("lung", "inst", "status", "time age ph.karno", "status sex"),
        ("cgd", "site", "status", "gap age", "status treat sex"),
        ("aids2", "state", "status", "days age", "status sex T.categ"),
        ("nmes", "region", "visits", "visits chronic school", "health gender insurance married"),
        ("rotterdam", "year", "death", "dtime age nodes pgr er", "death meno size hormon chemo"),
        ("transplant", "year", "event", "futime age", "event sex abo"),
    ]:
        table = pl.read_csv(
            data / f"r-tables/{name}.csv", null_values="NA", infer_schema_length=None
        )
        yield name, table, [sites], label, numbers.split(), levels.split()


def columns(part: pl.DataFrame, label, numbers, levels) -> Columns:
    used = part.select(*numbers, *levels)
    rows = used.drop_nulls()
    keys = rows.hash_rows().to_numpy()
    return Columns(
        keys,
        label,
        {name: rows[name].cast(pl.Float64).to_numpy() for name in numbers},
        {name: (rows[name].to_numpy(), names) for name, names in levels.items()},
        unfilled={name: used[name].null_count() / len(used) for name in used.columns},
        eligible=len(used),
    )


def verdicts(hospitals: list[Columns]) -> dict[int, str]:
    total, found = sum(compare.sums(own, len(hospitals)) for own in hospitals), {}
    for place, own in enumerate(hospitals):
        try:
            compare.check(own, total, str(place), len(hospitals), ())
        except StudyError as error:
            found[place] = str(error).partition(". ")[0].rpartition("': ")[2]
    return found


def deal(table, label, numbers, levels, draws):
    """The hospital of each row, and how it was chosen."""
    count = int(draws.integers(3, min(12, len(table) // 50) + 1))
    how = draws.choice(["even", "label", "level", "number"])
    odds = np.tile(np.log(draws.dirichlet(np.full(count, 5))), (len(table), 1))
    if how in ("label", "level"):
        by = label if how == "label" and label in levels else str(draws.choice([*levels]))
        groups = table[by].fill_null(0).to_numpy().astype(int)
        odds = np.log(draws.dirichlet(np.full(count, 0.3), groups.max() + 1) + 1e-9)[groups]
    elif how == "number":
        by = str(draws.choice(numbers))
        ranks = table[by].fill_null(0).rank().to_numpy() / len(table)
        odds += np.outer(ranks - 0.5, draws.normal(0, 4, count))
    return np.argmax(
        odds + draws.gumbel(size=odds.shape), axis=1
    ), f"{how} {by if how != 'even' else ''}"


def faults(hospitals: list[Columns], at: int, draws):
    """Each kind, with the faulty hospital and what the verdict must name."""
    own = hospitals[at]
    name = str(draws.choice([*own.numbers]))
    values = own.numbers[name]

    def with_number(new):
        return replace(own, numbers={**own.numbers, name: new})

    for factor in (2.2, 10, 88, 1000):
        yield (
            f"unit: × or ÷ {factor}",
            with_number(values * factor ** draws.choice([-1.0, 1.0])),
            name,
        )
    mixed = values * np.where(draws.random(len(values)) < 0.3, 88, 1)
    yield "two units in one column", with_number(mixed), name
    yield "constant", with_number(np.zeros(len(values))), name
    yield "unfilled", replace(own, unfilled={**own.unfilled, name: 0.95}), name
    others = [column for column in own.levels if column != own.label]
    for kind, column in (("label", own.label), ("level", str(draws.choice(others)))):
        if column in own.levels:
            places, names = own.levels[column]
            turned = {**own.levels, column: (len(names) - 1 - places, names)}
            yield f"{kind} the wrong way round", replace(own, levels=turned), column
    yield "the same file twice", max(hospitals[:at] + hospitals[at + 1 :], key=size), "same rows"


def size(own: Columns) -> int:
    return len(own.keys)


def main(data: Path) -> None:
    logging.getLogger("wardfed").setLevel(logging.ERROR)
    draws = np.random.default_rng(int(sys.argv[2]) if sys.argv[2:] else 0)
    stops, caught = Counter(), defaultdict(list)
    for title, table, sites, label, numbers, named in tables(data):
        levels = {name: table[name].drop_nulls().unique().sort().to_list() for name in named}
        table = table.with_columns(pl.col(named).rank("dense").cast(pl.Float64) - 1)
        deals = [(table[site].to_numpy(), f"by {site}") for site in sites]
        deals += [deal(table, label, numbers, levels, draws) for _ in range(DEALS)]
        for owner, how in deals:
            parts = table.with_columns(owner=owner).partition_by("owner")
            hospitals = [*filter(size, (columns(part, label, numbers, levels) for part in parts))]
            found = verdicts(hospitals)
            stops["by site" if how.startswith("by") else "at random", bool(found)] += 1
            if found:
                print(
                    f"stopped {title}, {how}:", [(size(hospitals[k]), v) for k, v in found.items()]
                )
            large = [place for place, own in enumerate(hospitals) if size(own) >= 50]
            if found or len(hospitals) < 3 or len(hospitals) > 50 or not large:
                continue
            at = int(draws.choice(large))
            for kind, faulty, name in faults(hospitals, at, draws):
                said = verdicts([*hospitals[:at], faulty, *hospitals[at + 1 :]])
                caught[kind].append((title, name in said.get(at, "")))
                if said.keys() - {at} and kind != "the same file twice":
                    stops["blamed", kind] += 1
    for how in ("by site", "at random"):
        print(f"sound, {how}: {stops[how, True]} of {stops[how, True] + stops[how, False]} stopped")
    for kind, runs in caught.items():
        each = {t: np.mean([hit for u, hit in runs if u == t]) for t, _ in runs}
        shares = ", ".join(f"{title} {share:.0%}" for title, share in each.items())
        print(f"{kind}: {np.mean([hit for _, hit in runs]):.0%} of {len(runs)} ({shares})")
        print(f"    a sound hospital was named in {stops['blamed', kind] / len(runs):.1%}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
