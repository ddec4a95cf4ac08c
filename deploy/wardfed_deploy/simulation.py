"""A whole federation on one machine: the processes of a deployment, on loopback ports."""

import json
import os
import queue
import socket
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from wardfed_client.kinds import check_kind
from wardfed_common import store
from wardfed_common.errors import WardfedError
from wardfed_common.identity import Role
from wardfed_common.kit import read_kit
from wardfed_common.names import SERVER
from wardfed_common.study import Study, read_study
from wardfed_deploy.containers import COMMANDS
from wardfed_deploy.federation import Node, read_federation
from wardfed_deploy.provision import provision
from wardfed_server.study_run import plan_study

KITS = ".kits"
LOG = "node.log"
_BESIDE = {"--columns": ".columns.toml", "--policy": ".policy.toml"}
_THREADS = ("OMP_NUM_THREADS", "POLARS_MAX_THREADS")

OnLine = Callable[[str], None]


def simulate(
    federation: Path,
    study: Path,
    data: Path,
    out: Path,
    *,
    per_process: int = 1,
    on_line: OnLine | None = None,
) -> dict[str, Any]:
    """Runs a study to its end, or on from where it stopped, and returns its summary.

    `on_line` gets the central server's log, and every other node's warnings.
    """
    settings, members = read_study(study), read_federation(federation)
    check_kind(settings.model.kind)
    nodes = _taking_part(members.nodes(), settings)
    inputs = _inputs(nodes, settings, data)
    with store.claimed(out), ExitStack() as stack:
        provision(members, out / KITS)
        plan_study(read_kit(out / KITS / SERVER), study, out / SERVER)
        addresses = {node.name: stack.enter_context(_free_port()) for node in nodes if node.address}
        commands = {
            n.name: _command(n, study, out, addresses) + inputs.get(n.name, []) for n in nodes
        }
        hospitals = list(inputs)
        groups = [[name] for name in addresses]
        groups += [hospitals[at : at + per_process] for at in range(0, len(hospitals), per_process)]
        _run({group[0]: [commands[name] for name in group] for group in groups}, out, on_line)
    summary: dict[str, Any] = json.loads(
        (out / SERVER / settings.name / "summary.json").read_text()
    )
    if summary["failed"]:
        raise WardfedError(f"the study failed: {summary['cause']}")
    return summary


def _taking_part(nodes: Sequence[Node], study: Study) -> list[Node]:
    """Leaves out other studies' analysts, and servers with nobody to serve."""
    wanted = [n for n in nodes if not n.address and (not n.is_analyst or n.name == study.analyst)]
    above = {SERVER, *(server for node in wanted for server in node.route)}
    return [node for node in nodes if node.name in above] + wanted


def _inputs(nodes: Sequence[Node], study: Study, folder: Path) -> dict[str, list[str]]:
    """Each hospital's --data, --columns and --policy."""
    if not folder.is_dir():
        raise WardfedError(f"--data: {folder} is not a folder")
    entries = sorted(e for e in folder.iterdir() if not e.name.endswith((*_BESIDE.values(),)))
    inputs: dict[str, list[str]] = {}
    for name in (node.name for node in nodes if node.identity.role == Role.HOSPITAL):
        inputs[name] = []
        if name == study.analyst:
            continue
        found = [e for e in entries if name in (e.name, e.stem)]
        found = found or [e for e in entries if f".{e.stem}".lower().endswith(f".{name.lower()}")]
        if len(found) != 1:
            there = " and ".join(each.name for each in found) or "nothing"
            raise WardfedError(
                f"{name} needs one file {folder / name}.<ext>, or a folder {folder / name}/, "
                f"and has {there}"
            )
        inputs[name] += ["--data", str(found[0])]
        for flag, ending in _BESIDE.items():
            if (file := folder / f"{name}{ending}").exists():
                inputs[name] += [flag, str(file)]
    return inputs


def _free_port() -> socket.socket:
    """Bound but not listening: a server can take the port, and the kernel gives it to no other."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder


def _command(node: Node, study: Path, out: Path, ports: dict[str, socket.socket]) -> list[str]:
    role = node.identity.role
    command = [
        COMMANDS[role],
        "--kit",
        str(out / KITS / node.name),
        "--state",
        str(out / node.name),
    ]
    if role != Role.LOCAL_SERVER:
        command += ["--study", str(study)]
    if role != Role.HOSPITAL:
        command += ["--listen", "{}:{}".format(*ports[node.name].getsockname())]
    if role != Role.SERVER:
        command += ["--connect", "{}:{}".format(*ports[node.identity.parent].getsockname())]
    return command


def _run(groups: dict[str, list[list[str]]], out: Path, on_line: OnLine | None) -> None:
    events: queue.SimpleQueue[tuple[str, str | int]] = queue.SimpleQueue()
    threads = str(max(1, len(os.sched_getaffinity(0)) // len(groups)))
    inherited = {
        k: v for k, v in os.environ.items() if k not in ("WARDFED_STAY", "WARDFED_METRICS")
    }
    environment = dict.fromkeys(_THREADS, threads) | inherited
    environment |= {"no_proxy": "*", "WARDFED_LOG_FORMAT": "text"}
    processes: list[subprocess.Popen[bytes]] = []
    tails: dict[str, deque[str]] = {name: deque(maxlen=30) for name in groups}
    try:
        for name, commands in groups.items():
            process = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-m",
                    "wardfed_deploy.simulated_node",
                    *map(json.dumps, commands),
                ],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=environment,
                start_new_session=True,  # Ctrl-C reaches us alone, and we stop the rest
            )
            processes.append(process)
            threading.Thread(target=_watch, args=[name, process, out, events], daemon=True).start()
        running = len(processes)
        while running:
            name, event = events.get()
            if isinstance(event, str):
                tails[name].append(event)
                if on_line and (name == SERVER or _is_news(event)):
                    on_line(event)
            elif event:
                raise WardfedError(_last_words(name, event, tails[name], out))
            else:
                running -= 1
    finally:
        for process in processes:
            process.kill()  # every node has saved what it needs
        for process in processes:
            process.wait()
            assert process.stdin
            process.stdin.close()


def _watch(
    name: str,
    process: "subprocess.Popen[bytes]",
    out: Path,
    events: "queue.SimpleQueue[tuple[str, str | int]]",
) -> None:
    assert process.stdout
    try:
        (out / name).mkdir(exist_ok=True)
        with process.stdout, (out / name / LOG).open("ab", buffering=0) as file:
            for line in process.stdout:
                events.put((name, line.decode(errors="replace").rstrip()))
                file.write(line)
    except OSError as error:
        events.put((name, f"cannot write its log: {error.strerror}"))
        process.kill()
    events.put((name, process.wait()))


def _is_news(line: str) -> bool:
    """Nodes start together, so they all say at first that their parent is not there yet."""
    return ": warning: " in line and "trying again" not in line


def _last_words(name: str, code: int, tail: Sequence[str], out: Path) -> str:
    log = out / name / LOG
    if errors := [line for line in tail if ": error: " in line]:
        node_and_text = errors[-1].split(" ", 2)[2].replace(": error: ", ": ", 1)
        return f"{node_and_text} (see {log})"
    return f"{name} ended with exit code {code}: {tail[-1] if tail else 'no output'} (see {log})"
