"""Real processes behind links that are slow, dead, doubled or unusual."""

import base64
import shutil
import signal
import socket

import pytest

from harness import FLAT, quadratic, wardfed
from wardfed_common.addresses import split_address
from wardfed_common.crypto.kit import read_kit
from wardfed_common.errors import WardfedError
from wardfed_common.link.dial import parse_proxy, route_up
from wires import Wire

OFTEN = {"WARDFED_KEEPALIVE": "1"}
SHORT = {"deadline": 2.0, "drop_after": 3.0}


def large(net, parameters):
    net.give(
        {
            name: {"A": [1, 2], "b": [at, 1], "rows": 20, "repeats": parameters // 2}
            for at, name in enumerate(net.hospitals)
        }
    )


@pytest.mark.parametrize(
    ("parameters", "rate", "env", "waiting"),
    [
        (60_000, 125_000, OFTEN, SHORT),
        pytest.param(1_000_000, 125_000, {}, {}, marks=pytest.mark.long),
    ],
)
def test_a_link_that_moves_data_is_alive(federation, parameters, rate, env, waiting):
    """Each way takes longer than it takes to find a dead link."""
    net = federation(FLAT, rounds=1, local_steps=1, waiting=waiting)
    large(net, parameters)
    with Wire(net.addresses["server"], rate=rate) as wire:
        net.start("a", env, connect=wire.address)
        net.start_all(env=env)
        assert net.finish(patience=800)["hospitals"] == list("abc")
    assert len(wire.up) > rate * 2 * float(env.get("WARDFED_KEEPALIVE", 20))
    assert net["a"].log.count("connected to") == 1
    assert net.model("a").tobytes() == net.model("b").tobytes()


def test_both_ends_find_a_dead_link_and_leave_long_training_alone(federation):
    """Only the server and b want beats often."""
    net = federation(FLAT)
    gate = net.gate("a", 3)
    with Wire(net.addresses["server"]) as near, Wire(net.addresses["server"]) as far:
        net.start("b", {"WARDFED_KEEPALIVE": "2"}, connect=near.address)
        net.start("c", connect=far.address)
        net.start("server", {"WARDFED_KEEPALIVE": "2"})
        net.start("a").says("at the gate")
        near.silence()
        far.silence()
        net["b"].says("lost the link")
        net["server"].says("c left: its link closed")
        far.cut()
        gate.open()
        assert net.finish()["converged"]
    assert "lost the link" not in net["a"].log
    assert "missed" not in net["server"].log


def test_a_central_server_that_is_cut_off_or_frozen_pauses(federation):
    """north is beside the central server, on its side of the fault."""
    clusters = {"north": ["a", "b"], "server": ["c", "d"]}
    net = federation(clusters, waiting={"deadline": 2.5, "drop_after": 3.0}, rounds=12)
    first, second = net.gate("a", 3), net.gate("c", 6)
    slow_to_notice = {"WARDFED_KEEPALIVE": "2"}  # later than a silent hospital is dropped
    with Wire(net.addresses["north"]) as north, Wire(net.addresses["server"]) as server:
        for name, wire in zip("abcd", (north, north, server, server), strict=True):
            net.start(name, slow_to_notice, connect=wire.address)
        for name in "abcd":
            net[name].says("trying again")
        net.start_all(env=slow_to_notice)
        net["a"].says("at the gate")
        north.go_down()
        server.go_down()
        first.open()
        net["server"].says("round 3 is paused.* this server's own link, so nobody is dropped")
        north.come_back()
        server.come_back()

        net["c"].says("at the gate")
        net["server"].signal(signal.SIGSTOP)
        second.open()
        for name in "cd":
            net[name].says("lost the link", 2)
        net["server"].signal(signal.SIGCONT)
        summary = net.finish()
    assert (summary["failed"], summary["rounds"], summary["hospitals"]) == (False, 12, [*"abcd"])
    assert "missed" not in net["server"].log


def test_a_cluster_that_is_gone_for_good_is_dropped_in_its_servers_name(federation):
    net = federation({"north": ["d"], "server": list("abc")}, waiting=SHORT, rounds=8)
    gate = net.gate("d", 3)
    net.start_all()
    net["d"].says("at the gate")
    net["north"].kill()
    gate.open()
    assert net.finish(but=["north", "d"])["rounds"] == 8
    assert "dropped d: a local server above it has been away for 3 s" in net["server"].log


def test_a_second_copy_of_a_kit_is_refused_and_a_restart_is_not(federation, tmp_path):
    net = federation(FLAT)
    gate = net.gate("a", 3)
    with Wire(net.addresses["server"]) as wire:
        net.start("b", connect=wire.address)
        net.start("server", {"WARDFED_KEEPALIVE": "3"})
        net.start_all()
        net["a"].says("at the gate")
        net["b"].says("round 3: sealed")
        counted, state = net.problems["b"], shutil.copytree(net.folder / "b", tmp_path / "copy")
        net.give({"b": quadratic("other", rows=counted["rows"] + 40)})
        copy = net.spawn(net.command("b", state=state))
        assert copy.ends() == 1
        assert "another process is connected with its kit" in copy.log
        net["server"].says("warning: refused a second b")

        net.give({"b": counted})
        wire.silence()  # as when its machine loses power
        net.restart("b")
        gate.open()
        assert net.finish()["converged"]
    assert "new rows" not in net["server"].log
    assert net.error() < 1e-5


@pytest.mark.parametrize(
    ("written", "meant"), [("p#ss", "p#ss"), ("a/b?c@d:[e", "a/b?c@d:[e"), ("s%40f%C3%A9", "s@fé")]
)
def test_a_proxys_password_may_hold_anything(written, meant):
    proxy = parse_proxy(f"http://ward:{written}@[::1]:3128/")
    assert (proxy.host, proxy.port) == ("::1", 3128)
    assert base64.b64decode(proxy.login).decode() == f"ward:{meant}"


@pytest.mark.parametrize("url", ["http://ward:secret", "ward:secret@host:1", "http://secret@[:1"])
def test_a_mistake_in_a_proxy_is_not_quoted(url):
    with pytest.raises(WardfedError, match="must look like") as error:
        parse_proxy(url)
    assert "secret" not in str(error.value)


def test_a_proxy_is_asked_for_an_ipv6_address_in_brackets(federation, monkeypatch):
    net = federation(FLAT)
    with Wire(net.addresses["server"], connect=True) as proxy:
        monkeypatch.setenv("https_proxy", f"http://ward:p#ss@{proxy.address}")
        monkeypatch.setenv("no_proxy", "other.test")
        route_up(read_kit(net.kits / "a"), "[::1]:9400").diagnose()
    assert proxy.requests[0].startswith("CONNECT [::1]:9400 ")


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="needs IPv6")
def test_a_server_listens_on_ipv6_and_ipv4_alike(federation):
    net = federation(FLAT)
    port = split_address(net.addresses["server"])[1]
    net.addresses["server"] = f"[::1]:{port}"
    net.provision(FLAT)
    net.spawn(net.command("server")[:-2]).says(rf"listening on \[::\]:{port}")  # with no --listen
    for connect in ([], ["--connect", f"127.0.0.1:{port}"]):
        assert wardfed("status", "--kit", net.kits / "a", *connect).returncode == 0
