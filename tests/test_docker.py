"""`docker compose up` and `wardfed launch`, in a real engine.

Where the engine has a network namespace of its own, ENGINE_NET gives its path. The test of a reboot
needs ENGINE_RESTART, a command that restarts the engine and returns when it is up.
"""

import ipaddress
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tarfile
import tomllib
from contextlib import closing
from pathlib import Path

import docker
import pytest
import tomli_w

from harness import FLAT, ROOT, WARDFED, Process, quadratic, shared, wardfed, write_study
from wardfed_client.privacy import spending
from wardfed_deploy import synthetic
from wardfed_deploy.containers import RESTARTS

pytestmark = pytest.mark.docker

PROJECT = {"COMPOSE_PROJECT_NAME": f"wardfed-test-{os.getpid()}"}
BESIDE_THE_ENGINE = (
    ["nsenter", f"--net={os.environ['ENGINE_NET']}"] if "ENGINE_NET" in os.environ else []
)


def compose(folder, *arguments, **settings):
    command = ["docker", "compose", *arguments]
    done = subprocess.run(
        command, cwd=folder, env=os.environ | PROJECT | settings, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def engine():
    return docker.from_env()


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clone")
    listed = subprocess.check_output(
        ["git", "ls-files", "-co", "--exclude-standard"], cwd=ROOT, text=True
    )
    for name in listed.splitlines():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    compose(folder, "build")
    return folder


@pytest.fixture(scope="module")
def torch_image(clone):
    build = "docker build -q -f deploy/Dockerfile --target torch -t wardfed-torch ."
    subprocess.run(build.split(), cwd=clone, check=True)


@pytest.fixture(autouse=True)
def tidy(engine):
    """Removes the nodes that a test has launched."""
    launched = {"all": True, "filters": {"label": "wardfed.settings"}}
    before = engine.containers.list(**launched)
    yield
    for container in set(engine.containers.list(**launched)) - set(before):
        container.remove(force=True)
        engine.volumes.get(f"{container.name}-kit").remove()


def launch(net, name, *options):
    """On the engine's own network, with the harness's state folder, study and data."""
    inputs = net.command(name)[len(WARDFED) + 1 :]
    if "--listen" in inputs:
        del inputs[inputs.index("--listen") :]
    return net.spawn([*WARDFED, "launch", *inputs, "--network", "host", *options])


def standing(engine, name):
    found = engine.containers.get(f"wardfed-test-{name}").attrs
    return found["State"]["Status"], found["State"]["StartedAt"]


def containers(engine, project=PROJECT["COMPOSE_PROJECT_NAME"]):
    found = engine.containers.list(
        all=True, filters={"label": f"com.docker.compose.project={project}"}
    )
    return {each.labels["com.docker.compose.service"]: each.attrs for each in found}


def results(folder):
    files = [*folder.glob("*/*/model/*"), *folder.glob("server/*/summary.json")]
    return {path: path.read_bytes() for path in files}


def test_compose_up_trains_the_demo_and_a_second_up_loses_nothing(engine, clone):
    try:
        assert "round 1: 6/6 hospitals" in compose(clone, "up")
        first = results(clone / "out")
        compose(clone, "up")
        found = containers(engine)
    finally:
        compose(clone, "down", "--volumes")
    assert len(found) == 11
    assert {each["State"]["ExitCode"] for each in found.values()} == {0}
    assert all(each["HostConfig"]["ReadonlyRootfs"] for each in found.values())
    assert [name for name, each in found.items() if each["Config"]["User"] != "10001:10001"] == [
        "provision"
    ]
    assert len(first) == 6 * 2 + 1
    assert results(clone / "out") == first
    assert all(path.stat().st_mode & 0o004 for path in first)
    assert json.loads(first[clone / "out/server/synthetic-stroke/summary.json"])["converged"]


def test_own_servers_with_hospitals_from_outside_the_project(engine, clone, federation):
    """a is a plain process, b is launched, and c has only Docker, the image file and its kit."""
    net = federation({"north": ["a", "b"], "server": ["c"]})
    host = ipaddress.ip_network(engine.networks.get("bridge").attrs["IPAM"]["Config"][0]["Subnet"])[
        1
    ]
    net.addresses = {"server": f"{host}:19400", "north": f"{host}:19401"}
    net.provision({"north": ["a", "b"], "server": ["c"]})
    for name in ("server", "c"):
        write_study(net.kits / name / "study" / "study.toml")
    own, site = (
        {"WARDFED_KITS": str(net.kits)},
        {"COMPOSE_PROJECT_NAME": f"wardfed-c-{os.getpid()}"},
    )
    site["WARDFED_DATA"] = str(net.data / "c.json")
    inputs = "--kit", net.kits / "b", "--study", net.study
    try:
        servers = net.spawn(["docker", "compose", "up"], PROJECT | own, cwd=clone)
        servers.says("waiting for a, b, c", patience=180)
        assert sorted(containers(engine)) == [
            "image",
            *(f"test-{n}{s}" for n in ("north", "server") for s in ("", "-handover")),
        ]
        launched = net.spawn([*WARDFED, "launch", *inputs, "--data", net.data / "b.json"])
        launched.says("connected to north")
        container = engine.containers.get("wardfed-test-b")
        assert [m["Destination"] for m in container.attrs["Mounts"] if m["RW"]] == ["/state"]
        assert container.attrs["Config"]["User"].split(":")[0] != "0"
        os.kill(container.attrs["State"]["Pid"], 9)  # a crash: Docker starts it again
        launched.says("crashed, with exit code 137")
        launched.says("connected to north", 2)
        assert (
            engine.containers.get(f"{PROJECT['COMPOSE_PROJECT_NAME']}-test-north-1")
            .exec_run(containers(engine)["test-north"]["Config"]["Healthcheck"]["Test"][1:])
            .exit_code
            == 0
        )
        check = re.search("docker compose (run .*)", (net.kits / "c/README.txt").read_text())[1]
        assert compose(net.kits / "c", *check.split(), **site).count("ok ") == 5
        compose(net.kits / "c", "up", "-d", **site)
        assert net.start("a", under=BESIDE_THE_ENGINE).ends() == 0
        assert (launched.ends(), servers.ends()) == (0, 0)
        container.reload()
        assert container.status == "exited"
    finally:
        compose(clone, "down", "--volumes", **own)
        compose(net.kits / "c", "down", "--volumes", **site)
    summary = json.loads((net.kits / "server/state/study/summary.json").read_text())
    assert (summary["converged"], summary["hospitals"]) == (True, list("abc"))
    assert net.error() < 1e-5
    assert len({path.read_bytes() for path in net.folder.rglob("model.safetensors")}) == 1


def test_launch_takes_a_derived_image_and_a_gpu(engine, clone, federation):
    net = federation(FLAT)
    net.give({"a": quadratic("a", rows=0)})
    build = ["docker", "build", "-q", "-t", "wardfed-derived", "-"]
    subprocess.run(build, input=b"FROM wardfed\nENV A=1", check=True)
    launch(net, "a", "--image", "absent").says("Docker has no image absent")
    try:
        assert launch(net, "a", "--image", "wardfed-derived").ends() == 1
        assert "A=1" in engine.containers.get("wardfed-test-a").attrs["Config"]["Env"]
    finally:
        engine.images.remove("wardfed-derived", force=True)
    assert launch(net, "a", "--gpu").ends() == 1
    (request,) = engine.containers.get("wardfed-test-a").attrs["HostConfig"]["DeviceRequests"]
    assert request["Capabilities"] == [["gpu"]]
    assert "gpu" in compose(net.kits / "a", "config", COMPOSE_FILE="compose.yml:compose.gpu.yml")


def test_launch_shows_each_slip_and_refusal_and_leaves_nothing_restarting(
    engine, clone, federation
):
    net = federation({"server": list("abcde")})
    synthetic.write_demo(net.folder / "demo")
    net.study, tables = net.folder / "demo/study.toml", sorted(net.folder.glob("demo/data/*"))
    study = tomllib.loads(net.study.read_text())
    bounds = {name: [0, 300] for name in study["data"]["numeric"]}
    study |= {
        "privacy": {"epsilon": 3, "delta": 1e-5, "bounds": bounds},
        "training": {"rounds": 10},
    }
    net.study.write_text(tomli_w.dumps(study))
    (net.folder / "other.toml").write_text(tomli_w.dumps(study | {"training": {"rounds": 11}}))
    data = dict(zip("abcde", tables, strict=False))
    (net.folder / "bad.csv").write_text("no,such\n1,2\n")
    (net.kits / "d/policy.toml").write_text("fewest_rows = 100000")
    (net.kits / "e/policy.toml").write_text("epsilon_limit = 5\ndelta_limit = 1e-4")
    spending.charge(net.folder / "e", "an earlier study", spending.Cost(2.5, 1e-6))
    server = launch(net, "server")
    server.says("waiting for a")

    for name, options, here, there in [
        ("a", ["--data", net.folder / "bad.csv"], "error: .*bad.csv", "a stopped: it could not"),
        ("b", ["--study", net.folder / "other.toml"], "differs .* training.rounds", "refused b"),
        ("d", [], "declining .* more rows", "d declined .* more rows"),
        ("e", [], "declining .* limits the epsilon", "e declined .* limits the epsilon"),
    ]:
        launched = launch(net, name, "--data", data[name], *options)
        assert launched.ends() == 1
        assert "Traceback" not in launched.log
        launched.says(here)
        server.says(there)
        assert standing(engine, name)[0] == "exited"
    launch(net, "c", "--study", net.folder / "absent.toml").says("cannot read .*absent.toml")

    mended = [launch(net, name, "--data", data[name]) for name in "abc"]
    assert [each.ends() for each in (*mended, server)] == [0] * 4
    mended[0].says(f"the result is in {net.folder / 'a'}")
    assert net.summary(study["name"])["hospitals"] == list("abc")
    assert spending.spent(net.folder / "e").epsilon == 2.5


def test_launch_follows_again_unless_the_study_has_been_edited(engine, clone, federation):
    net = federation(FLAT)
    first = launch(net, "a")
    first.says("trying again")
    first.signal(signal.SIGINT)
    assert first.ends() == 130
    running = standing(engine, "a")
    again = launch(net, "a")
    again.says("trying again")
    write_study(net.study, seed=1)
    launch(net, "a").says("running with other settings or older files")
    assert standing(engine, "a") == running
    engine.containers.get("wardfed-test-a").remove(force=True)
    assert again.ends() == 1
    assert "Traceback" not in again.log


def test_with_compose_alone_an_error_is_not_retried_for_ever(engine, clone, federation):
    kit = federation(FLAT).kits / "a"
    try:
        compose(kit, "create")
        node = containers(engine)["node"]["Id"]
        with closing(engine.events(filters={"container": node, "event": "die"})) as deaths:
            compose(kit, "up", "-d")
            for _ in range(RESTARTS + 1):
                next(deaths)
        state = containers(engine)["node"]["State"]
        assert (state["Status"], state["ExitCode"]) == ("exited", 1)
        assert "cannot read /study/study.toml" in compose(kit, "logs")
    finally:
        compose(kit, "down", "--volumes")


@pytest.mark.skipif("ENGINE_RESTART" not in os.environ, reason="needs ENGINE_RESTART")
def test_a_reboot_changes_no_model_and_wakes_no_node_that_had_stopped(engine, clone, federation):
    clusters = {"north": ["a", "b"], "server": ["c"]}
    calm, net, slipped = (
        federation(clusters),
        federation(clusters),
        federation({"server": [*"def"]}),
    )
    calm.start_all()
    calm.finish()
    slipped.give({"d": quadratic("d", rows=0)})
    names, gate = ("server", "north", "a", "b"), net.gate("c", 4)
    launched = [launch(net, name) for name in names]
    assert launch(slipped, "d").ends() == 1
    failed = standing(engine, "d")
    net.start("c", under=BESIDE_THE_ENGINE).says("at the gate")

    subprocess.run(os.environ["ENGINE_RESTART"], shell=True, check=True)
    assert [each.ends() for each in launched] == [1] * 4
    assert all("the same command" in each.lines[-1] for each in launched)
    assert {standing(engine, name)[0] for name in names} == {"running"}
    gate.open()
    for name in names:
        assert engine.containers.get(f"wardfed-test-{name}").wait()["StatusCode"] == 0
    assert net.finish() == calm.summary()
    assert {net.model(name).tobytes() for name in "abc"} == {calm.model("a").tobytes()}

    finished = {name: standing(engine, name) for name in names} | {"d": failed}
    subprocess.run(os.environ["ENGINE_RESTART"], shell=True, check=True)
    assert {name: standing(engine, name) for name in finished} == finished


@pytest.mark.parametrize(
    ("example", "data", "metric", "least"),
    [
        ("heart-disease", "heart-disease", "auc", 0.8),
        ("stroke-trial", "stroke-trial/ist.csv", "auc", 0.75),
        ("chest-xray", "chest-xray/pneumoniamnist.npz", "auc", 0.95),
        ("ecg", "ecg/ECG5000_TRAIN.tsv", "accuracy", 0.8),
        ("own-model", "chest-xray/pneumoniamnist.npz", "auc", 0.95),
        ("pretrained-head", "chest-xray/pneumoniamnist.npz", "auc", 0.8),
    ],
)
def test_each_example_runs_in_containers_as_written(
    clone, torch_image, example, data, metric, least
):
    folder, page = clone / "examples" / example, (clone / "examples/README.md").read_text()
    script = re.findall(r"```sh\n(.*?)```", page, re.DOTALL)[example == "heart-disease"]
    script = script.replace("/path/to/data", str(shared(f"data/{data}")))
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
    assert summary["metrics"][metric] > least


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


def test_the_image_travels_as_a_file_with_a_checksum(engine, clone, tmp_path):
    assert wardfed("save-image", cwd=tmp_path).returncode == 0
    with tarfile.open(tmp_path / "wardfed.tar") as saved:
        assert json.load(saved.extractfile("manifest.json"))[0]["RepoTags"] == ["wardfed:latest"]
    load = Process(
        ["sh", "-c", "sha256sum -c wardfed.tar.sha256 && docker load -i wardfed.tar"], cwd=tmp_path
    )
    assert load.ends(600) == 0
    assert "Loaded image: wardfed:latest" in load.log
    (tmp_path / "wardfed.tar").unlink()
