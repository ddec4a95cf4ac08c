"""The reported ε against a second accountant, and an attacker who tells neighbours apart."""

import numpy as np
import polars as pl
import pytest
from prv_accountant import GaussianMechanism, PoissonSubsampledGaussianMechanism, PRVAccountant
from scipy import stats

from private_studies import BOUNDS, BUDGET, PRIVATE, SHORT, private_cohort, study_table, written
from table_studies import patients, write_tables
from wardfed_client.contract import Census
from wardfed_client.privacy.budget import Release, schedule_of, statement
from wardfed_client.privacy.checks import far_sums
from wardfed_client.privacy.noise import Noise, gaussian
from wardfed_client.program import Progress, Rounds
from wardfed_client.settings.study import Study
from wardfed_common.config import parse_settings
from wardfed_common.crypto.fixed_point import Values
from wardfed_common.crypto.keys import stream
from wardfed_common.errors import WardfedError

CNN = {"name": "study", "data": {"classes": [0, 1]}, "model": {"kind": "cnn"}}


@pytest.mark.parametrize(
    ("table", "privacy"),
    [
        (study_table(), BUDGET),
        (study_table(training=SHORT), {"epsilon": 0.5, "delta": 1e-6, "bounds": BOUNDS}),
        (CNN, BUDGET),
        (CNN | {"training": {"local_steps": 10}}, BUDGET | {"epsilon": 1, "sampling_rate": 0.02}),
    ],
)
def test_a_second_accountant_agrees(table, privacy):
    """Microsoft's, from the releases as model.json lists them."""
    stated = statement(Study.model_validate(table | {"privacy": privacy}))
    releases, epsilon, delta = stated["releases"].values(), stated["epsilon"], stated["delta"]
    mechanisms = [
        PoissonSubsampledGaussianMechanism(each["rate"], each["multiplier"])
        if each["rate"] < 1
        else GaussianMechanism(each["multiplier"])
        for each in releases
    ]
    times = [each["times"] for each in releases]
    accountant = PRVAccountant(mechanisms, epsilon / 200, delta / 1000, times)
    _, estimate, _ = accountant.compute_epsilon(delta, times)
    print(f"stated {epsilon}, second accountant {estimate:.4f}")
    assert 0.98 * epsilon < estimate < 1.001 * epsilon


def test_the_noise_is_gaussian_and_shares_add_up_to_the_schedule():
    shares = [Noise(bytes([n]) * 32, {"sums": Release(5.0)}, 4) for n in range(4)]
    total = sum(share.added("sums", 0, np.zeros(50_000)) for share in shares)
    assert stats.kstest(total, stats.norm(0, 5).cdf).pvalue > 0.001


def test_the_noise_has_the_tails_that_the_accountant_assumes():
    values = gaussian(stream(bytes(32), b"tails"), 2_000_000)
    for tail in (values[values > 2.7], -values[values < -2.7]):
        assert len(tail) == pytest.approx(len(values) * stats.norm.sf(2.7), rel=0.04)
        assert stats.kstest(tail, stats.truncnorm(2.7, np.inf).cdf).pvalue > 0.001
    # Forty of the lowest words and then a middle one: a chance of 2^-321, or 21 deviations.
    words = iter([0] * 40 + [1 << 63])
    far = gaussian(lambda count: np.array([next(words)], np.uint64), 1)
    assert stats.norm.logcdf(far[0]) == pytest.approx(-321 * np.log(2))


def test_no_noise_covers_two_sums_and_none_is_drawn_beyond_the_schedule():
    noise, clean = Noise(bytes(32), {"sums": Release(1.0, 2)}, 1), np.zeros(2000)
    first = noise.added("sums", 0, clean)
    np.testing.assert_array_equal(noise.added("sums", 0, clean), first)
    for other in (noise.added("sums", 1, clean), noise.added("sums", 0, clean + 1e-3)):
        assert abs(np.corrcoef(first, other)[0, 1]) < 0.1
    with pytest.raises(WardfedError, match="more sums than were paid for"):
        noise.added("sums", 2, clean)


def test_a_batch_takes_each_patient_by_chance_and_one_example_of_each():
    noise, sizes = Noise(bytes(32), {"sums": Release(1.0, 2000, 0.1)}, 1), np.array([1, 3] * 50)
    batches = [noise.batch("sums", number, sizes) for number in range(2000)]
    owner = np.repeat(np.arange(100), sizes)
    assert all(len(set(owner[batch])) == len(batch) for batch in batches)
    assert np.var([len(batch) for batch in batches]) == pytest.approx(100 * 0.1 * 0.9, rel=0.15)
    counts = np.bincount(np.concatenate(batches))
    assert counts[sizes[owner] == 3].mean() == pytest.approx(200 / 3, rel=0.05)


class Recording(Noise):
    """Keeps each clean sum under its release and number."""

    def added(self, release, number, clean):
        self.__dict__.setdefault("clean", {})[release, number] = clean
        return super().added(release, number, clean)


