"""Runs one program of plain sums at several hospitals, with the sums' real arithmetic."""

from dataclasses import dataclass

import numpy as np

from table_studies import total_of
from wardfed_client.runtime.replay import Replay


@dataclass
class Summed:
    values: list
    """What each hospital's program returned."""
    totals: list
    """Of each exchange, by the key of their step."""


def summed(programs):
    replays, replies, totals = [Replay(program) for program in programs], {}, []
    while True:
        pending = [replay.advance(replies) for replay in replays]
        assert all(steps.keys() == pending[0].keys() for steps in pending)
        if not pending[0]:
            return Summed([replay.value for replay in replays], totals)
        replies = {}
        for key in pending[0]:
            parts = [np.asarray(steps[key].make(), float) for steps in pending]
            assert len({part.shape for part in parts}) == 1
            replies[key] = total_of(map(np.ravel, parts)).wide.reshape(parts[0].shape)
        totals.append(replies)
