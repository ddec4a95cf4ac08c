"""The choice of device, and what can be seen of the GPU's path without one."""

import logging
from copy import deepcopy

import pytest
import torch
from torch import nn

from network_studies import TWO, cohort_of, pictures, saved, write_study
from wardfed_client.networks import device as devices
from wardfed_client.networks.network import set_mode
from wardfed_common.errors import WardfedError


@pytest.fixture
def with_gpus(monkeypatch):
    """Has PyTorch report so many, and returns what it is then told of them."""

    def pretend(count, name):
        told = {}
        monkeypatch.setenv("WARDFED_DEVICE", name)
        monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", "")
        monkeypatch.delenv("CUBLAS_WORKSPACE_CONFIG")
        monkeypatch.setattr(torch.cuda, "is_available", lambda: count > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "a card")
        monkeypatch.setattr(torch.cuda, "set_device", lambda it: told.update(device=str(it)))
        monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
        monkeypatch.setattr(
            torch, "use_deterministic_algorithms", lambda on, **_: told.update(deterministic=on)
        )
        return told

    devices._named.cache_clear()
    yield pretend
    devices._named.cache_clear()


@pytest.mark.parametrize(
    ("count", "name", "chosen"),
    [
        (0, "", "cpu"),
        (2, "cpu", "cpu"),
        (2, "", "cuda:0"),
        (1, "CUDA ", "cuda:0"),
        (2, "cuda:1", "cuda:1"),
    ],
)
def test_the_device_is_chosen_set_up_and_logged_once(with_gpus, caplog, count, name, chosen):
    told, is_gpu = with_gpus(count, name), chosen != "cpu"
    with caplog.at_level(logging.INFO, "wardfed"):
        assert str(devices.device()) == str(devices.device()) == chosen
    assert caplog.messages == [f"networks run on {chosen}" + " (a card)" * is_gpu]
    assert told == ({"device": chosen, "deterministic": True} if is_gpu else {})
    assert torch.backends.cudnn.benchmark != is_gpu


@pytest.mark.parametrize(("count", "name"), [(0, "cuda"), (1, "cuda:1"), (1, "gpu")])
def test_a_device_that_is_not_there_is_refused_at_the_start(with_gpus, tmp_path, count, name):
    with_gpus(count, name)
    with pytest.raises(WardfedError, match=f"WARDFED_DEVICE is '{name}'.* finds only cpu"):
        cohort_of(write_study(tmp_path, TWO), saved(tmp_path / "a.npz", pictures(0)))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_frozen_recurrent_part_is_in_training_mode_for_cudnn_but_has_no_dropout(kind):
    frozen = nn.Sequential(nn.Dropout(0.5), kind(4, 4, 2, dropout=0.5)).requires_grad_(False)
    module, x = nn.Sequential(nn.Linear(4, 4), frozen), torch.randn(5, 3, 4)
    expected = deepcopy(module).eval()(x)[0]
    set_mode(module, training=True)
    assert frozen[1].training
    torch.testing.assert_close(module(x)[0], expected)
