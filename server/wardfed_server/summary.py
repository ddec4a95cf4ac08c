"""`summary.json`: how a study went, as far as a server can know."""

import json
import math
from collections.abc import Mapping
from pathlib import Path

from wardfed_common.storage import store
from wardfed_common.study import Agreement, study_fingerprint
from wardfed_common.wire_pb2 import ServerState

FORMAT = 2
FILE = "summary.json"


def write_summary(
    folder: Path, study: Agreement, state: ServerState, metrics: Mapping[str, float], failure: str
) -> None:
    ending = state.request.ending
    summary = {
        "format": FORMAT,
        "study": study.name,
        "edition": state.terms.edition,
        "converged": ending.converged and not failure,
        "failed": bool(failure),
        "cause": failure or ending.cause,
        "rounds": ending.rounds,
        "exchanges": state.sums,
        "hospitals": [] if failure else list(ending.hospitals),
        "metrics": {k: v if math.isfinite(v) else None for k, v in sorted(metrics.items())},
        "fingerprint": study_fingerprint(state.terms.settings),
        "ledger": {"entries": state.request.head.entries, "head": state.request.head.digest.hex()},
        "communicated": study.training.communicated()[: ending.rounds],
    }
    store.write_file(folder / FILE, [json.dumps(summary, indent=2).encode(), b"\n"])
