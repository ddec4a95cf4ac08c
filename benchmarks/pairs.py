"""The factories behind `optimisers.py`: each pairs a small network with an optimiser."""

from collections.abc import Callable
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn, optim


def parts(data: Path, model: nn.Module, loss: Callable, optimizer: object = None, **more) -> dict:
    with np.load(data) as arrays:
        examples = arrays["x"], arrays["labels"]
    return {"model": model, "data": examples, "loss": loss, "optimizer": optimizer, **more}


def perceptron(*widths: int, between: Callable[[], nn.Module] = nn.ReLU) -> nn.Module:
    layers: list[nn.Module] = [nn.Flatten(), nn.Linear(*widths[:2])]
    for before, width in pairwise(widths[1:]):
        layers += [between(), nn.Linear(before, width)]
    return nn.Sequential(*layers)


class Transformer(nn.Module):
    """Cuts an example into equal tokens."""

    def __init__(self, tokens: int, values: int, classes: int, width: int = 32) -> None:
        super().__init__()
        self.embed, self.head = nn.Linear(values, width), nn.Linear(width, classes)
        self.places = nn.Parameter(0.1 * torch.randn(tokens, width))
        self.layer = nn.TransformerEncoderLayer(width, 2, 2 * width, 0.0, batch_first=True)

    def forward(self, x: Tensor) -> Tensor:
        tokens = self.embed(x.reshape(len(x), len(self.places), -1)) + self.places
        return self.head(self.layer(tokens).mean(1))


def convolutions_by_default(data: Path) -> dict:
    model = nn.Sequential(
        *(nn.Conv2d(1, 8, 3), nn.GroupNorm(2, 8), nn.ReLU()),
        *(nn.Conv2d(8, 16, 3, stride=2), nn.GroupNorm(4, 16), nn.ReLU()),
        perceptron(64, 10),
    )
    return parts(data, model, nn.CrossEntropyLoss())


def perceptron_by_adam(data: Path) -> dict:
    model = perceptron(64, 64, 32, 10)
    return parts(data, model, nn.CrossEntropyLoss(), optim.Adam(model.parameters(), 1e-3))


def transformer_by_fast_adamw(data: Path) -> dict:
    model = Transformer(8, 8, 10)
    return parts(data, model, nn.CrossEntropyLoss(), optim.AdamW(model.parameters(), 1e-2))


def batch_norm_by_momentum(data: Path) -> dict:
    model = nn.Sequential(
        *(nn.Conv2d(1, 8, 4, stride=3), nn.BatchNorm2d(8), nn.ReLU()),
        *(nn.Conv2d(8, 16, 3, stride=2), nn.BatchNorm2d(16), nn.ReLU()),
        perceptron(256, 2),
    )
    optimizer = optim.SGD(model.parameters(), 0.02, momentum=0.9)
    return parts(data, model, nn.CrossEntropyLoss(), optimizer)


def regression_by_rmsprop(data: Path) -> dict:
    model = perceptron(10, 32, 32, 1, between=nn.Tanh)
    return parts(data, model, nn.MSELoss(), optim.RMSprop(model.parameters(), 1e-2))


def transformer_by_warm_adamw(data: Path) -> dict:
    model = Transformer(7, 112, 2, width=24)
    optimizer = optim.AdamW(model.parameters(), 1e-2, weight_decay=0.05)
    schedule = optim.lr_scheduler.LambdaLR(optimizer, lambda k: min(k / 4, (40 - k) / 36))
    return parts(data, model, nn.CrossEntropyLoss(), optimizer, schedule=schedule)


# The pairs from here on had no part in choosing the rule.


class Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm, self.head = nn.LSTM(8, 32, batch_first=True), nn.Linear(32, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.lstm(x[:, 0])[0][:, -1])


def lstm_by_radam(data: Path) -> dict:
    model = Recurrent()
    return parts(data, model, nn.CrossEntropyLoss(), optim.RAdam(model.parameters(), 5e-3))


def forty_classes_by_adamw(data: Path) -> dict:
    model = nn.Sequential(perceptron(32, 96), nn.LayerNorm(96), nn.GELU(), nn.Linear(96, 40))
    return parts(data, model, nn.CrossEntropyLoss(), optim.AdamW(model.parameters(), 1e-3))


def transformer_by_one_cycle_adamax(data: Path) -> dict:
    model = Transformer(7, 20, 5, width=16)
    optimizer = optim.Adamax(model.parameters())
    schedule = optim.lr_scheduler.OneCycleLR(optimizer, 5e-2, total_steps=40)
    return parts(data, model, nn.CrossEntropyLoss(), optimizer, schedule=schedule)


def regression_by_nesterov(data: Path) -> dict:
    model = nn.Sequential(nn.Linear(10, 48), nn.BatchNorm1d(48), nn.SiLU(), perceptron(48, 16, 1))
    optimizer = optim.SGD(model.parameters(), 0.05, momentum=0.9, nesterov=True)
    return parts(data, model, nn.HuberLoss(), optimizer)


def autoencoder_by_amsgrad(data: Path) -> dict:
    model = nn.Sequential(perceptron(140, 32, 6, 32, 140, between=nn.ELU))
    optimizer = optim.Adam(model.parameters(), 1e-2, amsgrad=True)
    given = parts(data, model, nn.MSELoss(), optimizer)
    return given | {"data": (given["data"][0],) * 2}


def convolutions_by_fast_adamw(data: Path) -> dict:
    model = nn.Sequential(
        *(nn.Conv2d(1, 8, 4, stride=4), nn.GELU(), nn.Conv2d(8, 12, 3, stride=2), nn.GELU()),
        *(nn.Dropout(0.1), perceptron(108, 2)),
    )
    return parts(data, model, nn.CrossEntropyLoss(), optim.AdamW(model.parameters(), 3e-2))


def transformer_by_default(data: Path) -> dict:
    return parts(data, Transformer(10, 14, 5, width=24), nn.CrossEntropyLoss())
