"""`summary.json`: how a study went, as far as a server can know."""

import json
import math
from pathlib import Path

from wardfed_client.settings.study import Study
from wardfed_common.protocol.admission import study_fingerprint
from wardfed_common.storage import store
from wardfed_common.wire_pb2 import Report, ServerState

FORMAT = 2
FILE = "summary.json"


def write_summary(
    folder: Path, study: Study, state: ServerState, report: Report, failure: str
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
        "metrics": {k: v if math.isfinite(v) else None for k, v in sorted(report.metrics.items())},
        "fingerprint": study_fingerprint(state.terms.settings),
        "ledger": {"entries": state.request.head.entries, "head": state.request.head.digest.hex()},
        "communicated": study.training.communicated()[: ending.rounds],
    }
    store.write_file(folder / FILE, [json.dumps(summary, indent=2).encode(), b"\n"])
