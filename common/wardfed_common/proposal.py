"""A proposal: a study file and the files that go with it, signed by a hospital or an analyst.

Local servers carry it, and cannot read it. Nothing in this module runs any of it.
"""

import codecs
import hashlib
import json
import re
import tokenize
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path, PurePosixPath

from google.protobuf.message import DecodeError

from wardfed_common.crypto.identity import Role, signer
from wardfed_common.crypto.kit import Kit
from wardfed_common.errors import WardfedError
from wardfed_common.names import is_name
from wardfed_common.payload import Payload
from wardfed_common.storage import store
from wardfed_common.wire_pb2 import Board, Files, Listing, Piece, Proposal

LARGEST = 48 << 20  # bytes: ResNet-18's weights fit
LARGEST_SOURCE = 1 << 20  # bytes, all of which are shown for approval and parsed by every node
PIECE = 1 << 20  # bytes that are fetched at once
MOST_FILES = 200
MOST_OPEN, MOST_OPEN_EACH = 100, 25
PROPOSALS_A_MINUTE = 30
STUDY_FILE = "study.toml"
PROPOSALS, RECORD, FILES = "_proposals", "proposal", "files"  # no study's name begins like that

_PART = r"\w([\w .-]{0,98}\w)?"
_PATH = re.compile(rf"({_PART}/){{0,8}}{_PART}", re.ASCII)
_COMPILED = (".pyc", ".pyd", ".so")  # Python would run these in place of the source that is shown


@dataclass(frozen=True)
class Contents:
    proposer: str
    files: Mapping[str, bytes]

    @property
    def fingerprint(self) -> str:
        digests = sorted(
            (path, hashlib.sha256(data).hexdigest()) for path, data in self.files.items()
        )
        return hashlib.sha256(json.dumps([self.proposer, digests]).encode()).hexdigest()

    def has_files_of(self, other: "Contents") -> bool:
        """Apart from the study file, as two editions do."""
        return {**self.files, STUDY_FILE: b""} == {**other.files, STUDY_FILE: b""}

    def unpack(self, folder: Path) -> Path:
        """Writes each file that is missing or has changed. Returns the study file."""
        for path, data in self.files.items():
            if not (file := folder / path).is_file() or file.read_bytes() != data:
                store.write_file(file, [data])
        return folder / STUDY_FILE


def signed(kit: Kit, files: Mapping[str, bytes]) -> Proposal:
    _check_files(files)
    box = kit.hide(Files(files=files).SerializeToString())
    check_size(len(box))
    return Proposal(box=box, certificate=kit.pem(), signature=kit.sign(_signed_text(box)))


def opened(kit: Kit, proposal: Proposal) -> Contents:
    check_size(len(proposal.box))
    try:
        text = _signed_text(proposal.box)
        who = signer(kit.authority, proposal.certificate, text, proposal.signature)
        if who.role != Role.HOSPITAL:
            raise ValueError("only a hospital or an analyst may propose a study")
        files = Files.FromString(kit.show(proposal.box)).files
    except (ValueError, DecodeError) as error:
        raise WardfedError(f"the proposal is altered or forged: {error}") from None
    _check_files(files)
    return Contents(who.name, dict(files))


def id_of(proposal: Proposal) -> bytes:
    return hashlib.sha256(proposal.SerializeToString()).digest()


def open_on(board: Board) -> dict[str, Listing]:
    """By their names, which are safe as folders."""
    listings = [each for each in board.listings if not each.closed and is_name(each.study)]
    return {each.study: each for each in listings[:MOST_OPEN]}


def short(fingerprint: str) -> str:
    """To compare by phone."""
    return "-".join(fingerprint[at : at + 4] for at in range(0, 24, 4))


def save(folder: Path, proposal: Proposal) -> None:
    store.save(folder / RECORD, Payload(proposal.SerializeToString()))


def load(folder: Path) -> Proposal:
    if not (saved := store.load(folder / RECORD)):
        raise store.Damaged(folder / RECORD, "is missing")
    return Proposal.FromString(saved.body)


def piece_of(folder: Path, listing: Listing, start: int) -> Piece:
    part = range(start, start + PIECE)
    return Piece(data=store.part_of_body(folder / RECORD, listing.size, part))


def fetched(listing: Listing, fetch: Callable[[Piece], Piece]) -> Proposal:
    whole = bytearray()
    for start in range(0, min(listing.size, LARGEST + PIECE), PIECE):
        whole += fetch(Piece(study=listing.study, start=start)).data[:PIECE]
    if hashlib.sha256(whole).digest() != listing.id:
        raise WardfedError("the central server sent another proposal than it lists")
    return Proposal.FromString(bytes(whole))


def check_size(size: int) -> None:
    if size > LARGEST:
        raise WardfedError(
            f"the proposal is over the limit of {LARGEST >> 20} MiB: have its factory read large "
            "files from a folder that each hospital has"
        )


def check_source_size(size: int) -> None:
    if size > LARGEST_SOURCE:
        raise WardfedError(
            f"the study and its code are over the limit of {LARGEST_SOURCE >> 20} MiB, and "
            "hospitals must read all of it: have them install the rest as a package"
        )


def is_source(path: str) -> bool:
    return path == STUDY_FILE or path.endswith(".py")


def _check_files(files: Mapping[str, bytes]) -> None:
    _check_paths(files)
    source = {path: data for path, data in files.items() if is_source(path)}
    check_source_size(sum(map(len, source.values())))
    for path, data in source.items():
        if not _is_plain(data):
            raise WardfedError(
                f"{path} could run as other text than is shown: save it as UTF-8, with Unix or "
                "Windows line endings, and name no other coding at its top"
            )


def _is_plain(source: bytes) -> bool:
    """Python's compiler and its readers of source disagree over other codings and a lone CR."""
    with suppress(SyntaxError, ValueError):
        coding = codecs.lookup(tokenize.detect_encoding(BytesIO(source).readline)[0]).name
        return coding in ("utf-8", "utf-8-sig") and not re.search(r"\0|\r(?!\n)", source.decode())
    return False


def _check_paths(files: Mapping[str, object]) -> None:
    if len(files) > MOST_FILES:
        raise WardfedError(f"the proposal has over {MOST_FILES} files")
    if STUDY_FILE not in files:
        raise WardfedError("the proposal has no study file")
    for path in files:
        if not _PATH.fullmatch(path):
            raise WardfedError(
                f"a proposal cannot hold {path[:200]!r}: a file must lie in the study's folder or "
                "below it, with a name of A-Z, a-z, 0-9 and '_', and within it ' ', '.' and '-'"
            )
        if path.lower().endswith(_COMPILED):
            raise WardfedError(f"a proposal cannot hold {path}, as nobody can read compiled code")
    paths = {PurePosixPath(path.lower()) for path in files}
    if len(paths) < len(files) or any(paths.intersection(path.parents) for path in paths):
        raise WardfedError(
            "two of the proposal's files, or a file and a folder, have the same name"
        )


def _signed_text(box: bytes) -> bytes:
    return b"wardfed proposal " + hashlib.sha256(box).digest()
