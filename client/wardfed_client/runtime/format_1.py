"""The shared state as format 1 had it: one run of rounds, whatever the model."""

from dataclasses import replace

import numpy as np

from wardfed_client.contract import Census
from wardfed_client.program import Arrays, Progress
from wardfed_client.runtime.shared_state import FIRST_ROUNDS, State
from wardfed_client.settings.privacy import numbers_of
from wardfed_client.settings.study import Study


def upgraded(arrays: Arrays, study: Study) -> State:
    since, rows = map(int, arrays["numbers"])
    hospitals = tuple(arrays["hospitals"].tobytes().decode().split())
    notes = {k.removeprefix("note/"): v for k, v in arrays.items() if k.startswith("note/")}
    progress = {FIRST_ROUNDS: Progress(notes=notes, history=arrays["history"])}
    if study.shares_noise and study.data:  # its three stages were one
        (edition, rounds), rest = notes["state"][:2], notes["state"][2:]
        size = sum(map(len, study.data.levels.values())) + 2 * len(numbers_of(study.data))
        stages = [(rest[:size], 0, 2), (rest[size:], 2, 3), (rest[size:], 3, np.inf)]
        progress = {
            f"rounds-{place}": replace(
                progress[FIRST_ROUNDS],
                notes={"state": np.r_[edition, min(rounds, end) - start, vector]},
                is_done=bool(rounds >= end),
            )
            for place, (vector, start, end) in enumerate(stages, 1)
            if rounds >= start
        }
    census = Census(arrays["first"], arrays["latest"], rows, hospitals)
    return State(census, since, progress=progress, begun=[*progress])
