"""Cox models with strata and late entry, and the test of proportional hazards."""

from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from wardfed_client.algorithms.risk_sets import RiskSets
from wardfed_client.algorithms.tasks import Bins, Ranking

SPELL = st.tuples(
    st.integers(0, 12), st.integers(1, 12), st.booleans(), st.integers(0, 2), st.integers(0, 5)
)


def spells(rows, has_start, has_strata):
    """And for each event's row and each row, whether that one is at risk."""
    start, length, died, strata, risk = np.array(rows, dtype=float).reshape(-1, 5).T
    time = start + length
    at_risk = time >= time[:, None]
    at_risk &= (start < time[:, None]) | (not has_start)
    at_risk &= (strata == strata[:, None]) | (not has_strata)
    return died, time, start if has_start else None, strata if has_strata else None, risk, at_risk


@given(st.lists(SPELL, max_size=60), st.booleans(), st.booleans())
def test_risk_sets_in_any_order(rows, has_start, has_strata):
    *spell, values, at_risk = spells(rows, has_start, has_strata)
    sets = RiskSets(*spell)
    assert sorted(sets.events) == [*np.flatnonzero(spell[0])]
    at_risk = at_risk[sets.events]
    assert [*sets.over_rows(values)[sets.at]] == [*(at_risk @ values)]
    by_place = np.bincount(sets.at, values[sets.events], sets.size)
    assert [*sets.over_places(by_place)] == [*(values[sets.events] @ at_risk)]


@given(st.lists(SPELL, max_size=40), st.booleans(), st.booleans())
def test_concordance_compares_an_event_with_those_at_risk(rows, has_start, has_strata):
    died, time, start, strata, risk, at_risk = spells(rows, has_start, has_strata)
    pairs = at_risk & (died[:, None] == 1) & ((time > time[:, None]) | (died == 0))
    concordant = (np.sign(risk[:, None] - risk)[pairs] + 1).sum() / 2
    found = Ranking(start, strata).sums(risk[None], died, time, Bins(1))["concordance"]
    assert [*found] == [len(rows), concordant, pairs.sum()]


def test_a_huge_risk_that_enters_late_leaves_earlier_risk_sets_exact():
    draws = np.random.default_rng(0)
    start = draws.uniform(0, 100, 300)
    time, risk = start + draws.uniform(0, 10, 300), np.exp(2 * start * draws.choice([-1, 1], 300))
    sets = RiskSets(np.ones(300), time, start, None)
    exact = [float(sum(map(Fraction, risk[(start < t) & (t <= time)]))) for t in time[sets.events]]
    assert sets.over_rows(risk)[sets.at] == pytest.approx(exact, rel=1e-14, abs=0)
