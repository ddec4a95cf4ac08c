"""The sealed sum: each hospital seals a vector, servers add, and hospitals open the total.

    seal     Enc(values ‖ checksum  +  mask)      a hospital, with the shared key
    add      Σ ciphertexts                        any server, with no key
    unlock   Σ ciphertexts − Σ masks              the central server, with its lock key
    open     Dec, then compare the checksum       a hospital

BFV is exact, so the total is the same for every tree and order of arrival. The mask is a second
lock: it keeps a candidate, or a cluster's sum, from a local server that also has the shared key.
The checksum is linear, so it adds up with the values; each contribution pads it with a number
that only hospitals can derive, so a missing or doubled one shows as well.

Vectors go through one ciphertext at a time, and no function here holds a whole sealed vector.
"""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from wardfed_common import bfv, fixed_point
from wardfed_common.attest import source_text
from wardfed_common.errors import WardfedError
from wardfed_common.fixed_point import Integers, Values
from wardfed_common.keys import HospitalKeys, mask_of, new_mask, stream
from wardfed_common.wire_pb2 import Contribution, Layout, Step, Sum

CAPACITY = bfv.DEGREE - 1  # the last coefficient is the checksum
PRIME = 2**31 - 1  # odd, so a sum that wrapped modulo 2^48 does not pass
_LOW_BITS = np.uint64(bfv.PLAIN_MODULUS - 1)
_SPARE_BITS = 64 - fixed_point.COEFFICIENT_BITS

Chunks = Iterable[bytes]


class BadPart(ValueError):
    """One of the parts given to `add` or `unlock` is not made of ciphertexts."""

    def __init__(self, index: int, cause: Exception) -> None:
        super().__init__(str(cause))
        self.index = index


def layout_of(values: Values, step: "Step.ValueType", since: int = 0) -> Layout:
    wide, narrow = len(values.wide), len(values.narrow)
    return Layout(step=step, since=since, wide=wide, narrow=narrow, paired=values.paired)


def chunk_count(layout: Layout) -> int:
    return -(-_length(layout) // CAPACITY)


def chunk_size(described: Sum) -> int:
    return bfv.SEEDED_SIZE if described.seeded else bfv.FULL_SIZE


def seal(
    values: Values, keys: HospitalKeys, run: bytes, layout: Layout, source: Contribution
) -> tuple[Sum, Iterator[bytes]]:
    """Raises OverflowError for a value that does not fit."""
    integers = fixed_point.encode(values)
    signed = Contribution()
    signed.CopyFrom(source)
    signed.mask_key, mask = new_mask(keys.lock)
    weights, pads = _weights(keys, run), _pads(keys, run, layout, [signed])

    def chunks() -> Iterator[bytes]:
        for index, pad in enumerate(pads):
            plain = np.zeros(bfv.DEGREE, np.int64)
            part = integers[index * CAPACITY : (index + 1) * CAPACITY]
            plain[: len(part)] = part
            plain[-1] = _checksum(plain[:-1], weights, pad)
            yield keys.bfv.encrypt((plain.view(np.uint64) + mask(bfv.DEGREE)) & _LOW_BITS)

    described = Sum(exchange=source.exchange, layout=layout, contributions=[signed], seeded=True)
    return described, chunks()


def add(parts: Sequence[Chunks]) -> Iterator[bytes]:
    return map(bfv.dump, _totals(parts))


def unlock(
    parts: Sequence[Chunks], contributions: Sequence[Contribution], lock: X25519PrivateKey
) -> Iterator[bytes]:
    """Adds the parts, and takes off the masks of everyone in them."""
    if len(contributions) > bfv.HOSPITAL_LIMIT:
        raise WardfedError(f"a sealed sum holds at most {bfv.HOSPITAL_LIMIT} hospitals")
    masks = [mask_of(each.mask_key, lock) for each in contributions]
    for total in _totals(parts):
        combined = np.zeros(bfv.DEGREE, np.uint64)
        for mask in masks:
            combined += mask(bfv.DEGREE)
        bfv.subtract_plain(total, combined & _LOW_BITS)
        yield bfv.dump(total)


def open_total(total: Sum, chunks: Chunks, keys: HospitalKeys, run: bytes) -> Values:
    """Raises ValueError unless the total is exactly the sum of the contributions that it lists."""
    if len({each.hospital for each in total.contributions}) < len(total.contributions):
        raise ValueError("it counts a hospital twice")
    weights, pads = _weights(keys, run), _pads(keys, run, total.layout, total.contributions)
    integers = np.empty((len(pads), CAPACITY), np.int64)
    for row, pad, chunk in zip(integers, pads, chunks, strict=True):
        plain = keys.bfv.decrypt(bfv.load(chunk)).view(np.int64)
        plain = plain << _SPARE_BITS >> _SPARE_BITS  # the upper half of the modulus is negative
        if plain[-1] % PRIME != _checksum(plain[:-1], weights, pad):
            raise ValueError(
                "its checksum is wrong, from a wrong key or mask, corruption, "
                "or a missing or doubled contribution"
            )
        row[:] = plain[:-1]
    layout = total.layout
    return fixed_point.decode(
        integers.ravel()[: _length(layout)], layout.wide, layout.narrow, layout.paired
    )


def _length(layout: Layout) -> int:
    return fixed_point.coefficients(layout.wide, layout.narrow, layout.paired)


def _totals(parts: Sequence[Chunks]) -> Iterator[bfv.Ciphertext]:
    sources = [iter(part) for part in parts]
    for first in sources[0]:
        index = 0
        try:
            total = bfv.load(first)
            for index in range(1, len(sources)):
                bfv.add_into(total, bfv.load(next(sources[index], b"")))
        except (ValueError, RuntimeError) as error:
            raise BadPart(index, error) from None
        yield total


def _checksum(values: Integers, weights: Integers, pad: int) -> int:
    return (int(np.sum(values % PRIME * weights % PRIME)) + int(pad)) % PRIME


def _weights(keys: HospitalKeys, run: bytes) -> Integers:
    words = stream(keys.secret, b"checksum" + run)(CAPACITY)
    return (words % np.uint64(PRIME - 1)).astype(np.int64) + 1  # never zero


def _pads(
    keys: HospitalKeys, run: bytes, layout: Layout, contributions: Iterable[Contribution]
) -> Integers:
    """For each chunk, the sum of pads bound to the study, sum, basis, hospital and round."""
    pads = np.zeros(chunk_count(layout), np.int64)
    for each in contributions:
        words = stream(keys.secret, b"pad " + source_text(run, layout, each))(len(pads))
        pads += (words % np.uint64(PRIME)).astype(np.int64)
    return pads
