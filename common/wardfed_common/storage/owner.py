"""Whose a state folder is. With another's, a node would take up its keys, duals and results."""

from pathlib import Path

from wardfed_common.config import Name, Settings
from wardfed_common.crypto.identity import Role, short_fingerprint
from wardfed_common.crypto.kit import FORMAT, Kit, read_json
from wardfed_common.errors import WardfedError
from wardfed_common.logs import log
from wardfed_common.storage import store
from wardfed_common.storage.state_folder import OWNER, check_writable, is_new

NEW = "is new, so it has no record of earlier studies"
_FORGETS = "later studies are then not compared with earlier ones"


class Owner(Settings):
    format: int = FORMAT
    authority: str
    name: Name
    own_key: str
    """A tag of the key that a hospital's record of its sums is kept under."""


def claim(state: Path, kit: Kit) -> None:
    check_writable(state)
    with store.claimed(state):
        if kit.identity.role == Role.HOSPITAL and is_new(state):
            log.info(f"the state folder {state} {NEW}")
        if not check_owner(state, kit):
            store.write_file(state / OWNER, [_owner(kit).model_dump_json(indent=1).encode()])


def check_owner(state: Path, kit: Kit) -> bool:
    """Whether the folder is marked as this node's. It raises if this node may not take it."""
    path, this = state / OWNER, _owner(kit)
    if not path.exists() or is_new(state):
        return False
    found = read_json(path, Owner)
    if found.authority != this.authority:  # as when a federation has been provisioned anew
        if found.own_key not in ("", this.own_key):
            log.warning(f"{state} was used with a kit of another key authority: {_FORGETS}")
        return False
    if found.name != this.name:
        raise WardfedError(
            f"{state} is the state folder of {found.name}, not of {this.name}: give this node its "
            f"own. If {found.name} has come back under this name, delete {path}"
        )
    if found.own_key != this.own_key:
        raise WardfedError(
            f"{state} was used with another own.key than is in {kit.folder}: restore that file "
            f"from a backup. If it is lost, delete {path}; {_FORGETS}"
        )
    return True


def _owner(kit: Kit) -> Owner:
    own_key = kit.tag(b"state folder", b"").hex() if kit.identity.role == Role.HOSPITAL else ""
    return Owner(authority=short_fingerprint(kit.authority), name=kit.name, own_key=own_key)
