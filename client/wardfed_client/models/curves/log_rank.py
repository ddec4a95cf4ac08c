"""The log-rank test, on grouped times. Where each interval holds one time, it is survdiff's."""

from collections.abc import Sequence

import numpy as np

from wardfed_client.models.curves.life_table import EVENTS, LifeTable


def log_rank(tables: Sequence[LifeTable], event: int) -> tuple[float, int]:
    """χ² and its degrees of freedom. Events of other kinds end follow-up, as censoring does."""
    ends = np.unique(np.concatenate([table.ends for table in tables]))
    tables = [table.on(ends) for table in tables]
    observed = np.array([table.counts[event] for table in tables])
    events, later = observed.sum(axis=0), tables[0].later
    others = np.maximum(events - 1, 0)
    # At any one event, some of the interval's other events have come already.
    gone = np.array([t.counts[EVENTS].sum(axis=0) for t in tables]) - observed / (others + 1)
    at_risk = np.array([table.at_risk for table in tables]) - later * gone
    everyone = at_risk.sum(axis=0)
    shares = at_risk / np.maximum(everyone, 1e-9)
    tied = np.minimum((1 - 2 * later) * others / np.maximum(everyone - 1, 1e-9), 1)
    weighted = shares * events * (1 - tied)
    variance = (np.diag(weighted.sum(axis=1)) - weighted @ shares.T)[1:, 1:]
    excess = (observed - shares * events).sum(axis=1)[1:]
    inverse = np.linalg.pinv(variance, rcond=1e-10, hermitian=True)
    return float(excess @ inverse @ excess), round(np.trace(inverse @ variance))
