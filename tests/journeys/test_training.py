"""Whole studies through `simulate`, `demo` and the installed command."""

import re
import shutil
import signal
from pathlib import Path

import numpy as np
import psutil
import pytest

from harness import (
    FLAT,
    WARDFED,
    Gate,
    Process,
    optimum,
    parameters,
    quadratic,
    wardfed,
    write_data,
    write_federation,
    write_study,
)
from wardfed_common.errors import WardfedError
from wardfed_deploy.simulation.run import simulate


def run(folder, clusters, problems, per_process=6, **training):
    folder.mkdir(exist_ok=True)
    federation = write_federation(folder / "federation.toml", clusters)
    study, data = (
        write_study(folder / "study.toml", **training),
        write_data(folder / "data", problems),
    )
    return simulate(federation, study, data, folder / "out", per_process=per_process)


def large(name, size=1.0, **changes):
    b = size * np.random.default_rng(list(name.encode())).normal(size=3)
    return {"A": [1, 1.5, 2], "b": b.tolist(), "rows": 50, "repeats": 1500} | changes


def test_a_flat_federation_lopsided_clusters_and_three_levels_give_the_same_bits(tmp_path):
    sizes = [1_000_000, 12, 30, 700, 45, 9000]
    problems = {
        name: quadratic(name, rows=rows) for name, rows in zip("abcdef", sizes, strict=True)
    }
    trees = [
        {"server": list("abcdef")},
        {"north": ["a"], "south": list("bcdef")},
        {
            "server": ["f"],
            "north": ["a"],
            "north/east": ["b", "e"],
            "north/east/far": ["c", "d"],
            "idle": [],
        },
    ]
    models = set()
    for at, tree in enumerate(trees):
        summary = run(tmp_path / str(at), tree, problems, batch_size=5, rounds=30)
        assert summary["hospitals"] == list("abcdef")
        models |= {parameters(tmp_path / str(at) / "out" / name).tobytes() for name in problems}
    assert len(models) == 1
    np.testing.assert_allclose(np.frombuffer(*models), optimum(problems.values()), atol=2e-3)


def test_every_server_logs_every_round_join_and_leave(tmp_path):
    problems = {name: quadratic(name, x0=[at, -at, 0]) for at, name in enumerate("abc")}
    summary = run(tmp_path, {"north": ["a", "b"], "server": ["c"]}, problems, per_process=1)
    assert summary["converged"]
    np.testing.assert_allclose(
        parameters(tmp_path / "out/a"), optimum(problems.values()), atol=1e-5
    )
    line = r"round (\d+): (\d)/\d hospitals, loss \S+\d, distance \S+\d, [1-9]\d* bytes, [\d.]+ s"
    for server, present in (("server", "3"), ("north", "2")):
        log = (tmp_path / "out" / server / "node.log").read_text()
        assert re.findall(line, log) == [(str(k + 1), present) for k in range(summary["rounds"])]
        assert log.count(" a joined") == 1
    assert (tmp_path / "out/north/node.log").read_text().count(" a left") == 1


def test_a_study_that_skips_never_reports_convergence(tmp_path):
    same = dict.fromkeys("abc", quadratic("a"))
    summary = run(tmp_path, FLAT, same, skip_probability=0.3, rounds=60)
    np.testing.assert_allclose(parameters(tmp_path / "out/a"), optimum(same.values()), atol=1e-8)
    assert (summary["converged"], summary["rounds"]) == (False, 60)


def test_with_no_average_hospitals_that_start_apart_still_save_one_model(tmp_path):
    problems = {name: quadratic(name, x0=[at, 1, 0]) for at, name in enumerate("abc")}
    summary = run(tmp_path, FLAT, problems, skip_probability=1.0, rounds=5)
    assert summary["communicated"] == [False] * 5
    assert [list(parameters(tmp_path / "out" / name)) for name in "abc"] == [[1, 1, 0]] * 3


@pytest.mark.parametrize(("value", "named"), [(np.nan, "NaN"), (1e40, "too large")])
def test_an_update_that_does_not_fit_ends_the_study_with_the_cause(federation, value, named):
    net = federation({"north": ["a", "b"], "server": ["c"]})
    net.give({"b": quadratic("b", b=[0, value, 0])})
    net.start_all()
    assert [net[name].ends() for name in ("server", "a", "b", "c", "north")] == [1] * 5
    assert re.search(f"this hospital's update .*{named}", net["b"].log)
    assert "this hospital's" not in net["a"].log
    assert "NaN, infinite or too large" in net.summary()["cause"]
    assert not net.summary()["converged"]
    assert not list(net.folder.glob("*/study/model"))
    assert net.start("a").ends() == 1
    assert "the study failed" in net["a"].log


def test_1e12_in_a_small_model_is_summed_exactly(tmp_path):
    problems = {name: quadratic(name) for name in "abc"} | {"b": quadratic("b", b=[0, 1e12, 0])}
    run(tmp_path, FLAT, problems, rounds=70, tolerance=0)
    np.testing.assert_allclose(
        parameters(tmp_path / "out/a"), optimum(problems.values()), rtol=1e-9
    )


def test_1e12_in_a_large_model_is_named(tmp_path):
    problems = {name: large(name) for name in "abc"} | {"b": large("b", 1e12)}
    with pytest.raises(WardfedError, match="too large to be summed"):
        run(tmp_path, FLAT, problems)


