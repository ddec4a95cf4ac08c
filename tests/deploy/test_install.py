"""A wheel and a git URL, in new environments outside the checkout.

WARDFED_PYTHONS lists other interpreters to try as well, separated by colons.
"""

import json
import os
import subprocess
import sys

import pytest

from harness import ROOT

pytestmark = pytest.mark.long

PYTHONS = [sys.executable, *filter(None, os.environ.get("WARDFED_PYTHONS", "").split(":"))]


def run(*command, cwd):
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True)


@pytest.mark.parametrize("python", PYTHONS)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_new_environment_runs_the_demo_without_and_with_torch(tmp_path, python, source):
    url = f"git+file://localhost{ROOT}"
    if source == "wheel":
        subprocess.run(
            [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path],
            cwd=ROOT,
            check=True,
        )
        url = next(tmp_path.glob("*.whl")).as_uri()
    subprocess.run([python, "-m", "venv", tmp_path / "env"], check=True)
    pip, wardfed = tmp_path / "env/bin/pip", tmp_path / "env/bin/wardfed"
    for extra, pins in (("", []), ("[torch]", ["-c", ROOT / "requirements/torch.txt"])):
        subprocess.run([pip, "install", "-q", *pins, f"wardfed{extra} @ {url}"], check=True)
        demo = tmp_path / f"demo{extra}"
        assert run(wardfed, "demo", "--out", demo, cwd=tmp_path).returncode == 0
        assert json.loads((demo / "server/synthetic-stroke/summary.json").read_text())["converged"]
        study = (demo / "study.toml").read_text().replace(
            "logistic", "mlp"
        ) + "[training]\nrounds = 2"
        (demo / "mlp.toml").write_text(study)
        arguments = "federation.toml mlp.toml --data data --out mlp --per-process 6"
        network = run(wardfed, "simulate", *arguments.split(), cwd=demo)
        assert network.returncode == (not extra), network.stderr
        assert ("[torch]" in network.stderr) == (not extra)
