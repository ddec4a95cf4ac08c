"""NumPy's default quantile is R's type 7."""

import numpy as np
import pytest

from programs import summed
from wardfed_client.algorithms.quantiles import bounded, quantiles

QUARTILES = [0.25, 0.5, 0.75]
TIED = {
    "ages": lambda r, n: r.normal(62, 9, n).round(),
    "sodium": lambda r, n: r.normal(139, 3, n).round(),
    "pH": lambda r, n: r.normal(7.4, 0.06, n).round(2),
    "years": lambda r, n: r.integers(1991, 1997, n).astype(float),
    "mostly none": lambda r, n: r.poisson(0.4, n).astype(float),
    "a ceiling": lambda r, n: 15.0 - r.geometric(0.6, n) + 1,
    "either sign": lambda r, n: r.normal(-1, 2, n).round(1),
    "constant": lambda r, n: np.full(n, 37.0),
}
SMOOTH = {
    "normal": lambda r, n: r.normal(27, 4, n),
    "centred": lambda r, n: r.normal(0, 1, n),
    "skewed": lambda r, n: r.lognormal(0, 2.5, n),
    "negative": lambda r, n: -r.gamma(2, 300, n),
    "tiny": lambda r, n: r.gamma(3, 1e-13, n),
    "huge": lambda r, n: r.normal(4.5e12, 5e11, n),
    "far from zero": lambda r, n: r.normal(1e6, 1, n),
    "outliers": lambda r, n: np.r_[r.normal(50, 5, n - 2), 1e9, -1e7],
}


def run(values, shares=QUARTILES, patients=None, program=bounded):
    patients = np.arange(len(values), dtype=np.uint64) if patients is None else patients
    parts = np.split(np.arange(len(values)), [0, len(values) // 3])  # the first has no rows
    found = summed(program(values[part], patients[part], shares, 5) for part in parts)
    assert len({each.tobytes() for each in found.values}) == 1
    return found


@pytest.mark.parametrize("kind", TIED)
def test_rounded_measurements_are_exact(kind):
    values = TIED[kind](np.random.default_rng(1), 402)
    found = run(values, program=quantiles)
    assert found.values[0] == pytest.approx(np.quantile(values, QUARTILES), abs=1e-12)
    assert len(found.totals) <= 4


@pytest.mark.parametrize("kind", SMOOTH)
def test_any_scale_and_shape(kind):
    values, shares = SMOOTH[kind](np.random.default_rng(2), 5000), [0.05, *QUARTILES, 0.95]
    found, right = run(values, shares), np.quantile(values, shares)
    near = np.quantile(values, np.add.outer([-0.002, 0.002], shares))
    assert ((near[0] <= found.values[0][1]) & (found.values[0][1] <= near[1])).all()
    assert ((found.values[0][0] <= right) & (right <= found.values[0][2])).all()
    assert len(found.totals) <= (6 if kind in ("outliers", "huge") else 5)
    assert sum(each.size for total in found.totals for each in total.values()) < 1000


@pytest.mark.parametrize("size", [5, 8, 20, 60])
def test_the_bounds_hold_in_small_samples(size):
    for make in (TIED | SMOOTH).values():
        values = make(np.random.default_rng(size), size)
        (low, estimate, high), right = run(values).values[0], np.quantile(values, QUARTILES)
        slack = 1e-14 * np.abs(right)
        assert ((low - slack <= right) & (right <= high + slack)).all()
        assert ((low <= estimate) & (estimate <= high)).all()


def test_too_few_patients_have_no_quantiles():
    assert np.isnan(
        run(np.arange(40.0), patients=np.arange(40, dtype=np.uint64) // 13).values
    ).all()
    assert np.isnan(run(np.zeros(0)).values).all()


def test_one_patients_many_rows_are_never_cut():
    values = np.r_[np.linspace(1, 9, 30), np.linspace(41, 42, 40), np.linspace(200, 900, 30)]
    patients = np.r_[np.arange(30), np.full(40, 30), np.arange(31, 61)].astype(np.uint64)
    assert run(values, [0.5], patients).values[0][[0, 2], 0] == pytest.approx([10, 100])


@pytest.mark.parametrize("kind", ["ages", "sodium", "pH", "normal"])
def test_the_counts_do_not_tell_the_largest_or_the_smallest_value(kind):
    values = np.sort((TIED | SMOOTH)[kind](np.random.default_rng(3), 300))
    other = values.copy()
    other[[0, -1]] = values[[3, -4]]
    assert (other != values).sum() == 2
    for ours, theirs in zip(run(values).totals, run(other).totals, strict=True):
        assert all(np.array_equal(ours[key], theirs[key]) for key in ours if "moments" not in key)
