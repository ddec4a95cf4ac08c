"""Real federations for tests: real processes, TLS and encryption, on loopback."""

import fcntl
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
import weakref
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import tomli_w

from forks import forked
from wardfed_common.crypto.identity import Role
from wardfed_deploy.kits.federation import read_federation
from wardfed_deploy.kits.provision import provision

ROOT = Path(__file__).parents[2]
SHARED = ROOT.parent / "shared"
WARDFED = [sys.executable, "-m", "wardfed_deploy"]
PATIENCE = 60  # seconds after which a test that waits for an event gives up

FLAT = {"server": ["a", "b", "c"]}
TWO_CLUSTERS = {"north": ["a", "b"], "south": ["c", "d"]}
STEPS = {"step_size": 0.1, "penalty": 1.0, "local_steps": 10}


def shared(path):
    if not (SHARED / path).exists():
        pytest.skip(f"needs outside data in ../shared/{path}")
    return SHARED / path


def wardfed(*arguments, **options):
    command = [*WARDFED, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=600, **options)


def write_federation(path, clusters, addresses=None, analysts=None):
    """`clusters` maps a server to its hospitals; "north/east" is a local server under north."""
    table = {"name": "test", "server": {}, "local_servers": {}}
    for place, hospitals in {"server": [], **clusters}.items():
        *above, name = place.split("/")
        entry = {"address": (addresses or {}).get(name, "localhost:9400"), "hospitals": hospitals}
        entry |= {"parent": above[-1]} if above else {}
        entry |= {"analysts": analysts[name]} if name in (analysts or {}) else {}
        (table if name == "server" else table["local_servers"])[name] = entry
    path.write_text(tomli_w.dumps(table))
    return path


def write_study(path, name="study", waiting=None, edition=1, **training):
    """A study of the objective in quadratic.py."""
    path.parent.mkdir(exist_ok=True)
    shutil.copy(ROOT / "tests/support/quadratic.py", path.parent)
    model = {"kind": "custom", "factory": "quadratic.py:build"}
    table = {"name": name, "edition": edition, "model": model, "training": STEPS | training}
    path.write_text(tomli_w.dumps(table | {"waiting": waiting or {}}))
    return path


def quadratic(name, size=3, **changes):
    draws = np.random.default_rng(list(name.encode()))
    root = draws.normal(size=(size, size)) / size
    a, b = root @ root.T + np.eye(size), draws.normal(size=size)
    return {"A": a.tolist(), "b": b.tolist(), "rows": int(draws.integers(20, 200))} | changes


def write_data(folder, problems):
    folder.mkdir(exist_ok=True)
    for name, problem in problems.items():
        (folder / f"{name}.json").write_text(json.dumps(problem))
    return folder


def optimum(problems):
    """The minimum of the pooled objective, in closed form."""
    a = sum(each["rows"] * np.array(each["A"]) for each in problems)
    b = sum(each["rows"] * np.array(each["b"]) for each in problems)
    return -b / a if a.ndim == 1 else np.linalg.solve(a, -b)


def parameters(state, study="study"):
    return safetensors.numpy.load_file(state / study / "model" / "model.safetensors")["parameters"]


def secrets_in(folder):
    """The keys of studies, and the parts of sums, in any state folder below this one."""
    return [*folder.glob("**/state/.keys*"), *folder.glob("**/state/*part-*")]


class Process:
    def __init__(self, command, env=None, **options):
        self.lines = []
        self._changed = threading.Condition()
        self._ended = False
        self.command = list(map(str, command))
        is_node = self.command[:3] == WARDFED and "--state" in self.command and not options
        self.popen = (is_node and forked(self.command[3:], env or {})) or subprocess.Popen(
            self.command,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"} | (env or {}),
            **{"stdin": subprocess.DEVNULL} | options,
        )
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self):
        with self.popen.stdout:
            for line in self.popen.stdout:
                with self._changed:
                    self.lines.append(line)
                    self._changed.notify_all()
        with self._changed:
            self._ended = True
            self._changed.notify_all()

    @property
    def log(self):
        return "".join(self.lines)

    def says(self, pattern, times=1, patience=PATIENCE, since=0):
        """Waits for a line, after the first `since`, and returns its match."""
        found, seen = [], since

        def enough():
            nonlocal seen
            found.extend(filter(None, (re.search(pattern, line) for line in self.lines[seen:])))
            seen = len(self.lines)
            return len(found) >= times or self._ended

        with self._changed:
            self._changed.wait_for(enough, patience)
        assert len(found) >= times, f"never said {pattern!r}:\n{self.log[-4000:]}"
        return found[times - 1]

    def ends(self, patience=PATIENCE):
        with self._changed:
            assert self._changed.wait_for(lambda: self._ended, patience), self.log[-4000:]
        return self.popen.wait()

    def signal(self, number):
        self.popen.send_signal(number)

    def kill(self):
        self.signal(signal.SIGKILL)
        self.popen.wait()


