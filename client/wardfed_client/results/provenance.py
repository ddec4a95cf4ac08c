"""Where a model came from. Its model.json and its report both say so."""

import platform
from collections.abc import Mapping
from importlib.metadata import version

from wardfed_client.program import Provenance
from wardfed_common.study import study_fingerprint
from wardfed_common.wire_pb2 import Request

_PACKAGES = ("wardfed", "flwr", "tenseal", "numpy")


def provenance_of(request: Request, settings: Mapping[str, bytes], privacy: object) -> Provenance:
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
