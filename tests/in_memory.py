"""The real strategy, hospitals and encryption in one process, on a clock that a test controls.

Time passes only while nobody has anything to do, so a deadline is missed by exactly those whom the
test keeps away.
"""

import json
import uuid

from harness import write_federation
from wardfed_client.contract import Site
from wardfed_client.hospital import Hospital
from wardfed_common import farewell, flower
from wardfed_common.consent import admit
from wardfed_common.kit import read_kit
from wardfed_common.study import read_study
from wardfed_common.tree import Bell, Tree, node_id, standing_after
from wardfed_common.wire_pb2 import Ask, Standing
from wardfed_deploy.federation import read_federation
from wardfed_deploy.provision import provision
from wardfed_server.study_run import plan_study, run_study

STEP = 50.0  # seconds that pass at a time


class InMemory(Tree):
    def __init__(self, folder, study, data, monkeypatch):
        """`data` maps each hospital to its file."""
        super().__init__("server", Bell())
        flower.own_context()
        folder.mkdir(exist_ok=True)
        self.folder, self.study, self.data, self.now = folder, study, dict(data), 0.0
        monkeypatch.setattr(farewell, "monotonic", lambda: self.now)
        federation = write_federation(folder / "federation.toml", {"server": list(data)})
        provision(read_federation(federation), folder / "kits")
        self.is_away = lambda name, ask, waited: False
        self.asks, self.hospitals = [], {}
        self._letters, self._replies, self._hellos, self._asked_at = {}, {}, {}, 0.0

    def start(self, name):
        site = Site(name, read_study(self.study), self.study, self.data[name])
        self.hospitals[name] = Hospital(
            read_kit(self.folder / "kits" / name), site, self.folder / name
        )
        self._hellos[name] = self.hospitals[name].hello()
        return self._hellos[name]

    def run_to_the_end(self):
        for name in self.data:
            self.start(name)
        plan = plan_study(read_kit(self.folder / "kits/server"), self.study, self.folder / "server")
        run_study(self, plan)
        return json.loads((plan.folder / "summary.json").read_text())

    def announce(self, terms):
        self.terms = terms

    def dismiss(self, child, notice):
        pass

    def push_messages(self, messages):
        letters = {each.metadata.dst_node_id: (uuid.uuid4().hex, each) for each in messages}
        self._letters |= letters
        self.asks.append(flower.parcel_of(messages[0]))
        self._asked_at = self.now
        return [id_ for id_, _ in letters.values()]

    def pull_messages(self, message_ids):
        return [self._replies.pop(id_) for id_ in message_ids if id_ in self._replies]

    def wait(self):
        ask = Ask.FromString(self.asks[-1].body) if self.asks else Ask()
        before = self.standings()
        for name in self.data:
            self._visit(name, ask)
        if self.standings() == before:
            self.now += STEP
            assert self.now < 1e6, "the study hangs"

    def _visit(self, name, ask):
        before = self._standings.get(name, Standing(name=name))
        if self.is_away(name, ask, self.now - self._asked_at):
            self._note(Standing(name=name, activity=before.activity, answered=before.answered))
            return
        hello, hospital = self._hellos[name], self.hospitals[name]
        verdict = admit("server", hospital.kit.identity, hello, self.terms)
        standing = standing_after(name, hello, verdict)
        standing.answered = before.answered
        standing.activity = before.activity + (standing.state != before.state)
        if standing.state == Standing.PRESENT and node_id(name) in self._letters:
            id_, message = self._letters.pop(node_id(name))
            if answer := hospital.answer(flower.parcel_of(message)):
                standing.answered = int(message.metadata.group_id)
                self._replies[id_] = flower.arrived(answer, "train", 0, node_id(name), reply_to=id_)
        self._note(standing)
