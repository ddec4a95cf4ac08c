"""Reads a formula, and checks it against the study's columns and the kind of analysis."""

from dataclasses import dataclass, field, replace
from itertools import pairwise
from math import inf

from wardfed_client.settings.expressions import check_depth, column_of
from wardfed_client.settings.factors import own_numbers
from wardfed_client.settings.formula import Formula, Variable
from wardfed_client.settings.kinds import FLEXIBLE, WITH_LEVELS
from wardfed_client.settings.syntax import Node, Refusal, parse
from wardfed_client.settings.terms import expand
from wardfed_client.settings.values import Scope, Value, arguments, items, number_in

HOSPITAL = "hospital"
RANDOM = "(1 | hospital)"
SURVIVAL = ("cox", FLEXIBLE, "kaplan_meier")

_USUAL_KNOTS, _MOST_KNOTS = 5, 20
_SPECIALS = ("offset", "strata")
_HAS_LEVELS = "List it under data.categorical, or compare it, as in x == 1"
_IS_NUMBER = "List it under data.numeric, or write as.numeric() around it"


@dataclass
class _Reading:
    scope: Scope
    kind: str
    computed: dict[str, None] = field(default_factory=dict)
    has_levels: dict[str, bool] = field(default_factory=dict)
    variables: dict[Variable | str, tuple[int, Node]] = field(default_factory=dict)
    """Each with its number and its first mention. An offset, strata or hospital is its text."""

    def column(self, node: Node, role: str, has_levels: bool | None = None) -> str:
        value = column_of(node, self.scope)
        if value.kind == "date":
            raise Refusal(node.at, f"{value.described}. Subtract another date from it, for days")
        if has_levels is not None and has_levels != bool(value.levels):
            need = f"levels. {_HAS_LEVELS}" if has_levels else f"a number. {_IS_NUMBER}"
            raise Refusal(node.at, f"{value.described}, and {role} needs {need}")
        if not value.columns:
            raise Refusal(node.at, "this names no column")
        if value.operation != "column":
            if self.scope.get(value.text, value) != value:
                raise Refusal(node.at, f"another column is called {value.text!r}: rename that one")
            self.computed[value.text] = None
        self.has_levels[value.text] = bool(value.levels)
        return value.text

    def outcome_column(self, node: Node, role: str, has_levels: bool) -> str:
        """As in R, a column of 0 and 1 serves both as an event and as a count."""
        value = column_of(node, self.scope)
        if has_levels != bool(value.levels) and _is_binary(value, self.scope):
            compared = Node("sign", "==", node.at, (_as_operand(node), Node("number", "1")))
            node = compared if has_levels else Node("call", "as.numeric", node.at, (node,))
        return self.column(node, role, has_levels)

    def is_hospital(self, node: Node) -> bool:
        if node.is_call("factor", "as.factor") and len(node.parts) == 1:
            node = node.parts[0]
        return node == Node("name", HOSPITAL) and HOSPITAL not in self.scope

    def random(self, node: Node) -> str:
        effect, group = node.parts
        if self.kind in SURVIVAL:
            raise Refusal(node.at, f"a {self.kind} analysis can have no random effect")
        if group == Node("name", HOSPITAL) and HOSPITAL in self.scope:
            problem = f"{RANDOM} is for the hospitals of the federation, and needs no column"
            raise Refusal(group.at, f"{problem}: take {HOSPITAL!r} out of [data], or rename it")
        if effect != Node("number", "1") or not self.is_hospital(group):
            problem = f"the only random effect is {RANDOM}: no slopes, and no other groups"
            raise Refusal(node.at, f"{problem}. For a condition, write I(a | b)")
        return RANDOM

    def number_of(self, node: Node) -> int:
        check_depth(node)
        variable: Variable | str
        if self.is_hospital(node):
            variable = HOSPITAL
        elif node.is_sign("|"):
            variable = self.random(node)
        elif node.is_call(*_SPECIALS):
            variable = str(node)
        elif self.kind == "kaplan_meier":
            variable = Variable(self.column(node, "a group of curves", True))
        elif node.is_call("rcs"):
            variable = Variable(self.column(node.parts[0], "a spline", False), _knots(node))
        else:
            variable = Variable(self.column(node, "a term"))
        return self.variables.setdefault(variable, (len(self.variables), node))[0]

    def outcome(self, node: Node) -> Formula:
        if node.is_call("Surv") != (self.kind in SURVIVAL):
            if self.kind in SURVIVAL:
                raise Refusal(node.at, f"the outcome of {self.kind} is Surv(time, event)")
            raise Refusal(node.at, f'Surv() goes with kind = "cox", "{FLEXIBLE}" or "kaplan_meier"')
        if self.kind not in SURVIVAL:
            what = f"{'an' if self.kind == 'ordinal' else 'a'} {self.kind} outcome"
            return Formula(self.outcome_column(node, what, self.kind in WITH_LEVELS), ())
        given = arguments(node, "time time2 event" if len(node.parts) > 2 else "time event")
        *start, time = (
            self.column(given[name], "follow-up", False)
            for name in ("time", "time2")
            if name in given
        )
        if time in start:
            raise Refusal(node.at, "follow-up needs a start and a stop that differ")
        event = self.outcome_column(given["event"], "an event", True)
        return Formula(event, (), time, min(start, default=None))

    def with_specials(self, formula: Formula, nodes: list[Node]) -> Formula:
        offsets, strata = [], []
        for node in nodes:
            if node.is_call("strata"):
                if self.kind != "cox":
                    raise Refusal(node.at, 'strata() goes with kind = "cox"')
                listed = (part for part in node.parts if not self.is_hospital(part))
                strata += [self.column(part, "a stratum", True) for part in listed]
            elif self.kind == "kaplan_meier":
                raise Refusal(node.at, "curves are drawn for ~ 1, or by columns with levels")
            elif node.is_call("offset"):
                offsets.append(arguments(node, "x")["x"])
            elif self.kind == "cox":
                raise Refusal(node.at, "a cox model is stratified by hospital: leave it out")
            elif formula.hospital_intercepts or formula.random_intercepts:
                raise Refusal(node.at, f"intercepts are fixed or random: drop hospital or {RANDOM}")
            elif node.is_sign("|"):
                formula = replace(formula, random_intercepts=True)
            else:
                formula = replace(formula, hospital_intercepts=True)
        if offsets:
            total = offsets[0]
            for node in offsets[1:]:
                total = Node("sign", "+", node.at, (total, _as_operand(node)))
            formula = replace(formula, offset=self.column(total, "an offset", False))
        return replace(formula, strata=(*dict.fromkeys(strata),))

    def check_terms(self, formula: Formula, terms: list[dict[Variable, Node]]) -> None:
        spanned, seen = formula.spanned, set[frozenset[str]]()
        for term in terms:
            columns = frozenset(variable.column for variable in term)
            for variable, node in term.items():
                name, rest = variable.column, frozenset(term) - {variable}
                if name == formula.outcome:
                    raise Refusal(node.at, f"{name!r} is the outcome")
                if name in formula.strata and not rest:
                    raise Refusal(node.at, f"{name!r} is in strata(), so has no effect")
                if columns in seen and not rest:
                    raise Refusal(
                        node.at, f"{name!r} has a term already, and a spline has the line"
                    )
                if self.kind == "kaplan_meier" and rest:
                    raise Refusal(node.at, "curves have no interaction: a + b draws each pair")
                # R would then give every level a coefficient, and none would be the reference.
                if self.has_levels[name] and rest and rest not in spanned:
                    absent = ":".join(str(term[other]) for other in term if other in rest)
                    raise Refusal(
                        node.at, f"its interaction needs the term {absent} too: write a*b"
                    )
            seen.add(columns)


