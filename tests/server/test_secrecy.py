"""Who can read what. Each test is a row of the table in SECURITY.md."""

import numpy as np
import pytest
from google.protobuf.message import DecodeError

from harness import Net
from wardfed_common.crypto import bfv, sealed_sum
from wardfed_common.crypto.keys import hospital_keys
from wardfed_common.crypto.kit import read_kit
from wardfed_common.storage import store
from wardfed_common.wire_pb2 import Answer, ServerState

RING = bfv.RINGS[0]
SERVERS = ["server", "north", "east"]


@pytest.fixture(scope="module")
def net(tmp_path_factory):
    """A finished study on three levels, with all that its servers have saved."""
    clusters = {"server": ["a"], "north": ["b"], "north/east": ["c", "d"]}
    net = Net(tmp_path_factory.mktemp("secrecy"), clusters, rounds=3)
    try:
        net.start_all()
        net.finish()
    finally:
        net.close()
    net.saved = store.load(net.folder / "server/study/state/server")
    net.request = ServerState.FromString(net.saved.body).request
    net.keys = read_kit(net.kits / "b").hospital_keys(net.request.key_id)
    return net


def held_by(net, server):
    for path in sorted((net.folder / server / "study/state/held").iterdir()):
        saved = store.load(path)
        described = Answer.FromString(saved.body).sum
        yield described, list(saved.blobs[0].pieces(sealed_sum.chunk_size(described)))


def test_no_servers_kit_state_or_log_holds_a_hospitals_key_or_the_model(net):
    (key,) = (net.kits / "a/shared-keys").iterdir()
    secrets = [net.keys.secret, key.read_bytes()[-64:-32], (net.kits / "a/own.key").read_bytes()]
    secrets += [value.tobytes() for value in net.model("a")]
    for server in SERVERS:
        files = [
            p for root in (net.kits, net.folder) for p in (root / server).rglob("*") if p.is_file()
        ]
        everything = b"".join(path.read_bytes() for path in files)
        assert len(everything) > 100_000
        assert not any(secret in everything for secret in secrets)
        assert not any(f"{abs(value):.4f}" in net[server].log for value in net.model("a"))


def test_nothing_in_a_servers_kit_is_a_decryption_key(net):
    for path in (p for server in SERVERS for p in (net.kits / server).rglob("*") if p.is_file()):
        assert path.stat().st_size < 8000  # SEAL's smallest key has 4,096 coefficients
        with pytest.raises((RuntimeError, ValueError, DecodeError)):
            hospital_keys(path.read_bytes(), bytes(32))
    assert [server for server in SERVERS if (net.kits / server / "lock.key").exists()] == ["server"]


def test_a_hospitals_key_opens_the_total(net):
    total = net.request.totals[0]
    chunks = net.saved.blobs[0].pieces(RING.full_size)
    opened = sealed_sum.open_total(total, chunks, net.keys, net.request.run)
    np.testing.assert_allclose(opened.wide[-3:], net.model("a"))


@pytest.mark.parametrize("server", ["north", "east"])
def test_a_local_server_with_a_hospitals_key_reads_no_candidate_and_no_clusters_sum(net, server):
    parts = list(held_by(net, server))
    assert len(parts) == 2
    own_sum = next(sealed_sum.add([chunks for _, chunks in parts], parts[0][0].layout))
    for chunk in (*(chunks[0] for _, chunks in parts), own_sum):
        # A candidate is nearly all zeros. Under the mask, every bit is a coin toss.
        plain = net.keys.bfv[RING].decrypt(RING.load(chunk))
        ones = [np.mean((plain >> np.uint64(bit)) & np.uint64(1)) for bit in range(48)]
        assert 0.45 < min(ones) < max(ones) < 0.55
    for described, chunks in parts:
        with pytest.raises(ValueError, match="checksum"):
            sealed_sum.open_total(described, chunks, net.keys, net.request.run)


def test_the_central_server_with_a_hospitals_key_does_read_its_childrens_sums(net):
    """This is why no hospital may run the central server."""
    lock = read_kit(net.kits / "server").lock_key()
    shares = []
    for described, chunks in held_by(net, "server"):
        unlocked = sealed_sum.unlock([chunks], described, lock)
        shares.append(sealed_sum.open_total(described, unlocked, net.keys, net.request.run).wide[1])
    rows = [problem["rows"] for problem in net.problems.values()]
    assert shares[0] == pytest.approx(net.problems["a"]["rows"] / sum(rows))
