"""A child's answer, and what a server checks before adding it."""

from collections.abc import Sequence
from dataclasses import dataclass

from wardfed_common.crypto import sealed_sum
from wardfed_common.crypto.keys import is_mask_key
from wardfed_common.crypto.kit import Kit
from wardfed_common.crypto.signatures import check_contribution
from wardfed_common.payload import Blob, Payload
from wardfed_common.wire_pb2 import EVALUATE, SET_UP, TRAIN, Answer, Member, Sum


@dataclass(frozen=True)
class Part:
    """A child's answer, with its ciphertexts."""

    answer: Answer
    blob: Blob

    @property
    def payload(self) -> Payload:
        return Payload(self.answer.SerializeToString(), (self.blob,))

    @property
    def hospitals(self) -> set[str]:
        return {each.hospital for each in self.answer.sum.contributions}


def fresh(total: Sum) -> set[str]:
    """The hospitals whose contribution was made for this very sum."""
    return {each.hospital for each in total.contributions if each.exchange == total.exchange}


def malformed(answer: Answer, blobs: Sequence[Blob], members: Sequence[Member]) -> str | None:
    described = answer.sum
    names = [each.hospital for each in described.contributions]
    if len(set(names)) < len(names) or not set(names) <= {member.name for member in members}:
        return "it answered in the name of another hospital"
    size = sealed_sum.chunk_count(described.layout) * sealed_sum.chunk_size(described)
    if not size or [blob.size for blob in blobs] != [size]:
        return "its ciphertexts do not have the size that it declared"
    if described.exchange != answer.exchange or not fresh(described):
        return "its answer has nothing for this exchange"
    if described.layout.step not in (SET_UP, TRAIN, EVALUATE) or not answer.HasField("report"):
        return "its answer is incomplete"
    if not all(each.certificate.isascii() for each in described.contributions):
        return "its certificate is not text"
    if not all(is_mask_key(each.mask_key) for each in described.contributions):
        return "its second lock has no valid key"
    return None


def unsigned(kit: Kit, run: bytes, child: str, described: Sum, blob: Blob) -> str | None:
    """A hospital's own parent checks what will go into the ledger in its name.

    The certificate goes further up only with a set-up, which is where the ledger records it.
    """
    made = described.contributions[0]
    if made.hospital != child:
        return None
    try:
        check_contribution(kit.authority, run, described.layout, made, made.certificate)
    except ValueError as error:
        return str(error)
    if described.layout.step != SET_UP:
        made.ClearField("certificate")
    return None if made.digest == blob.digest else "it signed other ciphertexts"
