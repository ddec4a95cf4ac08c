"""What an expression stands for, once its names are known: a column's type, and its recipe."""

import operator
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from difflib import get_close_matches
from math import inf, isnan
from typing import Literal

from wardfed_client.settings.spelling import folded
from wardfed_client.settings.syntax import WORDS, Node, Refusal

Kind = Literal["number", "date", "logical", "levels", "text", "missing"]
"""Text has levels too, whose order is the alphabet's. Only NA is of the kind `missing`."""

EPOCH = date(1970, 1, 1)
TRUTH_LEVELS = ("FALSE", "TRUE")
MOST_LISTED = 1000

_ARITHMETIC = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}


@dataclass(frozen=True)
class Value:
    """For each row a number, a date's days since `EPOCH`, or the place of a level."""

    kind: Kind
    operation: str = "column"
    arguments: tuple["Value", ...] = ()
    numbers: tuple[float, ...] = ()
    """The operation's own, such as the edges of bands."""
    levels: tuple[str, ...] = ()
    codes: tuple[tuple[str, ...], ...] = ()
    """Of each level, where the study lists them."""
    text: str = ""
    """A column's name, or else what was written."""

    @property
    def columns(self) -> tuple[str, ...]:
        if self.operation == "column":
            return (self.text,)
        return (*dict.fromkeys(name for each in self.arguments for name in each.columns),)

    @property
    def described(self) -> str:
        what = {"number": "is a number", "date": "is a date", "missing": "is missing"}
        return f"{self.text[:60]!r} {what.get(self.kind, 'has levels')}"


Scope = Mapping[str, Value]
"""Every listed and derived column, each after those that it is made from."""


def unknown_column(name: str, known: Collection[str]) -> str:
    spelling = {folded(each): each for each in known}
    if near := get_close_matches(folded(name[:100]), spelling, 1):
        return f"there is no column {name[:100]!r}. Did you mean {spelling[near[0]]!r}?"
    return f"there is no column {name[:100]!r} under data.numeric, categorical, dates or derive"


def days_of(text: str) -> float | None:
    """Of a date such as 2020-12-31."""
    with suppress(ValueError):
        if re.fullmatch(r"\d{4}-\d\d-\d\d", text):
            return (date.fromisoformat(text) - EPOCH).days
    return None


def arguments(call: Node, required: str, optional: str = "") -> dict[str, Node]:
    """By name and then by place, as R matches them."""
    names, given = [*required.split(), *optional.split()], dict[str, Node]()
    usage = f"{call.word}() takes {', '.join(names)}"
    for name, value in (part.parts for part in call.parts if part.is_sign("=")):
        if name.word not in names or name.word in given:
            raise Refusal(name.at, f"{usage}, each once")
        given[name.word] = value
    free = [name for name in names if name not in given]
    if len(unnamed := [part for part in call.parts if not part.is_sign("=")]) > len(free):
        raise Refusal(unnamed[len(free)].at, f"{usage}, and no more")
    given |= zip(free, unnamed, strict=False)
    if absent := [name for name in required.split() if name not in given]:
        raise Refusal(call.at, f"{usage}, and {absent[0]} is not given")
    return given


def constant(node: Node) -> float | None:
    """Its number, if it is plain arithmetic on numbers."""
    if node.kind == "number" or (node.kind, node.word) == ("word", "Inf"):
        return float(node.word)
    if node.is_sign("(", *_ARITHMETIC):
        parts = [part for part in map(constant, node.parts) if part is not None]
        if len(parts) == len(node.parts) and not (node.word == "/" and parts[1] == 0):
            number: float = _ARITHMETIC.get(node.word, operator.add)(*[0.0, *parts][-2:])
            return None if isnan(number) else number
    return None


def number_in(node: Node) -> float:
    if (number := constant(node)) is None:
        raise Refusal(node.at, "a number is needed here")
    return number


def is_true(node: Node | None, default: bool) -> bool:
    if node is None:
        return default
    if node.kind not in ("word", "name") or node.word not in (*TRUTH_LEVELS, "T", "F"):
        raise Refusal(node.at, "TRUE or FALSE is needed here")
    return bool(WORDS.get(node.word, node.word == "T"))


def items(node: Node) -> list[Node]:
    """Of `c(...)`, of a range such as `1:3` or `seq(0, 90, 10)`, or of one value."""
    found = [node]
    if node.is_call("c"):
        found = []
        for part in node.parts:
            if len(found := found + items(part)) > MOST_LISTED:
                raise Refusal(part.at, f"a list has at most {MOST_LISTED:,} values")
    elif node.is_sign(":"):
        first, last = map(number_in, node.parts)
        if not (first.is_integer() and 0 <= last - first < MOST_LISTED):
            raise Refusal(node.at, f"a range is up to {MOST_LISTED:,} rising whole numbers")
        found = [Node("number", f"{first + n:.0f}", node.at) for n in range(int(last - first) + 1)]
    elif node.is_call("seq"):
        given = {name: number_in(part) for name, part in arguments(node, "from to", "by").items()}
        first, step = given["from"], given.get("by", 1.0)
        if not (0 < step < inf and 0 <= (steps := (given["to"] - first) / step) < MOST_LISTED):
            raise Refusal(node.at, f"seq() gives up to {MOST_LISTED:,} rising numbers")
        each = (f"{first + n * step:.15g}" for n in range(int(steps + 1e-10) + 1))
        found = [Node("number", number, node.at) for number in each]
    return found
