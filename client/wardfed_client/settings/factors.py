"""Levels in an expression: choosing among them, ordering them, and cutting a number into them."""

import operator
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from math import isnan, nan

from wardfed_client.settings.spelling import exact_code, folded
from wardfed_client.settings.syntax import Node, Refusal, written_number
from wardfed_client.settings.values import (
    TRUTH_LEVELS,
    Value,
    constant,
    days_of,
    is_true,
    items,
    number_in,
)
from wardfed_common.names import quoted

_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


def logical(operation: str, *arguments: Value, numbers: Sequence[float] = ()) -> Value:
    return Value("logical", operation, arguments, (*numbers,), TRUTH_LEVELS)


def code_in(node: Node) -> str | None:
    """The level that it may name, if it is a plain value."""
    if node.kind == "text" or (node.kind == "word" and node.word in TRUTH_LEVELS):
        return node.word
    return None if (number := constant(node)) is None else written_number(number)


def chosen(value: Value, listed: Sequence[Node]) -> list[bool]:
    """For each level, whether its name or all its codes are listed."""
    groups = [{*map(exact_code, codes)} for codes in _codes(value)]
    by_code = {code: place for place, codes in enumerate(groups) for code in codes}
    by_name = {exact_code(name): place for place, name in enumerate(value.levels)}
    codes = set[str]()
    for node in listed:
        if (written := code_in(node)) is None:
            raise Refusal(node.at, 'a level is needed here, such as "F" or 1')
        code = exact_code(written)
        if not (places := {each[code] for each in (by_name, by_code) if code in each}):
            levels = quoted(value.levels)
            raise Refusal(node.at, f"{value.text!r} has no level {written!r}, only {levels}")
        if len(places) > 1:
            raise Refusal(node.at, f"{written!r} is one level's name and another's code: rename it")
        codes |= groups[by_name[code]] if code in by_name else {code}
    for name, group in zip(value.levels, groups, strict=True):
        if group & codes and group - codes:
            raise Refusal(listed[0].at, f"the level {name!r} has other codes too: use its name")
    return [group <= codes for group in groups]


def ordered(value: Value, sign: str, bound: Node) -> list[bool]:
    """Levels are listed with the reference first, so only their numbers can put them in order."""
    limit, passing = constant(bound), list[bool]()
    for name, codes in zip(value.levels, _codes(value), strict=True):
        numbers = [n for n in map(_number, (name, *codes)) if n is not None]
        verdicts = {_ORDERS[sign](number, limit) for number in numbers if limit is not None}
        if len(verdicts) != 1:
            problem = f"{sign} cannot place the level {name!r} of {value.text!r}"
            raise Refusal(bound.at, f"{problem}: list the levels with %in% c(...)")
        passing += verdicts
    return passing


def among(value: Value, listed: Sequence[Node]) -> Value:
    if value.levels:
        places = [place for place, is_in in enumerate(chosen(value, listed)) if is_in]
        return logical("%in%", value, numbers=places)
    return logical("%in%", value, numbers=[_amount(value, node) for node in listed])


def bands(value: Value, given: dict[str, Node]) -> Value:
    edges = sorted(_amount(value, node) for node in items(given["breaks"]))
    if len(edges) < 3 or len({*edges}) < len(edges):
        problem = "give three or more different edges, such as c(0, 65, Inf)"
        raise Refusal(given["breaks"].at, problem)
    right, closed = is_true(given.get("right"), True), is_true(given.get("include.lowest"), False)
    spans = (",".join(map(written_number, pair)) for pair in pairwise(edges))
    names = [f"({span}]" if right else f"[{span})" for span in spans]
    if closed:
        names[0 if right else -1] = f"[{names[0 if right else -1][1:-1]}]"
    levels = _labels(given.get("labels"), names)
    return Value("levels", "cut", (value,), (right, closed, *edges), levels)


