"""What the built-in `cnn` can see, and that one of release 0.1 stays what it was."""

import json

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from harness import shared
from in_memory import InMemory
from network_studies import CNN, NAMES, TWO, cohort_of, hospitals, run, saved, waves, write_study
from wardfed_client.networks.built_in import BuiltIn
from wardfed_client.networks.model_file import load_network
from wardfed_client.prediction.evaluate import evaluate
from wardfed_common.wire_pb2 import TRAIN


def noise(seed, count):
    draws = np.random.default_rng(seed)
    return draws, draws.normal(size=(count, 160)), np.arange(count) % 2


def burst_anywhere(seed, count=40):
    draws, signals, labels = noise(seed, count)
    for signal, label, start in zip(signals, labels, draws.integers(154, size=count), strict=True):
        signal[start : start + 6] += 3 * (-1) ** (label * np.arange(6))
    return {"signals": signals, "labels": labels}


def burst_early_or_late(seed, count=40):
    _, signals, labels = noise(seed, count)
    signals[labels == 0, 60:66] += 3
    signals[labels == 1, 92:98] += 3
    return {"signals": signals, "labels": labels}


def louder_throughout(seed, count=40):
    _, signals, labels = noise(seed, count)
    return {"signals": signals * (1 + 0.6 * labels[:, None]), "labels": labels}


@pytest.mark.parametrize(
    "make",
    [
        burst_anywhere,
        *(
            pytest.param(each, marks=pytest.mark.long)
            for each in (burst_early_or_late, louder_throughout)
        ),
    ],
)
def test_it_learns_a_pattern_that_is_anywhere_in_one_place_or_everywhere(tmp_path, make):
    study = write_study(tmp_path, TWO, rounds=10, batch_size=16)
    result = run(study, hospitals(tmp_path, make))
    assert evaluate(result.model, saved(tmp_path / "new.npz", make(9, 300)))["accuracy"] > 0.96


def as_first_released():
    """The network that release 0.1 built for `waves`."""
    return nn.Sequential(
        *(nn.Conv1d(1, 16, 7, padding=3), nn.MaxPool1d(2), nn.GroupNorm(4, 16), nn.ReLU()),
        *(nn.Conv1d(16, 32, 7, padding=3), nn.MaxPool1d(2), nn.GroupNorm(4, 32), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(32 * 8, 2)),
    )


def assert_is_as_first_released(model):
    earlier, x = as_first_released(), torch.randn(4, 1, 32)
    earlier.load_state_dict(safetensors.torch.load_file(model / "model.safetensors"))
    torch.testing.assert_close(load_network(model)(x), earlier(x))


def test_earlier_weights_keep_their_architecture_in_a_study_and_in_its_model(tmp_path):
    safetensors.torch.save_model(as_first_released(), tmp_path / "start.safetensors")
    study = write_study(tmp_path, TWO, CNN | {"weights": "start.safetensors"}, rounds=1)
    model = run(study, hospitals(tmp_path, waves)).model
    assert_is_as_first_released(model)
    description = json.loads((model / "model.json").read_text())
    assert description.pop("gives") == "logits" and description["format"] == 2
    (model / "model.json").write_text(json.dumps(description | {"format": 1}))
    assert_is_as_first_released(model)


def test_a_study_keeps_its_architecture_through_an_upgrade_and_a_late_join(tmp_path, monkeypatch):
    study = write_study(tmp_path, TWO, rounds=5, local_steps=3)
    study.write_text(study.read_text() + "[waiting]\nstart_after = 10.0\n")
    files, module = hospitals(tmp_path, waves, "abcd"), BuiltIn.module
    width = cohort_of(study, files["a"]).width
    monkeypatch.setattr(BuiltIn, "module", lambda self, form, _=None: module(self, form, False))
    assert cohort_of(study, files["a"]).width == width
    net = InMemory(tmp_path / "net", study, files, monkeypatch)

    def is_away(name, request, waited):
        if (request.step, request.round) == (TRAIN, 3) and BuiltIn.module is not module:
            BuiltIn.module = module
            for each in files:
                net.start(each)
        return name not in NAMES and BuiltIn.module is not module

    net.is_away = is_away
    summary = net.run_to_the_end()
    assert summary["hospitals"] == [*"abcd"] and summary["metrics"]["accuracy"] == 1
    assert_is_as_first_released(tmp_path / "net/d/trial/model")


@pytest.mark.long
@pytest.mark.parametrize("name", ["study.toml", "own.toml"])
def test_an_ectopic_beat_is_found_anywhere_in_a_strip(tmp_path, name):
    folder = shared("cases/ecg-strips")
    (tmp_path / "network.py").write_bytes((folder / "network.py").read_bytes())
    study = tmp_path / name
    study.write_text((folder / name).read_text().replace('name = "s"', 'name = "trial"'))
    result = run(study, {each: folder / f"data/{each}.npz" for each in NAMES})
    assert evaluate(result.model, folder / "test.npz", study=study)["accuracy"] > 0.98
