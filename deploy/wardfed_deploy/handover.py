"""The one step that runs as root in a container: it gives a node's user its kit and state folder.

python -m wardfed_deploy.handover UID:GID            /source goes to /kit
python -m wardfed_deploy.handover UID:GID demo       provisions the demo, for every node
"""

import os
import re
import sys
from pathlib import Path

from wardfed_common import kit as files
from wardfed_common import store
from wardfed_common.errors import WardfedError

_OPTIONAL = (files.POLICY, files.COLUMNS)
_PARTS = (
    files.DESCRIPTION,
    *_OPTIONAL,
    "*.crt",
    "*.key",
    "*.pub",
    f"{files.ROSTERS}/*",
    f"{files.SHARED_KEYS}/*",
)


def hand_over(kit: Path, copy: Path, state: Path, user: str) -> None:
    if not (ids := re.fullmatch(r"(\d+)(?::(\d+))?", user)):
        raise WardfedError(f"WARDFED_USER must be numbers, as `id` shows them: uid:gid, not {user}")
    for name in (name for name in _OPTIONAL if not (kit / name).exists()):
        if (kit / name).is_symlink():  # or the node would run without its policy
            raise WardfedError(f"{name} is a link that leaves the kit: put the file itself there")
        (copy / name).unlink(missing_ok=True)
    for file in (path for pattern in _PARTS for path in kit.glob(pattern)):
        store.write_file(copy / file.relative_to(kit), [file.read_bytes()], 0o600)
    state.mkdir(exist_ok=True)
    for path in (copy, state, *copy.rglob("*"), *state.rglob("*")):
        os.chown(path, int(ids[1]), int(ids[2] or ids[1]), follow_symlinks=False)


def _demo(user: str) -> None:
    from wardfed_deploy import synthetic
    from wardfed_deploy.federation import read_federation
    from wardfed_deploy.provision import provision

    work = Path("/authority")
    synthetic.write_demo(work / "demo")
    federation = read_federation(work / "demo" / "federation.toml")
    provision(federation, work / "kits")
    store.write_file(Path("/study/study.toml"), [(work / "demo" / "study.toml").read_bytes()])
    for name in (node.name for node in federation.nodes()):
        hand_over(work / "kits" / name, Path("/kits", name), Path("/out", name), user)
    for table in (work / "demo" / "data").iterdir():
        store.write_file(Path("/data", table.stem, table.name), [table.read_bytes()])


if __name__ == "__main__":
    try:
        if sys.argv[2:] == ["demo"]:
            _demo(sys.argv[1])
        else:
            hand_over(Path("/source"), Path("/kit"), Path("/state"), sys.argv[1])
    except (WardfedError, OSError) as error:
        sys.exit(f"the kit could not be handed over: {error}")
