"""A stage of a private fit: rounds that each release one noisy sum, a fixed number of times."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from wardfed_client.algorithms.blocks import Blocks, pack, unpack
from wardfed_client.privacy.noise import Noise
from wardfed_client.program import Arrays, Ended, Program, Progress, Rounds
from wardfed_common.crypto.fixed_point import Values, Vector
from wardfed_common.errors import WardfedError
from wardfed_common.wire_pb2 import MEANS


def released(noise: Noise, release: str, number: int, clean: Vector) -> Vector:
    """It begins with a 1, so that a total says how many hospitals' noise is in it."""
    return np.concatenate([[1.0], noise.added(release, number, clean)])


def opened(noise: Noise, release: str, total: Vector) -> tuple[Vector, float]:
    """The noisy sums, and the deviation of their noise."""
    return total[1:], noise.deviation(release, total[0]) if len(total) > 1 else 0.0


@dataclass(frozen=True)
class Stage:
    noise: Noise
    edition: int
    release: str
    first_round: int
    first: Blocks
    """What is known from earlier totals. Each sum is taken at such a point, and moves it on."""
    sums: Callable[[Blocks, int], Vector]
    """From the point, and how many of this stage's sums came before."""
    after: Callable[[Blocks, int, Vector, float], Blocks]
    """From the same two, the noisy total, and the deviation of its noise."""

    def run(self) -> Program[Blocks]:
        progress: Progress = yield Rounds(self, MEANS)
        number, point = self._parts(progress.notes["state"])
        if not number:
            raise Ended
        return point

    def start(self, before: Progress) -> Progress:
        """A new edition begins again. A change of members leaves everything where it was."""
        if before.notes and before.notes["state"][0] == self.edition:
            return before
        return self._progress(self.edition, 0, self.first)

    def step(self, own: Arrays, centre: Vector | None, round_: int) -> Arrays:
        """Tied to its round, so that no noise is ever drawn for two different sums."""
        assert centre is not None
        number, point = self._parts(centre)
        if round_ != (due := self.first_round + number):
            raise WardfedError(f"round {round_} was asked for with the total of {due - 1}")
        return {"candidate": released(self.noise, self.release, number, self.sums(point, number))}

    def candidate(self, own: Arrays, progress: Progress) -> Values:
        return Values(own["candidate"])

    def absorb(self, notes: Arrays, total: Values, all_fresh: bool) -> Progress:
        number, point = self._parts(notes["state"])
        point = self.after(point, number, *opened(self.noise, self.release, total.wide))
        return self._progress(notes["state"][0], number + 1, point)

    def _parts(self, state: Vector) -> tuple[int, Blocks]:
        return int(state[1]), unpack(state[2:], self.first)

    def _progress(self, edition: int, number: int, point: Blocks) -> Progress:
        state = np.concatenate([[edition, number], pack(point)])
        is_done = number == self.noise.schedule[self.release].times
        return Progress(None if is_done else state, {"state": state}, is_done=is_done)
