"""Kits through their life: written, added to, renewed and revoked. No key is ever overwritten.

Each function returns the names of the nodes whose folders it wrote to. A kit that is elsewhere
gets a folder with just the new files, to be copied over it. `requested` has nodes' own keys.
"""

import os
from collections.abc import Collection, Mapping
from pathlib import Path

from cryptography import x509

from wardfed_common.crypto import kit as files
from wardfed_common.crypto.identity import Role, short_fingerprint
from wardfed_common.crypto.kit import Description
from wardfed_common.errors import WardfedError
from wardfed_common.names import SERVER, listed
from wardfed_deploy.kits import certificates, site_files
from wardfed_deploy.kits.authority import Authority, found_authority, open_authority, trial_keys
from wardfed_deploy.kits.certificates import PublicKey
from wardfed_deploy.kits.federation import AUTHORITY, SERVERS_FILE, Federation, Node
from wardfed_deploy.kits.register import Register, check_change, roster_of, unrevoked

DAYS = 730


Requested = Mapping[str, PublicKey]


def provision(
    federation: Federation, out: Path, days: int = DAYS, requested: Requested | None = None
) -> list[str]:
    nodes, requested = federation.nodes(), requested or {}
    authority = open_authority(out) if (out / AUTHORITY).exists() else None
    known = authority.register() if authority else None
    check_change(federation, known, out)
    if changed := _new_keys(known, requested) & set(known.certificates if known else ()):
        raise WardfedError(
            f"{listed(changed)} has a certificate for another key than it requests. To change the "
            f"key, run `wardfed renew {out} NAME --requests`; if the request is old, move it away"
        )
    authority = authority or found_authority(out, federation)
    register = authority.register()
    before = {node.name: node for node in register.federation.nodes()}
    issued, written = dict(register.certificates), []
    for node in nodes:
        is_new = node.name not in issued
        if node.name in register.revoked or (not is_new and node == before.get(node.name)):
            continue
        public = requested.get(node.name) if is_new else _public(issued[node.name])
        public = public or _make_keys(out / node.name, node)
        issued[node.name] = authority.certify(node, public, days)
        _write_public_half(authority, federation, node, issued[node.name])
        written.append(node.name)
    _write(out, {SERVERS_FILE: site_files.servers_compose(federation)})
    updated = register.model_copy(update={"federation": federation, "certificates": issued})
    return _publish(authority, register, updated, written)


def refresh(out: Path) -> list[str]:
    """This version's compose files and instructions, for kits that an earlier one wrote."""
    register = open_authority(out).register()
    nodes = unrevoked(register)
    for name, node in nodes.items():
        _write(out / name, _description(register.federation, node))
    return list(nodes)


def renew(
    out: Path, names: Collection[str] = (), days: int = DAYS, requested: Requested | None = None
) -> list[str]:
    """New certificates: for the requested keys if there are any, and otherwise for the same."""
    authority, requested = open_authority(out), requested or {}
    register = authority.register()
    issued, nodes = dict(register.certificates), unrevoked(register)
    chosen = list(names or [name for name in nodes if name in requested] or requested or nodes)
    if unknown := set(chosen) - nodes.keys():
        raise WardfedError(f"{listed(unknown)} is not in the federation, or has been revoked")
    if requested and (missing := set(chosen) - requested.keys()):
        raise WardfedError(f"there is no request from {listed(missing)}: it runs `wardfed enrol`")
    changed = _new_keys(register, requested).intersection(chosen)
    # Such a folder would be sent on as if it held no secret, and would overwrite the node's keys.
    kept = with_keys(out, changed)
    if mailed := [name for name in kept if not (out / name / f"{name}{files.REQUEST}").exists()]:
        raise WardfedError(
            f"{out} still has the kit that was made here for {listed(mailed)}, with its keys. "
            "Once the node has its own copy, or if it has never used it, delete that folder"
        )
    for name in chosen:
        public = requested.get(name) or _public(issued[name])
        issued[name] = authority.certify(nodes[name], public, days)
        if name in changed:
            _write_public_half(authority, register.federation, nodes[name], issued[name])
        else:
            _write(out / name, {files.CERTIFICATE: issued[name].encode()})
    retired = [short_fingerprint(_public(register.certificates[name])) for name in sorted(changed)]
    updated = register.model_copy(
        update={"certificates": issued, "retired": (*register.retired, *retired)}
    )
    return _publish(authority, register, updated, chosen)


