"""The one step that runs as root in a container: it gives a node's user its kit and state folder.

python -m wardfed_deploy.handover UID:GID            /source goes to /kit
python -m wardfed_deploy.handover UID:GID demo       provisions the demo, for every node
"""

import os
import re
import sys
from fnmatch import fnmatch
from pathlib import Path

from wardfed_common.crypto import kit as files
from wardfed_common.errors import WardfedError
from wardfed_common.storage import store
from wardfed_common.storage.state_folder import DECISIONS
from wardfed_deploy.containers import restarts, state_access

_OPTIONAL = (files.POLICY, files.COLUMNS, "policy-*.toml", "columns-*.toml")
_PARTS = (
    files.DESCRIPTION,
    files.SETTINGS,
    *_OPTIONAL,
    "*.crt",
    f"*{files.REQUEST}",
    "*.key",
    "*.pub",
    f"{files.ROSTERS}/*.json",
    *files.REVOCATIONS,
    f"{files.SHARED_KEYS}/*",
)


def hand_over(kit: Path, copy: Path, state: Path, user: str, owner: int | None = None) -> None:
    """`owner` is who must be able to open the results: by default, the kit's owner."""
    if not (ids := re.fullmatch(r"(\d+)(?::(\d+))?", user)):
        raise WardfedError(f"WARDFED_USER must be numbers, as `id` shows them: uid:gid, not {user}")
    uid, gid = int(ids[1]), int(ids[2] or ids[1])
    for path in kit.iterdir():  # or the node would run without its policy
        if any(fnmatch(path.name, pattern) for pattern in _OPTIONAL) and not path.exists():
            raise WardfedError(
                f"{path.name} is a link that leaves the kit: put the file itself there"
            )
    if slip := files.misplaced(kit):  # which the node could not tell from its copy
        raise WardfedError(slip)
    for old in [path for pattern in _PARTS for path in copy.glob(pattern)]:
        if not (kit / old.relative_to(copy)).exists():  # such as a key that has been retired
            old.unlink()
    for file in (path for pattern in _PARTS for path in kit.glob(pattern)):
        # The node may be running, so a file is its own before it is in place.
        incoming, target = copy / ".incoming", copy / file.relative_to(kit)
        store.write_file(incoming, [file.read_bytes()], 0o600)
        os.chown(incoming, uid, gid)
        target.parent.mkdir(parents=True, exist_ok=True)
        incoming.replace(target)
    for path in (copy, *copy.rglob("*")):
        os.chown(path, uid, gid, follow_symlinks=False)
    store.sync(copy)
    state_access.give(state, uid, gid, kit.stat().st_uid if owner is None else owner)


def _node(user: str) -> None:
    kit, copy, state = Path("/source"), Path("/kit"), Path("/state")
    if (kit / files.OWN_KEY).exists():  # a hospital: or whoever decided first would own it alone
        (state / DECISIONS).mkdir(exist_ok=True)
    hand_over(kit, copy, state, user)
    if restarts.FOLDER.exists():
        restarts.allow(restarts.FOLDER)
        os.chown(restarts.FOLDER, copy.stat().st_uid, copy.stat().st_gid)


def _demo(user: str) -> None:
    from wardfed_deploy.kits.federation import read_federation
    from wardfed_deploy.kits.provision import provision
    from wardfed_deploy.simulation import synthetic

    work, owner = Path("/authority"), Path("/owner").stat()
    synthetic.write_demo(work / "demo")
    federation = read_federation(work / "demo" / "federation.toml")
    provision(federation, work / "kits")
    store.write_file(Path("/study/study.toml"), [(work / "demo" / "study.toml").read_bytes()])
    for name in (node.name for node in federation.nodes()):
        hand_over(work / "kits" / name, Path("/kits", name), Path("/out", name), user, owner.st_uid)
    os.chown("/out", owner.st_uid, owner.st_gid)
    for table in (work / "demo" / "data").iterdir():
        store.write_file(Path("/data", table.stem, table.name), [table.read_bytes()])


if __name__ == "__main__":
    try:
        if sys.argv[2:] == ["demo"]:
            _demo(sys.argv[1])
        else:
            _node(sys.argv[1])
    except (WardfedError, OSError) as error:
        sys.exit(f"the kit could not be handed over: {error}")
