"""Starts a node as a restarting container, and follows its log; saves the image as a file."""

import hashlib
import json
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from time import time
from typing import Any

import docker
from docker.errors import DockerException, ImageNotFound, NotFound
from docker.models.containers import Container
from docker.types import DeviceRequest

from wardfed_common import store
from wardfed_common.errors import WardfedError
from wardfed_common.factory import factory_code
from wardfed_common.identity import Role
from wardfed_common.kit import Kit
from wardfed_common.study import read_study
from wardfed_deploy import containers
from wardfed_deploy.containers import Service

_LABEL = "wardfed.settings"


@dataclass(frozen=True)
class Launch:
    kit: Kit
    state: Path
    study: Path | None = None
    data: Path | None = None
    columns: Path | None = None
    image: str = containers.IMAGE
    options: Sequence[str] = ()
    proxy: str | None = None
    network: str | None = None
    gpu: bool = False

    @property
    def name(self) -> str:
        return f"wardfed-{self.kit.description.federation}-{self.kit.name}"


def services_of(launch: Launch) -> tuple[Service, Service]:
    """The step that hands the kit over, and the node."""
    role, state, volume = (
        launch.kit.identity.role,
        str(launch.state.resolve()),
        f"{launch.name}-kit",
    )
    volumes, options = [f"{volume}:/kit:ro", f"{state}:/state"], list(launch.options)
    if role != Role.LOCAL_SERVER:
        if launch.study is None:
            raise WardfedError(f"a {role} needs --study")
        volumes += _study_mounts(launch.study, whole_folder="--stay" in options)
        options += ["--study", f"/study/{launch.study.name}"]
    for flag, path in (("data", launch.data), ("columns", launch.columns)):
        if path:
            volumes.append(f"{path.resolve()}:/{flag}/{path.resolve().name}:ro")
            options += [f"--{flag}", f"/{flag}/{path.resolve().name}"]
    if odd := next((each for each in volumes if each.count(":") > 1 + each.endswith(":ro")), None):
        raise WardfedError(f"Docker cannot mount a path with a colon in it: {odd}")
    user, environment = _user(launch), {"https_proxy": launch.proxy or "", "no_proxy": "127.0.0.1"}
    kit, description = str(launch.kit.folder.resolve()), launch.kit.description
    return (
        containers.handover_service(launch.image, user, kit, volume, state),
        containers.node_service(
            role, description, launch.image, user, volumes, options, environment
        ),
    )


def start(launch: Launch, follow: bool) -> None:
    handover, node = services_of(launch)
    launch.state.mkdir(parents=True, exist_ok=True)
    with _engine(launch.image) as engine:
        settings = json.dumps([node, launch.gpu, launch.network], sort_keys=True)
        container = _running(engine, launch.name, settings)
        step = engine.containers.create(**_arguments(handover))
        try:
            step.start()
            if step.wait()["StatusCode"]:
                raise WardfedError(f"the kit could not be handed over: {step.logs().decode()}")
        finally:
            step.remove(force=True)
        if container is None:
            extra: Service = {"name": launch.name, "labels": {_LABEL: settings}}
            if launch.gpu:
                extra["device_requests"] = [DeviceRequest(count=-1, capabilities=[["gpu"]])]
            if launch.network:
                extra["network"] = launch.network
            if launch.network == "host":
                node.pop("ports", None)
            container = engine.containers.create(**_arguments(node), **extra)
            container.start()
        print(f"{launch.name} is running. To stop it: docker stop {launch.name}", file=sys.stderr)
        if follow:
            _follow(container)


def save_image(image: str, file: Path) -> Path:
    """Returns the checksum's file, which `sha256sum -c` reads."""
    digest = hashlib.sha256()
    with _engine(image) as engine:

        def pieces() -> Iterator[bytes]:
            for piece in engine.api.get_image(image if ":" in image else f"{image}:latest"):
                digest.update(piece)
                yield piece

        store.write_file(file, pieces())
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
    finally:
        engine.close()


def _study_mounts(study: Path, whole_folder: bool) -> list[str]:
    """Only the study's own files, unless a server is to find the next study beside them."""
    model, folder = read_study(study).model, study.resolve().parent
    if whole_folder:
        if any(folder.rglob("*.key")):
            raise WardfedError(f"--stay shows the server all of {folder}, which holds keys")
        return [f"{folder}:/study:ro"]
    files = [study, *factory_code(model, study)] if model.factory else [study]
    if model.weights and (study.parent / model.weights).exists():  # a server needs none
        files.append(study.parent / model.weights)
    inside = [
        os.path.normpath(Path("/study", os.path.relpath(each, study.parent))) for each in files
    ]
    return [f"{file.resolve()}:{target}:ro" for file, target in zip(files, inside, strict=True)]


def _user(launch: Launch) -> str:
    """Whoever launches it; for root, the data's owner; and never root."""
    if os.getuid():
        return f"{os.getuid()}:{os.getgid()}"
    if launch.data and (owner := launch.data.stat()).st_uid:
        return f"{owner.st_uid}:{owner.st_gid}"
    return containers.USER


def _running(engine: docker.DockerClient, name: str, settings: str) -> Container | None:
    with suppress(NotFound):
        container = engine.containers.get(name)
        if container.status != "running":
            container.remove(force=True)
        elif container.labels.get(_LABEL) == settings:
            return container
        else:
            raise WardfedError(f"{name} is running with other settings: first `docker stop {name}`")
    return None


def _arguments(service: Service) -> dict[str, Any]:
    """From Compose's words to the SDK's."""
    arguments = dict(service)
    if "restart" in service:
        arguments["restart_policy"] = {"Name": arguments.pop("restart")}
        arguments["tmpfs"] = dict.fromkeys(service["tmpfs"], "")
    if "ports" in service:
        arguments["ports"] = {
            f"{port.split(':')[1]}/tcp": port.split(":")[0] for port in service["ports"]
        }
    return arguments


def _follow(container: Container) -> None:
    """Follows through crashes. An error that the node reports will not mend by restarting."""
    since = 1.0
    while True:
        for piece in container.logs(stream=True, follow=True, since=since):
            sys.stdout.buffer.write(piece)
            sys.stdout.buffer.flush()
        since = time()
        code = _last_exit(container, since)
        container.reload()
        if code == 0:
            return
        if code in (1, 2) or container.status == "exited":
            container.stop()
            raise WardfedError(f"{container.name} has stopped, with exit code {code}")


def _last_exit(container: Container, after: float) -> int:
    assert container.client
    filters = {"container": container.id, "event": "die"}
    events = container.client.events(since=int(after) - 1, filters=filters, decode=True)
    try:
        return int(next(events)["Actor"]["Attributes"]["exitCode"])
    finally:
        events.close()
