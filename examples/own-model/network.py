"""An ordinary PyTorch script, less its training loop."""

from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from wardfed import WardfedError


def network() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3, stride=2), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, stride=2), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.Flatten(), nn.Dropout(0.2), nn.Linear(32 * 6 * 6, 2)),
    )


def archive(data: Path) -> Path:
    """`data` is the .npz, or a folder that holds it, as a kit's data/ does."""
    found = list(data.glob("*.npz")) if data.is_dir() else [data]
    if len(found) != 1:
        raise WardfedError(f"{data} must hold one .npz file, and holds {len(found)}")
    return found[0]


def examples(path: Path, part: str) -> TensorDataset:
    with np.load(path) as arrays:
        images, labels = arrays[f"{part}_images"], arrays[f"{part}_labels"]
    return TensorDataset(torch.tensor(images)[:, None] / 255, torch.tensor(labels).long().ravel())


def build(data: Path) -> dict:
    model, data = network(), archive(data)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    return {
        "model": model,
        "data": DataLoader(examples(data, "train"), batch_size=32, shuffle=True),
        "loss": nn.CrossEntropyLoss(),
        "optimizer": optimizer,
        "schedule": torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=30),
        "validation": examples(data, "val"),
        "test": examples(data, "test") if "test_images" in np.load(data) else None,
    }
