"""SEAL's BFV scheme, for additions only. No other module touches the bindings.

The bindings save and load by path, in zstd-compressed form. Ciphertexts travel instead as bare
coefficients of a fixed size, and SEAL's headers are put back here, so that SEAL never parses a
header or inflates a stream that came from another node.
"""

import math
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NewType

import numpy as np
import tenseal.sealapi as seal
import zstandard
from numpy.typing import NDArray

from wardfed_common.fixed_point import COEFFICIENT_BITS, HEADROOM_BITS

DEGREE = 4096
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
_POLYNOMIAL = 8 * DEGREE
SEEDED_SIZE = _POLYNOMIAL + _SEED
FULL_SIZE = 2 * _POLYNOMIAL

Ciphertext = NewType("Ciphertext", object)
Coefficients = NDArray[np.uint64]


class SecretKey:
    """The decryption key that hospitals share."""

    def __init__(self, saved: bytes) -> None:
        key = _load(seal.SecretKey(), saved)
        self._encryptor = seal.Encryptor(_context(), key)
        self._decryptor = seal.Decryptor(_context(), key)

    def encrypt(self, coefficients: Coefficients) -> bytes:
        """The seeded form: one polynomial, and the seed of the other."""
        body = _body(self._encryptor.encrypt_symmetric(_plaintext(coefficients)))
        start = len(_framing()[0])
        return body[start : start + _POLYNOMIAL] + body[-_SEED:]

    def decrypt(self, ciphertext: Ciphertext) -> Coefficients:
        plain = seal.Plaintext()
        self._decryptor.decrypt(ciphertext, plain)
        body, count = _body(plain), plain.coeff_count()  # trailing zeros are dropped
        coefficients = np.zeros(DEGREE, np.uint64)
        coefficients[:count] = np.frombuffer(body, "<u8", count, len(body) - 8 * count)
        return coefficients


def new_key() -> bytes:
    return _save(seal.KeyGenerator(_context()).secret_key())


def load(data: bytes) -> Ciphertext:
    """Raises ValueError unless `data` is a ciphertext, seeded or full."""
    seeded_head, seed_head, full_head = _framing()
    if len(data) == SEEDED_SIZE:
        body = b"".join([seeded_head, data[:_POLYNOMIAL], seed_head, data[_POLYNOMIAL:]])
    elif len(data) == FULL_SIZE:
        body = full_head + data
    else:
        raise ValueError("a ciphertext has the wrong size")
    try:
        ciphertext = _load(seal.Ciphertext(), _framed(body))
    except RuntimeError as error:
        raise ValueError(f"SEAL rejects a ciphertext: {error}") from None
    if ciphertext.is_transparent():
        raise ValueError("a ciphertext is not encrypted")
    return Ciphertext(ciphertext)


def dump(ciphertext: Ciphertext) -> bytes:
    return _body(ciphertext)[-FULL_SIZE:]


def add_into(total: Ciphertext, part: Ciphertext) -> None:
    _evaluator().add_inplace(total, part)


def subtract_plain(total: Ciphertext, coefficients: Coefficients) -> None:
    _evaluator().sub_plain_inplace(total, _plaintext(coefficients))


@cache
def _context() -> Any:
    parameters = seal.EncryptionParameters(seal.SCHEME_TYPE.BFV)
    parameters.set_poly_modulus_degree(DEGREE)
    parameters.set_coeff_modulus(seal.CoeffModulus.Create(DEGREE, [MODULUS_BITS]))
    parameters.set_plain_modulus(seal.Modulus(PLAIN_MODULUS))
    return seal.SEALContext(parameters, False, seal.SEC_LEVEL_TYPE.TC128)


@cache
def _evaluator() -> Any:
    return seal.Evaluator(_context())


@cache
def _framing() -> tuple[bytes, bytes, bytes]:
    """What SEAL writes before a seeded ciphertext, before its seed, and before a full one."""
    encryptor = seal.Encryptor(_context(), seal.KeyGenerator(_context()).secret_key())
    seeded, full = _body(encryptor.encrypt_zero_symmetric()), seal.Ciphertext()
    encryptor.encrypt_zero_symmetric(full)
    full_head = _body(full)[:-FULL_SIZE]
    start = len(full_head)
    return seeded[:start], seeded[start + _POLYNOMIAL : -_SEED], full_head


def _plaintext(coefficients: Coefficients) -> Any:
    count = len(coefficients)
    array = _framed(struct.pack("<Q", count) + coefficients.astype("<u8", copy=False).tobytes())
    no_parameters, scale = bytes(32), 1.0
    return _load(
        seal.Plaintext(), _framed(no_parameters + struct.pack("<Qd", count, scale) + array)
    )


@cache
def _magic_and_version() -> bytes:
    return _save(seal.Plaintext())[:5]


def _framed(body: bytes) -> bytes:
    """`body` under SEAL's header for an uncompressed object."""
    return _magic_and_version() + struct.pack("<3xQ", _HEADER + len(body)) + body


def _body(item: Any) -> bytes:
    return zstandard.decompress(_save(item)[_HEADER:], max_output_size=2 * FULL_SIZE)


def _save(item: Any) -> bytes:
    with _memory_file() as (fd, path):
        item.save(path)
        return os.pread(fd, os.fstat(fd).st_size, 0)


def _load(item: Any, data: bytes) -> Any:
    with _memory_file() as (fd, path):
        os.write(fd, data)
        item.load(_context(), path)
    return item


@contextmanager
def _memory_file() -> Iterator[tuple[int, str]]:
    fd = os.memfd_create("seal")
    try:
        yield fd, f"/proc/self/fd/{fd}"
    finally:
        os.close(fd)
