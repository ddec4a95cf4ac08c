import random
from fractions import Fraction

import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from hypothesis import given
from hypothesis import strategies as st

from sums import KEYS, LOCK, RUN, merged, opened, relayed, sealed, summed, unlocked
from wardfed_common.crypto import bfv, fixed_point, keys, sealed_sum
from wardfed_common.crypto.fixed_point import WIDE_LIMIT, Values, narrow_steps
from wardfed_common.errors import WardfedError
from wardfed_common.study import FINEST_TOLERANCE

RING = bfv.RINGS[0]
CAPACITY = RING.degree - 1
FULL = [CAPACITY, 2 * CAPACITY, sealed_sum.LONG, 14 * (bfv.RINGS[1].degree - 1)]
NOTHING = np.zeros(0)


def exact_sum(vectors):
    return np.array([float(sum(map(Fraction, column))) for column in zip(*vectors, strict=True)])


@given(
    length=st.integers(1, 2000),
    hospitals=st.integers(1, 6),
    power=st.integers(-20, 90),
    seed=st.integers(0, 2**32),
)
def test_wide_values_of_any_length_sign_and_scale_add_up(length, hospitals, power, seed):
    vectors = np.random.default_rng(seed).uniform(-1, 1, (hospitals, length)) * 2.0**power
    total = summed([Values(each) for each in vectors]).wide
    np.testing.assert_allclose(total, exact_sum(vectors), rtol=1e-15, atol=hospitals * 2.0**-80)


@given(
    length=st.integers(1, 3 * CAPACITY),
    hospitals=st.integers(1, 6),
    dtype=st.sampled_from([np.float32, np.float64]),
    seed=st.integers(0, 2**32),
)
def test_narrow_values_add_up_to_within_their_rounding(length, hospitals, dtype, seed):
    vectors = (np.random.default_rng(seed).uniform(-1, 1, (hospitals, length)) / hospitals).astype(
        dtype
    )
    total = summed([Values(np.ones(2), each) for each in vectors])
    step = 1 / narrow_steps(dtype == np.float32)
    assert total.narrow.dtype == dtype
    assert list(total.wide) == [hospitals, hospitals]
    assert np.max(np.abs(total.narrow - vectors.sum(0, np.float64))) <= (hospitals / 2 + 1) * step


@given(st.integers(0, 2**32).map(random.Random), st.integers(2, 9))
def test_every_order_and_tree_gives_the_same_bits(draws, hospitals):
    vectors = np.random.default_rng(hospitals).normal(size=(hospitals, 2, 30)) / 50
    parts = [sealed(Values(*each), f"h{at}") for at, each in enumerate(vectors)]
    flat = opened(unlocked(parts))
    while len(parts) > 1 and draws.random() < 0.8:
        draws.shuffle(parts)
        cut = draws.randint(1, len(parts))
        parts = [relayed(parts[:cut]), *parts[cut:]]
    tree = opened(unlocked(parts))
    assert (tree.wide.tobytes(), tree.narrow.tobytes()) == (
        flat.wide.tobytes(),
        flat.narrow.tobytes(),
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("length", [1, *(n + d for n in FULL for d in (-1, 0, 1))])
@pytest.mark.parametrize("zeros", [False, True])
def test_lengths_around_a_ciphertext_are_exact_and_silent(length, zeros, dtype, capfd):
    steps = narrow_steps(dtype == np.float32)
    whole = np.random.default_rng(length).integers(-1000, 1000, (3, length)) * (not zeros)
    total = summed([Values(NOTHING, (each / steps).astype(dtype)) for each in whole])
    assert np.array_equal(np.rint(total.narrow.astype(float) * steps), whole.sum(0))
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf, 1e12, 1.0001, -1.0001])
def test_a_narrow_value_that_does_not_fit_is_never_sealed(bad):
    with pytest.raises(OverflowError):
        sealed(Values(NOTHING, np.array([0.5, bad])), "a")


@pytest.mark.parametrize("bad", [np.nan, np.inf, WIDE_LIMIT, -WIDE_LIMIT])
def test_a_wide_value_that_does_not_fit_is_never_sealed(bad):
    with pytest.raises(OverflowError):
        sealed(Values(np.array([bad])), "a")


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_fifty_hospitals_of_a_million_rows_at_the_largest_value(dtype):
    largest, share = np.nextafter(WIDE_LIMIT, 0), 10**6 / (50 * 10**6)
    narrow = np.array([share, -share, -share, share, share, -share], dtype)
    total = summed([Values(np.array([10**6, largest, -largest]), narrow)] * 50)
    assert list(total.wide) == [5e7, 50 * largest, -50 * largest]
    np.testing.assert_allclose(total.narrow, [1, -1, -1, 1, 1, -1], atol=26 / narrow_steps(True))


def test_the_hospital_limit_has_noise_and_headroom_to_spare():
    draws = np.random.default_rng(0)
    largest = np.nextafter(WIDE_LIMIT, 0)
    values = Values(np.array([largest, -largest]), draws.uniform(-1, 1, 500) / bfv.HOSPITAL_LIMIT)
    parts = [sealed(values, f"h{at}") for at in range(bfv.HOSPITAL_LIMIT)]
    total = unlocked(parts)
    assert list(opened(total).wide) == [4096 * largest, -4096 * largest]
    # SEAL's budget is floor-ish log2(ceiling / largest noise). The analytic deviation is 210, so
    # the largest of 4,096 coefficients lies between 512 and 1,100, against a ceiling of 2,047.
    assert 500 < 3.5 * (bfv.HOSPITAL_LIMIT * bfv.NOISE_VARIANCE) ** 0.5 < bfv.NOISE_CEILING / 2
    assert KEYS.bfv[RING]._decryptor.invariant_noise_budget(RING.load(total[1][0])) in (0, 1)
    assert KEYS.bfv[RING]._decryptor.invariant_noise_budget(RING.load(parts[0][1][0])) in (6, 7)
    with pytest.raises(WardfedError, match="at most 4096 hospitals"):
        unlocked([*parts, parts[0]])


