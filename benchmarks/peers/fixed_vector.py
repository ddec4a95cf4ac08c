"""A factory whose training costs next to nothing, so that a round is all overhead."""

import json

import numpy as np


class Pull:
    """Half the squared distance to this hospital's own vector."""

    rows = 100

    def __init__(self, data):
        hospital, size = json.loads(data.read_text())
        self.target = np.random.default_rng(hospital).standard_normal(size, np.float32)
        self.target *= np.float32(0.05)

    def initial(self):
        return np.zeros_like(self.target)

    def loss(self, x):
        return float(x @ x) / 2 - float(x @ self.target)

    def gradient(self, x):
        return x - self.target
