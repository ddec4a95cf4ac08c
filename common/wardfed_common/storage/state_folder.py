"""A node's state folder, which holds its results too, is its owner's alone."""

import os
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from wardfed_common.errors import WardfedError
from wardfed_common.logs import log
from wardfed_common.storage import store
from wardfed_common.systems import flush_to_disk

PRIVATE = 0o077  # as a umask
IMAGE_ID = 10001  # of the image's own user, and of its group
LENT = 0o770  # the mode of a folder that an operator shares with a node in a container
LOG = "node.log"
DECISIONS = "_decisions"
OWNER = "_owner.json"

_EARLY = (LOG, store.LOCK, DECISIONS, OWNER)  # may be there before any study
_FILES = (*_EARLY, "_privacy-spent", "_released", "_proposals")
_RECORDS = ("hospital", "server", "local-server", ".privacy/secret", ".keys")


@contextmanager
def occupied(folder: Path) -> Iterator[None]:
    """For a node's whole process: whatever it writes meanwhile is private."""
    check_writable(folder)
    with store.claimed(folder):
        lent = _is_lent(folder)
        before = os.umask(0o022 if lent else PRIVATE)
        try:
            if not lent:
                close(folder)
            yield
        finally:
            os.umask(before)


def check_writable(folder: Path) -> None:
    """Leaves nothing behind."""
    nearest = next(each for each in (folder, *folder.parents) if each.exists())
    try:
        with tempfile.TemporaryFile(dir=nearest, buffering=0) as probe:
            probe.write(b"\0")
    except OSError as error:
        raise WardfedError(f"cannot write in {nearest}: {error.strerror}") from None


def write_for_node(path: Path, data: bytes) -> None:
    """From a command. The node can read it, whoever runs that command and whatever their umask."""
    try:
        with suppress(FileExistsError):
            path.parent.mkdir(0o700)
            _give(path.parent, path.parent.parent.stat())
            store.sync(path.parent.parent)
        folder = path.parent.stat()
        fd, draft = tempfile.mkstemp(".draft", ".", path.parent)
        try:
            with os.fdopen(fd, "wb") as file:
                os.fchmod(fd, 0o644 if stat.S_IMODE(folder.st_mode) == LENT else 0o600)
                _give(Path(draft), folder)
                file.write(data)
                file.flush()
                flush_to_disk(fd)
            Path(draft).replace(path)
        finally:
            Path(draft).unlink(missing_ok=True)
    except OSError as error:
        raise store.Unsaved(path, error) from None
    store.sync(path.parent)


def _give(path: Path, like: os.stat_result) -> None:
    if os.geteuid() == 0:
        with suppress(PermissionError):  # a container's root may lack the right
            os.chown(path, like.st_uid, like.st_gid, follow_symlinks=False)


def own_entries(folder: Path) -> list[Path]:
    """What wardfed has put in a folder, which may hold other things too."""
    return [entry for entry in folder.iterdir() if entry.name in _FILES or _is_study(entry)]


def is_new(folder: Path) -> bool:
    return not folder.is_dir() or all(entry.name in _EARLY for entry in own_entries(folder))


def close(folder: Path) -> None:
    """Takes away other users' access to wardfed's files, and to a folder that has no others."""
    entries = own_entries(folder)
    paths = [*entries, *(p for entry in entries for p in entry.rglob("*") if not p.is_symlink())]
    if len(entries) == len(list(folder.iterdir())) and not folder.stat().st_mode & stat.S_ISVTX:
        paths.append(folder)
    foreign = []
    for path in paths:
        if (mode := path.stat().st_mode) & PRIVATE:
            try:
                path.chmod(stat.S_IMODE(mode) & ~PRIVATE)
            except PermissionError:
                foreign.append(path)
    if foreign:
        log.warning(f"other users may read {foreign[0]}: its owner must run `chmod -R go-rwx`")


def _is_study(entry: Path) -> bool:
    with suppress(PermissionError):  # such as lost+found
        return any((store.records_of(entry) / name).is_file() for name in _RECORDS)
    return False


def _is_lent(folder: Path) -> bool:
    """In a container. The folder itself keeps others out, and its owner must read what is in it."""
    found = folder.stat()
    return (
        found.st_uid != os.geteuid()
        and found.st_gid == IMAGE_ID
        and IMAGE_ID in (os.getegid(), *os.getgroups())
        and not found.st_mode & stat.S_IRWXO
    )