@pytest.fixture(scope="module")
def parts():
    vectors = np.random.default_rng(1).normal(size=(4, CAPACITY + 100)) / 30
    return [sealed(Values(np.ones(1), each), f"h{at}") for at, each in enumerate(vectors)]


def test_no_bit_flip_gives_a_wrong_total(parts):
    described, chunks = unlocked(parts)
    right, draws, caught = opened((described, chunks)), random.Random(0), 0
    for _ in range(400):
        damaged = [bytearray(each) for each in chunks]
        draws.choice(damaged)[draws.randrange(RING.full_size)] ^= 1 << draws.randrange(8)
        try:
            total = opened((described, list(map(bytes, damaged))))
        except ValueError:
            caught += 1
        else:  # the flip fell in the noise, which decryption removes
            assert total.narrow.tobytes() == right.narrow.tobytes()
    assert caught > 300


def test_a_missing_doubled_or_relabelled_contribution_is_caught(parts):
    described, chunks = unlocked(parts)
    stale = merged(parts)
    stale.contributions[0].round += 1
    other_total = merged(parts)
    other_total.contributions[0].basis += 1
    for wrong in [
        (described, unlocked(parts[:3])[1]),
        (described, unlocked([*parts, parts[0]])[1]),
        unlocked([*parts, parts[0]]),
        (stale, chunks),
        (other_total, chunks),
        (described, chunks[::-1]),
        (described, chunks[:1]),
    ]:
        with pytest.raises(ValueError, match=r"checksum|twice|shorter"):
            opened(wrong)
    with pytest.raises(ValueError, match="checksum"):
        sealed_sum.open_total(described, chunks, KEYS, b"another study")


def test_a_wrong_key_or_lock_is_caught(parts):
    stranger = keys.hospital_keys(keys.new_shared_key(), LOCK.public_key().public_bytes_raw())
    with pytest.raises(ValueError, match="checksum"):
        opened(unlocked(parts), stranger)
    total = merged(parts)
    chunks = sealed_sum.unlock([c for _, c in parts], total, X25519PrivateKey.generate())
    with pytest.raises(ValueError, match="checksum"):
        sealed_sum.open_total(total, chunks, KEYS, RUN)


@given(st.integers(0, 2**32), st.sampled_from(["random", "largest", "smallest"]))
def test_the_checksum_equals_its_definition(seed, kind):
    draws, size = np.random.default_rng(seed), max(bfv.DEGREES)
    values = draws.integers(-(2**47), 2**47, size)
    values = {"random": values, "largest": abs(values), "smallest": -abs(values)}[kind]
    weights = draws.integers(1, sealed_sum.PRIME, size)
    expected = (sum(map(int.__mul__, values.tolist(), weights.tolist())) + 5) % sealed_sum.PRIME
    assert sealed_sum._checksum(values, weights, 5) == expected


def test_a_sum_that_wraps_is_caught():
    with pytest.raises(ValueError, match="checksum"):
        summed([Values(NOTHING, np.array([0.9]))] * 2)


def test_masks_and_ciphertexts_are_new_every_time():
    first, second = (sealed(Values(np.ones(3)), "a") for _ in range(2))
    plain = [KEYS.bfv[RING].decrypt(RING.load(chunks[0])) for _, chunks in (first, second)]
    assert not np.any(plain[0] == plain[1])


@pytest.mark.parametrize(
    "junk", [b"", b"\xff" * RING.full_size, bytes(RING.full_size), b"\x00" * 99]
)
def test_a_part_that_is_no_ciphertext_is_named(parts, junk):
    with pytest.raises(sealed_sum.BadPart) as error:
        list(sealed_sum.add([parts[0][1], [junk, junk], parts[1][1]], parts[0][0].layout))
    assert error.value.index == 1


@pytest.mark.parametrize("ring", bfv.RINGS, ids=lambda ring: ring.degree)
def test_seal_contract(ring):
    """What bfv.py assumes of SEAL and its bindings, against SEAL's own text form of a plaintext."""
    coefficients = np.zeros(ring.degree, np.uint64)
    coefficients[[0, 2]] = 3, bfv.PLAIN_MODULUS - 1
    assert ring._plaintext(coefficients).to_string() == "FFFFFFFFFFFF" + "x^2 + 3"
    seeded = KEYS.bfv[ring].encrypt(coefficients)
    full = bytes(ring.dump(ring.load(seeded)))
    assert (len(seeded), len(full)) == (8 * ring.degree + 64, 16 * ring.degree)
    assert np.array_equal(KEYS.bfv[ring].decrypt(ring.load(full)), coefficients)
    assert KEYS.bfv[ring]._decryptor.invariant_noise_budget(ring.load(full)) in (6, 7)
    qualifiers = ring._context.first_context_data().qualifiers()
    assert qualifiers.parameters_set()
    assert qualifiers.sec_level == bfv.seal.SEC_LEVEL_TYPE.TC128


def test_the_finest_tolerance_can_be_told_from_zero():
    squared = fixed_point.wide_values(fixed_point.wide_integers(np.array([FINEST_TOLERANCE**2])))
    assert squared[0] == pytest.approx(FINEST_TOLERANCE**2, rel=0.01)
