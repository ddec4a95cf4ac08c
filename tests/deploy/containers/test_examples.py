"""The examples, in containers."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from engines import PROJECT, compose
from harness import FLAT, Process, shared

pytestmark = pytest.mark.docker


@pytest.mark.parametrize(
    ("example", "data", "metric", "bound"),
    [
        ("heart-disease", "heart-disease", "auc", 0.8),
        ("stroke-trial", "stroke-trial/ist.csv", "auc", 0.75),
        ("chest-xray", "chest-xray/pneumoniamnist.npz", "auc", 0.95),
        ("ecg", "ecg/ECG5000_TRAIN.tsv", "brier", 0.2),  # too few errors to show an accuracy
        ("own-model", "chest-xray/pneumoniamnist.npz", "auc", 0.95),
        ("pretrained-head", "chest-xray/pneumoniamnist.npz", "auc", 0.8),
    ],
)
def test_each_example_runs_in_containers_as_written(clone, request, example, data, metric, bound):
    folder, page = clone / "examples" / example, (clone / "examples/README.md").read_text()
    script = re.findall(r"```sh\n(.*?)```", page, re.DOTALL)[example == "heart-disease"]
    script = script.replace("/path/to/data", str(shared(f"data/{data}")))
    if "wardfed-torch" in script:
        request.getfixturevalue("torch_image")
    if example == "pretrained-head":
        from huggingface_hub import hf_hub_download

        hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors", local_dir=folder)
        script = script.replace("--image", "--with model.safetensors --image")
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    shell = Process(["bash", "-e", "-c", script], path, cwd=folder)
    assert shell.ends(800) == 0
    assert "error" not in shell.log
    (file,) = folder.glob("kits/server/state/*/summary.json")
    summary = json.loads(file.read_text())
    models = [path.read_bytes() for path in folder.glob("kits/*/state/*/model/model.safetensors")]
    assert models == models[:1] * len(summary["hospitals"])
    (file,) = folder.glob(f"kits/{summary['hospitals'][0]}/state/*/metrics.json")
    figure = json.loads(file.read_text())[metric]
    assert figure < bound if metric == "brier" else figure > bound


def test_an_examples_factory_finds_its_data_in_a_kits_folder(clone, torch_image, federation):
    kit = federation(FLAT).kits / "a"
    shutil.copytree(clone / "examples/own-model", kit / "study", dirs_exist_ok=True)
    shutil.copy(shared("data/chest-xray/pneumoniamnist.npz"), kit / "data")
    check = "docker compose run --rm node check --kit /kit --study /study/study.toml --data /data"
    try:
        checking = Process(check.split(), PROJECT | {"WARDFED_IMAGE": "wardfed-torch"}, cwd=kit)
        checking.ends()
        checking.says("ok +data +5232 rows")
    finally:
        compose(kit, "down", "--volumes")
