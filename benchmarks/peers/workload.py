"""The vectors that every system averages, and the clock that they are all measured by."""

import re
import time
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path

import numpy as np


def weights(hospital, size):
    return np.random.default_rng(hospital).standard_normal(size, np.float32) * np.float32(0.05)


def error_of(mean, hospitals):
    exact = sum(weights(at, len(mean)).astype(float) for at in range(hospitals)) / hospitals
    return float(np.max(np.abs(mean - exact)))


def peak_megabytes(pid="self"):
    return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


class Clock:
    """CPU seconds by role, and wall seconds in all."""

    def __init__(self):
        self.cpu, self.wall = defaultdict(float), 0.0

    @contextmanager
    def __call__(self, role):
        cpu, wall = time.process_time(), time.perf_counter()
        yield
        self.cpu[role] += time.process_time() - cpu
        self.wall += time.perf_counter() - wall
