"""The usual program: rounds, and then one sum that evaluates the final centre."""

from dataclasses import replace
from pathlib import Path
from typing import Protocol

from wardfed_client.program import (
    Method,
    Outcome,
    Program,
    Progress,
    Result,
    Rounds,
    Sum,
    unless_ended,
)
from wardfed_common.crypto.fixed_point import Vector
from wardfed_common.wire_pb2 import Exposure


class Evaluated(Protocol):
    def evaluation(self, progress: Progress) -> Vector: ...

    def metrics(self, progress: Progress, evaluation: Vector) -> dict[str, float]: ...

    def save(self, folder: Path, progress: Progress, outcome: Outcome) -> None: ...


def trained(method: Method, exposes: "Exposure.ValueType", model: Evaluated) -> Program[Result]:
    progress: Progress = yield Rounds(method, exposes)
    return (yield from evaluated(model, progress))


def evaluated(model: Evaluated, progress: Progress) -> Program[Result]:
    total = yield from unless_ended(Sum(lambda: model.evaluation(progress), is_last=True))

    def save(folder: Path, outcome: Outcome) -> None:
        model.save(folder, progress, replace(outcome, evaluation=total, history=progress.history))

    return Result({} if total is None else model.metrics(progress, total), save)
