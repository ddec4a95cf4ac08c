"""Kits through their life: written, added to, renewed and revoked. No key is ever overwritten.

Each function returns the names of the nodes whose folders it wrote to. A kit that has been moved
away gets a folder with just the new files, to be copied over it.
"""

import os
from collections.abc import Collection, Mapping
from datetime import timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePublicKey

from wardfed_common.crypto import kit as files
from wardfed_common.crypto.identity import Role
from wardfed_common.crypto.kit import Description, Roster
from wardfed_common.errors import WardfedError
from wardfed_common.names import SERVER, listed
from wardfed_deploy.kits import certificates, site_files
from wardfed_deploy.kits.authority import Authority, Register, found_authority, open_authority
from wardfed_deploy.kits.federation import AUTHORITY, SERVERS_FILE, Federation, Node

DAYS = 730


def provision(federation: Federation, out: Path, days: int = DAYS) -> list[str]:
    nodes = federation.nodes()
    authority = open_authority(out) if (out / AUTHORITY).exists() else None
    known = authority.register() if authority else None
    _check(federation, known, out)
    authority = authority or found_authority(out, federation)
    register = authority.register()
    before = {node.name: node for node in register.federation.nodes()}
    issued, shared_keys = dict(register.certificates), authority.shared_keys()
    written = []
    for node in nodes:
        is_new = node.name not in issued
        if node.name in register.revoked or (not is_new and node == before.get(node.name)):
            continue
        contents = _description(federation, node)
        if is_new:
            key = certificates.new_key()
            public = key.public_key()
            contents |= _keys(authority, node, shared_keys)
            contents[files.TLS_KEY] = certificates.key_pem(key)
        else:
            public = _public(issued[node.name])
        issued[node.name] = _certify(authority, node, public, days)
        _write(out / node.name, contents | {files.CERTIFICATE: issued[node.name].encode()})
        site_files.make_folders(out / node.name, node)
        written.append(node.name)
    _write(out, {SERVERS_FILE: site_files.servers_compose(federation)})
    updated = register.model_copy(update={"federation": federation, "certificates": issued})
    return _publish(authority, register, updated, written)


def refresh(out: Path) -> list[str]:
    """This version's compose files and instructions, for kits that an earlier one wrote."""
    register = open_authority(out).register()
    nodes = _unrevoked(register)
    for name, node in nodes.items():
        _write(out / name, _description(register.federation, node))
    return list(nodes)


def renew(out: Path, names: Collection[str] = (), days: int = DAYS) -> list[str]:
    """New certificates for the same keys."""
    authority = open_authority(out)
    register = authority.register()
    issued, nodes = dict(register.certificates), _unrevoked(register)
    if unknown := set(names) - nodes.keys():
        raise WardfedError(f"{listed(unknown)} is not in the federation, or has been revoked")
    chosen = list(names or nodes)
    for name in chosen:
        issued[name] = _certify(authority, nodes[name], _public(issued[name]), days)
        _write(out / name, {files.CERTIFICATE: issued[name].encode()})
    authority.save(register.model_copy(update={"certificates": issued}))
    return chosen


def revoke(out: Path, name: str) -> list[str]:
    """Shuts a node out. A hospital keeps the decryption key, so later studies get a new one."""
    authority = open_authority(out)
    register = authority.register()
    if name == SERVER:
        raise WardfedError("the central server cannot be revoked: provision anew, in a new folder")
    if name not in register.certificates or name in register.revoked:
        raise WardfedError(f"{name} is not in the federation, or has been revoked already")
    changes = {"revoked": (*register.revoked, name), "key_id": authority.new_shared_key()}
    updated, shared_keys = register.model_copy(update=changes), authority.shared_keys()
    hospitals = [n.name for n in _unrevoked(updated).values() if n.identity.role == Role.HOSPITAL]
    file = f"{files.SHARED_KEYS}/{updated.key_id}.key"
    for hospital in hospitals:
        _write(out / hospital, {file: shared_keys[file]})
    return _publish(authority, register, updated, hospitals)


