"""The score test of proportional hazards, as R's `cox.zph(transform = "identity")` makes it.

It asks whether a Cox model would gain from terms x·t, which let each coefficient drift in a line
with time. Their gradient and Hessian are the model's own, with each event weighted by t or t². So
hospitals seal a few sums over all events, and none for any one time.

With weights, or several rows for a patient, the Hessian is not the gradient's variance. That then
comes from patients' scores, as in Lin and Wei's (1989) robust score test.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from wardfed_client.algorithms.blocks import Blocks, symmetric
from wardfed_client.algorithms.significance import Test
from wardfed_client.algorithms.sweep import dot, sweep, times
from wardfed_client.models.regression.families.family import Family

GLOBAL = "(global)"
_ROUNDING = 1e-9  # of a drift's variance, against that before the model's terms were allowed for


def hazard_contrast(family: Family) -> str:
    *censored, event = family.outcome_titles
    return f"Hazard of {event}, with {' or '.join(censored)} as censored."


def proportional_hazards(terms: Mapping[str, Sequence[int]], sums: Blocks) -> list[Test]:
    """Of each term, with the places of its coefficients, and then of all.

    A drift that cannot be told from the coefficient itself, as when all events share one time, has
    no test.
    """
    plain, mixed, timed = map(symmetric, sums["hessians by time"])
    inverse = sweep(plain).inverse
    follow = np.array([times(inverse, row) for row in mixed])
    # The model's own gradient is zero but under a penalty, where the test needs it taken out.
    score = sums["gradients by time"][1] - times(follow, sums["gradients by time"][0])
    variance = timed - np.array([times(follow, row) for row in mixed])
    is_known = variance.diagonal() > _ROUNDING * np.abs(timed.diagonal())
    if "checks by patient" in sums:
        adjusted, squares = np.hstack([-follow, np.eye(len(score))]), sums["checks by patient"]
        half = (times(symmetric(squares), row) for row in adjusted)
        variance = np.array([times(adjusted, row) for row in half])
        is_known &= variance.diagonal() > 0
    scale = is_known / np.sqrt(np.where(is_known, variance.diagonal(), 1.0))
    score, variance = score * scale, variance * np.outer(scale, scale)
    tests = []
    for term, places in [*terms.items(), (GLOBAL, range(len(score)))]:
        own, inverse = score[[*places]], sweep(variance[np.ix_(places, places)]).inverse
        if degrees := int(np.count_nonzero(inverse.diagonal())):
            tests.append(Test(term, dot(own, times(inverse, own)), degrees))
    return tests
