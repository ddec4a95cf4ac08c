"""A node does not take up another's state folder, and says when its own has no history."""

import logging
import os

import pytest

from harness import FLAT, write_federation
from wardfed_common.crypto.kit import read_kit
from wardfed_common.errors import WardfedError
from wardfed_common.storage.owner import claim
from wardfed_common.storage.state_folder import OWNER
from wardfed_deploy import cli
from wardfed_deploy.kits.federation import read_federation
from wardfed_deploy.kits.provision import provision
from wardfed_deploy.operations.check import check_site


def kits_in(folder):
    clusters = FLAT | {"north": ["e"]}
    provision(read_federation(write_federation(folder.with_suffix(".toml"), clusters)), folder)
    return lambda name: read_kit(folder / name)


@pytest.fixture
def kit(tmp_path):
    return kits_in(tmp_path / "kits")


@pytest.fixture
def state(tmp_path, kit):
    claim(tmp_path / "state", kit("a"))
    (tmp_path / "state/_released").mkdir()
    return tmp_path / "state"


def checked(kit, state):
    findings = check_site(kit, None, None, None, None, None, state)
    return next((good, text) for good, what, text in findings if what == "state")


@pytest.mark.parametrize(
    ("verb", "name"), [("client", "b"), ("server", "server"), ("local-server", "north")]
)
def test_no_node_starts_in_anothers_folder(kit, state, verb, name, monkeypatch):
    monkeypatch.setattr("wardfed_deploy.cli.nodes.start_logging", lambda *_, **__: None)
    command = [verb, "--kit", str(kit(name).folder), "--state", str(state), "--stay"]
    with pytest.raises(WardfedError, match=f"is the state folder of a, not of {name}"):
        cli.app(command, standalone_mode=False)
    assert not checked(kit(name), state)[0]
    assert checked(kit("a"), state) == (True, f"{state} can be used")


def test_a_hospital_comes_back_under_a_new_name(kit, state):
    (state / OWNER).unlink()
    claim(state, kit("b"))
    assert not checked(kit("a"), state)[0]


def test_a_new_own_key_does_not_silently_forget_what_was_summed(kit, state):
    (kit("a").folder / "own.key").write_bytes(os.urandom(32))
    with pytest.raises(WardfedError, match=r"another own\.key"):
        claim(state, kit("a"))


def test_a_federation_that_is_provisioned_anew_keeps_the_folder(state, tmp_path, caplog):
    anew = kits_in(tmp_path / "anew")
    for _ in range(2):
        claim(state, anew("a"))
    assert caplog.text.count("a kit of another key authority") == 1


def test_a_folder_with_no_history_is_announced_and_is_nobodys_yet(kit, tmp_path, caplog):
    caplog.set_level(logging.INFO, "wardfed")
    assert "no record of earlier studies" in checked(kit("a"), tmp_path / "typo")[1]
    for name in "ba":
        claim(tmp_path / "typo", kit(name))
    assert caplog.text.count("no record of earlier studies") == 2
