"""A new head on a frozen ResNet-18, whose layers have the names that its published weights use."""

from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from wardfed import WardfedError

WEIGHTS = Path(__file__).parent / "model.safetensors"
SIDE = 56  # the network was trained at 224, which takes sixteen times as long


class Block(nn.Module):
    def __init__(self, before: int, width: int) -> None:
        super().__init__()
        stride = width // before
        self.conv1 = nn.Conv2d(before, width, 3, stride, padding=1, bias=False)
        self.conv2 = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.bn1, self.bn2 = nn.BatchNorm2d(width), nn.BatchNorm2d(width)
        shortcut = [nn.Conv2d(before, width, 1, stride, bias=False), nn.BatchNorm2d(width)]
        self.downsample = nn.Sequential(*shortcut) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        inner = self.bn1(self.conv1(x)).relu()
        return (self.bn2(self.conv2(inner)) + self.downsample(x)).relu()


class Body(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, padding=3, bias=False), nn.BatchNorm2d(64)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(Block(max(width // 2, 64), width), Block(width, width))
            for width in (64, 128, 256, 512)
        )

    def forward(self, x: Tensor) -> Tensor:
        x = functional.max_pool2d(self.bn1(self.conv1(x)).relu(), 3, 2, padding=1)
        return self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3))


class Network(nn.Module):
    """Takes grey images with values from 0 to 255."""

    def __init__(self) -> None:
        super().__init__()
        self.body, self.head = Body(), nn.Linear(512, 2)
        self.register_buffer("mean", torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1), False)
        self.register_buffer("deviation", torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1), False)

    def forward(self, images: Tensor) -> Tensor:
        x = functional.interpolate(images[:, None] / 255, (SIDE, SIDE), mode="bilinear")
        return self.head(self.body((x - self.mean) / self.deviation))


def archive(data: Path) -> Path:
    """`data` is the .npz, or a folder that holds it, as a kit's data/ does."""
    found = list(data.glob("*.npz")) if data.is_dir() else [data]
    if len(found) != 1:
        raise WardfedError(f"{data} must hold one .npz file, and holds {len(found)}")
    return found[0]


def build(data: Path) -> dict:
    if not WEIGHTS.exists():
        raise WardfedError(
            f"there is no {WEIGHTS}: fetch it as the example's README says, and give "
            f"`wardfed launch` the option `--with {WEIGHTS.name}`"
        )
    model = Network()
    published = load_file(WEIGHTS)
    model.body.load_state_dict({k: v for k, v in published.items() if not k.startswith("fc.")})
    model.body.requires_grad_(False)
    arrays = np.load(archive(data))

    def examples(part: str) -> tuple[Tensor, Tensor]:
        labels = torch.tensor(arrays[f"{part}_labels"]).long().ravel()
        return torch.tensor(arrays[f"{part}_images"]).float(), labels

    return {
        "model": model,
        "data": examples("train"),
        "test": examples("test") if "test_images" in arrays else None,
        "validation": examples("val"),
        "loss": nn.CrossEntropyLoss(),
    }
