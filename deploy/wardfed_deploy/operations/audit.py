"""`wardfed audit`: checks a study's ledger offline, and names its first fault."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from cryptography import x509

from wardfed_common.crypto.identity import fingerprint_of, short_fingerprint
from wardfed_common.crypto.signatures import check_contribution, check_head
from wardfed_common.errors import WardfedError
from wardfed_common.names import checked_name
from wardfed_common.proposal import short
from wardfed_common.protocol.ledger import FORMAT, HEADS, LEDGER, Entry, digest_of, line_of
from wardfed_common.storage import store
from wardfed_common.wire_pb2 import FINISH, Contribution, Head, Layout, ServerState, Step
from wardfed_server.schedule import record_in

LONGEST_LINE = 16 << 20
_UNREADABLE = (
    LookupError,
    TypeError,
    AttributeError,
    RecursionError,
    OverflowError,
    json.JSONDecodeError,
)


@dataclass
class Audit:
    """What the entries so far have shown."""

    opening: Entry
    authority: x509.Certificate
    digests: list[bytes] = field(default_factory=list)
    members: set[str] = field(default_factory=set)
    certificates: dict[str, bytes] = field(default_factory=dict)
    signers: list[bytes] = field(default_factory=list)
    """The central server's certificate at each entry."""
    orders: list[Entry] = field(default_factory=list)
    sums: int = 0
    ending: Entry | None = None
    witnessed: int = 0

    @property
    def run(self) -> bytes:
        return bytes.fromhex(self.opening["run"])

    def describe(self) -> list[str]:
        state = "unfinished: it is running, or was interrupted"
        if self.ending:
            state = f"finished after {self.ending['rounds']} rounds: {self.ending['cause']}"
        return [
            f"The ledger is sound: {len(self.digests)} entries, with {self.sums} sealed sums.",
            f"The study {self.opening['study']} is {state}.",
            f"Members: {', '.join(sorted(self.members))}",
            *map(_order_line, self.orders),
            f"Study fingerprint: {self.opening['fingerprint']}",
            f"Key authority: {fingerprint_of(self.authority)}",
            f"  which other commands show as {short_fingerprint(self.authority)}",
            f"Head: {self.digests[-1].hex()}",
            f"Heads kept by hospitals that agree: {self.witnessed}",
        ]


def _order_line(entry: Entry) -> str:
    if entry["order"] == "propose":
        return f"Proposed by {entry['proposer']} at {entry['given']}: {short(entry['fingerprint'])}"
    order = f"{entry['order']} {entry.get('hospital', '')}".strip()
    return f"Coordinator's order at {entry['given']}: {order}" + f" ({entry['reason']})" * bool(
        entry["reason"]
    )


def audit(folder: Path, hospitals: Sequence[Path], authority: x509.Certificate | None) -> Audit:
    path = folder / LEDGER
    if not path.exists():
        raise WardfedError(f"there is no {path}: give the central server's STATE/<study> folder")
    # Read before the ledger, which a running server may lengthen.
    saved = store.load(record_in(folder))
    heads = [head for each in hospitals for head in _heads(each, _study_of(path))]
    found: Audit | None = None
    for number, line in enumerate(_lines(path), 1):
        try:
            found = _check(found, number, line)
        except _UNREADABLE:
            raise WardfedError(
                f"entry {number} of {path} has been changed: it is unreadable"
            ) from None
        except ValueError as error:
            raise WardfedError(f"entry {number} of {path} {error}") from None
    if found is None:
        raise WardfedError(f"{path} is empty: its entries have been removed")
    if authority and found.authority != authority:
        raise WardfedError(
            f"entry 1 of {path} names another key authority than the kit does: "
            "the ledger is forged, or the kit is another federation's"
        )
    _check_end(found, folder, ServerState.FromString(saved.body) if saved else None)
    for source, head in heads:
        _check_witness(found, source, head)
    return found


def _study_of(ledger: Path) -> str:
    """Its folder may have been copied under another name. A fault in it is named later."""
    with suppress(*_UNREADABLE, ValueError):
        return checked_name(json.loads(next(_lines(ledger), b""))["study"])
    return ledger.parent.name


def _lines(path: Path) -> Iterator[bytes]:
    """Leaves out a last line that is still being written, or that a crash cut short."""
    with path.open("rb") as file:
        while line := file.readline(LONGEST_LINE):
            if line.endswith(b"\n") or len(line) == LONGEST_LINE:
                yield line