def revoke(out: Path, name: str) -> list[str]:
    authority = open_authority(out)
    register = authority.register()
    if name == SERVER:
        raise WardfedError("the central server cannot be revoked: provision anew, in a new folder")
    if name not in register.certificates or name in register.revoked:
        raise WardfedError(f"{name} is not in the federation, or has been revoked already")
    updated = register.model_copy(update={"revoked": (*register.revoked, name)})
    return _publish(authority, register, updated, [])


def with_keys(out: Path, names: Collection[str]) -> list[str]:
    """The nodes whose folders at the authority hold secrets."""
    return [name for name in names if any((out / name).glob("*.key"))]


def _new_keys(known: Register | None, requested: Requested) -> set[str]:
    """The nodes that request a key which they do not have yet. It may be nobody else's."""
    issued = known.certificates if known and requested else {}
    owners = {short_fingerprint(_public(certificate)): name for name, certificate in issued.items()}
    new = {name for name, key in requested.items() if owners.get(short_fingerprint(key)) != name}
    for name in sorted(new):
        if known and short_fingerprint(requested[name]) in known.retired:
            raise WardfedError(
                f"{name}{files.REQUEST} is an old request, for a key that {name} has replaced: "
                "move it away"
            )
        if (owner := owners.setdefault(short_fingerprint(requested[name]), name)) != name:
            raise WardfedError(f"{name} requests the key of {owner}: each needs a kit of its own")
    return new


def _publish(authority: Authority, old: Register, new: Register, written: list[str]) -> list[str]:
    """Saves the register, and gives the central server a further roster if that has changed."""
    if not old.rosters or roster_of(new) != roster_of(old):
        new = new.model_copy(update={"rosters": old.rosters + 1})
        written = list(dict.fromkeys([SERVER, *written]))
    folder, file = authority.folder.parent / SERVER, f"{files.ROSTERS}/{new.rosters}.json"
    if SERVER in written and (new.rosters > old.rosters or not (folder / file).exists()):
        # An authority that is restored from an older backup writes these numbers again.
        lasting = {f"{files.ROSTERS}/{name}{files.REVOKED}": b"revoked\n" for name in new.revoked}
        _write(folder, lasting | {file: roster_of(new).model_dump_json(indent=1).encode()})
    if hasattr(os, "sync"):  # Windows has none
        os.sync()
    authority.save(new)
    return written


def _description(federation: Federation, node: Node) -> dict[str, bytes]:
    description = Description(
        federation=federation.name, address=node.address, parent_address=node.parent_address
    )
    text = description.model_dump_json(indent=1, exclude_none=True)
    return {files.DESCRIPTION: text.encode(), **site_files.for_node(description, node.identity)}


def _make_keys(folder: Path, node: Node) -> PublicKey:
    public, contents = trial_keys(node.identity.role)
    _write(folder, contents)
    return public


def _write_public_half(authority: Authority, federation: Federation, node: Node, pem: str) -> None:
    """All of a kit but its keys. Nothing in it is secret."""
    contents = _description(federation, node)
    contents[files.AUTHORITY] = certificates.pem(authority.certificate)
    if node.identity.role != Role.LOCAL_SERVER:
        contents[files.SETTINGS] = authority.settings_for(_public(pem))
    folder = authority.folder.parent / node.name
    _write(folder, contents | {files.CERTIFICATE: pem.encode()})
    site_files.make_folders(folder, node)


def _public(certificate: str) -> PublicKey:
    public = x509.load_pem_x509_certificate(certificate.encode()).public_key()
    assert isinstance(public, PublicKey)
    return public


def _write(folder: Path, contents: Mapping[str, bytes]) -> None:
    folder.mkdir(mode=0o700, exist_ok=True)
    for name, data in contents.items():
        path, mode = folder / name, 0o600 if name.endswith(".key") else 0o644
        path.parent.mkdir(exist_ok=True)
        # A key is never replaced. Nothing is flushed until the register is, once for all kits.
        flags = os.O_WRONLY | os.O_CREAT | (os.O_EXCL if name.endswith(".key") else os.O_TRUNC)
        with os.fdopen(os.open(path, flags, mode), "wb") as file:
            file.write(data)
