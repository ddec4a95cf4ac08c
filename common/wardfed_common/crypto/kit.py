"""A kit: the folder of keys and addresses of one node, from enrolment and provisioning."""

import hmac
import json
import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cached_property
from pathlib import Path
from typing import Self, TypeVar

from cryptography import x509
from cryptography.exceptions import InvalidTag, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.serialization import Encoding, load_pem_private_key

from wardfed_common.addresses import split_address
from wardfed_common.config import Name, S, Settings, parse_settings
from wardfed_common.crypto.identity import Identity, Role, identity_of, sign
from wardfed_common.errors import WardfedError
from wardfed_common.names import SERVER, is_name

FORMAT = 2
WARNING_TIME = timedelta(days=60)

DESCRIPTION = "kit.json"
AUTHORITY = "authority.crt"
CERTIFICATE = "node.crt"
REQUEST = ".csr"  # after the node's name
SETTINGS = "settings.hpke"  # hospitals' and the central server's: a secret, encrypted to the node
ROSTERS = "roster"  # the central server's: 1.json, 2.json and so on; the last one holds
REVOKED = ".revoked"  # after a node's name, beside the rosters. No later roster undoes it.
OWN_KEY = "own.key"  # one hospital's alone
COLUMNS = "columns.toml"  # optional, and written by the hospital
POLICY = "policy.toml"  # a hospital's, which it writes itself
LOCK_KEY = "lock.key"  # in format 1, the central server's
LOCK = "lock.pub"  # in format 1, hospitals'
SHARED_KEYS = "shared-keys"  # in format 1, hospitals': the decryption keys, by id

# A revocation must hold wherever a slip with `cp -R` has put it.
REVOCATIONS = tuple(
    f"{place}*{REVOKED}"
    for place in (f"{ROSTERS}/", f"{ROSTERS}/{ROSTERS}/", f"{SERVER}/{ROSTERS}/", "")
)

HPKE = hpke.Suite(hpke.KEM.P256, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)  # RFC 9180
HPKE_INFO = b"wardfed settings secret"
_NONCE = 12


class Description(Settings):
    format: int = FORMAT
    federation: Name
    address: str | None = None
    parent_address: str | None = None

    @property
    def port(self) -> int:
        return split_address(str(self.address))[1]


class Roster(Settings):
    format: int = FORMAT
    hospitals: dict[Name, tuple[Name, ...]]
    """Each with the local servers above it."""
    analysts: dict[Name, tuple[Name, ...]]
    revoked: tuple[Name, ...] = ()

    def without(self, revoked: Iterable[str]) -> Self:
        gone = {*self.revoked, *revoked}
        hospitals, analysts = (
            {name: route for name, route in nodes.items() if name not in gone}
            for nodes in (self.hospitals, self.analysts)
        )
        left = {"hospitals": hospitals, "analysts": analysts, "revoked": tuple(sorted(gone))}
        return self.model_copy(update=left)


