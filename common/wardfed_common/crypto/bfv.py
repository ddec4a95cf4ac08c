"""SEAL's BFV scheme, for additions only. No other module touches the bindings.

The bindings save and load by path, in zstd-compressed form. Ciphertexts travel instead as bare
coefficients of a fixed size, and SEAL's headers are put back here, so that SEAL never parses a
header or inflates a stream that came from another node.
"""

import ctypes
import io
import math
import os
import struct
import threading
from collections.abc import Sequence
from functools import cache, cached_property
from typing import Any, NewType

import numpy as np
import tenseal.sealapi as seal
import zstandard
from numpy.typing import NDArray

from wardfed_common.crypto.fixed_point import COEFFICIENT_BITS, HEADROOM_BITS
from wardfed_common.payload import Buffer

DEGREES = (4096, 16384)  # the first pads a short vector less, and the second is faster
MODULUS_BITS = 60
PLAIN_MODULUS = 1 << COEFFICIENT_BITS

# A sum decrypts while its noise is below q/2t. SEAL's error is a centred binomial of 21 coin
# pairs, and encoding rounds by at most a half: both are sub-Gaussian, so Hoeffding's bound gives
# the number of additions at which a coefficient fails with probability 2^-64.
NOISE_CEILING = 2 ** (MODULUS_BITS - COEFFICIENT_BITS - 1) - 1
NOISE_VARIANCE = 21 / 2 + 1 / 4
NOISE_LIMIT = int(NOISE_CEILING**2 / (2 * NOISE_VARIANCE * math.log(2**65)))
HOSPITAL_LIMIT = min(NOISE_LIMIT, 2**HEADROOM_BITS)

_HEADER = 16
_SEED = 64
_CLOSE_ON_EXEC = 1

Ciphertext = NewType("Ciphertext", object)
Coefficients = NDArray[np.uint64]


class Ring:
    """Ciphertexts of one degree, and all that can be done to them without a key."""

    def __init__(self, degree: int) -> None:
        self.degree = degree
        self.seeded_size, self.full_size = 8 * degree + _SEED, 16 * degree

    def new_key(self) -> bytes:
        return _save(seal.KeyGenerator(self._context).secret_key())

    def load(self, data: Buffer) -> Ciphertext:
        """Raises ValueError unless `data` is a ciphertext, seeded or full."""
        seeded_head, seed_head, full_head = self._framing
        if len(data) == self.seeded_size:
            body: list[Buffer] = [seeded_head, memoryview(data)[:-_SEED], seed_head, data[-_SEED:]]
        elif len(data) == self.full_size:
            body = [full_head, data]
        else:
            raise ValueError("a ciphertext has the wrong size")
        try:
            ciphertext = self._load(seal.Ciphertext(), _framed(body))
        except RuntimeError as error:
            raise ValueError(f"SEAL rejects a ciphertext: {error}") from None
        if ciphertext.is_transparent():
            raise ValueError("a ciphertext is not encrypted")
        return Ciphertext(ciphertext)

    def dump(self, ciphertext: Ciphertext) -> Buffer:
        return memoryview(_body(ciphertext))[-self.full_size :]

    def add_into(self, total: Ciphertext, part: Ciphertext) -> None:
        self._evaluator.add_inplace(total, part)

    def subtract_plain(self, total: Ciphertext, coefficients: Coefficients) -> None:
        self._evaluator.sub_plain_inplace(total, self._plaintext(coefficients))

    @cached_property
    def _context(self) -> Any:
        parameters = seal.EncryptionParameters(seal.SCHEME_TYPE.BFV)
        parameters.set_poly_modulus_degree(self.degree)
        parameters.set_coeff_modulus(seal.CoeffModulus.Create(self.degree, [MODULUS_BITS]))
        parameters.set_plain_modulus(seal.Modulus(PLAIN_MODULUS))
        return seal.SEALContext(parameters, False, seal.SEC_LEVEL_TYPE.TC128)

    @cached_property
    def _evaluator(self) -> Any:
        return seal.Evaluator(self._context)

    @cached_property
    def _framing(self) -> tuple[bytes, bytes, bytes]:
        """What SEAL writes before a seeded ciphertext, before its seed, and before a full one."""
        encryptor = seal.Encryptor(self._context, seal.KeyGenerator(self._context).secret_key())
        seeded, full = _body(encryptor.encrypt_zero_symmetric()), seal.Ciphertext()
        encryptor.encrypt_zero_symmetric(full)
        full_head = _body(full)[: -self.full_size]
        start = len(full_head)
        return seeded[:start], seeded[start + 8 * self.degree : -_SEED], full_head

    def _plaintext(self, coefficients: Coefficients) -> Any:
        count, no_parameters, scale = len(coefficients), bytes(32), 1.0
        array = _framed(
            [struct.pack("<Q", count), coefficients.astype("<u8", copy=False).data.cast("B")]
        )
        body = [no_parameters, struct.pack("<Qd", count, scale), *array]
        return self._load(seal.Plaintext(), _framed(body))

    def _load(self, item: Any, pieces: Sequence[Buffer]) -> Any:
        fd = _files.inward.fileno()
        os.ftruncate(fd, os.pwritev(fd, pieces, 0))
        item.load(self._context, f"/proc/self/fd/{fd}")
        return item


RINGS = tuple(Ring(degree) for degree in DEGREES)


class SecretKey:
    """The decryption key that hospitals share, for one ring."""

    def __init__(self, ring: Ring, saved: bytes) -> None:
        key = ring._load(seal.SecretKey(), [saved])
        self._ring = ring
        self._encryptor = seal.Encryptor(ring._context, key)
        self._decryptor = seal.Decryptor(ring._context, key)

    def encrypt(self, coefficients: Coefficients) -> bytes:
        """The seeded form: one polynomial, and the seed of the other."""
        ring = self._ring
        body = memoryview(_body(self._encryptor.encrypt_symmetric(ring._plaintext(coefficients))))
        return b"".join([body[len(ring._framing[0]) :][: 8 * ring.degree], body[-_SEED:]])

    def decrypt(self, ciphertext: Ciphertext) -> Coefficients:
        plain = seal.Plaintext()
        self._decryptor.decrypt(ciphertext, plain)
        plain.resize(self._ring.degree)  # decryption drops trailing zeros
        body = _body(plain)
        return np.frombuffer(body, "<u8", offset=len(body) - 8 * self._ring.degree)


class _Files(threading.local):
    """Each thread's files in memory, to and from SEAL."""

    def __init__(self) -> None:
        # From the C library, as conda's builds of Python have no `os.memfd_create`.
        fds = (ctypes.CDLL(None).memfd_create(b"seal", _CLOSE_ON_EXEC) for _ in range(2))
        self.inward, self.outward = (io.FileIO(fd, "r+") for fd in fds)
        self.unzstd = zstandard.ZstdDecompressor()


_files = _Files()


@cache
def _magic_and_version() -> bytes:
    return _save(seal.Plaintext())[:5]


def _framed(body: Sequence[Buffer]) -> list[Buffer]:
    """`body` under SEAL's header for an uncompressed object."""
    return [_magic_and_version() + struct.pack("<3xQ", _HEADER + sum(map(len, body))), *body]


def _body(item: Any) -> bytes:
    largest = RINGS[-1].full_size + 256
    return _files.unzstd.decompress(memoryview(_save(item))[_HEADER:], max_output_size=largest)


def _save(item: Any) -> bytes:
    fd = _files.outward.fileno()
    item.save(f"/proc/self/fd/{fd}")
    return os.pread(fd, os.fstat(fd).st_size, 0)
