"""A Flower Grid that also knows where every node below it stands."""

import hashlib
import threading
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from logging import INFO, WARNING
from time import monotonic

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid

from wardfed_common import flower
from wardfed_common.logs import log
from wardfed_common.wire_pb2 import Hello, Member, Notice, Standing, Terms, View

TICK = 0.25  # seconds between looks at the clock
LONGEST_LOOK = 1.0  # of a longer gap between two looks, the rest was spent frozen or busy
LONGEST_REASON = 500
SECOND_COPY = "another process is connected with its kit, and keeps its place. Stop one of the two"

_UNKNOWN = Standing()
_STATE_AFTER = {
    Notice.WELCOME: Standing.PRESENT,
    Notice.WAIT: Standing.WAITING,
    Notice.REFUSE: Standing.REFUSED,
    Notice.RELEASE: Standing.DONE,
}
_EVENTS = {
    Standing.PRESENT: (INFO, "{} joined"),
    Standing.GONE: (WARNING, "{} left: its link closed"),
    Standing.WAITING: (INFO, "{} waits: {}"),
    Standing.REFUSED: (WARNING, "refused {}: {}"),
    Standing.FAILED: (WARNING, "{} stopped: {}"),
    Standing.LEFT: (WARNING, "{} declined or left the study: {}"),
    Standing.DONE: (INFO, "{} left: it is done"),
}


class Bell:
    """Wakes a node's main thread when a link has news, or has failed for good."""

    def __init__(self) -> None:
        self._rung = threading.Event()
        self._failure: BaseException | None = None

    def ring(self, failure: BaseException | None = None) -> None:
        self._failure = self._failure or failure
        self._rung.set()

    def wait(self, seconds: float = TICK) -> None:
        self._rung.wait(seconds)
        self._rung.clear()
        if self._failure:
            raise self._failure


def standing_after(name: str, hello: Hello, verdict: Notice) -> Standing:
    state, reason = _STATE_AFTER[verdict.kind], verdict.text
    if hello.HasField("leaving") and verdict.kind in (Notice.WELCOME, Notice.RELEASE):
        state, reason = Standing.LEFT, hello.leaving[:LONGEST_REASON]
    return Standing(name=name, session=hello.session, state=state, reason=reason, rows=hello.rows)


def way_to(member: Member, standings: Mapping[str, Standing]) -> list[Standing]:
    """The standings of the local servers above a hospital, and last its own."""
    return [standings.get(name, _UNKNOWN) for name in (*member.route, member.name)]


def is_lost(member: Member, standings: Mapping[str, Standing]) -> bool:
    """Not connected, and it has not said why."""
    return standings.get(member.name, _UNKNOWN).state == Standing.GONE


def is_unheard(member: Member, standings: Mapping[str, Standing]) -> bool:
    """A link that has been cut looks open for a while, but its beats stop at once."""
    way = way_to(member, standings)
    return is_lost(member, standings) or any(each.line == Standing.QUIET for each in way)


def is_in_transit(member: Member, standings: Mapping[str, Standing]) -> bool:
    way = way_to(member, standings)
    return not is_lost(member, standings) and any(each.line == Standing.BUSY for each in way)


def node_id(name: str) -> int:
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:8])


def child_towards(name: str, route: Sequence[str], server: str) -> str:
    """Which child of `server` is, or leads to, the node at the end of `route`."""
    path = [*route, name]
    return path[path.index(server) + 1] if server in path[:-1] else path[0]


class Tree(Grid):
    """A new message for a child replaces the one before, and waits for the child if it is away."""

    def __init__(self, server: str, bell: Bell) -> None:
        self.server = server
        self.bell = bell
        self.view = View(server=server, doing="starting")
        """What the server's main thread is doing, for `wardfed status`."""
        self.now = self.frozen = 0.0
        """Seconds for which the main thread has, and has not, been looking at its children."""
        self._woke = monotonic()
        self._lock = threading.RLock()
        self._standings: dict[str, Standing] = {}
        self._run = flower.empty_run()

    @abstractmethod
    def announce(self, terms: Terms) -> None:
        """Judges every child by these terms from now on."""

    @abstractmethod
    def dismiss(self, child: str, notice: Notice) -> None:
        """Refuses or releases a child."""

    def wait(self) -> None:
        self.bell.wait()
        gap = monotonic() - self._woke
        self._woke += gap
        self.now += min(gap, LONGEST_LOOK)
        self.frozen += max(0, gap - LONGEST_LOOK)

    def standings(self) -> dict[str, Standing]:
        with self._lock:
            return dict(self._standings)

    def _note(self, standing: Standing) -> None:
        """Standings are replaced and never changed, so that readers need no lock."""
        before = self._standings.get(standing.name, Standing())
        self._standings[standing.name] = standing
        if standing.state != before.state or (
            standing.state and standing.session != before.session
        ):
            self._log(standing)
        self.bell.ring()

    def _amend(self, name: str, **changes: object) -> None:
        standing = Standing()
        standing.CopyFrom(self._standings[name])
        for field, value in changes.items():
            setattr(standing, field, value)
        self._note(standing)

    def _log(self, standing: Standing) -> None:
        level, text = _EVENTS.get(standing.state, _EVENTS[Standing.GONE])
        state = Standing.State.Name(standing.state).lower()
        fields = {"event": state, "child": standing.name}
        log.log(level, text.format(standing.name, standing.reason), extra={"fields": fields})

    # The rest of Flower's interface.

    def set_run(self, run: flower.Run) -> None:
        self._run = run

    @property
    def run(self) -> flower.Run:
        return self._run

    def get_node_ids(self) -> list[int]:
        return [
            node_id(name)
            for name, each in self.standings().items()
            if each.state == Standing.PRESENT
            and child_towards(name, each.route, self.server) == name
        ]

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        ids, started = set(self.push_messages(messages)), monotonic()
        replies: list[Message] = []
        while ids and (timeout is None or monotonic() - started < timeout):
            self.wait()
            replies += self.pull_messages(ids)
            ids -= {reply.metadata.reply_to_message_id for reply in replies}
        return replies
