"""Compares each number's size, variety and gaps with the rest's.

Another unit multiplies a column's low, middle and high values alike. Other patients do not: a
children's hospital has a far lower least age, but not so much lower a greatest.
"""

import re
from collections.abc import Iterator
from math import exp, log, sqrt
from typing import NamedTuple

import numpy as np

from wardfed_client.checks.columns import FEWEST, Columns, Finding
from wardfed_common.crypto.fixed_point import Vector

OTHER_UNIT = "seems to be in another unit there than elsewhere"
OLDEST = 130

_VOTE = 50  # rows from which a hospital counts fully, so that a large one cannot outvote the rest
_SMALL_FACTOR, _LARGE_FACTOR = log(1.8), log(7)
_VARIED = 0.25  # a measurement, where two patients share a value less often than this
# Hospitals are allotted their patients by age, and its other units are 12 or more times apart.
_AGE = re.compile(r"(?<![a-z])([aâ]ge|alter|[aå]lder|edad|et[aà]|idade|leeftijd|wiek)(?![a-z])")


class Figures(NamedTuple):
    """Of one column. All but `ties` are of the logarithms of its values that are not zero."""

    low: float
    """The mean of the lowest fifth."""
    middle: float
    high: float
    middle_squared: float
    deviation: float
    ties: float
    """The chance that two patients have the same value."""


def is_age(column: str) -> bool:
    return _AGE.search(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", column).lower()) is not None


def sums(own: Columns) -> dict[str, Vector]:
    """Each block begins with the hospital's weight in it."""
    blocks = {}
    for name, values in _known(own).items():
        count = int(np.count_nonzero(values))
        weight = min(count, _VOTE) * (count >= 2 * FEWEST)
        blocks[f"amounts {name}"] = weight * np.array([1, *_figures(values)])
    weight = min(own.eligible, _VOTE) * (own.eligible >= 2 * FEWEST)
    blocks["unfilled"] = weight * np.array([1, *(round(s, 1) for s in own.unfilled.values())])
    return blocks


def findings(own: Columns, rest: dict[str, Vector]) -> Iterator[Finding]:
    for name, values in _known(own).items():
        weight, *totals = rest[f"amounts {name}"]
        if weight and len(values):
            others = Figures(*np.divide(totals, weight))
            yield from _compared(name, values, others, weight, name in own.rough)
    weight, *totals = rest["unfilled"]
    for (name, share), total in zip(own.unfilled.items(), totals, strict=True):
        if own.eligible >= _VOTE / 2 and share >= 0.9 and total < weight / 2:
            figures = f"{share:.0%} of the rows lack it here, and {total / weight:.0%} elsewhere"
            yield Finding(name, "is nearly always missing there, and not elsewhere", figures)


def outside(own: Columns, rest: dict[str, Vector]) -> set[str]:
    """The columns that lie more than a deviation from the rest's here."""
    found = set()
    for name, values in _known(own).items():
        weight, _, middle, _, _, deviation, _ = rest[f"amounts {name}"]
        if abs(weight * _figures(values).middle - middle) > deviation + weight / 32:
            found.add(name)
    return found


def _known(own: Columns) -> dict[str, Vector]:
    return {name: values[~np.isnan(values)] for name, values in own.numbers.items()}


def _compared(
    name: str, values: Vector, rest: Figures, weight: float, is_rough: bool
) -> Iterator[Finding]:
    logs, usual = _logs(values), f"{exp(rest.low):.3g} to {exp(rest.high):.3g} elsewhere"
    if np.ptp(values) == 0 and rest.ties < _VARIED and rest.ties ** (len(values) / 2) < 1e-6:
        figures = f"it is {values[0]:g} in every row here, and mostly {usual}"
        yield Finding(name, "is the same for every patient there, and varies elsewhere", figures)
    elif len(logs) and _is_scaled(name, own := _figures(values), len(logs), rest, weight, is_rough):
        figures = f"it is mostly {exp(own.low):.3g} to {exp(own.high):.3g} here, and {usual}"
        yield Finding(name, OTHER_UNIT, figures)
    elif len(logs) >= 2 * FEWEST and rest.ties < _VARIED and not _is_years(name, logs[-FEWEST]):
        edge = max(FEWEST, len(logs) // 50) - 1
        inner = logs[edge:-edge]
        at = int(np.diff(inner).argmax())
        if inner[at + 1] - inner[at] > max(log(3), rest.high - rest.low + rest.deviation):
            gap = f"{exp(inner[at]):.3g} and {exp(inner[at + 1]):.3g}"
            figures = f"it has no value between {gap} here, and is mostly {usual}"
            yield Finding(name, "seems to be in two units there, and in one elsewhere", figures)


def _is_scaled(
    name: str, own: Figures, count: int, rest: Figures, weight: float, is_rough: bool
) -> bool:
    is_years = _is_years(name, own.high)
    if _is_years(name, rest.high) and not is_years and count >= 2 * FEWEST:
        return True
    shifts = np.subtract(own[:3], rest[:3]) * np.sign(own.middle - rest.middle)
    deviation = max(own.deviation, rest.deviation)
    chance = 3 * deviation * sqrt(1 / count + 1 / weight)
    if count < 2 * FEWEST:  # its ends are not known
        return bool(shifts[1] - chance - 3 * deviation > _LARGE_FACTOR)
    least = min(shifts.min(), shifts[1] - chance / 2)
    is_large = least > max(_LARGE_FACTOR, 1.9 * deviation)
    # Sicker patients can triple a score or a blood test, but not a weight or a temperature.
    is_clear = least > max(_SMALL_FACTOR, 2.5 * deviation, 12 * deviation**2) and not (
        is_years or is_rough
    )
    is_even = np.ptp(shifts) < shifts[1] / 3 + chance
    # The odd hospital pulls the rest's mean away from the sound ones too, but not as far.
    share = min(count, _VOTE) / (min(count, _VOTE) + weight)
    is_odd = (1 - 2 * share) * shifts[1] ** 2 >= 0.9 * (rest.middle_squared - rest.middle**2)
    return bool((is_large or is_clear) and is_even and (is_odd or share > 0.5))


def _is_years(name: str, high: float) -> bool:
    return is_age(name) and high < log(OLDEST)


def _figures(values: Vector) -> Figures:
    logs = _logs(values)
    if not len(logs):
        return Figures(0, 0, 0, 0, 0, 1)
    fifth, counts = max(len(logs) // 5, FEWEST), np.unique(values, return_counts=True)[1]
    ties = counts @ (counts - 1) / max(1, len(values) * (len(values) - 1))
    exact = [logs[:fifth].mean(), logs.mean(), logs[-fifth:].mean(), logs.std(), ties]
    low, middle, high, deviation, ties = np.rint(np.multiply(exact, 32)) / 32
    return Figures(low, middle, high, middle**2, deviation, max(ties, 1 / 32))


def _logs(values: Vector) -> Vector:
    return np.sort(np.log(np.abs(values[values != 0])).clip(-50, 50))
