"""How often the check for placeholders stops a sound column, and how many planted codes it finds.

    python benchmarks/placeholders.py

Every column is synthetic, and drawn 100 times for each size of hospital.
"""

from collections.abc import Callable

import numpy as np

from wardfed_client.data.tables.placeholders import placeholders
from wardfed_common.crypto.fixed_point import Vector

R = np.random.default_rng(0)
SIZES, DRAWS = (10, 30, 100, 1000), 100
Column = Callable[[int], Vector]

BELLS: dict[str, Column] = {
    "age": lambda n: R.normal(64, 13, n).clip(18, 102).round(),
    "heart rate": lambda n: R.gamma(22, 3.7, n).round(),
    "sodium": lambda n: R.normal(139, 4, n).round(),
    "weight": lambda n: R.lognormal(4.33, 0.21, n).round(1),
}
TAILS: dict[str, Column] = {
    "creatinine": lambda n: R.lognormal(0, 0.45, n).round(2),
    "days in hospital": lambda n: np.ceil(R.lognormal(1.6, 0.9, n)),
    "stroke scale": lambda n: np.minimum(42, R.negative_binomial(1.5, 0.16, n)),
}
HEAPS: dict[str, Column] = {
    "cost, often none": lambda n: R.lognormal(7.5, 1.1, n).round(2) * (R.random(n) < 0.55),
    "transfusions, mostly none": lambda n: R.negative_binomial(2, 0.4, n) * (R.random(n) < 0.3),
    "pack-years, often none": lambda n: R.gamma(2, 14, n).round() * (R.random(n) < 0.5),
    "follow-up to 90 days": lambda n: np.minimum(90, np.ceil(R.weibull(0.5, n) * 900)),
    "follow-up to 5 years": lambda n: np.minimum(5, R.exponential(20, n)).round(2),
    "filtration, capped at 90": lambda n: R.normal(85, 25, n).clip(5, 90).round(),
    "score out of 30": lambda n: np.maximum(0, 30 - R.negative_binomial(1, 0.2, n)),
    "change, of either sign": lambda n: (R.standard_t(4, n) * 9 + 4).round(),
    "ventilator-free days": lambda n: (
        (28 - R.gamma(1.5, 5, n)).clip(0).round() * (R.random(n) < 0.7)
    ),
}
PLANTED = {  # the codes, and the share of rows that has each; 0 is a single row
    "one 999": ([999], 0),
    "one -9": ([-9], 0),
    "one 0": ([0], 0),
    "999 in a tenth": ([999], 0.1),
    "-9 in a tenth": ([-9], 0.1),
    "-1 in a tenth": ([-1], 0.1),
    "0 in a tenth": ([0], 0.1),
    "5000 in a tenth": ([5000], 0.1),
    "998 and 999": ([998, 999], 0.1),
    "-9 and 999": ([-9, 999], 0.1),
}


def share(columns: list[Column], size: int, codes: list[int], part: float) -> str:
    """In which every code is found, or with no codes, anything."""
    planted, hits = codes * max(1, round(part * size)), 0
    for column in columns * DRAWS:
        found = placeholders(np.append(column(size), planted).astype(float))
        hits += bool(found) and {*codes} <= {*found}
    return f"{hits / len(columns) / DRAWS:7.1%}"


def main() -> None:
    print(f"{'rows':<42}", *(f"{size:7}" for size in SIZES))
    for name, column in (BELLS | TAILS | HEAPS).items():
        print(f"stopped: {name:<33}", *(share([column], size, [], 0) for size in SIZES))
    for shape, columns in (("bell", BELLS), ("tail", TAILS)):
        for name, planted in PLANTED.items():
            shares = (share([*columns.values()], size, *planted) for size in SIZES)
            print(f"found in a {shape}: {name:<25}", *shares)


if __name__ == "__main__":
    main()
