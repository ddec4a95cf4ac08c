"""Rounds of gradient steps, FedPD's or FedAvg's, as vectors for sealed sums."""

import math
import zlib
from dataclasses import dataclass, replace

import numpy as np

from wardfed_client import fedpd
from wardfed_client.contract import Arrays, Census, Objective, Progress
from wardfed_common.errors import StudyError
from wardfed_common.fixed_point import Values, Vector, narrow_step
from wardfed_common.study import Training

DEFAULT_RULE = fedpd.Rule(step_size=0.05, penalty=1.0, local_steps=5)
LARGEST_WIDE_MODEL = 800  # up to here the wide format fills one ciphertext, so it costs nothing
SCALE_MARGIN = 8  # bits by which a model may grow, or shrink, before it needs a new scale
_FIGURES = 5  # share, loss, squared distance, peak, and the peak if it overflowed


@dataclass(frozen=True)
class GradientMethod:
    objective: Objective
    training: Training
    hospital: str
    census: Census

    @property
    def rule(self) -> fedpd.Rule:
        steps = self.training.local_steps
        if isinstance(steps, dict):
            steps = steps[self.hospital]
        return fedpd.Rule(
            self.training.step_size or DEFAULT_RULE.step_size,
            self.training.penalty or DEFAULT_RULE.penalty,
            steps or DEFAULT_RULE.local_steps,
        )

    @property
    def share(self) -> float:
        if self.training.weighting == "uniform":
            return 1 / len(self.census.hospitals)
        return self.objective.rows / self.census.rows

    def start(self, before: Progress) -> Progress:
        scale = before.scale if before.notes else SCALE_MARGIN
        return Progress(before.centre, {"scale": np.array(scale)}, scale=scale)

    def step(self, own: Arrays, centre: Vector | None, round_: int) -> Arrays:
        rule = self.rule
        if own:
            before = fedpd.recentre(_state(own), centre, rule.penalty)
        else:
            before = fedpd.start(self.objective.initial() if centre is None else centre)
        local_round = fedpd.local_round
        if self.training.algorithm == "fedavg":
            local_round = fedpd.fedavg_round
        after = local_round(before, self._gradient(round_), rule)
        # Dividing the movement by the step makes it a gradient, so that tiny steps do not pass
        # for convergence.
        stride = min(1.0, rule.penalty, rule.step_size * rule.local_steps)
        apart = np.sum((after.primal - after.centre) ** 2)
        moved = np.sum((after.primal - before.primal) ** 2) / stride**2
        figures = np.array([self.objective.loss(before.centre), apart + moved])
        return {**vars(after), "figures": figures}

    def candidate(self, own: Arrays, progress: Progress) -> Values:
        z = fedpd.candidate(_state(own), self.rule.penalty)
        peak, share = np.max(np.abs(z)), self.share
        is_wide = len(z) <= LARGEST_WIDE_MODEL
        overflows = not is_wide and peak > 2.0**progress.scale
        figures = np.array([share, *share * own["figures"], share * peak, peak * overflows])
        if is_wide:
            return Values(np.concatenate([figures, share * z]), scale=progress.scale)
        return Values(figures, np.zeros_like(z) if overflows else share * z, progress.scale)

    def absorb(self, notes: Arrays, total: Values, all_fresh: bool) -> Progress:
        shares, loss, squared, peak, overflow = total.wide[:_FIGURES]
        scale, is_wide = total.scale, len(total.narrow) == 0
        if overflow:
            scale = _scale_for(overflow)
            if 0 < self.training.tolerance < narrow_step(scale):
                raise StudyError(
                    "a value in a hospital's update is too large to be summed to within "
                    "training.tolerance: training is diverging, or the parameters need rescaling"
                )
            return Progress(notes={"scale": np.array(scale)}, scale=scale, repeat=True)
        if not is_wide and all_fresh and peak and _scale_for(peak) < scale - SCALE_MARGIN:
            scale = _scale_for(peak)
        weighted = total.wide[_FIGURES:] if is_wide else total.narrow
        progress = Progress(weighted / shares, {"scale": np.array(scale)}, scale=scale)
        return replace(progress, loss=loss / shares, distance=math.sqrt(squared / shares))

    def _gradient(self, round_: int) -> fedpd.Gradient:
        size, rows = self.training.batch_size, self.objective.rows
        if size is None or size >= rows:
            return self.objective.gradient
        # The same round draws the same batches, however often it is asked for.
        hospital = zlib.crc32(self.hospital.encode())
        draws = np.random.default_rng([self.training.seed, hospital, round_])
        return lambda x: self.objective.gradient(x, draws.choice(rows, size, replace=False))


def _state(own: Arrays) -> fedpd.State:
    return fedpd.State(own["primal"], own["dual"], own["centre"])


def _scale_for(peak: float) -> int:
    return math.frexp(peak)[1] + SCALE_MARGIN
