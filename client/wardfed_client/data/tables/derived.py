"""Computes a study's derived columns, as R would.

NaN is a missing value. Infinity marks one that is undefined although its inputs are there, such as
log(0). It passes from step to step, unless `ifelse`, `&` or `|` has no need of it.
"""

from collections.abc import Callable, Collection, Mapping
from functools import reduce
from math import inf, nan

import numpy as np

from wardfed_client.data.tables.cells import LARGEST_NUMBER
from wardfed_client.settings.data import Data
from wardfed_client.settings.values import Value
from wardfed_common.crypto.fixed_point import Vector

_PLAIN: dict[str, Callable[..., Vector]] = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.divide,
    "^": np.power,
    "%%": np.mod,
    "%/%": np.floor_divide,
    "==": np.equal,
    "!=": np.not_equal,
    "<": np.less,
    "<=": np.less_equal,
    ">": np.greater,
    ">=": np.greater_equal,
    "log2": np.log2,
    "log10": np.log10,
    "log1p": np.log1p,
    "exp": np.exp,
    "sqrt": np.sqrt,
    "abs": np.abs,
    "floor": np.floor,
    "ceiling": np.ceil,
    "trunc": np.trunc,
    "same": np.positive,
    "log": lambda x, *base: np.log(x) / np.log(*base) if base else np.log(x),
    "!": np.logical_not,
}
_CAUSES = {
    "cut": "has no band for its value. Widen the bands, as with -Inf, Inf or include.lowest = TRUE",
    "match": "has no level for its value. List that too",
}


def derive(columns: Mapping[str, Vector], data: Data, names: Collection[str]) -> dict[str, Vector]:
    """`columns`, with those of `names` that are derived."""
    known, rows = dict(columns), len(next(iter(columns.values())))
    made: dict[Value, Vector] = {}  # many analyses have the same `keep`
    for name, value in data.scope.items():
        if name in data.derive and name in names:
            if value not in made:
                values = evaluate(value, known)
                made[value] = values if values.ndim else np.full(rows, values)
            known[name] = made[value]
    return known


def why_undefined(column: str, row: int, columns: Mapping[str, Vector], data: Data) -> str:
    """Names the step at which it first went wrong."""
    cells, value = {name: each[row : row + 1] for name, each in columns.items()}, data.scope[column]
    while True:
        inputs = [data.scope[value.text]] if value.operation == "column" else value.arguments
        if value.operation == "ifelse" and (test := evaluate(inputs[0], cells)) in (0, 1):
            inputs = [inputs[1 if test else 2]]
        wrong = [each for each in inputs if np.isinf(evaluate(each, cells)).any()]
        if not wrong:
            cause = _CAUSES.get(value.operation, "is infinite or undefined. Correct the row")
            return f"{value.text} {cause}"
        value = wrong[0]


def evaluate(value: Value, columns: Mapping[str, Vector]) -> Vector:
    if value.operation == "column":
        return columns[value.text]
    if value.operation == "constant":
        return np.array(inf if value.numbers[0] > LARGEST_NUMBER else value.numbers[0], float)
    inputs = [evaluate(each, columns) for each in value.arguments]
    first, operation = inputs[0], value.operation
    if operation == "ifelse":
        return np.where(first == 1, inputs[1], np.where(first == 0, inputs[2], first))
    if operation == "is.na":
        return np.where(np.isinf(first), inf, np.isnan(first))
    with np.errstate(all="ignore"):
        result = np.asarray(_apply(value, inputs), float)
    is_plain = reduce(np.logical_and, map(np.isfinite, inputs), np.abs(result) <= LARGEST_NUMBER)
    if is_plain.all():
        return result
    undefined = reduce(np.logical_or, map(np.isinf, inputs))
    skips = operation in ("pmin", "pmax") and value.numbers[0]
    missing = reduce(np.logical_and if skips else np.logical_or, map(np.isnan, inputs))
    result = np.where(undefined | ~(np.abs(result) <= LARGEST_NUMBER), inf, result)
    # Also for %in%, where R's FALSE would take an unknown outcome for no event.
    result = np.where(missing & ~undefined, nan, result)
    if operation in ("&", "|"):
        decisive = float(operation == "|")
        result = np.where((first == decisive) | (inputs[1] == decisive), decisive, result)
    return result


def _apply(value: Value, inputs: list[Vector]) -> object:
    """Right where every input is finite."""
    x, numbers = inputs[0], value.numbers
    match value.operation:
        case "&" | "pmin":
            return reduce(np.fmin, inputs)
        case "|" | "pmax":
            return reduce(np.fmax, inputs)
        case "round":
            return np.round(x, int(numbers[0]))
        case "%in%":
            return np.isin(x, numbers)
        case "recode":
            return np.take(numbers, np.where(np.isfinite(x), x, 0).astype(int))
        case "match":
            order = np.argsort(numbers)
            place = order.take(np.searchsorted(numbers, x, sorter=order), mode="clip")
            return np.where(np.take(numbers, place) == x, place, inf)
        case "cut":
            right, closed, *edges = numbers
            band = np.searchsorted(edges, x, "left" if right else "right") - 1
            if closed:
                band = np.where(x == edges[0 if right else -1], band + (1 if right else -1), band)
            return np.where((band >= 0) & (band < len(edges) - 1), band, inf)
    return _PLAIN[value.operation](*inputs)
