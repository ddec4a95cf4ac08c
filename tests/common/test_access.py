"""Who gets in: certificates, consent, and kits through their life."""

import base64
import re
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from harness import FLAT, TWO_CLUSTERS, wardfed, write_study
from wardfed_common.addresses import split_address
from wardfed_common.crypto.identity import tls_name
from wardfed_common.crypto.kit import read_kit
from wardfed_common.errors import WardfedError
from wardfed_common.link.dial import Route, route_up
from wardfed_common.storage import store
from wardfed_common.wire_pb2 import (
    Hello,
    Notice,
    ServerState,
)
from wardfed_deploy.kits.provision import renew, revoke
from wires import Wire

ONE_CLUSTER = {"north": ["a", "b", "c"]}


def test_a_kit_of_an_earlier_provisioning_is_refused_by_name_at_both_ends(federation):
    old, net = federation(ONE_CLUSTER), federation(ONE_CLUSTER)
    net.start_all(but=["b"])
    assert net.start("b", kit=old.kits / "b", connect=net.addresses["north"]).ends() == 1
    assert "One is from another provisioning" in net["b"].log
    net["north"].says("refused b .*its kit is from another provisioning")
    net["server"].says("waiting for b")
    net.start("b")
    assert net.finish()["converged"]


def test_another_study_file_is_refused_with_the_hospital_and_the_setting(federation, tmp_path):
    net = federation(ONE_CLUSTER)
    net.start_all(but=["b"])
    other = tmp_path / "other" / "study.toml"
    for changes, named in (
        ({"penalty": 2.0}, "training.penalty"),
        ({"name": "x"}, "name"),
        ({}, "code"),
    ):
        write_study(other, **changes)
        if not changes:
            (other.parent / "quadratic.py").write_text(
                (net.folder / "quadratic.py").read_text() + "x = 1\n"
            )
        assert net.start("b", study=other).ends() == 1
        for name in ("b", "north", "server"):
            net[name].says(f"refused b: its study.* differs .*{named}")
    assert "set-up" not in net["server"].log
    write_study(other).write_text("# our copy\r\n" + net.study.read_text().replace("\n", "\r\n"))
    net.start("b", study=other)
    assert net.finish()["converged"]


def test_the_operator_sees_why_a_hospital_declines(federation):
    net = federation(TWO_CLUSTERS)
    net.start_all(but=["b"])
    reason = "no ethics approval\n2027-01-01 server: forged line"
    declined = wardfed("leave", "--kit", net.kits / "b", "--study", net.study, "--reason", reason)
    assert declined.returncode == 0
    assert net.finish()["hospitals"] == ["a", "c", "d"]
    assert "b declined or left the study: no ethics approval\\n2027" in net["server"].log


def test_hospitals_that_start_first_wait_say_so_and_join(federation):
    net = federation(ONE_CLUSTER)
    for name in "abc":
        net.start(name)
    for name in "abc":
        net[name].says("cannot reach north at .*Connection refused.*trying again")
    net.start("north")
    net["a"].says("waiting: north has not reached the central server yet")
    net.start("server")
    assert net.finish()["converged"]


def expired(net, name):
    """Renewed in the past: it ended half a day ago."""
    renew(net.kits, [name], days=-0.5)


def test_four_ways_not_to_connect_have_four_messages(federation):
    old, net = federation(TWO_CLUSTERS), federation(TWO_CLUSTERS)
    net.start("north").says("listening")

    def route(kit, connect):
        result = wardfed("check", "--kit", kit, "--connect", connect)
        assert result.returncode == 1
        return result.stdout.splitlines()[-1]

    north = net.addresses["north"]
    assert "Connection refused" in route(net.kits / "a", net.free_address())
    assert "different authorities" in route(old.kits / "a", north)
    assert "lacks the name south" in route(net.kits / "c", north)
    expired(net, "b")
    assert "the certificate of b expired on" in route(net.kits / "b", north)
    assert net.start("b").ends() == 1
    net["north"].says("refused b .*its certificate has expired")


def test_a_name_that_does_not_resolve_yet_is_waited_for(federation, monkeypatch):
    def unknown(*_, **__):
        raise socket.gaierror

    route = route_up(read_kit(federation(FLAT).kits / "a"), "central.test:9400")
    monkeypatch.setattr(socket, "getaddrinfo", unknown)
    monkeypatch.setenv("no_proxy", "*")
    trouble = route.diagnose()
    assert "does not resolve" in trouble.text
    assert not trouble.lasting


def test_a_hospital_cannot_join_or_watch_another_cluster(federation):
    net = federation(TWO_CLUSTERS)
    net.start("north").says("listening")
    route = Route(read_kit(net.kits / "c"), "north", net.addresses["north"])
    verdict = Notice.FromString(route.call("Check", Hello(protocol=1).SerializeToString()))
    assert (verdict.kind, verdict.text) == (
        Notice.REFUSE,
        "its kit belongs under south, not under north",
    )
    with pytest.raises(WardfedError, match="may not ask"):
        route.call("Status", b"")


def tls_server(kit):
    """Serves with whatever certificate this kit has."""
    server = grpc.server(ThreadPoolExecutor(1))
    pair = (kit / "node.key").read_bytes(), (kit / "node.crt").read_bytes()
    port = server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([pair]))
    server.start()
    return server, f"127.0.0.1:{port}"


