"""Three studies at once in a standing federation, while nodes are killed and links fail.

STORM_SEEDS=1,2,3 tries other storms. A seed fixes the faults and their order, but not the moment
within an exchange at which each lands.
"""

import os
import random
import re
import shutil
from collections import Counter
from contextlib import ExitStack, suppress

import numpy as np
import psutil
import pytest

from harness import secrets_in
from private_studies import written
from standing import Standing, succeeds
from table_studies import patients, write_tables
from wardfed_client.standing.inbox import find_entry
from wires import Wire

TREE = {"north": ["a"], "north/east": ["b", "c"], "server": ["d"]}
STUDIES = ("paper", "large", "hurried")
SIZE = 12_000  # values, whose changes take 12 bits
LONG = 600  # seconds of patience
ENDED = "the study (ended|converged|failed)"
KEEPALIVE = {"WARDFED_KEEPALIVE": "2"}

FLOAT32 = """
from quadratic import Quadratic

class Large(Quadratic):
    def initial(self):
        return super().initial().astype("float32")
"""
PAPER = {
    "name": "paper",
    "dataset": "csv",
    "data": {
        "numeric": ["age", "dose", "pressure", "months"],
        "categorical": {"sex": ["F", "M"], "ill": ["no", "yes"], "died": [0, 1]},
        "missing": "impute",
        "imputations": 5,
    },
    "analysis": [
        {"name": "table-1", "kind": "describe", "by": "sex"},
        {"name": "curves", "kind": "kaplan_meier", "formula": "Surv(months, died) ~ sex"},
        {"name": "imputed", "kind": "logistic", "formula": "ill ~ age + dose + sex"},
        {"name": "spline", "kind": "linear", "formula": "pressure ~ rcs(age, 3) + (1 | hospital)"},
        {"name": "hazards", "kind": "cox", "formula": "Surv(months, died) ~ age + sex"},
    ],
    "waiting": {"deadline": 3600.0},
}


def with_data(net):
    draws = np.random.default_rng(0)
    for name, frame in zip("abcd", patients(sizes=[150] * 4).values(), strict=True):
        gaps = frame["dose"].scatter(draws.choice(150, 30, replace=False), None)
        write_tables(net.data, {name: frame.with_columns(gaps)})
        a, b = draws.uniform(1, 2, SIZE).tolist(), draws.normal(size=SIZE).tolist()
        net.give({name: {"A": a, "b": b, "rows": int(draws.integers(50, 200))}})
    return net


def begin(net, studies):
    files = {
        "paper": written(net.folder / "paper.toml", PAPER),
        # Its steps are too small to forget a round that was lost or done twice.
        "large": large(net, "large", 3600.0, rounds=80, tolerance=0, step_size=1e-4, batch_size=4),
        "hurried": large(net, "hurried", 1.0, rounds=1000, tolerance=0.01, step_size=0.01),
    }
    for study in studies:
        net.propose(files[study], study)
    for study in studies:
        net.approve(study)


def large(net, name, deadline, **training):
    file = net.quadratic(name, waiting={"deadline": deadline}, **training)
    file.write_text(file.read_text().replace("quadratic.py:build", "large.py:Large"))
    (file.parent / "large.py").write_text(FLOAT32)
    return file


def results(net, name):
    """A model's description names the ledger's head, which differs from run to run."""
    folder = net.folder / name
    files = [*folder.glob("paper/**/*.csv"), *folder.glob("paper/**/*.safetensors")]
    files.append(folder / "large/model/model.safetensors")
    return {str(file.relative_to(folder)): file.read_bytes() for file in files}


