"""Keys made on site: requests, changes of key, and kits of format 1 beside new ones."""

import base64
import hashlib
import hmac
import json
import os
import re
import shutil
import subprocess
import sys

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from harness import ROOT, write_federation, write_study
from wardfed_common.crypto import bfv
from wardfed_common.crypto.kit import node_keys, read_kit
from wardfed_common.errors import WardfedError
from wardfed_common.link import tls
from wardfed_deploy import cli
from wardfed_deploy.handover import hand_over
from wardfed_deploy.kits import federation as federation_file
from wardfed_deploy.kits.certificates import key_pem, new_key, pem
from wardfed_deploy.operations.audit import audit
from wardfed_deploy.operations.check import check_site

CLUSTERS = {"server": ["a"], "north": ["b", "c"]}
NODES = ["server", "north", "a", "b", "c"]


def files_in(folder):
    return {
        p.relative_to(folder).as_posix(): p.read_bytes() for p in folder.rglob("*") if p.is_file()
    }


class Sites:
    """Nodes with their own kits, and a key authority, which exchange files through the commands."""

    def __init__(self, folder, capsys):
        self.kits, self.out, self.requests = folder / "sites", folder / "out", folder / "requests"
        self.federation = write_federation(folder / "federation.toml", CLUSTERS)
        self.requests.mkdir()
        self._capsys = capsys

    def run(self, *arguments):
        cli.app([*map(str, arguments)], standalone_mode=False)
        return self._capsys.readouterr().out

    def enrol(self, *names):
        said = "".join(self.run("enrol", name, "--out", self.kits / name) for name in names)
        for name in names:
            shutil.copy(self.kits / name / f"{name}.csr", self.requests)
        return said

    def provision(self):
        return self.run(
            "provision", self.federation, "--out", self.out, "--requests", self.requests
        )

    def renew(self, *names):
        return self.run("renew", self.out, *names, "--requests", self.requests)

    def deliver(self, *names):
        for name in names:
            shutil.copytree(self.out / name, self.kits / name, dirs_exist_ok=True)

    def kit(self, name):
        return read_kit(self.kits / name)

    def assert_nothing_secret_left(self, names):
        secrets = [(self.kits / name / "own.key").read_bytes() for name in names]
        for key in (key for name in names for key in node_keys(self.kits / name).values()):
            secrets += [key.private_numbers().private_value.to_bytes(32), key_pem(key)[28:92]]
        everything = b"".join([*files_in(self.out).values(), *files_in(self.requests).values()])
        assert not [
            each for each in secrets if each in everything or each.hex().encode() in everything
        ]
        shared = (self.out / "authority/settings.key").read_bytes()
        for name in names:
            for file, data in files_in(self.out / name).items():
                assert not file.endswith(".key") and b"PRIVATE" not in data and shared not in data


@pytest.fixture
def sites(tmp_path, capsys):
    return Sites(tmp_path, capsys)


@pytest.fixture
def enrolled(sites):
    sites.said = sites.enrol(*NODES), sites.provision()
    sites.deliver(*NODES)
    return sites


def request(name, key=None, digest=hashes.SHA256):
    subject = x509.Name.from_rfc4514_string(f"CN={name}")
    builder = x509.CertificateSigningRequestBuilder(subject)
    return pem(builder.sign(key or new_key(), digest and digest()))


def with_a_changed_signature(text):
    der = bytearray(x509.load_pem_x509_csr(text).public_bytes(serialization.Encoding.DER))
    der[-1] ^= 1
    return pem(x509.load_der_x509_csr(bytes(der)))


def test_enrolled_nodes_study_change_every_key_half_way_and_study_again(sites, federation):
    net = federation(CLUSTERS)
    sites.federation, net.kits = net.federation, sites.kits
    sites.enrol(*NODES)
    sites.provision()
    sites.deliver(*NODES)
    gate = net.gate("b", 3)
    net.start_all()
    net["b"].says("at the gate")
    sites.enrol(*NODES)
    sites.renew()
    sites.deliver(*NODES)
    for name in ("server", "a"):  # the others end this study with their old keys
        net.restart(name)
    gate.open()
    assert net.finish()["converged"] and net.error() < 1e-4
    ledger = net.folder / "server/study"
    assert audit(ledger, [net.folder / "a", net.folder / "c"], sites.kit("a").authority).witnessed
    entries = map(json.loads, (ledger / "ledger.jsonl").read_text().splitlines())
    assert len({entry["certificate"] for entry in entries if "certificate" in entry}) == 2

    sites.assert_nothing_secret_left(NODES)
    for name in NODES:
        (sites.kits / name / "node.key").unlink()
    write_study(net.study, name="next")
    net.running.clear()
    net.start_all()
    assert net.finish(study="next")["converged"] and net.error(study="next") < 1e-4