@dataclass(frozen=True, repr=False)
class Kit:
    folder: Path
    description: Description
    identity: Identity
    authority: x509.Certificate
    certificate: x509.Certificate
    key: EllipticCurvePrivateKey
    key_file: str

    @property
    def name(self) -> str:
        return self.identity.name

    def read(self, file: str) -> bytes:
        return _read(self.folder / file)

    def pem(self) -> bytes:
        return self.certificate.public_bytes(Encoding.PEM)

    def authority_pem(self) -> bytes:
        return self.authority.public_bytes(Encoding.PEM)

    def sign(self, data: bytes) -> bytes:
        return sign(self.key, data)

    def tag(self, purpose: bytes, data: bytes) -> bytes:
        """A name for `data` that only this hospital can work out."""
        return _tag(read_secret(self.folder / OWN_KEY), purpose, data)

    def settings_tag(self, data: bytes) -> bytes:
        """A name for `data` that the hospitals and the central server alone can work out."""
        return _tag(self._settings_secret, b"settings", data)

    def hide(self, data: bytes) -> bytes:
        """From all but the hospitals and the central server."""
        nonce = os.urandom(_NONCE)
        return nonce + self._proposal_cipher().encrypt(nonce, data, None)

    def show(self, box: bytes) -> bytes:
        try:
            return self._proposal_cipher().decrypt(box[:_NONCE], box[_NONCE:], None)
        except InvalidTag:
            raise ValueError("it was not encrypted for this federation") from None

    def _proposal_cipher(self) -> AESGCM:
        from wardfed_common.crypto.keys import derive

        return AESGCM(derive(self._settings_secret, b"proposal"))

    @cached_property
    def _settings_secret(self) -> bytes:
        if not (self.folder / SETTINGS).exists() and (secret := settings_of_format_1(self.folder)):
            return secret
        for key in node_keys(self.folder).values():  # it may be older or newer than node.crt
            with suppress(InvalidTag, ValueError):
                return HPKE.decrypt(self.read(SETTINGS), key, HPKE_INFO)
        raise WardfedError(f"{self.folder / SETTINGS} is damaged or another kit's: copy it again")

    def roster(self) -> Roster:
        numbered = (path for path in (self.folder / ROSTERS).glob("*.json") if path.stem.isdigit())
        first = self.folder / ROSTERS / "1.json"
        last = read_json(max(numbered, key=lambda path: int(path.stem), default=first), Roster)
        revoked = (path.stem for pattern in REVOCATIONS for path in self.folder.glob(pattern))
        return last.without(filter(is_name, revoked))

    def columns(self) -> Path | None:
        return self.folder / COLUMNS if (self.folder / COLUMNS).exists() else None

    def expired(self) -> str | None:
        """Why the certificate cannot be used today, if it cannot."""
        start, end = self.certificate.not_valid_before_utc, self.certificate.not_valid_after_utc
        if datetime.now(UTC) < start:
            return f"the certificate of {self.name} starts on {start:%Y-%m-%d}: check the clock"
        if datetime.now(UTC) > end:
            return f"the certificate of {self.name} expired on {end:%Y-%m-%d}: {_RENEW}"
        return None


_Parsed = TypeVar("_Parsed")
_RESTORE = "copy it again, or restore it from a backup"
_RENEW = "ask the key authority to run `wardfed renew`, and copy the new node.crt into the kit"


def expiry_warning(certificate: x509.Certificate) -> str | None:
    end = certificate.not_valid_after_utc
    if end - datetime.now(UTC) > WARNING_TIME:
        return None
    return f"the certificate of {identity_of(certificate).name} expires on {end:%Y-%m-%d}: {_RENEW}"


def misplaced(folder: Path) -> str | None:
    """Says so if a newer certificate for the kit has been copied to a level too deep."""
    keys = [key.public_key() for key in node_keys(folder).values()]
    for path in sorted(folder.glob(f"*/{CERTIFICATE}")):
        with suppress(WardfedError):
            found = read_certificate(path.parent)[0]
            used = read_certificate(folder)[0] if (folder / CERTIFICATE).exists() else None
            is_older = used and found.not_valid_before_utc < used.not_valid_before_utc
            if found.public_key() in keys and found != used and not is_older:
                return (
                    f"what the key authority sent is in {path.parent}, where it has no effect: "
                    f"move what is in that folder up into {folder}"
                )
    return None


def read_kit(folder: Path, role: Role | None = None) -> Kit:
    request = next(folder.glob(f"*{REQUEST}"), None)
    if not any((folder / name).exists() for name in (DESCRIPTION, CERTIFICATE)):
        if slip := misplaced(folder):
            raise WardfedError(slip)
        if request:
            raise WardfedError(
                f"{folder} is enrolled, and has no certificate yet: send {request.name} to the key "
                f"authority, and copy what is in the folder that comes back into {folder}"
            )
        raise WardfedError(
            f"{folder} is not a kit: give the node's own folder from `wardfed provision`"
        )
    description, keys = read_json(folder / DESCRIPTION, Description), node_keys(folder)
    if not keys and (request or (folder / OWN_KEY).exists()):
        raise WardfedError(f"{folder} has lost its {key_file(1)}: restore it from a backup")
    if not keys:
        raise WardfedError(
            f"{folder} has no {key_file(1)}: copy what is in it into the folder that "
            "`wardfed enrol` made, and give that one"
        )
    authority, (certificate, identity) = read_authority(folder), read_certificate(folder)
    public, publics = certificate.public_key(), [key.public_key() for key in keys.values()]
    if not (number := next((at for at in keys if keys[at].public_key() == public), None)):
        raise WardfedError(
            misplaced(folder)
            or f"{folder / CERTIFICATE} certifies a key of {identity.name} that is not in that "
            "folder: copy in the latest files that the key authority sent for this node, or "
            "restore the key from a backup"
        )
    request = folder / f"{identity.name}{REQUEST}"
    if request.exists() and _load(request, _requested_key) not in publics:
        raise WardfedError(
            f"the key that {request} asks for is gone: a kit with the key authority's own keys may "
            "have been copied over it. Enrol in a new folder, or delete that file to accept them"
        )
    if role not in (None, identity.role):
        raise WardfedError(
            f"{folder} is the kit of {identity.name}, a {identity.role}, not a {role}"
        )
    return Kit(
        folder, description, identity, authority, certificate, keys[number], key_file(number)
    )