def test_a_large_model_that_outgrows_its_scale_is_sealed_again(tmp_path):
    problems = {name: large(name, 1e3) for name in "abc"}
    summary = run(tmp_path, {"north": ["a", "b"], "server": ["c"]}, problems, tolerance=1e-4)
    assert summary["converged"]
    assert summary["exchanges"] == summary["rounds"] + 3
    assert "round 1 overflowed" in (tmp_path / "out/server/node.log").read_text()
    expected = np.tile(optimum(problems.values()), 1500)
    np.testing.assert_allclose(parameters(tmp_path / "out/a"), expected, atol=1e-5)


def test_a_failed_simulation_can_be_mended_and_a_finished_one_refuses_other_data(tmp_path):
    problems = {name: quadratic(name) for name in "abc"}
    with pytest.raises(WardfedError, match="too large"):
        run(tmp_path, FLAT, problems, step_size=50.0)
    assert run(tmp_path, FLAT, problems)["converged"]
    assert (
        "b: round 1: sealed" in (tmp_path / "out/b/node.log").read_text()
    )  # one process, three logs
    with pytest.raises(WardfedError, match=r"on other data.*edition = 2"):
        run(tmp_path, FLAT, problems | {"b": quadratic("other")})


def test_models_of_different_sizes_are_named(tmp_path):
    problems = {name: quadratic(name) for name in "abc"} | {"b": quadratic("b", size=4)}
    with pytest.raises(WardfedError, match=r"differ in their number of values: .*4 at b"):
        run(tmp_path, FLAT, problems)


@pytest.mark.parametrize("how", ["ctrl-c", "killed", "a node fails"])
def test_simulate_leaves_no_process_behind(tmp_path, how):
    federation = write_federation(tmp_path / "f.toml", {"north": ["a", "b", "c"]})
    data = write_data(tmp_path / "data", {name: quadratic(name) for name in "abc"})
    gate = Gate(data / "gates" / "a", 4)
    command = [*WARDFED, "simulate", federation, write_study(tmp_path / "s.toml")]
    command += ["--data", data, "--out", tmp_path / "out"]
    simulation = Process(command)
    simulation.says("round 2:")
    nodes = psutil.Process(simulation.popen.pid).children(recursive=True)
    assert len(nodes) == 6  # with the fork server
    if how == "a node fails":
        nodes[-1].kill()
    else:
        simulation.signal(signal.SIGINT if how == "ctrl-c" else signal.SIGKILL)
    assert simulation.ends() != 0
    assert "Traceback" not in simulation.log
    _, alive = psutil.wait_procs(nodes, timeout=10)
    assert [each for each in alive if each.status() != psutil.STATUS_ZOMBIE] == []
    gate.open()
    if how == "ctrl-c":
        again = Process(command)
        assert again.ends() == 0
        assert "resuming" in again.log
        assert "round 1:" not in again.log


def test_an_error_at_a_hospital_stays_there(federation):
    net = federation(FLAT)
    net.give({"b": quadratic("b", raises="patient 17 weighs 93")})
    net.start_all()
    assert net["b"].ends() == 1
    net["server"].says("b stopped: it met an error")
    assert "weighs 93" in net["b"].log
    assert "weighs" not in net["server"].log


def test_the_demo(tmp_path):
    result = wardfed("demo", cwd=tmp_path)
    assert (result.returncode, result.stderr) == (0, "")
    assert "synthetic" in result.stdout
    rows = [line.split("│")[1:-1] for line in result.stdout.splitlines() if "│" in line]
    gaps = {row[0].strip().split(",")[0]: float(row[-1]) for row in rows}
    assert gaps.pop("FedPD") < 1e-5
    assert gaps.pop("pooled fit") == 0
    assert len(gaps) == 7
    assert min(gaps.values()) > 0.05
    out = tmp_path / "wardfed-demo"
    assert len({path.stat().st_mode for path in out.glob("elm/*/model/*")}) == 1
    predicted = wardfed("predict", out / "elm/synthetic-stroke/model", out / "data/elm.csv").stdout
    assert predicted.splitlines()[0] == "prediction,probability"
    assert len(predicted.splitlines()) == 1 + 120


def test_the_demo_overwrites_nothing(tmp_path):
    (tmp_path / "study.toml").write_text("mine")
    assert "would overwrite" in wardfed("demo", "--out", tmp_path).stderr
    assert (tmp_path / "study.toml").read_text() == "mine"


HUGE = """
import json
import numpy as np

class Huge:
    rows = 10
    def __init__(self, data):
        self.target = json.loads(data.read_text())
    def initial(self):
        return np.zeros(150_000_000, np.float32)
    def loss(self, x):
        return 0.0
    def gradient(self, x):
        x -= self.target
        return x
"""


@pytest.mark.long
def test_a_model_of_600_mb_crosses_both_hops_both_ways(federation):
    """Needs about 20 GB of memory."""
    net = federation({"north": ["a", "b", "c"]}, rounds=1, local_steps=1, step_size=0.5)
    (net.folder / "quadratic.py").write_text(HUGE + "build = Huge\n")
    net.give({"a": 1, "b": 2, "c": 6})
    net.start_all()
    sent = int(net["north"].says(r"round 1: .* (\d+) bytes", patience=800)[1])
    peaks = [
        Path(f"/proc/{net[name].popen.pid}/status").read_text() for name in ("server", "north")
    ]
    net.finish(patience=800)
    assert sent > 3 * 450e6  # at least three bytes a value, from each hospital
    assert int(net["server"].says(r"round 1: .* (\d+) bytes")[1]) > 600e6
    assert all(int(re.search(r"VmHWM:\s+(\d+)", status)[1]) < 600_000 for status in peaks)
    for name in "abc":
        model = net.model(name)
        assert (len(model), model.min(), model.max()) == pytest.approx((150e6, 3, 3), abs=1e-5)
        shutil.rmtree(net.folder / name)
