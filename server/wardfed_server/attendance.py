"""The clocks: who has missed a deadline, who is back, and who has gone for good.

All of them run on the central server, from the standings that local servers pass up. They start
again when it restarts, and stand still while it cannot hear.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from wardfed_common.logs import log
from wardfed_common.study import Waiting
from wardfed_common.tree import is_in_transit, way_to
from wardfed_common.wire_pb2 import TRAIN, Ask, Member, Standing

USUAL_ROUNDS = 3  # a deadline is at least this many of the hospital's usual rounds
_UNKNOWN = Standing()


@dataclass
class _Clock:
    asked: float
    """When its deadline began to run."""
    heard: float
    """When it was last known to be working."""
    answered: int = 0
    missed: tuple[str, int] | None = None
    """Its session and activity when it missed a deadline. It is back when they change."""
    timed: bool = False
    extended: bool = False
    silent: float = 0.0
    """Seconds since `heard` in which it had an open way to the server, and sent nothing."""
    behind: float = 0.0
    """Seconds since `heard` in which a local server above it was away."""


class Attendance:
    def __init__(self, waiting: Waiting, usual: Mapping[str, float]) -> None:
        self.usual = dict(usual)
        self._waiting = waiting
        self._exchange, self._now = 0, 0.0
        self._clocks: dict[str, _Clock] = {}
        self._sessions: dict[str, str] = {}

    def observe(
        self, ask: Ask, standings: Mapping[str, Standing], answered: Collection[str], now: float
    ) -> None:
        if ask.exchange != self._exchange:
            self._begin(ask, now)
        sessions = {name: s.session for name, s in standings.items() if s.is_server and s.session}
        restarted = {name for name, now_ in sessions.items() if self._sessions.get(name) != now_}
        self._sessions |= sessions
        passed, self._now = now - self._now, now
        for member in ask.members:
            standing = standings.get(member.name, _UNKNOWN)
            if member.name in answered or standing.answered == ask.exchange:
                self._on_answer(member.name, ask, now)
                continue
            clock = self._clocks[member.name]
            if any(each.state != Standing.PRESENT for each in way_to(member, standings)[:-1]):
                clock.behind += passed
            elif not is_in_transit(member, standings):
                clock.silent += passed
            self._on_silence(member, standing, restarted, now)

    def missed(self) -> set[str]:
        return {name for name, clock in self._clocks.items() if clock.missed}

    def overdue(self) -> dict[str, str]:
        """Who is to be dropped, and why."""
        drop_after, reasons = self._waiting.drop_after, {}
        for name, clock in self._clocks.items():
            limit = max(drop_after, self._deadline(name))
            if clock.silent > limit:
                reasons[name] = f"it has not answered for {drop_after:g} s"
            elif clock.behind > limit:
                reasons[name] = f"a local server above it has been away for {drop_after:g} s"
        return reasons

    def _deadline(self, name: str) -> float:
        return max(self._waiting.deadline, USUAL_ROUNDS * self.usual.get(name, 0))

    def _begin(self, ask: Ask, now: float) -> None:
        self._exchange, self._now, before = ask.exchange, now, self._clocks
        self._clocks = {}
        for member in ask.members:
            old = before.get(member.name, _Clock(now, now))
            self._clocks[member.name] = replace(old, asked=now, timed=False, extended=False)

    def _on_answer(self, name: str, ask: Ask, now: float) -> None:
        clock = self._clocks[name]
        if ask.step == TRAIN and not clock.timed:
            self._took(name, now - clock.asked)
        if clock.missed:
            log.info(f"{name} is back")
        self._clocks[name] = _Clock(now, now, ask.exchange, timed=True, extended=clock.extended)

    def _on_silence(
        self, member: Member, standing: Standing, restarted: set[str], now: float
    ) -> None:
        name, clock = member.name, self._clocks[member.name]
        sign = standing.session, standing.activity
        if standing.answered > clock.answered:  # too late for its own exchange
            self._took(name, now - clock.heard)
            clock.answered, clock.heard = standing.answered, now
            clock.silent = clock.behind = 0
        if clock.missed:
            if standing.state == Standing.PRESENT and sign != clock.missed:
                log.info(f"{name} is back")
                clock.missed, clock.asked = None, now
        elif restarted.intersection(member.route) and not clock.extended:
            clock.asked, clock.extended = now, True
        elif now - clock.asked > self._deadline(name):
            log.warning(f"{name} missed the deadline of {self._deadline(name):.3g} s")
            clock.missed = sign

    def _took(self, name: str, seconds: float) -> None:
        self.usual[name] = max(seconds, self.usual.get(name, 0) / 2)
