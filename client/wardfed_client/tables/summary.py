"""The set-up sum: counts and moments, the standardisation they give, and what they rule out.

It has no products of a level with a number. Those would show the record of a level's only patient
before anyone could know that the level is rare.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np
from numpy.typing import NDArray

from wardfed_client.tables.blocks import Blocks
from wardfed_client.tables.rows import Columns, Mask, Rows
from wardfed_client.tables.terms import Factor, Term
from wardfed_common.errors import StudyError, WardfedError
from wardfed_common.fixed_point import WIDE_LIMIT, Vector
from wardfed_common.study_model import Data, Model

FEWEST_ROWS = 10
_LEAST_VARIANCE = 1e-13  # of the mean square: below it, rounding is most of the difference
_LEAST_SQUARES = 1e-20  # the wide format resolves 1e-24


@dataclass(frozen=True)
class Grouping:
    """Patients by the level of one column, or by the levels of two that interact."""

    key: str
    names: tuple[str, ...]
    columns: tuple[str, ...]
    shape: tuple[int, ...]

    def groups(self, columns: Columns) -> NDArray[np.intp]:
        places = tuple(columns[column].astype(np.intp) for column in self.columns)
        return np.ravel_multi_index(places, self.shape)


@dataclass(frozen=True)
class Scaling:
    """Fixed by the study's first set-up sum."""

    mean: Vector
    deviation: Vector
    label_mean: float = 0.0
    label_deviation: float = 1.0


def groupings(data: Data, model: Model) -> Iterator[Grouping]:
    levels = data.levels
    pairs = [pair for pair in model.interactions if set(pair) <= set(levels)]
    for columns in (*((column,) for column in levels), *pairs):
        named = product(*([f"{c}={level}" for level in levels[c]] for c in columns))
        key = "levels " + "\n".join(columns)
        shape = tuple(len(levels[column]) for column in columns)
        yield Grouping(key, tuple(" with ".join(names) for names in named), columns, shape)


def summarise(rows: Rows, held: Mask, data: Data, model: Model) -> Blocks:
    blocks: dict[str, Vector] = {
        "rows": np.array([len(rows), held.sum(), rows.excluded, rows.dropped], dtype=float),
        "missing": rows.missing,
    }
    for column in data.used:
        if column not in data.levels:
            blocks[f"moments {column}"] = moments(rows.columns[column])
            if blocks[f"moments {column}"][1] >= WIDE_LIMIT:
                raise WardfedError(
                    f"the values of {column!r} are too large to be summed: their squares must "
                    f"add up to less than {WIDE_LIMIT:.0e}. Agree on a larger unit for it"
                )
    for grouping in groupings(data, model):
        groups, size = grouping.groups(rows.columns), len(grouping.names)
        counts = [np.bincount(part, minlength=size) for part in (groups, groups[held])]
        blocks[grouping.key] = np.array(counts, dtype=float)
    return blocks


def moments(values: Vector) -> Vector:
    return np.array([values.sum(), np.square(values).sum()])


def level_counts(total: Blocks, column: str) -> Vector:
    return np.asarray(total[f"levels {column}"][0])


def mean_and_variance(total: Blocks, column: str) -> tuple[float, float]:
    mean, square = total[f"moments {column}"] / total["rows"][0]
    return mean, max(0.0, square - mean * mean)


def scaling(total: Blocks, terms: tuple[Term, ...], data: Data, model: Model) -> Scaling:
    """An interaction is scaled as if its two columns were independent."""

    def first_two(factor: Factor) -> tuple[float, float]:
        if factor.level is None:
            return mean_and_variance(total, factor.column)
        share = level_counts(total, factor.column)[factor.level] / total["rows"][0]
        return share, share * (1 - share)

    means, variances = [], []
    for term in terms:
        (m, v), *others = map(first_two, term.factors)
        for n, w in others:
            m, v = m * n, v * w + v * n * n + w * m * m
        means.append(m)
        variances.append(v)
    if model.kind != "linear":
        return Scaling(np.array(means), np.sqrt(variances))
    mean, variance = mean_and_variance(total, data.label)
    return Scaling(np.array(means), np.sqrt(variances), mean, float(np.sqrt(variance)))


def hiding_rows(terms: tuple[Term, ...]) -> int:
    """Rows whose sums and products leave a patient's values undetermined, with room to spare."""
    return max(FEWEST_ROWS, 2 * (len(terms) + 1))


def check_summary(total: Blocks, terms: tuple[Term, ...], data: Data, model: Model) -> None:
    """Ends a study that cannot be fitted, or whose rounds would single out a patient."""
    rows, held = total["rows"][:2]
    if rows < FEWEST_ROWS:
        raise StudyError("the hospitals together have too few rows to hide a patient")
    for grouping in groupings(data, model):
        for name, count in zip(grouping.names, total[grouping.key][0], strict=True):
            if count == 0:
                raise StudyError(
                    f"nobody has {name}: take that level out of the study, or group it with another"
                )
            if count < data.smallest_count:
                raise StudyError(
                    f"too few patients have {name}, and the fit would expose their records: group "
                    "that level with another, or leave its rows out with data.keep"
                )
    for column in (*data.numeric, *([data.label] if model.kind == "linear" else [])):
        mean, variance = mean_and_variance(total, column)
        if variance <= _LEAST_VARIANCE * mean * mean or variance * rows < _LEAST_SQUARES:
            raise StudyError(
                f"{column} is constant, or varies too little for its size or unit: take it out of "
                "the study, or subtract a round number and change its unit"
            )
    if model.kind == "poisson" and total[f"moments {data.label}"][0] < data.smallest_count:
        raise StudyError(f"{data.label} has too few events to fit a model to")
    if data.holdout and min(held, rows - held) < hiding_rows(terms):
        raise StudyError(
            "data.holdout leaves too few rows on one side to hide a patient in a model this wide: "
            "move it towards 0.5, or set it to 0"
        )


def without_rare_levels(held: Mask, rows: Rows, total: Blocks, data: Data, model: Model) -> Mask:
    """Holds out nobody from a level that would leave only a few patients on either side.

    The sums of the two fits differ by the held-out rows, level by level.
    """
    for grouping in groupings(data, model):
        everyone, out = total[grouping.key]
        is_rare = np.minimum(out, everyone - out) < data.smallest_count
        held = held & ~is_rare[grouping.groups(rows.columns)]
    return held
