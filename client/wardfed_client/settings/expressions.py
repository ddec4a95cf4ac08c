"""Checks an expression against the study's columns, and gives the recipe for its value."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from graphlib import CycleError, TopologicalSorter

from wardfed_client.settings import factors
from wardfed_client.settings.factors import logical
from wardfed_client.settings.syntax import (
    COMPARISONS,
    DEEPEST,
    WORDS,
    Node,
    Refusal,
    located,
    parse,
)
from wardfed_client.settings.values import (
    Kind,
    Scope,
    Value,
    arguments,
    days_of,
    is_true,
    items,
    number_in,
    unknown_column,
)

OF_ONE_NUMBER = ("log2", "log10", "log1p", "exp", "sqrt", "abs", "floor", "ceiling", "trunc")

_MIRRORED = str.maketrans("<>", "><")
_INSTEAD = {
    **dict.fromkeys(("ns", "bs", "s", "poly", "pspline"), "For a curve, write rcs(x, 4)"),
    **dict.fromkeys(("rcs", "offset", "strata", "Surv"), "It stands by itself in a formula"),
    **dict.fromkeys(("min", "max"), "Within a row, write pmin() or pmax()"),
    **dict.fromkeys(("scale", "mean", "sd", "median"), "Write the number, as in I(age - 60)"),
    "cluster": "To cluster by patient, name data.patient. To cluster by hospital, say "
    'standard_errors = "clustered"',
    "frailty": "A cox model has a baseline for each hospital, and clusters by data.patient",
    **dict.fromkeys(("if_else", "case_when"), "Write ifelse(test, yes, no)"),
    "interaction": "Write a*b",
    "difftime": "Dates subtract to days",
    "c": "A list goes after %in%, or in cut(), factor() or rcs()",
}


def scope_of(listed: Scope, derive: Mapping[str, str]) -> Scope:
    trees, scope = {}, dict(listed)
    for name, text in derive.items():
        with located(f"derive.{name} =", text):
            trees[name] = parse(text)
    needs = {
        name: [node.word for node, _ in tree.walk() if node.kind == "name" and node.word in trees]
        for name, tree in trees.items()
    }
    try:
        order = [*TopologicalSorter(needs).static_order()]
    except CycleError as error:
        circle = " needs ".join(map(repr, reversed(error.args[1])))
        raise ValueError(f"derive goes in a circle: {circle}") from None
    for name in order:
        with located(f"derive.{name} =", derive[name]):
            scope[name] = column_of(trees[name], scope)
    return scope


def column_of(tree: Node, scope: Scope) -> Value:
    """Raises a `Refusal` unless the expression makes a column."""
    check_depth(tree)
    value = _value(tree, scope)
    if value.kind == "missing" or len(value.levels) == 1:
        raise Refusal(tree.at, "this is the same for every patient. A column's name has no quotes")
    return value


def check_depth(tree: Node) -> None:
    for node, depth in tree.walk():
        if depth > DEEPEST:
            raise Refusal(node.at, f"it has over {DEEPEST} steps: derive a part of it by itself")


def _value(node: Node, scope: Scope) -> Value:
    if node.kind == "name":
        if node.word not in scope:
            raise Refusal(node.at, unknown_column(node.word, scope))
        return replace(scope[node.word], operation="column", arguments=(), text=node.word)
    if node.is_sign("("):
        return _value(node.parts[0], scope)
    if node.kind == "text":
        return Value("text", "constant", (), (0,), (node.word,), text=node.word)
    if node.kind == "call":
        if node.word not in _FUNCTIONS:
            remedy = _INSTEAD.get(node.word, f"There are {', '.join(_FUNCTIONS)}")
            raise Refusal(node.at, f"{node.word}() cannot be used here. {remedy}")
        value = _FUNCTIONS[node.word](node, scope)
    else:
        value = _operator(node, scope) if node.kind == "sign" else _literal(node)
    return value if value.operation == "column" else replace(value, text=str(node))


def _literal(node: Node) -> Value:
    if node.word == "Inf":
        raise Refusal(node.at, "Inf can only be an edge of cut()")
    if node.kind == "number":
        return Value("number", "constant", (), (float(node.word),))
    truth = logical("constant", numbers=[WORDS[node.word]])
    return replace(truth, kind="missing", levels=()) if node.word == "NA" else truth


def _operator(node: Node, scope: Scope) -> Value:
    sign, parts = node.word, node.parts
    if sign in ("~", ":", "="):
        raise Refusal(node.at, f"{sign} cannot be used here")
    if sign in ("&", "|", "!"):
        return logical(sign, *[_test(part, scope) for part in parts])
    if sign == "%in%":
        return factors.among(_value(parts[0], scope), items(parts[1]))
    if sign in COMPARISONS:
        return _comparison(node, scope)
    values = _dated([_value(part, scope) for part in parts], node)
    if len(values) == 1:
        values.insert(0, _literal(Node("number", "0")))
    dates = tuple(each.kind == "date" for each in values)
    if (sign, dates) == ("-", (True, True)):
        return Value("number", sign, (*values,))
    if (sign, dates) in (("-", (True, False)), ("+", (True, False)), ("+", (False, True))):
        _number(values[dates.index(False)], node)
        return Value("date", sign, (*values,))
    return Value("number", sign, (*[_number(each, node) for each in values],))


def _comparison(node: Node, scope: Scope) -> Value:
    sign, (left, right) = node.word, node.parts
    if factors.code_in(left) is not None:
        sign, left, right = sign.translate(_MIRRORED), right, left
    first, is_equality = _value(left, scope), sign in ("==", "!=")
    if first.levels and factors.code_in(right) is not None:
        if is_equality:
            passing = [each == (sign == "==") for each in factors.chosen(first, [right])]
        else:
            passing = factors.ordered(first, sign, right)
        return logical("recode", first, numbers=passing)
    if first.levels and right.kind == "name" and right.word not in scope:
        raise Refusal(right.at, f"there is no column {right.word!r}. A level goes in quotes")
    kind, values = _alike([first, _value(right, scope)], node)
    if "missing" in (each.kind for each in values):
        raise Refusal(node.at, "nothing compares with NA: write is.na(...)")
    if kind in ("levels", "text") and not is_equality:
        raise Refusal(node.at, "levels compare with ==, != or %in%")
    return logical(sign, *values)


def _number(value: Value, node: Node) -> Value:
    """TRUE counts as 1, so that points add up to a score."""
    if value.kind == "date":
        raise Refusal(node.at, f"{value.described}: subtract another date from it first")
    if value.kind in ("levels", "text"):
        remedy = "Compare it with one of them, or for a trend write as.numeric() around it"
        raise Refusal(node.at, f"{value.described}, and is no number. {remedy}")
    return value


def _test(node: Node, scope: Scope) -> Value:
    if (value := _value(node, scope)).kind not in ("logical", "missing"):
        raise Refusal(node.at, f"{value.described}, and a comparison such as x == 1 is needed")
    return value


def _date(value: Value, node: Node) -> Value:
    if value.kind == "date":
        return value
    if value.operation != "constant" or (days := days_of("".join(value.levels))) is None:
        raise Refusal(node.at, 'a date is a column of data.dates, or is quoted as "2020-12-31"')
    return Value("date", "constant", (), (days,), text=value.text)


def _dated(values: list[Value], node: Node) -> list[Value]:
    """Text beside a date is a date."""
    has_date = any(each.kind == "date" for each in values)
    return [_date(each, node) if has_date and each.kind == "text" else each for each in values]


def _alike(values: list[Value], node: Node) -> tuple[Kind, Sequence[Value]]:
    kinds = {each.kind for each in values if each.kind != "missing"}
    if "date" in kinds:
        return "date", [each if each.kind == "missing" else _date(each, node) for each in values]
    if kinds and kinds <= {"levels", "text"}:
        levels = factors.joint_levels(values, node.at)
        return min(kinds), [factors.with_levels(each, levels) for each in values]
    if kinds & {"levels", "text"}:
        unlike = " and ".join(each.described for each in values[:3])
        raise Refusal(node.at, f"these do not go together: {unlike}")
    return max(kinds, default="missing"), values


def _of_numbers(call: Node, scope: Scope, optional: str = "") -> Value:
    given = arguments(call, "x", optional)
    values = [_value(given[name], scope) for name in ("x", optional) if name in given]
    return Value("number", call.word, (*[_number(each, call) for each in values],))


def _round(call: Node, scope: Scope) -> Value:
    given = arguments(call, "x", "digits")
    if (digits := number_in(given["digits"]) if "digits" in given else 0) not in range(-15, 16):
        raise Refusal(given["digits"].at, "digits is a whole number, up to 15")
    return Value("number", "round", (_number(_value(given["x"], scope), call),), (digits,))


def _extreme(call: Node, scope: Scope) -> Value:
    named = [part for part in call.parts if part.is_sign("=")]
    skips = is_true(arguments(replace(call, parts=(*named,)), "", "na.rm").get("na.rm"), False)
    kind, values = _alike([_value(p, scope) for p in call.parts if not p.is_sign("=")], call)
    if len(values) < 2 or kind in ("levels", "text"):
        raise Refusal(call.at, f"{call.word}() takes two or more numbers, or dates")
    return Value("date" if kind == "date" else "number", call.word, (*values,), (skips,))


def _ifelse(call: Node, scope: Scope) -> Value:
    given = arguments(call, "test yes no")
    test = _test(given["test"], scope)
    yes, no = _value(given["yes"], scope), _value(given["no"], scope)
    yes, no = factors.beside(no, given["yes"]) or yes, factors.beside(yes, given["no"]) or no
    kind, values = _alike([yes, no], call)
    levels = () if kind == "number" else values[0].levels or values[1].levels
    codes = next((each.codes for each in (yes, no) if each.levels == levels), ())
    return Value(kind, "ifelse", (test, *values), levels=levels, codes=codes)


def _cut(call: Node, scope: Scope) -> Value:
    given = arguments(call, "x breaks", "labels include.lowest right")
    return factors.bands(_number(_value(given["x"], scope), call), given)


def _factor(call: Node, scope: Scope) -> Value:
    given = arguments(call, "x", "levels labels")
    value = _value(given["x"], scope)
    if value.levels and len(given) == 1:
        return value
    return factors.factor(value if value.levels else _number(value, call), given)


def _relevel(call: Node, scope: Scope) -> Value:
    given = arguments(call, "x ref")
    if not (value := _value(given["x"], scope)).levels or given["ref"].kind != "text":
        raise Refusal(call.at, 'relevel() takes a column with levels, and ref = "a level"')
    return factors.relevelled(value, given["ref"])


def _only(call: Node, scope: Scope) -> Value:
    return _value(arguments(call, "x")["x"], scope)


def _as_number(call: Node, scope: Scope) -> Value:
    if (value := _only(call, scope)).kind in ("levels", "text"):
        value = factors.numbered(value, arguments(call, "x")["x"])
    return Value("number", "trunc" if call.word == "as.integer" else "same", (value,))


_FUNCTIONS: dict[str, Callable[[Node, Scope], Value]] = {
    "log": partial(_of_numbers, optional="base"),
    **dict.fromkeys(OF_ONE_NUMBER, _of_numbers),
    "round": _round,
    "pmin": _extreme,
    "pmax": _extreme,
    "ifelse": _ifelse,
    "is.na": lambda call, scope: logical("is.na", _only(call, scope)),
    "cut": _cut,
    "factor": _factor,
    "as.factor": _factor,
    "relevel": _relevel,
    "as.numeric": _as_number,
    "as.integer": _as_number,
    "as.Date": lambda call, scope: _date(_only(call, scope), call),
    "I": _only,
}
