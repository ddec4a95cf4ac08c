"""`summary.json`: how a study went, as far as a server can know."""

import json
import math
from pathlib import Path

from wardfed_common import store
from wardfed_common.consent import study_fingerprint
from wardfed_common.study import Study
from wardfed_common.wire_pb2 import Answer, ServerState

FORMAT = 1
FILE = "summary.json"


def write_summary(folder: Path, study: Study, state: ServerState, confirmed: Answer) -> None:
    ending, report = state.ask.ending, confirmed.report
    summary = {
        "format": FORMAT,
        "study": study.name,
        "edition": state.terms.edition,
        "converged": ending.converged and not confirmed.failure,
        "failed": ending.failed or bool(confirmed.failure),
        "cause": confirmed.failure or ending.cause,
        "rounds": ending.rounds,
        "exchanges": state.sums,
        "hospitals": [] if confirmed.failure else list(ending.hospitals),
        "metrics": {k: v if math.isfinite(v) else None for k, v in sorted(report.metrics.items())},
        "fingerprint": study_fingerprint(state.terms.settings),
        "ledger": {"entries": state.ask.head.entries, "head": state.ask.head.digest.hex()},
        "communicated": study.training.communicated()[: ending.rounds],
    }
    store.write_file(folder / FILE, [json.dumps(summary, indent=2).encode(), b"\n"])