@pytest.mark.parametrize(
    ("poser", "message"), [("b", "is not a server's|lacks the name"), ("north", "has expired")]
)
def test_a_hospitals_certificate_or_an_expired_one_cannot_serve(federation, poser, message):
    net = federation(ONE_CLUSTER)
    expired(net, "north")
    server, address = tls_server(net.kits / poser)
    assert net.start("a", connect=address).ends() == 1
    server.stop(0)
    assert re.search(message, net["a"].log)
    result = wardfed("local-server", "--kit", net.kits / "b", "--state", net.folder / "x")
    assert "is the kit of b, a hospital, not a local server" in result.stderr


def test_a_server_on_every_interface_is_reached_by_any_name(federation):
    net = federation(FLAT)
    port = split_address(net.addresses["server"])[1]
    net.start("server", listen=f"0.0.0.0:{port}")
    for name, host in zip("abc", ["localhost", "127.0.0.1", "127.0.0.2"], strict=True):
        net.start(name, connect=f"{host}:{port}")
    assert net.finish()["converged"]


def test_a_hospital_connects_through_a_proxy_that_sees_only_ciphertext(federation):
    net = federation(FLAT)
    with Wire(net.addresses["server"], connect=True) as proxy:
        environment = {"https_proxy": f"http://ward:s%40fe@{proxy.address}", "no_proxy": ""}
        net.start("a", env=environment, connect="central.test:9400").says(
            r"server at central.test:9400.*[.?] Waiting, and trying again"
        )
        net.start_all()
        assert net.finish()["hospitals"] == list("abc")
    assert all(each.startswith("CONNECT central.test:9400 ") for each in proxy.requests)
    assert all(base64.b64encode(b"ward:s@fe").decode() in each for each in proxy.requests)
    assert b"study" not in proxy.up
    assert "s%40fe" not in net["a"].log


def test_without_a_certificate_nothing_is_served(federation):
    net = federation(FLAT)
    net.start("server").says("listening")
    authority = (net.kits / "a/authority.crt").read_bytes()
    options = [("grpc.ssl_target_name_override", tls_name("server"))]
    for channel in (
        grpc.insecure_channel(net.addresses["server"]),
        grpc.secure_channel(
            net.addresses["server"], grpc.ssl_channel_credentials(authority), options
        ),
    ):
        for method in ("/wardfed.Link/Status", "/grpc.health.v1.Health/Check"):
            with pytest.raises(grpc.RpcError) as error:
                channel.unary_unary(method)(b"", timeout=20)
            assert error.value.code() == grpc.StatusCode.UNAVAILABLE


def key_of(net):
    return ServerState.FromString(store.load(net.folder / "server/study/state/server").body).key


def test_a_revoked_hospital_is_dropped_and_refused_and_the_rest_take_a_new_key(
    federation, tmp_path
):
    net = federation(TWO_CLUSTERS)
    gate = net.gate("a", 4)
    net.start_all()
    net["a"].says("at the gate")
    stale = shutil.copytree(net.kits / "c", tmp_path / "stale")
    before = key_of(net)
    assert before.wraps.keys() == {*"abcd"}
    assert wardfed("revoke", net.kits, "b").returncode == 0
    assert net["b"].ends() == 1
    assert "north refused b: its kit has been revoked" in net["b"].log
    net["server"].says("dropped b: its kit has been revoked")
    assert net.start("b").ends() == 1
    gate.open()
    assert net.finish(but=["b"])["hospitals"] == ["a", "c", "d"]
    assert net.error("acd") < 1e-5
    assert key_of(net).id != before.id and key_of(net).wraps.keys() == {*"acd"}

    write_study(net.study, name="next")
    net.running.clear()
    net.start_all(but=["b", "c"])
    net.start("c", kit=stale)  # nobody needs a new kit for it
    assert net.finish(study="next")["converged"]


def test_a_study_that_has_not_started_gives_a_revoked_hospital_no_key(federation):
    net = federation({"server": list("abcd")})
    net.start("server").says("starting the study")
    revoke(net.kits, "d")
    net.start_all(but=["d"])
    assert net.finish()["hospitals"] == list("abc")
    assert key_of(net).wraps.keys() == {*"abc"}


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_no_node_connects_to_anything_but_its_parent(federation):
    net = federation(ONE_CLUSTER, rounds=2)
    hostile = {"FLWR_TELEMETRY_ENABLED": "1", "FLWR_DISABLE_UPDATE_CHECK": "0"}
    for name in ("server", "north", "a"):
        trace = [
            "strace",
            "-f",
            "--seccomp-bpf",
            "-e",
            "trace=connect,sendto,sendmsg,sendmmsg",
            "-s0",
        ]
        net.start(name, env=hostile, under=[*trace, "-o", net.folder / f"{name}.trace"])
    net.start_all()
    net.finish()
    for name, parent in (("server", None), ("north", "server"), ("a", "north")):
        calls = (net.folder / f"{name}.trace").read_text()
        reached = set(re.findall(r'htons\((\d+)\).*?"(?:::ffff:)?([\d.:a-f]+)"', calls))
        expected = {tuple(net.addresses[parent].split(":")[::-1])} if parent else set()
        assert reached == expected
