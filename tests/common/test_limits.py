"""The limits in docs/reference.md that no other test tries."""

import logging
import socket

import numpy as np
import pytest
from PIL import Image

from harness import FLAT, quadratic, wardfed, write_federation, write_study
from rogue_child import Rogue
from table_studies import cohort_of, patient_study, patients, study_of, write_tables
from wardfed_client.contract import Site
from wardfed_client.data.examples import pictures, reading
from wardfed_client.models.kinds import read_cohort
from wardfed_client.models.regression import analysis
from wardfed_client.settings.study import read_study
from wardfed_common.errors import WardfedError
from wardfed_common.link import listener
from wardfed_common.wire_pb2 import Frame, Hello
from wardfed_deploy.kits.federation import read_federation
from wardfed_deploy.operations.audit import audit


def test_local_servers_nest_32_deep(tmp_path):
    def chain(depth):
        places = ["/".join(f"l{n}" for n in range(last + 1)) for last in range(depth)]
        clusters = {place: [] for place in places} | {places[-1]: ["a"]}
        return read_federation(write_federation(tmp_path / "f.toml", clusters))

    assert len(chain(32).nodes()[-1].route) == 32
    with pytest.raises(WardfedError, match="at most 32 deep"):
        chain(33)


@pytest.mark.parametrize(
    ("study", "named"), [({"name": "x" * 64}, "up to 63"), ({"rounds": 10**6 + 1}, "1000000")]
)
def test_names_and_rounds(tmp_path, study, named):
    with pytest.raises(WardfedError, match=named):
        read_study(write_study(tmp_path / "s.toml", **study))


@pytest.mark.parametrize(
    ("text", "named"),
    [("#" * (2**20 + 1), "1 MiB"), ("a = " + "[" * 9999, "not valid TOML")],
    ids=["size", "depth"],
)
def test_a_settings_file(tmp_path, text, named):
    (tmp_path / "s.toml").write_text(text)
    with pytest.raises(WardfedError, match=named):
        read_study(tmp_path / "s.toml")


def test_a_custom_objectives_rows_and_float32_tolerance(federation):
    net = federation(FLAT, tolerance=1e-7)
    site = Site("a", read_study(net.study), net.study, net.data / "a.json")
    net.give({"a": quadratic("a", rows=10**8 + 1)})
    with pytest.raises(WardfedError, match="100,000,000"):
        read_cohort(site)
    net.give({"a": {"A": [1], "b": [1], "repeats": 801, "rows": 1}})
    code = (net.folder / "quadratic.py").read_text()
    (net.folder / "quadratic.py").write_text(code.replace("self.b)), float)", "self.b)), 'f4')"))
    with pytest.raises(WardfedError, match="float32 sums resolve no finer"):
        read_cohort(site)


def test_a_hello_and_a_reason(federation):
    net = federation(FLAT)
    net.start("server").says("listening")
    long_hello = [Frame(hello=Hello(protocol=1, session="x" * 2**16))]
    assert "hello" in Rogue(net, "a").refusal(lambda: long_hello, hello=False)
    wardfed("leave", "--kit", net.kits / "a", "--study", net.study, "--reason", "x" * 900)
    assert len(net["server"].says("left the study: (x+)")[1]) == 500


def test_connections_and_knocks(monkeypatch, caplog):
    monkeypatch.setattr(listener, "MOST_CONNECTIONS", 1)
    monkeypatch.setattr(listener, "HANDSHAKE_SECONDS", 0.2)
    caplog.set_level(logging.WARNING, "wardfed")
    with listener.Listener("127.0.0.1:0", "nowhere") as listening:
        with socket.create_connection(listening.server_address, 30) as silent:
            assert silent.recv(1) == b""  # it is shown out, and makes room
        for _ in range(40):
            listening.hear(listener.knock_line("a", "expired"), "here")
        assert listening.room.acquire(timeout=30)
        with socket.create_connection(listening.server_address, 30) as one_too_many:
            assert one_too_many.recv(1) == b""
        listening.shutdown()
    assert caplog.text.count("refused a") == 30


def test_a_ledger_line(tmp_path):
    (tmp_path / "ledger.jsonl").write_bytes(b'{"number":1,"' + b"x" * (17 << 20) + b'":1}\n')
    with pytest.raises(WardfedError, match=r"entry 1 .*unreadable"):
        audit(tmp_path, [], None)


def test_a_table(tmp_path, monkeypatch):
    study = patient_study()
    with (tmp_path / "huge.csv").open("wb") as sparse:
        sparse.truncate((4 << 30) + 1)
    with pytest.raises(WardfedError, match="4 GiB"):
        cohort_of(study, tmp_path / "huge.csv")
    monkeypatch.setattr(analysis, "MOST_CELLS", 100)
    with pytest.raises(WardfedError, match="rows times terms"):
        cohort_of(study, write_tables(tmp_path, patients())["h00"]).statistics()


def test_a_networks_classes_examples_and_pictures(tmp_path, monkeypatch):
    with pytest.raises(WardfedError, match="at most 200"):
        study_of({"classes": list(range(201))}, {"kind": "cnn"})
    Image.new("1", (9000, 9000)).save(tmp_path / "large.png")
    with pytest.raises(WardfedError, match="80,000,000 pixels"):
        pictures.read_picture(tmp_path / "large.png")
    monkeypatch.setattr(reading, "MOST_EXAMPLES", 3)
    np.savez(tmp_path / "a.npz", images=np.zeros((4, 8, 8), "u1"), labels=[0, 1, 0, 1])
    with pytest.raises(WardfedError, match="4 examples, not 1 to 3"):
        cohort_of(study_of({"classes": [0, 1]}, {"kind": "cnn"}), tmp_path / "a.npz")
