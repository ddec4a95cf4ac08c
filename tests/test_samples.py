"""What earlier versions stored still opens."""

import json
import shutil
from functools import partial

import nibabel
import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from polars.testing import assert_frame_equal

import wardfed
from harness import FLAT, ROOT
from standing import Standing
from wardfed_client.prediction.predict import predict
from wardfed_client.privacy import spending
from wardfed_client.privacy.differences.lattice import PATIENT
from wardfed_client.privacy.differences.released import Released
from wardfed_client.runtime.hospital import Hospital, site_of
from wardfed_common.crypto.kit import read_kit
from wardfed_common.errors import WardfedError
from wardfed_common.payload import Payload
from wardfed_common.storage import store
from wardfed_common.storage.owner import check_owner
from wardfed_common.wire_pb2 import FINISH, ServerState
from wardfed_deploy.kits.provision import renew
from wardfed_deploy.operations.audit import audit
from wardfed_deploy.simulation.run import simulate
from wardfed_server.schedule import Schedule


@pytest.fixture(
    params=sorted((ROOT / "tests/samples").glob("format-?")), ids=lambda path: path.name
)
def sample(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "sample")


@pytest.mark.parametrize("study", ["regression", "network"])
def test_models_predict_as_they_did(sample, study):
    now = predict(sample / "out/a" / study / "model", sample / "data/a.csv")
    then = pl.read_csv(sample / f"{study}-predictions.csv")
    np.testing.assert_allclose(now["probability"], then["probability"], atol=1e-6)


@pytest.mark.parametrize("kind", ["pictures", "signals", "findings", "volumes"])
def test_each_kind_of_network_predicts_as_it_did(kind):
    sample = ROOT / "tests/samples/networks-2" / kind
    now = predict(sample / "model", next(sample.glob("input*")))
    then = pl.read_csv(sample / "predictions.csv", schema=now.schema)
    assert_frame_equal(now, then, abs_tol=1e-5)


def test_a_u_net_draws_the_mask_that_it_did(tmp_path):
    sample = ROOT / "tests/samples/networks-2/masks"
    (file,) = predict(sample / "model", sample / "input", out=tmp_path / "masks")["mask"]
    now, then = (nibabel.load(each).get_fdata() for each in (file, *sample.glob("masks/*")))
    assert {*then.flat} == {0, 1, 2}
    np.testing.assert_array_equal(now, then)


def test_a_plans_results_and_the_record_of_sums(tmp_path):
    sample = shutil.copytree(ROOT / "tests/samples/format-2", tmp_path / "sample")
    model = wardfed.load_results(sample / "out/a/plan").analyses["risk"].model
    then = pl.read_csv(sample / "plan-predictions.csv")["probability"]
    np.testing.assert_allclose(model.predict(sample / "data/a.csv")["probability"], then, atol=1e-6)
    released = Released(
        partial(read_kit(sample / "out/.kits/a").tag, b"released"), sample / "out/a"
    )
    first, *_ = released.before(released.next_number())
    assert first.rows.sets.sum() == len(then) < first.totals[""][0] / PATIENT


def test_the_ledger_the_heads_and_the_summary(sample):
    folder = sample / "out/server/regression"
    found = audit(folder, [sample / "out/b"], read_kit(sample / "out/.kits/c").authority)
    assert (
        found.digests[-1].hex()
        == json.loads((folder / "summary.json").read_text())["ledger"]["head"]
    )
    assert found.witnessed


def test_the_privacy_account_and_a_local_servers_state(sample):
    spent = spending.spent(sample / "out/a")
    assert (spent.epsilon, spent.delta) == (2, 1e-6)
    saved = store.load(sample / "out/north/regression/state/local-server")
    assert ServerState.FromString(saved.body).request.step == FINISH


def test_the_kits_and_state_carry_a_study_on(sample):
    renew(sample / "out/.kits")
    study = sample / "study.toml"
    study.write_text("edition = 2\n" + study.read_text())
    summary = simulate(
        sample / "federation.toml", study, sample / "data", sample / "out", per_process=3
    )
    assert (summary["converged"], summary["rounds"]) == (True, 2)
    rows = pl.read_csv(sample / "data/*.csv")
    x = sm.add_constant(rows["age", "severity"].to_numpy())
    pooled = sm.Logit((rows["outcome"] == "poor").to_numpy(), x).fit(disp=0)
    estimates = pl.read_csv(sample / "out/c/regression/coefficients.csv")["estimate"]
    np.testing.assert_allclose(estimates, pooled.params, atol=1e-8)


