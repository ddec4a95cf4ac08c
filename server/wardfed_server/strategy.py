"""The central server's strategy: FedPD's rounds, its skip coin and its stopping, on sealed sums.

FedAvg differs only in what hospitals compute, so this strategy runs the baseline too.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from time import monotonic

from wardfed_common import sealed_sum, store
from wardfed_common.answers import fresh
from wardfed_common.farewell import REMINDER
from wardfed_common.gathering import Gathering
from wardfed_common.kit import Kit
from wardfed_common.ledger import LEDGER
from wardfed_common.logs import log
from wardfed_common.names import listed
from wardfed_common.parcel import Parcel
from wardfed_common.round_log import describe
from wardfed_common.study import Study
from wardfed_common.tree import Tree
from wardfed_common.wire_pb2 import FINISH, GATHER, Answer, Notice, Standing, Sum, Terms, View
from wardfed_server import course as courses
from wardfed_server import ledger, membership
from wardfed_server.attendance import Attendance
from wardfed_server.course import Course
from wardfed_server.roster import LiveRoster

FIRST_REMINDER = 2.0  # seconds


class FedPD(Gathering):
    def __init__(self, tree: Tree, kit: Kit, study: Study, course: Course, record: Path) -> None:
        super().__init__(tree, kit, record.parent)
        self.course, self.roster = course, LiveRoster(kit)
        self._study, self._record, self._lock = study, record, kit.lock_key()
        self._coins = study.training.communicated()
        self._attendance = Attendance(study.waiting, course.state.usual)
        self._notices: dict[str, Notice] = {}
        self._started = monotonic()
        self._remind_at = self._started + FIRST_REMINDER
        self._paused = False
        self._has_started = course.state.sums > 0
        self._stuck: dict[str, tuple[str, int]] = {}
        """Dropped though connected. It is a caller again once it restarts or answers."""
        self._gone: dict[str, str] = {}
        self._ledger = record.parent.parent / LEDGER

    def combine(self, parts: Sequence[sealed_sum.Chunks], described: Sum) -> sealed_sum.Chunks:
        return sealed_sum.unlock(parts, described, self._lock)

    def train(self) -> None:
        """Runs until the study has an ending. Flower's own loop can neither stop nor resume."""
        ledger.complete(self._ledger, self.course.state)
        self._save(Course.of(self.course.parcel))
        self.tree.announce(self.terms())
        while self.course.ask.step != FINISH:
            self._follow_the_key()
            standings = self.tree.standings()
            self._note_who_left(standings)
            if self._awaits_the_start(standings):
                following = None
            elif self.course.ask.step == GATHER:
                following = self._first_ask(standings)
            else:
                following = self._change(standings) or self._exchange()
            if following:
                self._save(following)
                self._remind_at, self._paused = monotonic() + REMINDER, False
            else:
                self.tree.announce(self.terms())
                self.tree.wait()

    def terms(self) -> Terms:
        terms = Terms(revoked=self.roster.now().revoked, notices=self._notices)
        terms.MergeFrom(self.course.state.terms)
        terms.drop_after = self._study.waiting.drop_after
        return terms

    def _save(self, course: Course) -> None:
        course.state.usual.update(self._attendance.usual)
        ledger.record(self.kit, self.course.state, course.state, self._gone)
        store.save(self._record, course.parcel)
        ledger.complete(self._ledger, course.state)
        self.course = course

    def _follow_the_key(self) -> None:
        """A study that has not started yet does not start under a key that has been retired."""
        state, key_id = self.course.state, self.roster.now().key_id
        if state.ask.step == GATHER and state.terms.key_id != key_id:
            anew = courses.begin(self._study, state.terms.settings, key_id)
            self._save(courses.with_left(anew, state.left))
            self.tree.announce(self.terms())

    def _callers(self, standings: Mapping[str, Standing]) -> dict[str, Standing]:
        """The hospitals that are connected, hold this study, and could be members."""
        roster = self.roster.now()
        outsiders = {self._study.analyst, *roster.analysts, *roster.revoked}
        return {
            name: each
            for name, each in standings.items()
            if not each.is_server
            and name not in outsiders
            and self._stuck.get(name) != (each.session, each.answered)
            and (
                each.state == Standing.PRESENT
                or (each.state == Standing.WAITING and each.session in self._notices)
            )
        }

    def _note_who_left(self, standings: Mapping[str, Standing]) -> None:
        leaving = {name: each for name, each in standings.items() if each.state == Standing.LEFT}
        left = {*self.course.state.left, *leaving} - self._callers(standings).keys()
        if left != set(self.course.state.left):
            self._save(courses.with_left(self.course, left))
        self._notices |= {each.session: Notice(kind=Notice.RELEASE) for each in leaving.values()}

    def _awaits_the_start(self, standings: Mapping[str, Standing]) -> bool:
        """Each edition first waits for those on the roster who have never been members."""
        state, waiting = self.course.state, self._study.waiting
        if self._has_started:
            return False
        known = {member.name for each in state.counted for member in each.members}
        known |= {member.name for member in state.ask.members}
        callers = self._callers(standings)
        missing = self.roster.now().hospitals.keys() - {
            self._study.analyst,
            *state.left,
            *known,
            *callers,
        }
        late = monotonic() - self._started > waiting.start_after
        if missing and not (late and len(known | callers.keys()) >= waiting.quorum):
            self.tree.view = View(server=self.tree.server, doing="start", waiting_for=missing)
            self._remind(f"{len(callers)} hospitals are here; waiting for {listed(missing)}")
            return True
        if missing:
            log.warning(f"starting without {listed(missing)}, who may join later")
        self._has_started = True
        return False

    def _first_ask(self, standings: Mapping[str, Standing]) -> Course:
        waiting, callers = self._study.waiting, self._callers(standings)
        members = [membership.member_of(callers[name]) for name in sorted(callers)]
        if len(members) < waiting.quorum:
            cause = f"fewer than {waiting.quorum} hospitals are left"
            return courses.ended(self.course, members, cause, failed=True)
        if reason := membership.lopsided(members):
            return courses.ended(self.course, members, reason, failed=True)
        widths = {each.rows.width: name for name, each in sorted(callers.items())}
        if len(widths) > 1:
            sizes = ", ".join(f"{width} at {name}" for width, name in widths.items())
            cause = f"the hospitals' models differ in their number of values: {sizes}"
            return courses.ended(self.course, members, cause, failed=True)
        return courses.set_up(self.course, members, *widths)

    def _change(self, standings: Mapping[str, Standing]) -> Course | None:
        """A new set-up, or an ending, if the members or their rows have changed."""
        state, ask, now = self.course.state, self.course.ask, monotonic()
        self._attendance.observe(ask, standings, self.answered(ask), now)
        silence = f"it has not answered for {self._study.waiting.drop_after:g} s"
        self._gone = gone = dict.fromkeys(self._attendance.overdue(now), silence)
        self._stuck |= {n: (s.session, s.answered) for n, s in standings.items() if n in gone}
        gone |= dict.fromkeys(state.left, "it has left the study")
        gone |= dict.fromkeys(self.roster.now().revoked, "its kit has been revoked")
        callers = self._callers(standings)
        review = membership.review(state, callers, gone, self._study.waiting.quorum)
        # A notice outlives the connection that it ends, so that a retry gets the same answer.
        absent = {each.session for name, each in standings.items() if name not in callers}
        self._notices = {s: n for s, n in self._notices.items() if s in absent} | review.notices
        if membership.same(review.members, ask.members):
            return None
        before = {member.name: member for member in ask.members}
        for name in sorted(before.keys() & gone.keys()):
            log.warning(f"dropped {name}: {gone[name]}")
        if review.obstacle:
            return courses.ended(self.course, review.members, review.obstacle, failed=False)
        for member in review.members:
            if member.name not in before:
                log.info(f"{member.name} becomes a member of the study")
            elif member.rows_id != before[member.name].rows_id:
                log.info(f"{member.name} has new rows")
        return courses.set_up(self.course, review.members, state.width)

    def _exchange(self) -> Course | None:
        ask, missed = self.course.ask, self._attendance.missed()
        needed = courses.indispensable(self.course, self._study.training)
        needed |= membership.exposed_if_held(self.course.state, missed - needed, self._study)
        excused = missed - needed
        if not membership.is_quorum(ask.members, excused, self._study.waiting.quorum):
            excused = set()
        for member in ask.members:
            member.awaited = member.name not in excused
        result = self.poll(Parcel(ask.SerializeToString(), self.course.totals))
        if result is None:
            self._say_who_is_missing(missed - excused, needed)
            return None
        answer = Answer.FromString(result.body)
        self._attendance.observe(ask, self.tree.standings(), self.answered(ask), monotonic())
        if answer.failure:
            return courses.ended(self.course, ask.members, answer.failure, failed=True)
        stale = {member.name for member in ask.members} - fresh(answer.sum)
        if membership.exposed_if_held(self.course.state, stale, self._study):
            return None  # some came back after all, and the rest no longer hide each other
        training = self._study.training
        return courses.after_sum(self.course, training, self._coins, answer, result.blobs[0])

    def _say_who_is_missing(self, holding_up: set[str], needed: set[str]) -> None:
        doing = describe(self.course.ask)
        if not holding_up:
            self._remind(f"{doing}: waiting for {listed(self.tree.view.waiting_for)}")
            return
        why = f"below the quorum of {self._study.waiting.quorum}"
        if holding_up & needed:
            why = "as it cannot use a held candidate"
        if not self._paused:
            self._paused, self._remind_at = True, 0
        self._remind(f"{doing} is paused, {why}: waiting for {listed(holding_up)}")

    def _remind(self, text: str) -> None:
        if monotonic() >= self._remind_at:
            self._remind_at = monotonic() + REMINDER
            log.info(text)
