"""A regression against another of the plan that is nested in it, or that it is nested in."""

from dataclasses import dataclass, field

import numpy as np

from wardfed_client.models.regression import inference
from wardfed_client.models.regression.estimates import Estimates, Test
from wardfed_client.models.regression.specification import Specification
from wardfed_client.program import Outcome
from wardfed_client.settings.formula import Variable


@dataclass(frozen=True)
class Comparison:
    note: str
    tests: list[Test] = field(default_factory=list)


def comparison(own: Estimates, other: Estimates | None, name: str, outcome: Outcome) -> Comparison:
    """`name` is the other's, which is None if it failed."""
    if other is None:
        return Comparison(f"There is no test against {name}, as that has no result.")
    small, large = sorted([own, other], key=lambda each: each.parameters)
    if obstacle := _obstacle(small, large, outcome):
        return Comparison(f"There is no test against {name}: {obstacle}.")
    df, design = large.parameters - small.parameters, large.design
    ratio = max(0.0, 2 * (large.log_likelihood - small.log_likelihood))
    tests = [Test(f"likelihood ratio against {name}", ratio, df)]
    if design.family.has_dispersion:
        spare = inference.spare_rows(design)
        tests.append(Test(f"F against {name}", np.expm1(ratio / design.rows) * spare / df, df, spare))
    note = f"The test against {name} is on the same patients."
    if design.is_sandwich or design.is_clustered:
        note += (
            " A likelihood ratio takes rows to be independent, with the model's own variance, "
            "which these standard errors do not. Where the two disagree, trust the Wald tests."
        )
        shared = {frozenset(term.factors) for term in small.design.terms}
        extra = [k for k, term in enumerate(design.terms) if frozenset(term.factors) not in shared]
        if len(extra) * design.family.outputs == df:
            tests.append(large.wald(f"Wald against {name}", extra))
    return Comparison(note, tests)


def _obstacle(small: Estimates, large: Estimates, outcome: Outcome) -> str:
    a, b = small.design.spec, large.design.spec
    if not _same_patients(small, large):
        lacked = [*dict.fromkeys(s for c in b.columns for s in b.data.sources(c))]
        lacked = [c for c in lacked if not any(c in a.data.sources(own) for own in a.columns)]
        values = f", and a keep that leaves out those who lack {', '.join(lacked)}" * bool(lacked)
        return f"they did not use the same patients. Give {a.name} the keep of {b.name}{values}"
    if small.parameters == large.parameters or not _is_nested(a, b):
        return (
            "neither is nested in the other. One needs the other's kind, outcome, offset and "
            "strata, all its terms and knots, and more"
        )
    if a.l2 or b.l2 or np.isnan(large.log_likelihood + small.log_likelihood):
        return "a likelihood ratio needs two evaluated fits, with no l2 and no equal weighting"
    return "" if small.converged(outcome) and large.converged(outcome) else "one did not converge"


def _same_patients(small: Estimates, large: Estimates) -> bool:
    """Other patients would not give the same count, the same levels and the same moments."""
    ours, theirs = small.design.latest, large.design.latest
    shared = (n for n in ours.keys() & theirs.keys() if n.startswith(("rows", "levels", "moments")))
    return all(np.allclose(ours[name], theirs[name], 1e-12, 0) for name in shared)


def _is_nested(small: Specification, large: Specification) -> bool:
    def setting(spec: Specification) -> object:
        formula = spec.formula
        return spec.kind, spec.label, formula.time, formula.start, formula.offset, {*formula.strata}

    def spans(wide: Variable, own: Variable) -> bool:
        knots = {*small.splines.get(own, ())}
        return wide.column == own.column and knots <= {*large.splines.get(wide, ())}

    def is_within(term: tuple[Variable, ...], wide: tuple[Variable, ...]) -> bool:
        """The levels of any further column add up to one."""
        further = (each for each in wide if not any(spans(each, own) for own in term))
        has_all = all(any(spans(each, own) for each in wide) for own in term)
        return has_all and all(each.column in large.levels for each in further)

    return (
        setting(small) == setting(large)
        and small.formula.hospital_intercepts <= large.formula.hospital_intercepts
        and all(any(is_within(t, wide) for wide in large.formula.terms) for t in small.formula.terms)
    )