def roster_of(register: Register) -> Roster:
    below = [n for n in _unrevoked(register).values() if n.identity.role == Role.HOSPITAL]
    return Roster(
        hospitals={node.name: node.route for node in below if not node.is_analyst},
        analysts={node.name: node.route for node in below if node.is_analyst},
        revoked=register.revoked,
        key_id=register.key_id,
    )


def _check(federation: Federation, known: Register | None, out: Path) -> None:
    issued = known.certificates if known else {}
    nodes = {node.name: node for node in federation.nodes()}
    if known and known.federation.name != federation.name:
        raise WardfedError(f"{out} holds the federation {known.federation.name}: use a new folder")
    if taken := [name for name in nodes if name not in issued and (out / name).exists()]:
        raise WardfedError(
            f"{out} already has {listed(taken)}, which its key authority did not write. "
            "Keys are never overwritten: move that away, or use a new folder"
        )
    if not known and (out / SERVERS_FILE).exists():
        raise WardfedError(f"{out / SERVERS_FILE} would be overwritten: use a new folder")
    for old in known.federation.nodes() if known else []:
        if known and old.name not in nodes and old.name in issued and old.name not in known.revoked:
            raise WardfedError(
                f"{old.name} is gone from the federation file, but its kit still works: "
                f"run `wardfed revoke {out} {old.name}` first"
            )
        if old.name in nodes and nodes[old.name].identity.role != old.identity.role:
            raise WardfedError(f"{old.name} is a {old.identity.role}: a new role needs a new name")


def _publish(authority: Authority, old: Register, new: Register, written: list[str]) -> list[str]:
    """Saves the register, and gives the central server a further roster if that has changed."""
    if not old.rosters or roster_of(new) != roster_of(old):
        new = new.model_copy(update={"rosters": old.rosters + 1})
        roster = roster_of(new).model_dump_json(indent=1).encode()
        _write(authority.folder.parent / SERVER, {f"{files.ROSTERS}/{new.rosters}.json": roster})
        written = list(dict.fromkeys([SERVER, *written]))
    os.sync()
    authority.save(new)
    return written


def _unrevoked(register: Register) -> dict[str, Node]:
    return {n.name: n for n in register.federation.nodes() if n.name not in register.revoked}


def _description(federation: Federation, node: Node) -> dict[str, bytes]:
    description = Description(
        federation=federation.name, address=node.address, parent_address=node.parent_address
    )
    text = description.model_dump_json(indent=1, exclude_none=True)
    return {files.DESCRIPTION: text.encode(), **site_files.for_node(description, node.identity)}


def _keys(authority: Authority, node: Node, shared_keys: Mapping[str, bytes]) -> dict[str, bytes]:
    keys = {files.AUTHORITY: certificates.pem(authority.certificate)}
    if node.identity.role == Role.SERVER:
        keys[files.LOCK_KEY] = authority.lock.private_bytes_raw()
    if node.identity.role == Role.HOSPITAL:
        lock = authority.lock.public_key().public_bytes_raw()
        keys |= {files.LOCK: lock, files.OWN_KEY: os.urandom(32), **shared_keys}
    return keys


def _public(certificate: str) -> EllipticCurvePublicKey:
    public = x509.load_pem_x509_certificate(certificate.encode()).public_key()
    assert isinstance(public, EllipticCurvePublicKey)
    return public


def _certify(authority: Authority, node: Node, public: EllipticCurvePublicKey, days: int) -> str:
    certificate = certificates.node_certificate(
        authority.certificate, authority.key, public, node.identity, node.address, timedelta(days)
    )
    return certificates.pem(certificate).decode()


def _write(folder: Path, contents: Mapping[str, bytes]) -> None:
    folder.mkdir(mode=0o700, exist_ok=True)
    for name, data in contents.items():
        path, mode = folder / name, 0o600 if name.endswith(".key") else 0o644
        path.parent.mkdir(exist_ok=True)
        # A key is never replaced. Nothing is flushed until the register is, once for all kits.
        flags = os.O_WRONLY | os.O_CREAT | (os.O_EXCL if name.endswith(".key") else os.O_TRUNC)
        with os.fdopen(os.open(path, flags, mode), "wb") as file:
            file.write(data)
