"""The keys of a sealed sum, and what is derived from them."""

import hashlib
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESSIV
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from numpy.typing import NDArray

from wardfed_common.crypto import bfv
from wardfed_common.wire_pb2 import SharedKey

Stream = Callable[[int], bfv.Coefficients]
"""Gives the next so many uniform 64-bit words."""

_SECRET = 32
_STATE = b"basis"  # saved studies have their state under a key of this name
_ANY_LOCK = X25519PrivateKey.generate()


@dataclass(frozen=True, repr=False)
class HospitalKeys:
    bfv: Mapping[bfv.Ring, bfv.SecretKey]
    secret: bytes
    """Shared by all hospitals, for checksums and the state that servers carry for them."""
    lock: X25519PublicKey
    """The central server's: only it can take a mask off."""


def new_shared_key() -> bytes:
    rings = {ring.degree: ring.new_key() for ring in bfv.RINGS}
    return SharedKey(secret=os.urandom(_SECRET), rings=rings).SerializeToString()


def hashed_values(key: bytes, values: NDArray[Any]) -> NDArray[np.uint32]:
    """A keyed hash of each value of eight bytes: AES on one block, as a pseudorandom function."""
    blocks = np.column_stack([values, np.zeros_like(values)]).tobytes()
    hashes = Cipher(algorithms.AES(key), modes.ECB()).encryptor().update(blocks)
    return np.frombuffer(hashes, "<u4")[::4].copy()


def key_id(shared_key: bytes) -> str:
    return hashlib.sha256(b"wardfed key id" + shared_key).hexdigest()[:16]


def hospital_keys(shared_key: bytes, lock: bytes) -> HospitalKeys:
    saved = SharedKey.FromString(shared_key)
    rings = {ring: bfv.SecretKey(ring, saved.rings[ring.degree]) for ring in bfv.RINGS}
    return HospitalKeys(rings, saved.secret, X25519PublicKey.from_public_bytes(lock))


def derive(secret: bytes, purpose: bytes) -> bytes:
    return HKDF(SHA256(), length=32, salt=None, info=b"wardfed " + purpose).derive(secret)


def stream(secret: bytes, purpose: bytes) -> Stream:
    cipher = Cipher(algorithms.AES(derive(secret, purpose)), modes.CTR(bytes(16))).encryptor()
    return lambda count: np.frombuffer(cipher.update(bytes(8 * count)), "<u8")


def words_for(
    secret: bytes, purpose: bytes, texts: Iterable[bytes], count: int
) -> bfv.Coefficients:
    """A row of uniform words for each text, from SHAKE256 under a key: cheap for many texts."""
    key = derive(secret, purpose)
    words = b"".join([hashlib.shake_256(key + text).digest(8 * count) for text in texts])
    return np.frombuffer(words, "<u8").reshape(-1, count)


def new_mask(lock: X25519PublicKey) -> tuple[bytes, Stream]:
    """A one-time mask, and the public key from which the central server can make it again."""
    once = X25519PrivateKey.generate()
    public = once.public_key().public_bytes_raw()
    return public, stream(once.exchange(lock), b"mask" + public)


def mask_of(public: bytes, lock: X25519PrivateKey) -> Stream:
    return stream(lock.exchange(X25519PublicKey.from_public_bytes(public)), b"mask" + public)


def is_mask_key(public: bytes) -> bool:
    try:
        _ANY_LOCK.exchange(X25519PublicKey.from_public_bytes(public))
    except ValueError:  # the wrong size, or a point of small order
        return False
    return True


def for_hospitals(keys: HospitalKeys, run: bytes, plain: bytes) -> bytes:
    """Encrypts what servers only carry. Equal texts give equal bytes, so a server can take the
    one that most hospitals sent."""
    return AESSIV(derive(keys.secret, _STATE + run)).encrypt(plain, None)


def from_hospitals(keys: HospitalKeys, run: bytes, sealed: bytes) -> bytes:
    return AESSIV(derive(keys.secret, _STATE + run)).decrypt(sealed, None)