def factor(value: Value, given: dict[str, Node]) -> Value:
    """Hospitals cannot find the levels in their own rows, as R would: the study must give them."""
    if "levels" not in given and not value.levels:
        remedy = "list it under data.categorical, or give levels = c(...)"
        raise Refusal(given["x"].at, f"{value.described}, whose levels must be agreed: {remedy}")
    listed = items(given["levels"]) if "levels" in given else []
    if value.levels:
        numbers: list[float] = [chosen(value, [node]).index(True) for node in listed]
        numbers = numbers or [*range(len(value.levels))]
        names = [value.levels[int(place)] for place in numbers]
    else:
        numbers = [_amount(value, node) for node in listed]
        names = [*map(written_number, numbers)]
    if len({*numbers}) < len(numbers):
        raise Refusal(given["levels"].at, "a level is listed twice")
    return Value("levels", "match", (value,), (*numbers,), _labels(given.get("labels"), names))


def numbered(value: Value, node: Node) -> Value:
    """A listed column's own numbers, as R would have read it. Other levels count from 1."""
    numbers: Sequence[float] = range(1, len(value.levels) + 1)
    if own := None if node.is_call("factor", "as.factor") else own_numbers(value):
        numbers = own
    elif len(numbers) < 3:  # R's 1 and 2 are seldom meant
        raise Refusal(node.at, f"for 0 and 1, compare it, as in x == {value.levels[-1]!r}")
    return Value("number", "recode", (value,), (*numbers,))


def own_numbers(value: Value) -> Sequence[float]:
    """Nothing, unless the study gives each of its levels just one."""
    spellings = zip(value.levels, value.codes, strict=False)
    found = [{*map(_number, (name, *codes))} - {None} for name, codes in spellings]
    numbers = [number for each in found for number in each if number is not None]
    return numbers if all(len(each) == 1 for each in found) else []


def beside(other: Value, node: Node) -> Value | None:
    """The level of `other` that a plain number stands for, as in `ifelse(late, 0, died)`."""
    if other.kind != "levels" or constant(node) is None:
        return None
    name = other.levels[chosen(other, [node]).index(True)]
    return Value("text", "constant", (), (0,), (name,), text=name)


def relevelled(value: Value, reference: Node) -> Value:
    first = value.levels[chosen(value, [reference]).index(True)]
    return with_levels(value, (*dict.fromkeys([first, *value.levels]),))


def with_levels(value: Value, levels: tuple[str, ...]) -> Value:
    places = [levels.index(name) for name in value.levels]
    return Value("levels", "recode", (value,), (*places,), levels) if places else value


def joint_levels(values: Sequence[Value], at: int) -> tuple[str, ...]:
    """A listed column's keep their order. Bare texts go by the alphabet, as in R."""
    listed = [name for each in values if each.kind != "text" for name in each.levels]
    texts = sorted((name for each in values for name in each.levels), key=folded)
    return _distinct([*dict.fromkeys([*listed, *texts])], at)


def _labels(node: Node | None, names: Sequence[str]) -> tuple[str, ...]:
    if node is None:
        return (*names,)
    labels = [label for label in map(code_in, items(node)) if label]
    if not len(labels) == len(items(node)) == len(names):
        raise Refusal(node.at, f'{len(names)} labels are needed, as in c("low", "high")')
    return _distinct(labels, node.at)


def _distinct(levels: Sequence[str], at: int) -> tuple[str, ...]:
    if len({*map(exact_code, levels)} - {""}) < len(levels):
        raise Refusal(at, f"each level needs a name of its own, and these are {quoted(levels)}")
    return (*levels,)


def _codes(value: Value) -> Sequence[Sequence[str]]:
    if value.kind == "logical":
        return [("0",), ("1",)]
    return value.codes or [(name,) for name in value.levels]


def _amount(value: Value, node: Node) -> float:
    """A number or a date, to go with `value`. Conditions hold their numbers as text."""
    if value.kind == "date":
        if node.kind != "text" or (days := days_of(node.word)) is None:
            raise Refusal(node.at, 'a date is needed here, such as "2020-12-31"')
        return days
    number = _number(node.word) if node.kind == "text" else None
    return number_in(node) if number is None else number


def _number(code: str) -> float | None:
    number = nan
    with suppress(ValueError):
        number = float(code)
    return None if isnan(number) else number
