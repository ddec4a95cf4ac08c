"""Fingerprints of a study, and how a server receives a child by them."""

import hashlib
import json
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path

from wardfed_client.settings.factory import factory_code
from wardfed_client.settings.study import Study
from wardfed_common.crypto.identity import Identity, Role
from wardfed_common.crypto.kit import Kit
from wardfed_common.errors import WardfedError
from wardfed_common.names import listed
from wardfed_common.wire_pb2 import Hello, Notice, Terms

PROTOCOL = 2
_RELEASE = "wardfed"

# Only the central server's copy of these has any effect, and it may change during a study.
_OPERATORS = {"waiting.deadline", "waiting.drop_after", "waiting.start_after"}


def fingerprints(study: Study, study_file: Path) -> dict[str, bytes]:
    """What a node remembers of a study: the settings that are not at their defaults.

    They stay the same from release to release, can be guessed, and are never sent.
    """
    settings = _settings(study, study_file, with_defaults=False)
    return {key: hashlib.sha256(value).digest()[:16] for key, value in settings.items()}


def digests(kit: Kit, study: Study, study_file: Path) -> dict[str, bytes]:
    """What nodes compare: every setting in force, under a key that no local server has.

    The release stands for the defaults that are in the code.
    """
    settings = _settings(study, study_file, with_defaults=True) | {
        _RELEASE: version("wardfed").encode()
    }
    return {
        key: kit.settings_tag(f"{study.name} {key} ".encode() + value)
        for key, value in settings.items()
    }


def _settings(study: Study, study_file: Path, with_defaults: bool) -> dict[str, bytes]:
    table = study.model_dump(mode="json", exclude_defaults=not with_defaults, exclude={"edition"})
    settings: dict[str, object] = {}
    for key, value in table.items():
        if isinstance(value, dict):
            settings |= {f"{key}.{inner}": each for inner, each in value.items()}
        else:
            settings[key] = value
    if study.model.factory:
        settings["the code of model.factory"] = sorted(
            factory_code(study.model, study_file).values()
        )
    return {
        key: json.dumps(value).encode() for key, value in settings.items() if key not in _OPERATORS
    }


def study_fingerprint(settings: Mapping[str, bytes]) -> str:
    listing = json.dumps({key: digest.hex() for key, digest in sorted(settings.items())})
    return hashlib.sha256(listing.encode()).hexdigest()


def differing(ours: Mapping[str, bytes], theirs: Mapping[str, bytes]) -> str:
    return listed(key for key in {*ours, *theirs} if ours.get(key) != theirs.get(key))


def check_unchanged(study: str, saved: Mapping[str, bytes], now: Mapping[str, bytes]) -> None:
    if changed := differing(saved, now):
        raise WardfedError(
            f"the study {study} has already run with this state folder, and has changed since in "
            f"{changed}. Give the changed study a new name, or put the old file back"
        )


def admit(server: str, peer: Identity, hello: Hello, terms: Terms | None) -> Notice:
    """The texts read after the child's name, at both ends of the link."""
    if peer.parent != server or peer.role == Role.SERVER:
        return _refuse(f"its kit belongs under {peer.parent}, not under {server}")
    if hello.protocol != PROTOCOL:
        return _refuse(
            f"it speaks protocol {hello.protocol} and {server} speaks {PROTOCOL}: "
            "install the same version of wardfed on both"
        )
    if terms and peer.name in terms.revoked:
        return _refuse("its kit has been revoked")
    if peer.role == Role.LOCAL_SERVER:
        return Notice()
    if not hello.study:
        return Notice(kind=Notice.WAIT, text="it has not offered a study yet")
    if terms is None:
        return Notice(kind=Notice.WAIT, text=f"{server} has not reached the central server yet")
    return _admit_to_study(peer.name, hello, terms)


def _admit_to_study(name: str, hello: Hello, terms: Terms) -> Notice:
    if (hello.study, hello.edition) != (terms.study, terms.edition):
        setting = "name" if hello.study != terms.study else "edition"
        text = (
            f"its study differs in {setting}: it holds {_title(hello.study, hello.edition)}, "
            f"and the central server has {_title(terms.study, terms.edition)}"
        )
        return Notice(kind=Notice.WAIT, text=text) if terms.provisional else _refuse(text)
    if terms.ended and name not in terms.ended_with:
        return Notice(kind=Notice.RELEASE, text=f"the study has ended without {name}")
    if hello.session in terms.notices:
        return terms.notices[hello.session]
    if hello.HasField("leaving"):
        return Notice(kind=Notice.RELEASE if terms.ended else Notice.WELCOME)
    if terms.digests and terms.digests.get(_RELEASE) != hello.settings.get(_RELEASE):
        return _refuse(
            "it runs another release of wardfed than the central server: install the same"
        )
    # A local server that an earlier release left with a finished study has no digests.
    if terms.digests and (changed := differing(terms.digests, hello.settings)):
        return _refuse(f"its study file differs from the central server's in {changed}")
    if terms.key_id not in hello.key_ids:
        return _refuse(
            f"its kit lacks this study's decryption key {terms.key_id}: "
            "get the updated kit from the key authority"
        )
    return Notice()


def _refuse(text: str) -> Notice:
    return Notice(kind=Notice.REFUSE, text=text)


def _title(study: str, edition: int) -> str:
    return study[:63] if edition == 1 else f"{study[:63]}, edition {edition}"