class Storm:
    """Each node reaches its parent through a wire of its own."""

    def __init__(self, net, seed, stack):
        self.net, self.draws, self.faults = net, random.Random(seed), Counter()
        self.wires = {
            name: stack.enter_context(Wire(net.addresses[node.identity.parent]))
            for name, node in net.nodes.items()
            if name != "server"
        }
        for name in net.nodes:
            self.start(name)
        net.stand()

    def start(self, name):
        through = {"connect": self.wires[name].address} if name in self.wires else {}
        self.net.start(name, KEEPALIVE, **through)

    def has_ended(self, study):
        return any(re.search(rf"\[{study}\] {ENDED}", each.log) for each in self.net.everything)

    def goes_on(self, study):
        """Waits until the study has made one more sum, or has ended."""
        server, seen = self.net["server"], len(self.net["server"].lines)
        if not self.has_ended(study):
            news = rf"\[{study}\] ((round \d+|sum|set-up): \d|{ENDED})"
            server.says(news, patience=LONG, since=seen)

    def kill(self, name):
        self.net[name].kill()
        self.start(name)

    def kill_worker(self, name):
        with suppress(StopIteration, psutil.Error):  # it has ended, or has yet to start
            self.net.worker(name, self.draws.choice(STUDIES)).kill()

    def cut(self, name):
        self.wires[name].cut()

    def cut_in_a_message(self, name):
        self.wires[name].cut_soon(self.draws.randrange(20_000), self.draws.random() < 0.5)

    def black_hole(self, name):
        seen = len(self.net[name].lines)
        self.wires[name].go_down()
        self.net[name].says("trying again", patience=LONG, since=seen)
        self.wires[name].come_back()

    def slow(self, name):
        """Until another link is."""
        for each, wire in self.wires.items():
            wire.rate = 200_000 if each == name else None

    def absence(self, name):
        """The study with a short deadline goes on without a hospital, unless it needs all."""
        server, seen = self.net["server"], len(self.net["server"].lines)
        self.wires[name].go_down()
        news = server.says(r"\[hurried\] .*(3/4 hospitals|is paused)", patience=LONG, since=seen)
        self.wires[name].come_back()
        return news[1] != "is paused"

    def strike(self, fault, name):
        print(fault.__name__, name, flush=True)
        fault(name)
        self.faults[fault.__name__] += 1

    def kill_any(self):
        self.strike(self.kill, self.draws.choice([*self.net.nodes]))

    def rage(self):
        """Every fault at every place, and a kill while each result is being delivered."""
        faults = [(self.kill, name) for name in self.net.nodes]
        faults += [(self.kill_worker, name) for name in self.net.hospitals]
        on_links = (self.cut, self.cut_in_a_message, self.black_hole, self.slow)
        faults += [(fault, name) for fault in on_links for name in self.wires]
        self.draws.shuffle(faults)
        running = [*STUDIES]
        while running:
            if faults:
                self.strike(*faults.pop())
            else:
                self.slow(None)
            for _ in range(self.draws.choice([0, 0, 1, 2])):  # so some faults overlap
                self.goes_on(running[0])
            for study in [*filter(self.has_ended, running)]:
                running.remove(study)
                self.kill_any()
        self.slow(None)


@pytest.mark.long
@pytest.mark.parametrize("seed", os.environ.get("STORM_SEEDS", "0").split(","))
def test_a_plan_and_two_large_models_come_through_a_storm(federation, seed):
    net, calm = (with_data(federation(each, Standing)) for each in (TREE, {"server": [*"abcd"]}))
    for name in net.hospitals:  # imputations are drawn from it
        shutil.copy(net.kits / name / "own.key", calm.kits / name)
    begin(calm.stand(), STUDIES[:2])
    assert (
        calm.closes("paper", patience=LONG) == calm.closes("large", patience=LONG) == {"finished"}
    )
    calm.close()

    with ExitStack() as stack:
        storm = Storm(net, seed, stack)
        begin(net, STUDIES)
        storm.kill_any()
        net["server"].says(r"\[hurried\] round 3:", patience=LONG)
        while not storm.absence(storm.draws.choice(net.hospitals)):
            storm.goes_on("hurried")
        storm.rage()
        print(dict(storm.faults))
        for name in net.hospitals:
            for study in STUDIES:
                if not find_entry(net.folder / name, study).is_closed:  # in an earlier life
                    net.closes(study, name, patience=LONG)
            assert net.studies(name).count("finished") == len(STUDIES)

    for process in net.everything:
        assert "Traceback" not in process.log and "error:" not in process.log, process.log
    assert not [*net.folder.glob("*/paper/analyses/*/failure.txt")]
    for name in net.hospitals:
        assert results(net, name) == results(calm, name)
    for study in STUDIES[:2]:
        assert net.summary(study) == calm.summary(study)
    assert len({net.model(name, "hurried").tobytes() for name in net.hospitals}) == 1
    assert net.summary("hurried")["converged"]
    assert net.error(study="hurried") < 1e-3
    for study in STUDIES:
        succeeds("audit", net.folder / "server" / study)
    assert secrets_in(net.folder) == []
