"""Features in combination, through real processes."""

import json

import numpy as np
import polars as pl
import safetensors.numpy

from harness import TWO_CLUSTERS, wardfed
from pooled_fits import gaps, pool
from table_studies import TABLE_STUDY, patients
from wardfed_client.settings.study import read_study
from wardfed_deploy.kits.provision import revoke
from wardfed_deploy.operations.audit import audit


def give_tables(net, frames):
    for name, frame in frames.items():
        (net.data / f"{name}.json").unlink(missing_ok=True)
        frame.write_csv(net.data / f"{name}.csv")


def test_a_late_join_under_a_new_local_server_on_the_third_level(federation):
    tree = {"north": ["a"], "north/east": ["b", "c"]}
    net = federation(tree)
    gate = net.gate("b", 4)
    net.start_all()
    net["b"].says("at the gate")
    net.provision(tree | {"north/east/far": ["late"]})
    net.start_all()
    net["server"].says("late becomes a member")
    net.restart("east")
    gate.open()
    summary = net.finish()
    assert (summary["converged"], summary["hospitals"]) == (True, ["a", "b", "c", "late"])
    assert net.error() < 1e-5
    assert audit(net.folder / "server/study", [net.folder / "late"], None).members == {
        *"abc",
        "late",
    }


def test_a_continued_regression_with_a_newcomer_an_analyst_and_one_ledger(federation):
    frames = dict(zip("abcd", patients(sizes=(300, 200, 200, 150)).values(), strict=True))
    analysts = {"north": ["office"]}
    net = federation({"north": ["a", "b"], "server": ["c"]}, analysts=analysts)
    give_tables(net, {"a": frames["a"][:240], "b": frames["b"], "c": frames["c"]})
    net.study.write_text('analyst = "office"\n' + TABLE_STUDY.format(1))
    net.start_all()
    net.finish()

    net.provision({"north": ["a", "b"], "server": ["c", "d"]}, analysts)
    give_tables(net, frames)
    net.study.write_text('analyst = "office"\n' + TABLE_STUDY.format(2))
    net.running.clear()
    net.start_all(but=["d"])
    net["server"].says("here; waiting for d")
    net.start("d")
    assert net.finish()["hospitals"] == list("abcd")
    table = pl.read_csv(net.folder / "office/study/coefficients.csv")
    assert max(gaps(table, pool(frames), read_study(net.study))) < 1e-6
    found = audit(
        net.folder / "server/study", [net.folder / name for name in ("a", "d", "office")], None
    )
    provenance = json.loads((net.folder / "d/study/model/model.json").read_text())["provenance"]
    assert (provenance["edition"], provenance["ledger"]["head"]) == (2, found.digests[-1].hex())
    assert found.digests[-1].hex() in (net.folder / "office/study/report.html").read_text()


def test_a_network_with_a_revocation_and_a_crash(federation):
    net = federation(TWO_CLUSTERS)
    give_tables(net, dict(zip("abcd", patients(sizes=[400] * 4).values(), strict=True)))
    net.study.write_text(
        TABLE_STUDY.format(1).replace("logistic", "mlp") + "[training]\nrounds = 25\n"
    )
    net.start_all()
    net["a"].says("round 3: sealed", patience=180)
    net["c"].kill()  # the round now waits for c, and so cannot run past the revocation
    revoke(net.kits, "b")
    net["server"].says("dropped b")
    net.start("c")
    summary = net.finish(but=["b"], patience=180)
    assert (summary["rounds"], summary["hospitals"]) == (25, list("abcd"))  # b trained it too
    models = [
        safetensors.numpy.load_file(net.folder / n / "study/model/model.safetensors") for n in "acd"
    ]
    assert all(np.array_equal(models[0][key], other[key]) for other in models for key in other)
    scores = json.loads(
        wardfed("evaluate", net.folder / "a/study/model", net.data / "b.csv").stdout
    )
    assert scores["auc"] > 0.6