class Gate:
    """Holds a hospital in its nth round from when it starts, until opened."""

    def __init__(self, path, round_):
        path.parent.mkdir(exist_ok=True)
        self._path, self._file = path, path.open("w")
        fcntl.flock(self._file, fcntl.LOCK_EX)
        self._file.write(str(round_))
        self._file.flush()

    def open(self):
        self._path.unlink(missing_ok=True)
        self._file.close()


class Net:
    """A federation whose nodes a test starts, stops and watches one by one."""

    def __init__(self, folder, clusters, analysts=None, **study):
        folder.mkdir(exist_ok=True)
        self.folder, self.kits, self.data = folder, folder / "kits", folder / "data"
        self.study = write_study(folder / "study.toml", **study)
        self.running, self.everything, self.problems = {}, [], {}
        self.addresses, self._gates = {}, []
        self.provision(clusters, analysts)

    def provision(self, clusters, analysts=None):
        for name in {"server", *(place.split("/")[-1] for place in clusters)} - set(self.addresses):
            self.addresses[name] = self.free_address()
        self.federation = self.folder / "federation.toml"
        write_federation(self.federation, clusters, self.addresses, analysts)
        federation = read_federation(self.federation)
        provision(federation, self.kits)
        self.nodes = {node.name: node for node in federation.nodes()}
        self.hospitals = [name for hospitals in clusters.values() for name in hospitals]
        self.give({name: quadratic(name) for name in self.hospitals if name not in self.problems})

    def free_address(self):
        """It is held for as long as this object lives, as a test may start a node after `close`."""
        holder = socket.socket()
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        weakref.finalize(self, holder.close)
        return f"127.0.0.1:{holder.getsockname()[1]}"

    def give(self, problems):
        self.problems |= problems
        write_data(self.data, problems)

    def gate(self, name, round_):
        self._gates.append(Gate(self.data / "gates" / name, round_))
        return self._gates[-1]

    def command(self, name, **overrides):
        role = self.nodes[name].identity.role
        options = {"kit": self.kits / name, "state": self.folder / name}
        if role != Role.LOCAL_SERVER:
            options["study"] = self.study
        if role != Role.HOSPITAL:
            options["listen"] = self.addresses[name]
        elif name in self.hospitals:
            options["data"] = next(iter(self.data.glob(f"{name}.*")))
        verb = {Role.SERVER: "server", Role.LOCAL_SERVER: "local-server"}.get(role, "client")
        flags = [
            (f"--{key.replace('_', '-')}", each) for key, each in (options | overrides).items()
        ]
        return [*WARDFED, verb, *(part for flag in flags for part in flag if part is not True)]

    def start(self, name, env=None, under=(), **overrides):
        self.running[name] = self.spawn([*under, *self.command(name, **overrides)], env)
        return self.running[name]

    def spawn(self, command, env=None, **options):
        self.everything.append(Process(command, env, **options))
        return self.everything[-1]

    def start_all(self, *, but=(), env=None):
        for name in self.nodes:
            if name not in but and name not in self.running:
                self.start(name, env)

    def restart(self, name, **overrides):
        self.running[name].kill()
        return self.start(name, **overrides)

    def __getitem__(self, name):
        return self.running[name]

    def finish(self, *, but=(), study="study", patience=PATIENCE):
        """Waits for every node to exit 0, and returns the summary."""
        for name, process in self.running.items():
            if name not in but:
                assert process.ends(patience) == 0, process.log
        return self.summary(study)

    def summary(self, study="study"):
        """Without the ledger's head, which differs from run to run."""
        summary = json.loads((self.folder / "server" / study / "summary.json").read_text())
        return {key: value for key, value in summary.items() if key != "ledger"}

    def model(self, name, study="study"):
        return parameters(self.folder / name, study)

    def error(self, members=None, study="study"):
        """How far the model is from the pooled optimum of these hospitals."""
        members = list(members or self.hospitals)
        expected = optimum([self.problems[name] for name in members])
        return np.max(np.abs(self.model(members[0], study) - expected))

    def close(self):
        for process in self.everything:
            process.kill()
        for process in self.everything[-12:]:
            print(f"--- {' '.join(process.command[3:6])}\n{process.log[-3000:]}")
        for gate in self._gates:
            gate.open()