def test_both_ends_print_the_same_fingerprints(enrolled):
    at_nodes, at_authority = (dict(re.findall(r"Request of (\w+): (.*)", s)) for s in enrolled.said)
    assert at_nodes == at_authority and len(set(at_nodes.values())) == len(NODES)
    public = enrolled.kit("a").key.public_key()
    der = public.public_bytes(
        serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo
    )
    assert at_nodes["a"].replace("-", "") == hashlib.sha256(der).hexdigest()[:24]

    authority = re.search(r"Key authority: (.*)", enrolled.said[1])[1]
    der = base64.b64decode((enrolled.kits / "a/authority.crt").read_text().split("-----")[2])
    assert authority.replace("-", "") == hashlib.sha256(der).hexdigest()[:24]
    for name in NODES:
        good, _, text = next(check_site(enrolled.kit(name), None, None, None, None))
        assert good and text.endswith(f"key authority {authority}")


def test_the_authority_has_no_secret_of_an_enrolled_node_and_no_key_that_decrypts(enrolled):
    enrolled.assert_nothing_secret_left(NODES)
    kept = {"authority.key", "authority.crt", "settings.key", "register.json"}
    assert files_in(enrolled.out / "authority").keys() == kept
    assert "made the keys" not in enrolled.said[1]
    assert {path.stat().st_mode & 0o777 for path in enrolled.kits.rglob("*.key")} == {0o600}


def test_nodes_without_requests_are_named_and_only_local_servers_lack_the_settings_secret(sites):
    sites.enrol("a", "north")
    assert "The key authority made the keys of b, c, server." in sites.provision()
    sites.deliver(*NODES)
    assert len({sites.kit(name).settings_tag(b"x") for name in ("server", "a", "b")}) == 1
    with pytest.raises(WardfedError, match=r"settings\.hpke is missing"):
        sites.kit("north").settings_tag(b"x")
    shutil.copy(sites.kits / "a/settings.hpke", sites.kits / "b")
    with pytest.raises(WardfedError, match="damaged or another kit's"):
        sites.kit("b").settings_tag(b"x")


@pytest.mark.parametrize(
    ("file", "contents", "fault"),
    [
        ("a.csr", lambda: b"", "a.csr is not a certificate request"),
        ("a.csr", lambda: request("a")[:200], "a.csr is not a certificate request"),
        ("a.csr", lambda: request("a") + bytes(1 << 16), "a.csr is not a certificate request"),
        ("a.csr", lambda: key_pem(new_key()), "a.csr is not a certificate request"),
        ("a.csr", lambda: with_a_changed_signature(request("a")), "a.csr has a wrong signature"),
        ("a.csr", lambda: request("a", ec.generate_private_key(ec.SECP384R1())), "a.csr .* P-256"),
        (
            "a.csr",
            lambda: request("a", ed25519.Ed25519PrivateKey.generate(), None),
            "a.csr .* P-256",
        ),
        ("a.csr", lambda: request("c"), "a.csr is a request for 'c'"),
        ("A.csr", lambda: request("a"), "'A.csr': that is not NAME.csr"),
        ("a.csr.txt", lambda: request("a"), "'a.csr.txt': that is not NAME.csr"),
        ("authority.csr", lambda: request("authority"), "'authority.csr': that is not NAME.csr"),
        ("a.pem", lambda: request("a"), "has no requests"),
    ],
)
def test_a_bad_request_is_refused_by_name_and_nothing_is_written(sites, file, contents, fault):
    (sites.requests / file).write_bytes(contents())
    with pytest.raises(WardfedError, match=fault):
        sites.provision()
    assert not sites.out.exists()


def test_two_nodes_never_have_one_key(sites):
    sites.enrol("a")
    (sites.requests / "b.csr").write_bytes(request("b", node_keys(sites.kits / "a")[1]))
    with pytest.raises(WardfedError, match="b requests the key of a"):
        sites.provision()
    twin = (sites.requests / "b.csr").rename(sites.kits / "twin")
    sites.provision()
    twin.rename(sites.requests / "b.csr")
    with pytest.raises(WardfedError, match="b requests the key of a"):
        sites.renew("b")


def test_enrolling_twice_loses_no_key_and_half_a_kit_says_what_is_missing(sites):
    first, keys = sites.enrol("a"), files_in(sites.kits / "a")
    assert sites.enrol("a") == first
    assert files_in(sites.kits / "a") | {"a.csr": keys["a.csr"]} == keys
    with pytest.raises(WardfedError, match="is the kit of a: give b a folder of its own"):
        sites.run("enrol", "b", "--out", sites.kits / "a")
    with pytest.raises(WardfedError, match=r"has no certificate yet: send a\.csr"):
        sites.kit("a")
    sites.provision()
    with pytest.raises(WardfedError, match=r"has no node\.key: copy what is in it into"):
        read_kit(sites.out / "a")