def carried_on(tmp_path, study, version=1, policy=""):
    sample = shutil.copytree(ROOT / f"tests/samples/format-{version}", tmp_path / "sample")
    shutil.copytree(ROOT / f"tests/samples/format-{version}-halfway", sample, dirs_exist_ok=True)
    renew(sample / "out/.kits")
    (sample / "out/.kits/b/policy.toml").write_text(policy)
    files = sample / "federation.toml", sample / f"{study}.toml", sample / "data", sample / "out"
    summary, rows = simulate(*files, per_process=3), pl.read_csv(sample / "data/*.csv")
    assert audit(sample / "out/server" / study, [sample / "out/b"], None).witnessed
    key = Schedule.of(store.load(sample / "out/server" / study / "state/server")).state.key
    assert {*key.wraps} == {*"abc"} and not [*sample.glob(f"out/.kits/*/shared-keys/{key.id}*")]
    assert not [*sample.glob("out/*/*/state/held"), *sample.glob(f"out/*/{study}/state/.keys")]
    x = sm.add_constant(rows["age", "severity"].to_numpy())
    pooled = sm.Logit((rows["outcome"] == "poor").to_numpy(), x).fit(disp=0)
    rows.write_csv(sample / "all.csv")
    risks = predict(sample / "out/c" / study / "model", sample / "all.csv")["probability"]
    return summary, np.abs(risks.to_numpy() - pooled.predict(x)).mean(), sample


@pytest.mark.parametrize("version", [1, 3])
def test_a_half_finished_regression_carries_on(tmp_path, version):
    policy = "colluding = 2" * (version == 1)  # it was once about noise
    summary, apart, _ = carried_on(tmp_path, "newton", version, policy)
    assert summary["converged"] and apart < 1e-9


def test_a_half_finished_network_carries_on(tmp_path):
    summary, apart, _ = carried_on(tmp_path, "mlp")
    assert summary["rounds"] == 12 and apart < 0.08


def test_a_half_finished_private_study_carries_on_and_is_not_charged_again(tmp_path):
    summary, apart, sample = carried_on(tmp_path, "noisy")
    assert summary["rounds"] == 30 and apart < 0.05
    assert spending.spent(sample / "out/b").epsilon == 2 + 50


def test_a_regression_that_ended_under_the_first_release_says_why_it_has_no_late_result(tmp_path):
    sample = ROOT / "tests/samples/format-1"
    kit = read_kit(shutil.copytree(sample / "out/.kits/c", tmp_path / "kit"))
    site = site_of(kit, sample / "study.toml", sample / "data/c.csv", None)
    last = Schedule.of(store.load(sample / "out/server/regression/state/server"))
    hospital = Hospital(kit, site, tmp_path / "state")
    with pytest.raises(WardfedError, match="copy the result from a hospital, or run"):
        hospital.answer(Payload(last.request.SerializeToString(), last.sent))
    assert not hospital.journal.finished


def test_a_standing_federation_keeps_its_proposals_and_decisions(tmp_path, federation):
    sample = shutil.copytree(ROOT / "tests/samples/standing-1", tmp_path / "net0")
    renew(sample / "kits")
    net = federation(FLAT, Standing).stand()
    assert net.studies("c").splitlines() == [
        "finished  from b  finished",
        "declined  from b  declined: no ethics vote",
        "open      from b  waiting for approval",
    ]
    net.approve("open", "c")
    assert net.closes("open") == {"finished"}
    then, now = (wardfed.load_results(sample / "c" / study) for study in ("finished", "open"))
    np.testing.assert_allclose(now.coefficients["estimate"], then.coefficients["estimate"])


def test_a_state_folder_knows_its_owner(tmp_path):
    state, kits = tmp_path / "state", ROOT / "tests/samples/kits-2"
    (shutil.copytree(ROOT / "tests/samples/owner-2", state) / "_released").mkdir()
    assert check_owner(state, read_kit(kits / "a"))
    with pytest.raises(WardfedError, match="is the state folder of a, not of server"):
        check_owner(state, read_kit(kits / "server"))


def test_a_newer_kit_is_refused(sample):
    file = sample / "out/.kits/a/kit.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format": 99}))
    with pytest.raises(WardfedError, match="needs a newer wardfed"):
        read_kit(file.parent)
