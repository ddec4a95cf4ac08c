"""Input that would cost far more to read than its size, or that no message could hold."""

import os
import re
import threading

import numpy as np
import pytest

from harness import FLAT
from plan_files import plan
from standing import fails
from table_studies import cohort_of, patient_study
from wardfed_client.data.examples import reading
from wardfed_client.settings import study as studies
from wardfed_client.settings.data import Data
from wardfed_client.settings.proposed import files_of
from wardfed_client.settings.study import read_agreement, read_study
from wardfed_common.crypto.kit import read_kit
from wardfed_common.errors import WardfedError
from wardfed_common.link import listener
from wardfed_common.link.dial import route_up

CUSTOM = 'name = "s"\ndataset = "d"\nmodel = { kind = "custom", factory = "f.py:Model" }\n'


def custom(folder, code):
    (folder / "f.py").write_text(code)
    (folder / "s.toml").write_text(CUSTOM)
    return folder / "s.toml"


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("a" + ".a" * 32 + " = 1", "a key of over 32 parts"),
        ("[a" + """ . "b\\"." .'c'""" * 16 + "]", "a key of over 32 parts"),
        ("a" + ".a" * 31 + " = 1", "a: there is no such setting"),
        ("a = " + "9" * 5000, "over 100 digits"),
        ("a = [{ b = 0x" + "f" * 5000 + " }]", "over 100 digits"),
        (f"edition = {2**32}\n{CUSTOM}", "edition: must be less than or equal to 4294967295"),
        (f"{CUSTOM}data.numeric = {[1] * 1000}", r"numeric.19: [^;]*; and 980 more$"),
        (f"{CUSTOM}data.size = [1, 1, 1, 1]", "data.size: it may have at most 3 entries"),
        (f'name = "{"x" * 1000}"', "'x{100}' cannot be a name"),
    ],
    ids=range(9),
)
def test_a_settings_file(tmp_path, text, named):
    (tmp_path / "s.toml").write_text(text)
    with pytest.raises(WardfedError, match=named):
        read_study(tmp_path / "s.toml")


def test_a_settings_file_that_is_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "s.toml")
    threading.Thread(target=pipe.write_bytes, args=[b"#" * (2**20 + 1)], daemon=True).start()
    with pytest.raises(WardfedError, match="1 MiB"):
        read_study(pipe)


def test_a_model_that_no_sum_could_hold(federation):
    net = federation(FLAT)
    code = (net.folder / "quadratic.py").read_text()
    wide = "Quadratic.initial = lambda _: np.broadcast_to(np.float32(0), 1_200_000_001)"
    (net.folder / "quadratic.py").write_text(f"{code}\n{wide}\n")
    site = "--kit", net.kits / "a", "--study", net.study, "--data", net.data / "a.json"
    assert "a sealed sum holds at most 1,200,000,000" in fails("check", *site)


def test_a_server_at_its_limit_of_connections_says_so_once(federation, monkeypatch, caplog):
    monkeypatch.setattr(listener, "MOST_CONNECTIONS", 0)
    net = federation(FLAT)
    route = route_up(read_kit(net.kits / "a"), None)
    with listener.Listener(net.addresses["server"], None) as full:
        troubles = [route.diagnose() for _ in range(2)]
        full.shutdown()
    for each in troubles:  # the system resets it, if it had yet to read what was sent
        assert re.search("too many connections|reset by peer", each.text)
    assert caplog.text.count("at the limit of 0 connections") == 1


def test_analyses_are_counted_before_any_is_filled_in(monkeypatch):
    monkeypatch.setattr(studies, "with_columns", None)
    with pytest.raises(WardfedError, match="201 analyses; the limit is 200"):
        plan(*[{"kind": "describe"}] * 201)


@pytest.mark.parametrize(
    ("analysis", "named"),
    [
        ({"kind": "describe", "columns": ["many"]}, "'many' has 1001 levels"),
        ({"kind": "cox", "formula": "Surv(t, t > 1) ~ u + strata(many)"}, "'many' has 1001 levels"),
        ({"kind": "describe", "columns": ["a"], "by": "b"}, "'a' by 'b' makes 10100 groups"),
        ({"kind": "linear", "formula": "t ~ a", "subgroups": ["b"]}, "makes 10100 groups"),
    ],
)
def test_levels_that_are_no_coefficients(analysis, named):
    levels = {"many": [*range(1001)], "a": [*range(100)], "b": [*range(101)]}
    with pytest.raises(WardfedError, match=named):
        plan(analysis, data={"numeric": ["t", "u"], "categorical": levels})


def test_examples_are_counted_before_their_labels_are_read(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "MOST_EXAMPLES", 3)
    np.savez(tmp_path / "a.npz", images=np.zeros((4, 8, 8), "u1"))
    with pytest.raises(WardfedError, match="4 examples, not 1 to 3"):
        reading.read_examples(tmp_path / "a.npz", Data(classes=[0, 1]), None, "train")


@pytest.mark.parametrize("code", ["1+" * 100_000 + "1", "-" * 100_000 + "1"], ids=["sum", "signs"])
def test_a_factory_that_python_cannot_parse(tmp_path, code):
    with pytest.raises(WardfedError, match=r"f\.py is (nested too deeply|not valid Python)"):
        read_agreement(custom(tmp_path, code))


def test_proposed_code_is_measured_before_it_is_parsed(tmp_path):
    with pytest.raises(WardfedError, match="over the limit of 1 MiB"):
        files_of(custom(tmp_path, ")" * (2**20 + 1)), [])


def test_a_tables_first_line(tmp_path):
    (tmp_path / "a.csv").write_text(",".join(f"gene{n}" for n in range(20_000)))
    with pytest.raises(WardfedError, match=r"first line .* 131,072 characters"):
        cohort_of(patient_study(), tmp_path / "a.csv")
