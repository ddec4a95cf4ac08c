"""Partitions, loss and delay between two network namespaces of the test's own."""

import os
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

pytestmark = pytest.mark.network

CLUSTERS = {"north": ["a", "b"], "server": ["c"]}
STUDY = {"rounds": 12, "batch_size": 4}
HOSTS = {"core": "10.77.0.1", "ward": "10.77.0.2"}


class Link:
    """The central server is in `core`. Everyone else is in `ward`, across a wire."""

    def __init__(self, net, stack, delay):
        self.net, self.names = net, {side: f"wardfed-{os.getpid()}-{side}" for side in HOSTS}
        for side, name in self.names.items():
            subprocess.run(["ip", "netns", "add", name], check=True)
            stack.callback(subprocess.run, ["ip", "netns", "del", name])
            self.run(side, "ip link set lo up")
        if delay:
            self._slow_wire(delay)
        else:
            self.run("core", "ip link add core type veth peer name ward")
        self.run("core", f"ip link set ward netns {self.names['ward']}")
        for side, host in HOSTS.items():
            self.run(side, f"ip address add {host}/24 dev {side} && ip link set {side} up")

    def _slow_wire(self, delay):
        hub = self.net.folder / "hub"
        self.run("core", "ip tuntap add core mode tap && ip tuntap add ward mode tap")
        keep_open = {"stdin": subprocess.PIPE}  # both stop at the end of their input
        self.net.spawn(
            [*self.inside("core"), "vde_switch", "--hub", "--tap", "core", "--sock", hub],
            **keep_open,
        )
        self.run("core", f"until [ -S {hub}/ctl ]; do :; done")
        self.net.spawn(
            [*self.inside("core"), "wirefilter", "-v", f"{hub}:tap://ward", "-d", delay],
            **keep_open,
        )
        self.run(
            "core", "ip link set ward up; until ip link show ward | grep -q LOWER_UP; do :; done"
        )

    def inside(self, side):
        return ["ip", "netns", "exec", self.names[side]]

    def run(self, side, script):
        command = [*self.inside(side), "sh", "-ec", script]
        return subprocess.run(
            command, check=True, timeout=60, stdout=subprocess.PIPE, text=True
        ).stdout

    def lose(self, percent):
        rule = f"iifname != lo numgen random mod 100 >= {100 - percent} counter drop"
        chain = f"chain in {{ type filter hook input priority 0; {rule}; }}"
        for side in HOSTS:
            self.run(side, f"nft 'table ip loss {{ {chain}; }}'")

    def heal(self):
        for side in HOSTS:
            self.run(side, "nft flush ruleset")

    def start_all(self):
        self.net.start("server", under=self.inside("core"), listen="0.0.0.0:9400")
        for name in ("north", "c"):
            self.net.start(name, under=self.inside("ward"), connect=f"{HOSTS['core']}:9400")
        for name in "ab":
            self.net.start(name, under=self.inside("ward"))


@pytest.fixture
def linked(federation):
    plain = federation(CLUSTERS, **STUDY)
    plain.start_all()
    summary = plain.finish()
    with ExitStack() as stack:
        yield (
            lambda delay=0: Link(federation(CLUSTERS, **STUDY), stack, delay),
            summary,
            plain.model("a"),
        )


def test_a_partition_of_30_seconds(linked):
    make, summary, model = linked
    link = make()
    net, gate = link.net, link.net.gate("a", 5)
    link.start_all()
    net["a"].says("at the gate")
    link.lose(100)
    gate.open()
    net["server"].says("round 5: waiting for a")  # the reminder, which comes after 30 s
    link.heal()
    assert net.finish(patience=180) == summary
    assert net.model("a").tobytes() == model.tobytes()


def test_hospitals_wait_for_a_name_to_resolve_and_any_alias_will_do(linked):
    make, summary, model = linked
    link = make()
    net, hosts = link.net, Path("/etc/netns", link.names["ward"], "hosts")  # `ip netns` mounts it
    hosts.parent.mkdir(parents=True)
    hosts.write_text("127.0.0.1 localhost\n")
    try:
        for name, alias in (("north", "central"), ("c", "central.ward.test")):
            net.start(name, under=link.inside("ward"), connect=f"{alias}:9400").says(
                "does not resolve"
            )
        with hosts.open("a") as file:
            file.write(f"{HOSTS['core']} central central.ward.test\n")
        net.start("server", under=link.inside("core"), listen="0.0.0.0:9400")
        for name in "ab":
            net.start(name, under=link.inside("ward"))
        assert net.finish() == summary
    finally:
        shutil.rmtree(hosts.parent)
    assert net.model("a").tobytes() == model.tobytes()


def test_five_percent_loss_with_100_ms_of_delay(linked):
    make, summary, model = linked
    link = make(delay=100)
    link.lose(5)
    link.start_all()
    assert link.net.finish(patience=600) == summary
    assert link.net.model("a").tobytes() == model.tobytes()
    assert "packets 0 " not in link.run("core", "nft list ruleset")