def read_authority(folder: Path) -> x509.Certificate:
    return _load(folder / AUTHORITY, x509.load_pem_x509_certificate)


def read_certificate(folder: Path) -> tuple[x509.Certificate, Identity]:
    def parse(pem: bytes) -> tuple[x509.Certificate, Identity]:
        certificate = x509.load_pem_x509_certificate(pem)
        certificate.public_key()  # which is not parsed until it is asked for
        return certificate, identity_of(certificate)

    return _load(folder / CERTIFICATE, parse)


def key_file(number: int) -> str:
    """A node's next key lies beside the others, and its certificate says which one is in use."""
    return "node.key" if number == 1 else f"node-{number}.key"


def node_keys(folder: Path) -> dict[int, EllipticCurvePrivateKey]:
    found = (re.fullmatch(r"node(?:-([1-9]\d*))?\.key", path.name) for path in folder.glob("*"))
    return {int(each[1] or 1): read_key(folder / each[0]) for each in found if each}


def read_key(path: Path) -> EllipticCurvePrivateKey:
    key = _load(path, lambda pem: load_pem_private_key(pem, password=None))
    if not isinstance(key, EllipticCurvePrivateKey):
        raise WardfedError(f"{path} is damaged: {_RESTORE}")
    return key


def read_secret(path: Path) -> bytes:
    if len(data := _read(path)) != 32:
        raise WardfedError(f"{path} is damaged: {_RESTORE}")
    return data


def settings_of_format_1(folder: Path) -> bytes | None:
    """The secret behind `settings_tag` was the public half of a key that has no other use now."""
    if (folder / LOCK_KEY).exists():
        lock = X25519PrivateKey.from_private_bytes(read_secret(folder / LOCK_KEY))
        return lock.public_key().public_bytes_raw()
    return read_secret(folder / LOCK) if (folder / LOCK).exists() else None


def read_json(path: Path, kind: type[S]) -> S:
    try:
        table = json.loads(_read(path))
        version = table["format"]
    except (ValueError, KeyError, TypeError, RecursionError):
        raise WardfedError(f"{path} is damaged: copy it again") from None
    if version == 1:
        table["format"] = FORMAT
        table.pop("key_id", None)
    elif version != FORMAT:
        raise WardfedError(f"{path} has format {version}: it needs a newer wardfed")
    return parse_settings(table, kind, str(path))


def _requested_key(pem: bytes) -> object:
    return x509.load_pem_x509_csr(pem).public_key()


def _tag(secret: bytes, purpose: bytes, data: bytes) -> bytes:
    from wardfed_common.crypto.keys import derive  # slow to load, and provisioning does without

    return hmac.digest(derive(secret, purpose), data, "sha256")[:16]


def _load(path: Path, parse: Callable[[bytes], _Parsed]) -> _Parsed:
    try:
        return parse(_read(path))
    except (ValueError, TypeError, KeyError, UnsupportedAlgorithm, x509.InvalidVersion):
        raise WardfedError(f"{path} is damaged: {_RESTORE}") from None


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        raise WardfedError(f"{path} is missing: {_RESTORE}") from None
    except OSError as error:
        raise WardfedError(f"cannot read {path}: {error.strerror}") from None
