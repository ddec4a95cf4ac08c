"""The sealed sum: each hospital seals a vector, servers add, and hospitals open the total.

    seal     Enc(values ‖ checksum  +  mask)      a hospital, with the shared key
    add      Σ ciphertexts                        any server, with no key
    unlock   Σ ciphertexts − Σ masks              the central server, with its lock key
    open     Dec, then compare the checksum       a hospital

BFV is exact, so the total is the same for every tree and order of arrival. The mask is a second
lock: it keeps a candidate, or a cluster's sum, from a local server that also has the shared key.
The checksum is a weighted sum, so it adds up with the values; each contribution pads it with a
number that only hospitals can derive, so a missing or doubled one shows as well.

Vectors go through one ciphertext at a time, and no function here holds a whole sealed vector.
"""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from wardfed_common.crypto import bfv, fixed_point
from wardfed_common.crypto.fixed_point import Integers, Values
from wardfed_common.crypto.keys import HospitalKeys, mask_of, new_mask, stream, words_for
from wardfed_common.crypto.signatures import source_texts
from wardfed_common.errors import WardfedError
from wardfed_common.payload import Buffer
from wardfed_common.wire_pb2 import Contribution, Layout, Step, Sum

LONG = 100_000  # coefficients, from which the larger ring pays for its padding
PRIME = 2**31 - 1  # odd, so a sum that wrapped modulo 2^48 does not pass
_LOW_BITS = np.uint64(bfv.PLAIN_MODULUS - 1)
_SPARE_BITS = 64 - fixed_point.COEFFICIENT_BITS

Chunks = Iterable[Buffer]


class BadPart(ValueError):
    """One of the parts given to `add` or `unlock` is not made of ciphertexts."""

    def __init__(self, index: int, cause: Exception) -> None:
        super().__init__(str(cause))
        self.index = index


def layout_of(values: Values, step: "Step.ValueType", since: int = 0) -> Layout:
    wide, narrow = len(values.wide), len(values.narrow)
    return Layout(step=step, since=since, wide=wide, narrow=narrow, paired=values.paired)


def ring_of(layout: Layout) -> bfv.Ring:
    return bfv.RINGS[_length(layout) >= LONG]


def chunk_count(layout: Layout) -> int:
    capacity = ring_of(layout).degree - 1  # the last coefficient is the checksum
    return -(-_length(layout) // capacity)


def chunk_size(described: Sum) -> int:
    ring = ring_of(described.layout)
    return ring.seeded_size if described.seeded else ring.full_size


def seal(
    values: Values, keys: HospitalKeys, run: bytes, layout: Layout, source: Contribution
) -> tuple[Sum, Chunks]:
    """Raises OverflowError for a value that does not fit."""
    integers, ring = fixed_point.encode(values), ring_of(layout)
    signed = Contribution()
    signed.CopyFrom(source)
    signed.mask_key, mask = new_mask(keys.lock)
    weights, pads = _weights(keys, run, ring), _pads(keys, run, layout, [signed])

    def chunks() -> Chunks:
        for index, pad in enumerate(pads):
            part = integers[index * len(weights) :][: len(weights)]
            plain = mask(ring.degree).view(np.int64).copy()
            plain[: len(part)] += part
            plain[-1:] += _checksum(part, weights[: len(part)], pad)
            yield keys.bfv[ring].encrypt(plain.view(np.uint64) & _LOW_BITS)

    described = Sum(exchange=source.exchange, layout=layout, contributions=[signed], seeded=True)
    return described, chunks()


def add(parts: Sequence[Chunks], layout: Layout) -> Chunks:
    ring = ring_of(layout)
    return map(ring.dump, _totals(parts, ring))


def unlock(parts: Sequence[Chunks], described: Sum, lock: X25519PrivateKey) -> Chunks:
    """Adds the parts, and takes off the masks of everyone in them."""
    if len(described.contributions) > bfv.HOSPITAL_LIMIT:
        raise WardfedError(f"a sealed sum holds at most {bfv.HOSPITAL_LIMIT} hospitals")
    masks = [mask_of(each.mask_key, lock) for each in described.contributions]
    ring = ring_of(described.layout)
    for total in _totals(parts, ring):
        combined = np.zeros(ring.degree, np.uint64)
        for mask in masks:
            combined += mask(ring.degree)
        ring.subtract_plain(total, combined & _LOW_BITS)
        yield ring.dump(total)


def open_total(total: Sum, chunks: Chunks, keys: HospitalKeys, run: bytes) -> Values:
    """Raises ValueError unless the total is exactly the sum of the contributions that it lists."""
    if len({each.hospital for each in total.contributions}) < len(total.contributions):
        raise ValueError("it counts a hospital twice")
    layout, ring = total.layout, ring_of(total.layout)
    weights, pads = _weights(keys, run, ring), _pads(keys, run, layout, total.contributions)
    integers = np.empty((len(pads), len(weights)), np.int64)
    for row, pad, chunk in zip(integers, pads, chunks, strict=True):
        plain = keys.bfv[ring].decrypt(ring.load(chunk)).view(np.int64)
        plain = plain << _SPARE_BITS >> _SPARE_BITS  # the upper half of the modulus is negative
        if plain[-1] % PRIME != _checksum(plain[:-1], weights, pad):
            raise ValueError(
                "its checksum is wrong, from a wrong key or mask, corruption, "
                "or a missing or doubled contribution"
            )
        row[:] = plain[:-1]
    return fixed_point.decode(
        integers.ravel()[: _length(layout)], layout.wide, layout.narrow, layout.paired
    )


def _length(layout: Layout) -> int:
    return fixed_point.coefficients(layout.wide, layout.narrow, layout.paired)


def _totals(parts: Sequence[Chunks], ring: bfv.Ring) -> Iterator[bfv.Ciphertext]:
    sources = [iter(part) for part in parts]
    for first in sources[0]:
        index = 0
        try:
            total = ring.load(first)
            for index in range(1, len(sources)):
                ring.add_into(total, ring.load(next(sources[index], b"")))
        except (ValueError, RuntimeError) as error:
            raise BadPart(index, error) from None
        yield total


def _checksum(values: Integers, weights: Integers, pad: int) -> int:
    """(Σ value · weight + pad) mod PRIME, without a slow remainder for each value.

    The sum is below 2^92. Integers give its low 64 bits exactly, and floats the rest.
    """
    low, rough = int(values @ weights), int(values.astype(float) @ weights.astype(float))
    return (low + ((rough - low + 2**63) >> 64 << 64) + int(pad)) % PRIME


def _weights(keys: HospitalKeys, run: bytes, ring: bfv.Ring) -> Integers:
    words = stream(keys.secret, b"checksum" + run)(ring.degree - 1)
    return (words % np.uint64(PRIME - 1)).astype(np.int64) + 1  # never zero


def _pads(
    keys: HospitalKeys, run: bytes, layout: Layout, contributions: Iterable[Contribution]
) -> Integers:
    """For each chunk, the sum of pads, each bound to where its contribution belongs."""
    count = chunk_count(layout)
    words = words_for(keys.secret, b"pad", source_texts(run, layout, contributions), count)
    pads: Integers = np.sum(words % np.uint64(PRIME), axis=0, dtype=np.int64)
    return pads
