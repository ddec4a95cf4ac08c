"""The usual program: rounds, and then one sum that evaluates the final centre."""

from pathlib import Path
from typing import Protocol

from wardfed_client.contract import Outcome
from wardfed_client.program import Method, Program, Progress, Result, Rounds, Sum, unless_ended
from wardfed_common.crypto.fixed_point import Vector
from wardfed_common.wire_pb2 import Ending, Exposure


class Evaluated(Protocol):
    def evaluation(self, progress: Progress) -> Vector: ...

    def metrics(self, progress: Progress, evaluation: Vector) -> dict[str, float]: ...

    def save(self, folder: Path, progress: Progress, outcome: Outcome) -> None: ...


def trained(method: Method, exposes: "Exposure.ValueType", model: Evaluated) -> Program[Result]:
    progress: Progress = yield Rounds(method, exposes)
    return (yield from evaluated(model, progress))


def evaluated(model: Evaluated, progress: Progress) -> Program[Result]:
    total = yield from unless_ended(Sum(lambda: model.evaluation(progress), is_last=True))

    def save(folder: Path, ending: Ending) -> None:
        how = ending.converged, ending.cause, ending.rounds, tuple(ending.hospitals)
        model.save(folder, progress, Outcome(total, *how, progress.history))

    return Result({} if total is None else model.metrics(progress, total), save)