def read_formula(text: str, kind: str, scope: Scope) -> Formula:
    """Raises a `Refusal`."""
    if not (tree := parse(text)).is_sign("~"):
        raise Refusal(0, "a formula is an outcome, then ~, and then its terms")
    reading = _Reading(scope, kind)
    formula = reading.outcome(tree.parts[0])
    terms = expand(tree.parts[1], reading.number_of)
    variables, mentions = [*reading.variables], [node for _, node in reading.variables.values()]
    specials, products = [], []
    for term in map(sorted, terms):
        product = [each for n in term if isinstance(each := variables[n], Variable)]
        if len(product) == len(term):
            products.append(dict(zip(product, (mentions[n] for n in term), strict=True)))
            continue
        special = next(mentions[n] for n in term if isinstance(variables[n], str))
        if len(term) > 1:
            raise Refusal(special.at, f"{special} cannot be part of an interaction")
        specials.append(special)
    if kind == "cox" and not products:
        raise Refusal(tree.at, "a cox model needs a term")
    formula = replace(reading.with_specials(formula, specials), terms=(*map(tuple, products),))
    reading.check_terms(formula, products)
    return replace(formula, computed=(*(c for c in formula.columns if c in reading.computed),))


def _is_binary(outcome: Value, scope: Scope) -> bool:
    """Whether the study itself shows that it can only be 0 or 1."""
    waiting, seen = [outcome], set[str]()
    while waiting:
        if (value := waiting.pop()).operation == "column":
            if value.text in seen:
                continue
            seen.add(value.text)
            value = scope[value.text]
        if value.levels:
            if value.kind != "logical" and {*own_numbers(value)} != {0, 1}:
                return False
        elif value.operation in ("ifelse", "same", "trunc"):
            waiting += value.arguments
        elif value.kind != "missing" and not (
            value.operation in ("constant", "recode") and {*value.numbers} <= {0, 1}
        ):
            return False
    return True


def _as_operand(node: Node) -> Node:
    """So that the text of a sum reads back as the same tree."""
    is_bare = node.kind != "sign" or node.is_sign(*"(*/^")
    return node if is_bare else Node("sign", "(", node.at, (node,))


def _knots(call: Node) -> int | tuple[float, ...]:
    is_named = len(call.parts) == 2 and call.parts[1].is_sign("=")
    given = [arguments(call, "x parms")["parms"]] if is_named else call.parts[1:]
    knots = sorted(number_in(node) for part in given for node in items(part))
    if not knots:
        return _USUAL_KNOTS
    if len(knots) == 1 and knots[0] in range(3, 8):
        return int(knots[0])
    if 3 <= len(knots) <= _MOST_KNOTS and all(a < b for a, b in pairwise([-inf, *knots, inf])):
        return (*knots,)
    problem = f"give a number of knots from 3 to 7, or 3 to {_MOST_KNOTS} different knots"
    raise Refusal(call.parts[1].at, f"{problem}, as in rcs(age, 4) or rcs(age, 50, 65, 75)")
