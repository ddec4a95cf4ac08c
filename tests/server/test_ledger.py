"""`wardfed audit` against ledgers that have been tampered with, by outsiders and by the server."""

import json
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness import FLAT, Net, wardfed
from wardfed_common.crypto.kit import read_kit
from wardfed_common.crypto.signatures import signed_head
from wardfed_common.errors import WardfedError
from wardfed_common.protocol.ledger import digest_of, line_of
from wardfed_deploy.operations.audit import audit

ENTRIES = 11


@pytest.fixture(scope="module")
def net(tmp_path_factory):
    """A finished study that one hospital left after two rounds."""
    net = Net(
        tmp_path_factory.mktemp("ledger"), {"north": ["a", "b"], "server": ["c", "d"]}, rounds=4
    )
    try:
        gate = net.gate("a", 3)
        net.start_all()
        net["a"].says("at the gate")
        net.running_audit = wardfed("audit", net.folder / "server/study")
        wardfed("leave", "--kit", net.kits / "d", "--study", net.study, "--reason", "closing")
        gate.open()
        net.finish()
    finally:
        net.close()
    net.lines = (net.folder / "server/study/ledger.jsonl").read_bytes().splitlines(keepends=True)
    net.copy = shutil.copytree(net.folder / "server/study", net.folder / "copy/study")
    return net


def audited(net, lines, hospitals=(), authority=None):
    (net.copy / "ledger.jsonl").write_bytes(b"".join(lines))
    return audit(net.copy, [net.folder / name for name in hospitals], authority)


def resigned(entries, kit):
    """What someone with this kit can make: a chain that holds together."""
    previous, run = b"", bytes.fromhex(entries[0]["run"])
    for number, entry in enumerate(entries, 1):
        entry |= {"number": number, "previous": previous.hex()}
        previous = digest_of(entry)
        yield line_of(
            entry | {"signature": signed_head(kit, run, number, previous).signature.hex()}
        )


def test_the_ledger_tells_the_story_and_nothing_of_patients(net):
    entries = [json.loads(line) for line in net.lines]
    assert [entry.get("step", entry["kind"]) for entry in entries] == [
        *["study", "members", "set_up", "train", "train"],
        *["members", "set_up", "train", "train", "evaluate", "end"],
    ]
    assert entries[5]["dropped"] == {"d": "it has left the study"}
    assert [each["hospital"] for each in entries[8]["contributors"]] == ["c", "a", "b"]
    assert not any(word in b"".join(net.lines) for word in (b'"loss', b'"distance', b'"rows'))
    result = wardfed(
        "audit",
        net.folder / "server/study",
        net.folder / "a",
        net.folder / "d/study",
        "--kit",
        net.kits / "a",
    )
    assert result.returncode == 0
    assert "11 entries" in result.stdout
    provenance = json.loads((net.folder / "a/study/model/model.json").read_text())["provenance"]
    assert f"Head: {provenance['ledger']['head']}" in result.stdout
    assert (
        provenance["study_fingerprint"] == entries[0]["fingerprint"] == net.summary()["fingerprint"]
    )
    assert (provenance["hospitals"], provenance["privacy"]) == (list("abcd"), None)
    assert provenance["software"]["tenseal"].startswith("0.3")


def test_a_running_study_is_reported_as_unfinished(net):
    assert net.running_audit.returncode == 3
    assert "unfinished" in net.running_audit.stdout


@settings(max_examples=400)
@given(st.integers(0, ENTRIES - 1), st.floats(0, 1), st.integers(1, 255))
def test_any_changed_byte_is_caught_at_its_entry(net, at, where, change):
    lines, line = list(net.lines), bytearray(net.lines[at])
    line[round(where * (len(line) - 1))] ^= change
    lines[at] = bytes(line)
    with pytest.raises(WardfedError, match=f"entry {at + 1} "):
        audited(net, lines)


@pytest.mark.parametrize("at", range(ENTRIES))
def test_any_removed_entry_is_caught(net, at):
    with pytest.raises(WardfedError, match=f"entry {at + 1} .*removed"):
        audited(net, net.lines[:at] + net.lines[at + 1 :])
    with pytest.raises(WardfedError, match="removed"):
        audited(net, net.lines[:at])


@given(st.permutations(range(ENTRIES)).filter(lambda order: order != sorted(order)))
def test_any_reordering_is_caught(net, order):
    first = next(at for at, each in enumerate(order) if at != each)
    with pytest.raises(WardfedError, match=f"entry {first + 1} .*reordered"):
        audited(net, [net.lines[at] for at in order])


@given(st.integers(1, ENTRIES), st.sampled_from(["a", "north"]))
def test_an_entry_forged_by_any_other_node_is_caught(net, at, forger):
    entries = [json.loads(line) for line in net.lines]
    entries.insert(at, {"kind": "members", "joined": ["x"], "dropped": {}})
    forged = list(resigned(entries, read_kit(net.kits / forger)))
    with pytest.raises(WardfedError, match=f"entry {at + 1} .*forged"):
        audited(net, net.lines[:at] + forged[at:])
    entries[0]["certificate"] = read_kit(net.kits / forger).pem().decode()
    with pytest.raises(WardfedError, match=f"entry 1 .*signed by {forger}"):
        audited(net, resigned(entries, read_kit(net.kits / forger)))


def test_the_server_cannot_forge_a_contribution(net):
    entries = [json.loads(line) for line in net.lines]
    entries[3]["contributors"][0]["digest"] = "00" * 32
    with pytest.raises(WardfedError, match=r"entry 4 .*contribution from c"):
        audited(net, resigned(entries, read_kit(net.kits / "server")))


def test_a_hospitals_heads_show_a_server_that_rewrote_history(net):
    entries = [json.loads(line) for line in net.lines]
    entries[4]["contributors"].pop()
    lines = list(resigned(entries, read_kit(net.kits / "server")))
    assert audited(net, lines).ending
    with pytest.raises(WardfedError, match="rewritten history: it signed another entry 5"):
        audited(net, lines, hospitals=["a"])


def test_another_authoritys_ledger_is_caught_by_a_kit(net, federation):
    stranger = read_kit(federation(FLAT).kits / "a").authority
    with pytest.raises(WardfedError, match="another key authority"):
        audited(net, net.lines, authority=stranger)


def test_a_ledger_that_was_sent_by_mail(net, tmp_path):
    (ledger := tmp_path / "ledger.jsonl").write_bytes(b"".join(net.lines))
    assert audit(tmp_path, [net.folder / "a"], None).witnessed
    ledger.write_bytes(ledger.read_bytes().replace(b"\n", b"\r\n"))
    with pytest.raises(WardfedError, match="Windows line endings"):
        audit(tmp_path, [], None)


def test_a_server_does_not_resume_on_a_shortened_ledger(net):
    (net.copy / "ledger.jsonl").write_bytes(b"".join(net.lines[:4]))
    result = wardfed(*net.command("server", state=net.copy.parent)[3:])
    assert result.returncode == 1
    assert "ledger.jsonl does not end where" in result.stderr
