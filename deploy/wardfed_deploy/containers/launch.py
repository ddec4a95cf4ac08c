"""Starts a node as a restarting container, and says how it ended; saves the image as a file."""

import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import docker
from docker.errors import DockerException, ImageNotFound, NotFound
from docker.models.containers import Container
from docker.types import DeviceRequest
from requests import RequestException

from wardfed_client.settings.factory import factory_code
from wardfed_client.settings.study import read_study
from wardfed_common.crypto.identity import Role
from wardfed_common.crypto.kit import Kit
from wardfed_common.errors import WardfedError
from wardfed_common.logs import log
from wardfed_common.storage import store
from wardfed_deploy.containers import services
from wardfed_deploy.containers.follow_log import follow
from wardfed_deploy.containers.services import Service
from wardfed_deploy.outputs import result_edition

_LABEL = "wardfed.settings"


@dataclass(frozen=True)
class Launch:
    kit: Kit
    state: Path
    study: Path | None = None
    data: Path | None = None
    columns: Path | None = None
    image: str = services.IMAGE
    options: Sequence[str] = ()
    proxy: str | None = None
    network: str | None = None
    gpu: bool = False
    device: str | None = None
    stay: bool = False
    beside: Sequence[Path] = ()
    """What the study's factory reads from its own folder."""

    @property
    def name(self) -> str:
        return f"wardfed-{self.kit.description.federation}-{self.kit.name}"


def services_of(launch: Launch, user: str = "") -> tuple[Service, Service]:
    """The step that hands the kit over, and the node."""
    role, state = launch.kit.identity.role, str(launch.state.resolve())
    volumes = [f"{state}:/state"]
    options = [*launch.options, *["--stay"] * launch.stay]
    if role != Role.LOCAL_SERVER:
        if launch.study is None:
            raise WardfedError(f"a {role} needs --study")
        volumes += _study_mounts(launch.study, launch.beside, whole_folder=launch.stay)
        options += ["--study", f"/study/{launch.study.name}"]
    for flag, path in (("data", launch.data), ("columns", launch.columns)):
        if path:
            volumes.append(f"{path.resolve()}:/{flag}/{path.resolve().name}:ro")
            options += [f"--{flag}", f"/{flag}/{path.resolve().name}"]
    if odd := next((each for each in volumes if each.count(":") > 1 + each.endswith(":ro")), None):
        raise WardfedError(f"Docker cannot mount a path with a colon in it: {odd}")
    user = user or _user(launch)
    environment = {"https_proxy": launch.proxy or "", "no_proxy": "127.0.0.1"}
    environment |= {"WARDFED_DEVICE": launch.device} if launch.device else {}
    kit, description = str(launch.kit.folder.resolve()), launch.kit.description
    return (
        services.handover_service(launch.image, user, kit, launch.name, state),
        services.node_service(
            role, description, launch.image, user, launch.name, volumes, options, environment
        ),
    )


def start(launch: Launch) -> None:
    """Returns only if the study has ended with a result."""
    handover, node = services_of(launch)
    role = launch.kit.identity.role
    study = read_study(launch.study) if launch.study and role != Role.LOCAL_SERVER else None
    launch.state.mkdir(0o700, parents=True, exist_ok=True)
    with _engine(launch.image) as engine:
        if "name=rootless" in engine.info()["SecurityOptions"]:
            handover, node = services_of(launch, "0:0")  # outside, that is whoever launches it
        settings = json.dumps([node, launch.gpu, launch.network, _versions(launch)], sort_keys=True)
        running = _running(engine, launch.name, settings)
        _hand_over(engine, handover)
        follow(engine, running or _create(engine, launch, node, settings))
    if study:
        # A hospital that has declined the study, or left it, exits 0.
        if role == Role.HOSPITAL and result_edition(launch.state / study.name) != study.edition:
            raise WardfedError(
                f"{launch.kit.name} has no result of the study {study.name}: the log above says why"
            )
        log.info(f"On this machine, the result is in {launch.state / study.name}")


def save_image(image: str, file: Path) -> Path:
    """Returns the checksum's file, which `sha256sum -c` reads."""
    with _engine(image) as engine:
        store.write_file(file, engine.api.get_image(image if ":" in image else f"{image}:latest"))
    with file.open("rb") as saved:
        digest = hashlib.file_digest(saved, "sha256")
    checksum = file.with_name(f"{file.name}.sha256")
    store.write_file(checksum, [f"{digest.hexdigest()}  {file.name}\n".encode()])
    return checksum


