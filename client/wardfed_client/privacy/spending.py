"""What a hospital has spent on private studies. One record in its state folder spans them all.

Costs are added up. That is the rule which stays valid when each study is chosen after seeing the
results of the last.
"""

import json
from dataclasses import dataclass
from math import fsum
from pathlib import Path

from wardfed_common.errors import WardfedError
from wardfed_common.payload import Payload
from wardfed_common.storage import store

FORMAT = 1
RECORD = "_privacy-spent"  # no study's name can begin like this


@dataclass(frozen=True)
class Cost:
    epsilon: float = 0.0
    delta: float = 0.0

    def __str__(self) -> str:
        return f"ε = {self.epsilon:g} and δ = {self.delta:g}"


def spent(state: Path, but: str = "") -> Cost:
    costs = [cost for key, cost in _charges(state).items() if key != but]
    return Cost(fsum(cost.epsilon for cost in costs), fsum(cost.delta for cost in costs))


def charge(state: Path, key: str, cost: Cost) -> bool:
    """False if `key` has been charged before."""
    charges = _charges(state)
    if key in charges:
        return False
    table = {name: vars(each) for name, each in (charges | {key: cost}).items()}
    store.save(state / RECORD, Payload(json.dumps({"format": FORMAT, "charges": table}).encode()))
    return True


def folder_of(study_folder: Path) -> Path:
    """For one study's secret and releases."""
    return store.records_of(study_folder) / ".privacy"


def _charges(state: Path) -> dict[str, Cost]:
    saved = store.load(state / RECORD)
    if saved is None:
        if any(state.glob(f"{folder_of(Path('*'))}/release-set-up")):
            raise store.Damaged(state / RECORD, "is missing")
        return {}
    table = json.loads(saved.body)
    if table["format"] != FORMAT:
        raise WardfedError(f"{state / RECORD} has format {table['format']}: upgrade wardfed")
    return {key: Cost(**cost) for key, cost in table["charges"].items()}
