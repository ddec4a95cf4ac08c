"""`docker compose up` and `wardfed launch`, in a real engine.

Where the engine has a network namespace of its own, ENGINE_NET gives its path.
"""

import ipaddress
import json
import os
import shutil
import subprocess
import tarfile

import docker
import pytest

from harness import ROOT, WARDFED, Process, quadratic, wardfed, write_study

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
    launch = [
        *WARDFED,
        "launch",
        "--kit",
        net.kits / "b",
        "--study",
        net.study,
        "--data",
        net.data / "b.json",
    ]
    try:
        servers = net.spawn(["docker", "compose", "up"], PROJECT | own, cwd=clone)
        servers.says("waiting for a, b, c", patience=180)
        assert sorted(containers(engine)) == [
            "image",
            *(f"test-{n}{s}" for n in ("north", "server") for s in ("", "-handover")),
        ]
        launched = net.spawn(launch)
        launched.says("connected to north")
        container = engine.containers.get("wardfed-test-b")
        assert [m["Destination"] for m in container.attrs["Mounts"] if m["RW"]] == ["/state"]
        assert container.attrs["Config"]["User"].split(":")[0] != "0"
        os.kill(container.attrs["State"]["Pid"], 9)  # a crash: Docker starts it again
        launched.says("connected to north", 2)
        assert (
            engine.containers.get(f"{PROJECT['COMPOSE_PROJECT_NAME']}-test-north-1")
            .exec_run(containers(engine)["test-north"]["Config"]["Healthcheck"]["Test"][1:])
            .exit_code
            == 0
        )
        check = "run --rm node check --kit /kit --study /study/study.toml --data /data"
        assert compose(net.kits / "c", *check.split(), **site).count("ok ") == 4
        compose(net.kits / "c", "up", "-d", **site)
        assert net.start("a", under=BESIDE_THE_ENGINE).ends() == 0
        assert (launched.ends(), servers.ends()) == (0, 0)
        container.reload()
        assert container.status == "exited"
    finally:
        compose(clone, "down", "--volumes", **own)
        compose(net.kits / "c", "down", "--volumes", **site)
        subprocess.run(["docker", "rm", "-f", "wardfed-test-b"])
        subprocess.run(["docker", "volume", "rm", "wardfed-test-b-kit"])
    summary = json.loads((net.kits / "server/state/study/summary.json").read_text())
    assert (summary["converged"], summary["hospitals"]) == (True, list("abc"))
    assert net.error() < 1e-5
    assert len({path.read_bytes() for path in net.folder.rglob("model.safetensors")}) == 1


def test_launch_takes_a_derived_image_and_stops_a_node_that_reports_an_error(
    engine, clone, federation
):
    net = federation({"server": list("abc")})
    net.give({"a": quadratic("a", rows=0)})
    subprocess.run(
        ["docker", "build", "-q", "-t", "wardfed-derived", "-"],
        input=b"FROM wardfed\nENV A=1",
        check=True,
    )
    launch = [
        "launch",
        "--kit",
        net.kits / "a",
        "--study",
        net.study,
        "--data",
        net.data / "a.json",
    ]
    assert "Docker has no image absent" in wardfed(*launch, "--image", "absent").stderr
    try:
        result = wardfed(*launch, "--image", "wardfed-derived")
        container = engine.containers.get("wardfed-test-a")
        assert (result.returncode, container.status) == (1, "exited")
        assert "`rows` must be" in result.stdout
        assert "A=1" in container.attrs["Config"]["Env"]
        wardfed(*launch, "--gpu", "--detach")
        (request,) = engine.containers.get("wardfed-test-a").attrs["HostConfig"]["DeviceRequests"]
        assert request["Capabilities"] == [["gpu"]]
        assert "gpu" in compose(
            net.kits / "a", "config", COMPOSE_FILE="compose.yml:compose.gpu.yml"
        )
    finally:
        subprocess.run(["docker", "rm", "-f", "wardfed-test-a"])
        subprocess.run(["docker", "volume", "rm", "wardfed-test-a-kit"])
        engine.images.remove("wardfed-derived")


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