@contextmanager
def _engine(image: str) -> Iterator[docker.DockerClient]:
    try:
        engine = docker.from_env(timeout=600)
    except DockerException as error:
        raise WardfedError(
            f"cannot reach Docker: is it running, and may you use it? {error}"
        ) from None
    try:
        engine.images.get(image)  # never pulled: an image of this name in a registry is not ours
        yield engine
    except ImageNotFound:
        raise WardfedError(
            f"Docker has no image {image}: run `docker load -i wardfed.tar`, "
            "or `docker compose build` in wardfed's source"
        ) from None
    except DockerException as error:
        raise WardfedError(f"Docker: {getattr(error, 'explanation', error)}") from None
    except RequestException:
        raise WardfedError(
            "lost Docker. A node that was running comes back with it, and the same command "
            "then carries on"
        ) from None
    finally:
        engine.close()


def _study_mounts(study: Path, beside: Sequence[Path], whole_folder: bool) -> list[str]:
    """Only the study's own files, unless a server is to find the next study beside them."""
    model, folder = read_study(study).model, study.resolve().parent
    if whole_folder:
        if any(folder.rglob("*.key")):
            raise WardfedError(f"--stay shows the server all of {folder}, which holds keys")
        return [f"{folder}:/study:ro"]
    files = [study, *factory_code(model, study)] if model.factory else [study]
    if model.weights and (study.parent / model.weights).exists():  # a server needs none
        files.append(study.parent / model.weights)
    for path in beside:
        if study.parent.absolute() not in Path(os.path.normpath(path.absolute())).parents:
            raise WardfedError(f"--with: {path} is not inside the study's folder, {study.parent}")
    files += beside
    inside = [
        os.path.normpath(Path("/study", os.path.relpath(each, study.parent))) for each in files
    ]
    sources = dict(zip(inside, files, strict=True))
    return [f"{file.resolve()}:{target}:ro" for target, file in sources.items()]


def _versions(launch: Launch) -> list[int]:
    """A running node does not read these again, so a change of one is a change of settings."""
    files = (None if launch.stay else launch.study, launch.data, launch.columns, *launch.beside)
    return [file.stat().st_mtime_ns for file in files if file and file.is_file()]


def _user(launch: Launch) -> str:
    """Whoever launches it; for root, the data's owner; and never root."""
    if os.getuid():
        return f"{os.getuid()}:{os.getgid()}"
    if launch.data and (owner := launch.data.stat()).st_uid:
        return f"{owner.st_uid}:{owner.st_gid}"
    return services.USER


def _running(engine: docker.DockerClient, name: str, settings: str) -> Container | None:
    with suppress(NotFound):
        container = engine.containers.get(name)
        if container.status != "running":
            container.remove(force=True)
        elif container.labels.get(_LABEL) == settings:
            return container
        else:
            raise WardfedError(
                f"{name} is running with other settings or older files: first `docker rm -f {name}`"
            )
    return None


def _hand_over(engine: docker.DockerClient, handover: Service) -> None:
    step = engine.containers.create(**handover)
    try:
        step.start()
        if step.wait()["StatusCode"]:
            raise WardfedError(step.logs().decode().strip())
    finally:
        step.remove(force=True)


def _create(engine: docker.DockerClient, launch: Launch, node: Service, settings: str) -> Container:
    """From Compose's words to the SDK's."""
    ports = [] if launch.network == "host" else node.get("ports", [])
    gpus = DeviceRequest(count=-1, capabilities=[["gpu"]])
    arguments: Service = node | {
        "name": launch.name,
        # An image that Compose built has its project's label, and Compose would take the node too.
        "labels": {_LABEL: settings, "com.docker.compose.project": ""},
        "restart_policy": {"Name": node["restart"]},
        "tmpfs": dict.fromkeys(node["tmpfs"], ""),
        "ports": {inner: outer for outer, inner in (port.split(":") for port in ports)},
        "network": launch.network,
        "device_requests": [gpus] * launch.gpu,
    }
    del arguments["restart"]
    return engine.containers.create(**arguments)
