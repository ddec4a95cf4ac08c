"""What the key authority has issued and revoked, and which changes to a federation it takes."""

from pathlib import Path

from pydantic import Field

from wardfed_common.config import Name, Settings
from wardfed_common.crypto.identity import Role
from wardfed_common.crypto.kit import FORMAT, Roster
from wardfed_common.errors import WardfedError
from wardfed_common.names import listed
from wardfed_common.systems import can_name_a_file
from wardfed_deploy.kits.federation import SERVERS_FILE, Federation, Node


class Register(Settings):
    format: int = FORMAT
    federation: Federation
    certificates: dict[Name, str] = Field(default_factory=dict)
    revoked: tuple[Name, ...] = ()
    rosters: int = 0
    retired: tuple[str, ...] = ()
    """Fingerprints of the keys that nodes have replaced, and may have deleted."""


def unrevoked(register: Register) -> dict[str, Node]:
    return {n.name: n for n in register.federation.nodes() if n.name not in register.revoked}


def roster_of(register: Register) -> Roster:
    below = [n for n in unrevoked(register).values() if n.identity.role == Role.HOSPITAL]
    return Roster(
        hospitals={node.name: node.route for node in below if not node.is_analyst},
        analysts={node.name: node.route for node in below if node.is_analyst},
        revoked=register.revoked,
    )


def check_change(federation: Federation, known: Register | None, out: Path) -> None:
    issued = known.certificates if known else {}
    nodes = {node.name: node for node in federation.nodes()}
    if known and known.federation.name != federation.name:
        raise WardfedError(f"{out} holds the federation {known.federation.name}: use a new folder")
    if unfit := [name for name in nodes if not can_name_a_file(name)]:
        raise WardfedError(f"no folder on Windows can be called {listed(unfit)}: rename the node")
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