def _check(found: Audit | None, number: int, line: bytes) -> Audit:
    if line.endswith(b"}\r\n"):
        raise ValueError("has been changed to Windows line endings: copy the file byte for byte")
    entry = json.loads(line.decode(errors="replace"))
    if entry["number"] != number:
        raise ValueError(f"is numbered {entry['number']}: an entry has been removed or reordered")
    if found is None:
        if not 1 <= entry["format"] <= FORMAT:
            raise ValueError(
                f"has format {entry['format']}: it is changed, or needs a newer wardfed"
            )
        found = Audit(entry, _certificate(entry["authority"]))
    if entry["previous"] != (found.digests[-1].hex() if found.digests else ""):
        raise ValueError("does not follow the one before: one of the two has been changed")
    digest = digest_of(entry)
    found.signers.append(
        entry["certificate"].encode() if "certificate" in entry else found.signers[-1]
    )
    try:
        signature = bytes.fromhex(entry["signature"])
        if line != line_of(entry | {"signature": signature.hex()}):
            raise ValueError("its bytes are not as they were written")
        _check_head(found, number, digest, signature)
    except ValueError as error:
        raise ValueError(f"has been changed or forged: {error}") from None
    found.digests.append(digest)
    if entry["kind"] == "study":
        found.members, found.ending = set(), None
    elif entry["kind"] == "order":  # a hospital can be dropped while the result is served
        found.orders.append(entry)
    elif found.ending:
        raise ValueError("comes after the end of the study")
    elif entry["kind"] == "members":
        found.members = found.members - set(entry["dropped"]) | set(entry["joined"])
    elif entry["kind"] == "sum":
        _check_sum(found, entry)
    else:
        found.ending = entry
    return found


def _certificate(pem: str) -> x509.Certificate:
    try:
        return x509.load_pem_x509_certificate(pem.encode())
    except (ValueError, x509.InvalidVersion):
        raise ValueError("has been changed: its key authority is unreadable") from None


def _check_head(found: Audit, entries: int, digest: bytes, signature: bytes) -> None:
    certificate = found.signers[min(entries, len(found.signers)) - 1]
    head = Head(entries=entries, digest=digest, signature=signature, certificate=certificate)
    check_head(found.authority, found.run, head)


def _check_sum(found: Audit, entry: Entry) -> None:
    since, wide, narrow, paired = entry["layout"]
    step = Step.Value(entry["step"].upper())
    layout = Layout(step=step, since=since, wide=wide, narrow=narrow, paired=paired)
    names = [each["hospital"] for each in entry["contributors"]]
    if len(set(names)) < len(names) or not set(names) <= found.members:
        raise ValueError("is forged: it counts a hospital twice, or one that is not a member")
    for each in entry["contributors"]:
        name = each["hospital"]
        if "certificate" in each:
            found.certificates[name] = each["certificate"].encode()
        fields = {key: each[key] for key in ("hospital", "exchange", "round", "basis")}
        try:
            fields |= {key: bytes.fromhex(each[key]) for key in ("digest", "signature")}
            mask_id = each["mask_id" if "mask_id" in each else "mask_key"]  # format 1's name
            made = Contribution(mask_id=bytes.fromhex(mask_id), **fields)
            check_contribution(found.authority, found.run, layout, made, found.certificates[name])
        except ValueError as error:
            raise ValueError(f"is forged: of the contribution from {name}, {error}") from None
    found.sums += 1


def _check_end(found: Audit, folder: Path, state: ServerState | None) -> None:
    """A chain cannot show that it was cut short. The files beside it can."""
    path, summary = folder / LEDGER, folder / "summary.json"
    owed, following = {}, f"entry {len(found.digests) + 1} of {path}"
    if state:
        unwritten = state.ledger_tail.count(b"\n")
        owed["the server's state"] = state.request.head.entries - unwritten
        confirmed = any(store.records_of(folder).glob(f"confirmed-*-{state.request.edition}"))
        if state.request.step == FINISH and confirmed:
            owed["the server's state"] = state.request.head.entries
    if summary.exists():
        try:
            owed[summary.name] = int(json.loads(summary.read_bytes())["ledger"]["entries"])
        except (*_UNREADABLE, ValueError):
            raise WardfedError(f"{summary} is damaged") from None
    for witness, entries in owed.items():
        if entries > len(found.digests):
            raise WardfedError(f"{following} has been removed: {witness} counts {entries}")
    with path.open("rb") as file:
        file.seek(-1, os.SEEK_END)
        if found.ending and summary.exists() and file.read() != b"\n":
            raise WardfedError(f"{following} comes after the end of the study")


def _heads(state: Path, study: str) -> Iterator[tuple[Path, Entry]]:
    """`state` is a hospital's state folder, or the study's folder in it."""
    path = state / HEADS if (state / HEADS).exists() else state / study / HEADS
    if not path.exists():
        raise WardfedError(f"{state} has no {HEADS}: give a hospital's STATE/<study> folder")
    try:
        yield from ((path, json.loads(line)) for line in _lines(path))
    except (*_UNREADABLE, ValueError):
        raise WardfedError(f"{path} is damaged") from None


def _check_witness(found: Audit, source: Path, head: Entry) -> None:
    try:
        entries, digest = head["entries"], bytes.fromhex(head["digest"])
        if head["run"] != found.opening["run"]:
            raise WardfedError(
                f"{source} saw another run: the server has replaced the whole ledger"
            )
        _check_head(found, entries, digest, bytes.fromhex(head["signature"]))
    except (*_UNREADABLE, ValueError):
        raise WardfedError(
            f"{source} holds a head that this ledger's server did not sign"
        ) from None
    if found.digests[entries - 1 : entries] != [digest]:
        raise WardfedError(
            f"the server has rewritten history: it signed another entry {entries}, "
            f"which {source} has kept"
        )
    found.witnessed += 1