def test_the_next_key_waits_for_its_certificate_and_own_key_never_changes(enrolled, tmp_path):
    before = enrolled.kit("a")
    tags = before.tag(b"rows", b"x"), before.settings_tag(b"x")
    for number in (2, 3):
        old = enrolled.kit("a")
        assert enrolled.enrol("a") == enrolled.enrol("a")
        with pytest.raises(WardfedError, match=r"a has a certificate for another key.*renew"):
            enrolled.provision()
        enrolled.renew("a")
        shutil.copy(enrolled.out / "a/settings.hpke", enrolled.kits / "a")  # half copied
        assert enrolled.kit("a").key_file == old.key_file
        assert enrolled.kit("a").settings_tag(b"x") == tags[1]
        hand_over(enrolled.kits / "a", tmp_path / "copy", tmp_path / "state", str(os.getuid()))
        enrolled.deliver("a")
        assert tls.for_diagnosis(old)  # a node that is still running with the old one
        (enrolled.kits / "a" / old.key_file).unlink()
        hand_over(enrolled.kits / "a", tmp_path / "copy", tmp_path / "state", str(os.getuid()))
        kit = read_kit(tmp_path / "copy")
        assert list(node_keys(kit.folder)) == [number]
        assert (kit.tag(b"rows", b"x"), kit.settings_tag(b"x")) == tags
    (enrolled.requests / "b.csr").unlink()
    with pytest.raises(WardfedError, match="there is no request from b"):
        enrolled.renew("a", "b")


def test_an_old_request_does_not_bring_back_a_key_that_was_replaced(enrolled):
    old = (enrolled.requests / "a.csr").read_bytes()
    enrolled.enrol("a")
    enrolled.renew()
    (enrolled.requests / "a.csr").write_bytes(old)
    before = files_in(enrolled.out)
    for command in (enrolled.renew, enrolled.provision):
        with pytest.raises(WardfedError, match=r"a\.csr is an old request"):
            command()
    assert files_in(enrolled.out) == before


def test_a_folder_that_is_copied_a_level_too_deep_is_named(sites, tmp_path):
    sites.enrol(*NODES)
    sites.provision()
    kit, slip = sites.kits / "a", "where it has no effect: move what is in that folder up"
    shutil.copytree(sites.out / "a", kit / "a")
    with pytest.raises(WardfedError, match=slip):
        read_kit(kit)
    sites.deliver("a")
    assert next(check_site(read_kit(kit), None, None, None, None))[0]
    sites.run("renew", sites.out)
    shutil.copy(sites.out / "a/node.crt", kit / "a")
    assert slip in next(check_site(read_kit(kit), None, None, None, None))[2]
    with pytest.raises(WardfedError, match=slip):
        hand_over(kit, tmp_path / "copy", tmp_path / "state", str(os.getuid()))


def test_a_half_copied_kit_or_anothers_files_are_named(enrolled):
    shutil.copytree(enrolled.out / "b", enrolled.kits / "a", dirs_exist_ok=True)
    (enrolled.kits / "b/kit.json").unlink()
    (enrolled.kits / "c/node.key").unlink()
    for name, fault in zip("abc", ["a key of b", "kit.json is missing", "has lost"], strict=True):
        with pytest.raises(WardfedError, match=fault):
            enrolled.kit(name)


def test_a_refresh_makes_no_authority_and_asks_for_no_key_to_be_sent(sites):
    command = "provision", sites.federation, "--out", sites.out
    with pytest.raises(WardfedError, match="has no key authority"):
        sites.run(*command, "--refresh")
    assert "Made a new key authority" in sites.run(*command)
    (sites.out / "a/compose.yml").unlink()
    said = sites.run(*command, "--refresh")
    assert "Send each node those files" in said and "are secret" not in said
    assert (sites.out / "a/compose.yml").exists()


def test_a_request_that_was_left_out_gives_nobody_a_mailed_key_unawares(sites):
    sites.enrol(*NODES)
    left_out = (sites.requests / "server.csr").rename(sites.kits / "left-out")
    sites.provision()
    copied_over = shutil.copytree(sites.kits / "server", sites.kits / "copied-over")
    shutil.copytree(sites.out / "server", copied_over, dirs_exist_ok=True)
    with pytest.raises(WardfedError, match="the key authority's own keys may have been copied"):
        read_kit(copied_over)
    left_out.rename(sites.requests / "server.csr")
    with pytest.raises(WardfedError, match="still has the kit that was made here for server"):
        sites.renew("server")
    shutil.rmtree(sites.out / "server")
    sites.renew("server")
    sites.deliver("server")
    assert sites.kit("server").roster().hospitals.keys() == {"a", "b", "c"}
    sites.assert_nothing_secret_left(NODES)