def transcripts(tmp_path, outcome, canary, privacy=BUDGET):
    """The clean sums of a hospital without and with one more patient, given the same totals."""
    model = {"interactions": [["age", "sex"]]}
    table = study_table(outcome, {}, model, privacy=privacy, training=SHORT)
    study, frame = written(tmp_path / "study.toml", table), patients(sizes=(1500,))["h00"]
    extra = frame[:1].with_columns(**{name: pl.lit(value) for name, value in canary.items()})
    frames = {"without": frame, "with": pl.concat([frame, extra], how="vertical_relaxed")}
    cohorts = [
        private_cohort(study, file, tmp_path / name)
        for name, file in write_tables(tmp_path, frames).items()
    ]
    noises = [Recording(bytes(32), schedule_of(cohorts[0].releases.site.study), 2) for _ in cohorts]
    for cohort, noise in zip(cohorts, noises, strict=True):
        object.__setattr__(cohort.releases, "_noise", lambda *_, noise=noise, **__: noise)
    total, _ = (cohort.statistics() for cohort in cohorts)
    census = Census(total, total, 0, ("a",))
    for cohort in cohorts:
        cohort.releases.noise.added("checks", 0, far_sums(cohort.numbers, cohort.usual(census)))
    programs, progress, round_ = [cohort.program(census) for cohort in cohorts], None, 0
    while isinstance((steps := [each.send(progress) for each in programs])[0], Rounds):
        progress = steps[0].method.start(Progress())
        while not progress.is_done:
            round_ += 1
            own, _ = (step.method.step({}, progress.centre, round_) for step in steps)
            progress = steps[0].method.absorb(progress.notes, Values(own["candidate"]), True)
    assert round_ == SHORT["rounds"]
    for step in steps:
        step.make()
    return noises


@pytest.mark.parametrize("outcome", ["linear", "logistic", "multinomial"])
@pytest.mark.parametrize(
    "canary", [{}, {"age": 1e99, "dose": -1e99, "pressure": -1e99}, {"age": 130.0, "dose": 0.0}]
)
def test_every_sum_is_in_the_schedule_and_one_patient_moves_it_by_at_most_one(
    tmp_path, outcome, canary
):
    without, with_ = transcripts(tmp_path, outcome, canary)
    paid = {(name, n) for name, each in without.schedule.items() for n in range(each.times)}
    assert set(with_.clean) == paid
    moves = [np.linalg.norm(with_.clean[key] - without.clean[key]) for key in paid]
    assert 0.2 < min(moves) <= max(moves) <= 1 + 1e-9


def shown_epsilon(without, with_, trials=600):
    """A lower bound on ε, at 99.9% confidence, from the best test between the two transcripts.

    The attacker knows every other record, and all of the noise but that of two honest hospitals.
    """
    keys, schedule = list(without.clean), without.schedule
    moves = {k: (with_.clean[k] - without.clean[k]) / schedule[k[0]].multiplier ** 2 for k in keys}

    def evidence(truth, trial):
        ours, theirs = (Noise(f"{trial} {n}".encode(), schedule, without.honest) for n in "ab")
        return sum(
            moves[k]
            @ (ours.added(*k, truth.clean[k]) + theirs.added(*k, 0 * moves[k]) - without.clean[k])
            for k in keys
        )

    threshold = sum(moves[k] @ (with_.clean[k] - without.clean[k]) for k in keys) * 0.99
    hits = sum(evidence(with_, f"with {n}") > threshold for n in range(trials))
    false = sum(evidence(without, f"without {n}") > threshold for n in range(trials))
    least_hits = stats.beta.ppf(0.0005, hits, trials - hits + 1)
    most_false = stats.beta.ppf(0.9995, false + 1, trials - false)
    return np.log((least_hits - 1e-5) / most_false)


@pytest.mark.parametrize("has_noise", [True, False])
def test_neighbouring_data_sets_cannot_be_told_apart_beyond_epsilon(
    tmp_path, monkeypatch, has_noise
):
    canary = {"age": 400.0, "dose": -50.0, "ill": "no"}
    without, with_ = transcripts(tmp_path, "logistic", canary, PRIVATE)
    if not has_noise:
        monkeypatch.setattr("scipy.special.ndtri_exp", np.zeros_like)
    shown = shown_epsilon(without, with_)
    print(f"the attack shows an ε of at least {shown:.2f}")
    assert (shown <= BUDGET["epsilon"]) == has_noise


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (study_table("poisson"), "a poisson model has no sound mechanism"),
        (study_table("cox"), "a cox model has no sound mechanism"),
        ({"name": "a", "model": {"kind": "custom", "factory": "a.py:b"}}, "a custom model has no"),
        (study_table(model={"hospital_intercepts": True}), "model.hospital_intercepts does not"),
        (study_table(model={"standard_errors": "clustered"}), "model.standard_errors does not"),
        (study_table(training={"local_steps": 5}), "training.local_steps does not go"),
        (study_table(training={"rounds": 3}), "needs 10 or more"),
        (CNN | {"training": {"batch_size": 8}}, "training.batch_size does not go"),
        (study_table(model={"kind": "mlp"}), "needs privacy.bounds for 'age'"),
        (study_table(privacy=BUDGET | {"colluding": 3}), "must be below waiting.quorum"),
        (study_table(privacy=BUDGET | {"bounds": {"sex": [0, 1]}}), "names 'sex'"),
        (study_table(privacy=BUDGET | {"bounds": {"age": [9, 1]}}), "lowest value and then"),
        (study_table(privacy={"epsilon": 3}), "privacy.delta: it is required"),
        (study_table(privacy={}), "privacy.epsilon: it is required"),
        (study_table(privacy={"epsilon": 0, "delta": 1e-5}), "privacy.epsilon: must be greater"),
    ],
)
def test_what_has_no_sound_mechanism_is_refused_by_name(table, message):
    with pytest.raises(WardfedError, match=message):
        parse_settings({"privacy": BUDGET} | table, Study, "study.toml")
