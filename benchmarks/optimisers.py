"""FedPD against FedAvg, with default settings, on pairs of network and optimiser.

    python benchmarks/optimisers.py pneumoniamnist.npz ECG5000_TRAIN.tsv [FACTORY ...]

Each pair in `pairs.py` trains for 40 rounds with both algorithms, on three seeds. A seed sets the
split, the weights and the batches. The hospitals' own code runs in one process, with plain sums.

The loss is that of the final model on all training examples. FedPD is behind if its mean is above
FedAvg's by more than the range of FedAvg's seeds. The last column is the first round in which
FedPD's learning curve is as low as the end of FedAvg's.
"""

import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from networks import ROUNDS, SEEDS, new_folder, unrounded, write_study
from sklearn.datasets import load_digits, make_classification, make_friedman1

FACTORIES = Path(__file__).resolve().with_name("pairs.py")
FEWEST = 10

Examples = tuple[np.ndarray, np.ndarray]


class Pair(NamedTuple):
    factory: str
    examples: Callable[[], Examples]
    hospitals: int
    dirichlet: float | None
    """None where hospitals are alike."""


def digits() -> Examples:
    found = load_digits()
    return found.images[:, None] / 8 - 0.6, found.target


def x_rays(file: Path) -> Examples:
    with np.load(file) as arrays:
        return arrays["train_images"][:1500, None] / 64 - 2.2, arrays["train_labels"][:1500, 0]


def beats(file: Path) -> Examples:
    table = np.loadtxt(file)
    return table[:, 1:], table[:, 0].astype(int) - 1


def friedman() -> Examples:
    x, y = make_friedman1(1500, noise=1.5, random_state=0)
    return (x - 0.5) * 3.4, (y[:, None] - 14) / 5


def clouds() -> Examples:
    x, y = make_classification(
        3200, 32, n_informative=20, n_classes=40, class_sep=2, random_state=1
    )
    return x / x.std(axis=0), y


def pairs(x_ray_file: Path, ecg_file: Path) -> list[Pair]:
    chests, hearts = partial(x_rays, x_ray_file), partial(beats, ecg_file)
    return [
        Pair("convolutions_by_default", digits, 10, 0.1),
        Pair("perceptron_by_adam", digits, 10, 0.1),
        Pair("transformer_by_fast_adamw", digits, 4, None),
        Pair("batch_norm_by_momentum", chests, 5, 0.5),
        Pair("regression_by_rmsprop", friedman, 5, 0.5),
        Pair("transformer_by_warm_adamw", chests, 6, None),
        Pair("lstm_by_radam", digits, 8, 0.1),
        Pair("forty_classes_by_adamw", clouds, 10, 0.1),
        Pair("transformer_by_one_cycle_adamax", hearts, 5, None),
        Pair("regression_by_nesterov", friedman, 8, None),
        Pair("autoencoder_by_amsgrad", hearts, 4, 0.5),
        Pair("convolutions_by_fast_adamw", chests, 10, None),
        Pair("transformer_by_default", hearts, 3, None),
    ]


def dealt(work: Path, pair: Pair, seed: int) -> list[Path]:
    """A number's fifths count as its classes."""
    (x, y), draws, folder = pair.examples(), np.random.default_rng(seed), new_folder(work)
    is_number = y.dtype.kind == "f"
    groups = y[:, 0].argsort().argsort() * 5 // len(y) if is_number else y
    home = np.zeros(len(y), int) if pair.dirichlet else draws.permutation(len(y)) % pair.hospitals
    while np.bincount(home, minlength=pair.hospitals).min() < FEWEST:
        for group in np.unique(groups):
            size, shares = (groups == group).sum(), [pair.dirichlet] * pair.hospitals
            home[groups == group] = draws.choice(pair.hospitals, size, p=draws.dirichlet(shares))
    x, y = x.astype(np.float32), y.astype(np.float32 if is_number else np.int64)
    files = [folder / f"hospital-{k}.npz" for k in range(pair.hospitals)]
    for k, file in enumerate(files):
        np.savez(file, x=x[home == k], labels=y[home == k])
    return files


def compare(work: Path, pair: Pair) -> str:
    study = {"name": "pair", "model": {"kind": "custom", "factory": f"{FACTORIES}:{pair.factory}"}}
    losses, reached = {"fedavg": [], "fedpd": []}, []
    for seed in SEEDS:
        files, curves = dealt(work, pair, seed), {}
        for algorithm, found in losses.items():
            file = write_study(work, study, algorithm=algorithm, rounds=ROUNDS, seed=seed)
            _, curves[algorithm], figures = unrounded(file, files)
            found.append(figures["loss"])
        rounds = np.flatnonzero(curves["fedpd"][:, 0] <= curves["fedavg"][-1, 0])
        reached.append(str(rounds[0]) if len(rounds) else "–")
    skew = f"Dirichlet({pair.dirichlet})" if pair.dirichlet else "alike"
    cells = [f"{np.mean(v):.3g} ({min(v):.3g} to {max(v):.3g})" for v in losses.values()]
    is_behind = np.mean(losses["fedpd"]) - np.mean(losses["fedavg"]) > np.ptp(losses["fedavg"])
    cells[-1] += ", BEHIND" * bool(is_behind)
    return " | ".join(
        [f"`{pair.factory}`", f"{pair.hospitals}, {skew}", *cells, ", ".join(reached)]
    )


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    torch.set_num_threads(1)
    print("| Pair | Hospitals | FedAvg | FedPD | Rounds |\n" + "| --- " * 5 + "|")
    for each in pairs(*map(Path, sys.argv[1:3])):
        if each.factory in sys.argv[3:] or not sys.argv[3:]:
            with tempfile.TemporaryDirectory() as scratch:
                print(f"| {compare(Path(scratch), each)} |", flush=True)