def test_a_federation_of_format_1_gains_an_enrolled_hospital_and_new_keys(sites):
    shutil.copytree(ROOT / "tests/samples/format-1/out/.kits", sites.out)
    for name in NODES:
        shutil.copytree(sites.out / name, sites.kits / name)
        shutil.rmtree(sites.out / name)
    text = (ROOT / "tests/samples/format-1/federation.toml").read_text()
    sites.federation.write_text(text.replace('["a"]', '["a", "new"]'))
    own, lock = ((sites.kits / "a" / file).read_bytes() for file in ("own.key", "lock.pub"))
    key = HKDF(hashes.SHA256(), 32, None, b"wardfed settings").derive(lock)

    sites.enrol("new")
    sites.provision()
    assert not {"lock.key", "shared-keys"} & {p.name for p in (sites.out / "authority").iterdir()}
    assert json.loads((sites.out / "authority/register.json").read_text())["format"] == 2
    sites.enrol("a")
    sites.renew("a")
    sites.deliver("new", "a", "server")
    tags = {sites.kit(name).settings_tag(b"x") for name in ("new", "a", "b", "server")}
    assert tags == {hmac.digest(key, b"x", "sha256")[:16]}
    assert (sites.kit("a").key_file, sites.kit("a").read("own.key")) == ("node-2.key", own)
    assert "new" in sites.kit("server").roster().hospitals
    sites.assert_nothing_secret_left(["new", "a"])
    before = files_in(sites.out)
    sites.run("revoke", sites.out, "b")
    assert files_in(sites.out).keys() - before.keys() == {
        "server/roster/3.json",
        "server/roster/b.revoked",
    }


@pytest.mark.parametrize("place", ["roster", "roster/roster", "server/roster", "."])
def test_a_revocation_holds_wherever_it_was_copied(enrolled, tmp_path, place):
    said, kit = enrolled.run("revoke", enrolled.out, "north"), enrolled.kits / "server"
    assert "also cuts off b, c" in said
    shutil.copytree(enrolled.out / "server/roster", kit / place, dirs_exist_ok=True)
    hand_over(kit, tmp_path / "copy", tmp_path / "state", str(os.getuid()))
    for folder in (kit, tmp_path / "copy"):
        findings = check_site(read_kit(folder), None, None, None, None)
        assert (True, "roster", "hospitals: a, b, c; revoked: north") in findings


def test_an_authority_from_an_older_backup_undoes_no_revocation_and_can_revoke(enrolled, tmp_path):
    backup = shutil.copytree(enrolled.out, tmp_path / "backup")
    for name in ("a", "b"):
        enrolled.run("revoke", enrolled.out, name)
    enrolled.deliver("server")
    enrolled.out = backup
    for name in ("c", "north"):  # as rosters 2 and 3 again
        enrolled.run("revoke", backup, name)
        enrolled.deliver("server")
        roster = enrolled.kit("server").roster()
        assert {"a", "b", name} <= {*roster.revoked} and not roster.hospitals


def test_the_saved_kits_of_format_2_open():
    sample = ROOT / "tests/samples/kits-2"
    server, hospital = read_kit(sample / "server"), read_kit(sample / "a")
    assert hospital.key_file == "node-2.key"
    assert (
        server.settings_tag(b"").hex()
        == hospital.settings_tag(b"").hex()
        == "d16af7ced8aac21c8884af64f84abb71"
    )
    assert server.roster().hospitals == {"a": ()}


ELSEWHERE = """
import os, sys
sys.modules.update(dict.fromkeys(["fcntl", "resource", "tenseal", "numpy", "grpc", "flwr"]))
del os.sync
from wardfed_deploy.cli import main, run
assert run(["enrol", "a", "--out", "a"]) == 0
import wardfed_deploy.kits.provision
sys.platform = "win32"
main(["provision", "federation.toml", "--out", "out", "--requests", "a"])
"""


def test_kits_are_made_without_linux_or_seal(sites, tmp_path):
    subprocess.run([sys.executable, "-c", ELSEWHERE], cwd=tmp_path, check=True)
    assert (sites.out / "a/node.crt").exists()
    assert federation_file.HOSPITAL_LIMIT == bfv.HOSPITAL_LIMIT
