"""`summary.json`: how a study went, as far as a server can know."""

import json
import math
from pathlib import Path

from wardfed_common import store
from wardfed_common.consent import study_fingerprint
from wardfed_common.study import Study
from wardfed_common.wire_pb2 import Report, ServerState

FORMAT = 2
FILE = "summary.json"


def write_summary(
    folder: Path, study: Study, state: ServerState, report: Report, failure: str
) -> None:
    ending = state.ask.ending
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
        "ledger": {"entries": state.ask.head.entries, "head": state.ask.head.digest.hex()},
        "communicated": study.training.communicated()[: ending.rounds],
    }
    store.write_file(folder / FILE, [json.dumps(summary, indent=2).encode(), b"\n"])
