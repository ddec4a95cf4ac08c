"""Who is calling, who has left, and what each hospital that is kept out is told."""

from collections.abc import Mapping

from wardfed_common.study import Study
from wardfed_common.wire_pb2 import Notice, ServerState, Standing
from wardfed_server import membership
from wardfed_server.membership import Review
from wardfed_server.roster import LiveRoster

Standings = Mapping[str, Standing]


class Admissions:
    def __init__(self, study: Study, roster: LiveRoster) -> None:
        self.notices: dict[str, Notice] = {}
        """By session."""
        self._study, self._roster = study, roster
        self._stuck: dict[str, tuple[str, int]] = {}
        """Dropped though connected. It is a caller again once it restarts or answers."""

    def callers(self, standings: Standings) -> Standings:
        """The hospitals that are connected, hold this study, and could be members."""
        roster = self._roster.now()
        outsiders = {self._study.analyst, *roster.analysts, *roster.revoked}
        return {
            name: each
            for name, each in standings.items()
            if not each.is_server
            and name not in outsiders
            and self._stuck.get(name) != (each.session, each.answered)
            and (
                each.state == Standing.PRESENT
                or (each.state == Standing.WAITING and each.session in self.notices)
            )
        }

    def let_go(self, state: ServerState, standings: Standings) -> set[str]:
        """Releases those who are leaving, and gives all who have left and not come back."""
        leaving = {name: each for name, each in standings.items() if each.state == Standing.LEFT}
        self.notices |= {each.session: Notice(kind=Notice.RELEASE) for each in leaving.values()}
        return {*state.left, *leaving} - self.callers(standings).keys()

    def needed_back(self, state: ServerState, standings: Standings) -> set[str]:
        """Members who left an earlier edition, have not been heard since, and cannot be spared."""
        unheard = {
            member.name
            for member in state.ask.members
            if member.name in state.left
            and standings.get(member.name, Standing()).state != Standing.LEFT
        }
        gone, quorum = dict.fromkeys(state.left, ""), self._study.waiting.quorum
        if unheard and membership.review(state, self.callers(standings), gone, quorum).obstacle:
            return unheard
        return set()

    def review(
        self, state: ServerState, standings: Standings, overdue: Mapping[str, str]
    ) -> Review:
        self._stuck |= {n: (s.session, s.answered) for n, s in standings.items() if n in overdue}
        gone = dict(overdue) | dict.fromkeys(state.left, "it has left the study")
        gone |= dict.fromkeys(self._roster.now().revoked, "its kit has been revoked")
        callers = self.callers(standings)
        review = membership.review(state, callers, gone, self._study.waiting.quorum)
        # A notice outlives the connection that it ends, so that a retry gets the same answer.
        absent = {each.session for name, each in standings.items() if name not in callers}
        self.notices = {s: n for s, n in self.notices.items() if s in absent} | review.notices
        return review
