"""Where a model came from. Whatever a model kind saves is stamped with it."""

import json
import platform
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

from wardfed_client.results.page import Section, with_section
from wardfed_common.study import study_fingerprint
from wardfed_common.wire_pb2 import Request

_PACKAGES = ("wardfed", "flwr", "tenseal", "numpy")


def provenance_of(
    request: Request, settings: Mapping[str, bytes], privacy: object
) -> dict[str, Any]:
    """`privacy` is what the study spent, or None."""
    software = {name: version(name) for name in _PACKAGES} | {"python": platform.python_version()}
    return {
        "study_fingerprint": study_fingerprint(settings),
        "edition": request.edition,
        "hospitals": list(request.ending.hospitals),
        "software": software,
        "ledger": {"entries": request.head.entries, "head": request.head.digest.hex()},
        "privacy": privacy,
    }


def stamp(folder: Path, provenance: Mapping[str, Any]) -> None:
    description, report = folder / "model" / "model.json", folder / "report.html"
    stamped = json.loads(description.read_bytes()) | {"provenance": provenance}
    description.write_text(json.dumps(stamped, indent=2, ensure_ascii=False) + "\n", "utf-8")
    if report.exists():
        report.write_text(with_section(report.read_text("utf-8"), _section(provenance)), "utf-8")


def _section(provenance: Mapping[str, Any]) -> Section:
    def pairs(table: Mapping[str, Any]) -> str:
        return ", ".join(f"{key} {value}" for key, value in table.items())

    ledger, privacy = provenance["ledger"], provenance["privacy"]
    return Section(
        "Provenance",
        [
            f"Study: edition {provenance['edition']} of {provenance['study_fingerprint']}.",
            f"Hospitals: {', '.join(provenance['hospitals'])}.",
            f"Ledger: {ledger['entries']} entries, with the head {ledger['head']}.",
            f"Privacy spent: ε = {privacy['epsilon']:g} and δ = {privacy['delta']:g}."
            if privacy
            else "Differential privacy was not used.",
            f"Software: {pairs(provenance['software'])}.",
        ],
    )
