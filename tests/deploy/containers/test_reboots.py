"""Which containers come back with the engine."""

import os
import subprocess

import pytest

from engines import BESIDE_THE_ENGINE, launch, settles, status
from harness import quadratic

pytestmark = pytest.mark.docker


@pytest.mark.skipif("ENGINE_RESTART" not in os.environ, reason="needs ENGINE_RESTART")
def test_a_reboot_changes_no_model_and_wakes_no_node_that_had_stopped(engine, clone, federation):
    clusters = {"north": ["a", "b"], "server": ["c"]}
    calm, net, slipped = (
        federation(clusters),
        federation(clusters),
        federation({"server": [*"def"]}),
    )
    calm.start_all()
    calm.finish()
    slipped.give({"d": quadratic("d", rows=0)})
    names, gate = ("server", "north", "a", "b"), net.gate("c", 4)
    launched = [launch(net, name) for name in names]
    assert launch(slipped, "d").ends() == 1
    launch(slipped, "e").says("trying again")
    engine.containers.get("wardfed-test-e").stop()
    stopped = {name: status(engine, name) for name in "de"}
    net.start("c", under=BESIDE_THE_ENGINE).says("at the gate")

    subprocess.run(os.environ["ENGINE_RESTART"], shell=True, check=True)
    assert [each.ends() for each in launched] == [1] * 4
    assert all("the same command" in each.lines[-1] for each in launched)
    assert {status(engine, name)[0] for name in names} == {"running"}
    policies = (engine.api.inspect_container(f"wardfed-test-{name}") for name in names)
    assert {each["HostConfig"]["RestartPolicy"]["Name"] for each in policies} == {"unless-stopped"}
    gate.open()
    for name in names:
        assert settles(engine, f"wardfed-test-{name}") == 0
    assert net.finish() == calm.summary()
    assert {net.model(name).tobytes() for name in "abc"} == {calm.model("a").tobytes()}

    finished = {name: status(engine, name) for name in names} | stopped
    subprocess.run(os.environ["ENGINE_RESTART"], shell=True, check=True)
    assert {name: status(engine, name) for name in finished} == finished
