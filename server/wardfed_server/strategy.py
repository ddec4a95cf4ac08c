"""The central server's strategy: FedPD's rounds, its skip coin and its stopping, on sealed sums.

FedAvg differs only in what hospitals compute, so this strategy runs the baseline too.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from wardfed_client.settings.study import Study
from wardfed_common.crypto import sealed_sum
from wardfed_common.crypto.kit import Kit
from wardfed_common.logs import log
from wardfed_common.names import listed
from wardfed_common.payload import Payload
from wardfed_common.protocol.aggregation import Aggregation
from wardfed_common.protocol.answers import fresh
from wardfed_common.protocol.delivery import REMINDER
from wardfed_common.protocol.ledger import LEDGER
from wardfed_common.protocol.round_log import describe
from wardfed_common.protocol.tree import Tree, is_lost
from wardfed_common.storage import store
from wardfed_common.wire_pb2 import FINISH, GATHER, Answer, Member, Sum, Terms, View
from wardfed_server import ledger, membership
from wardfed_server import schedule as schedules
from wardfed_server.admissions import Admissions, Statuses
from wardfed_server.attendance import Attendance
from wardfed_server.hearing import REDIAL, Hearing
from wardfed_server.membership import Review
from wardfed_server.roster import LiveRoster
from wardfed_server.schedule import Schedule

FIRST_REMINDER = 2.0  # seconds
BEATS_A_DEADLINE = 10


class FedPD(Aggregation):
    def __init__(
        self,
        tree: Tree,
        kit: Kit,
        study: Study,
        digests: Mapping[str, bytes],
        schedule: Schedule,
        folder: Path,
    ) -> None:
        """`folder` is the study's."""
        super().__init__(tree, kit, store.records_of(folder))
        self.schedule, self.roster = schedule, LiveRoster(kit)
        self._study, self._digests, self._lock = study, digests, kit.lock_key()
        self._record, self._ledger = schedules.record_in(folder), folder / LEDGER
        self._coins = study.training.communicated()
        self._admissions = Admissions(study, self.roster)
        self._attendance = Attendance(study.waiting, schedule.state.usual)
        self._hearing = Hearing(tree, study.waiting.quorum)
        self._started = self._below_quorum_at = tree.now
        self._remind_at = self._started + FIRST_REMINDER
        self._paused = False
        self._has_started = schedule.state.sums > 0

    def combine(self, parts: Sequence[sealed_sum.Chunks], described: Sum) -> sealed_sum.Chunks:
        return sealed_sum.unlock(parts, described, self._lock)

    def train(self) -> None:
        """Runs until the study has an ending. Flower's own loop can neither stop nor resume."""
        ledger.complete(self._ledger, self.schedule.state)
        self._save(Schedule.of(self.schedule.payload))
        self.tree.announce(self.terms())
        while self.schedule.request.step != FINISH:
            self._follow_the_key()
            statuses = self.tree.statuses()
            left = self._admissions.let_go(self.schedule.state, statuses)
            if left != set(self.schedule.state.left):
                self._save(schedules.with_left(self.schedule, left))
            self._has_started = self._has_started or self._may_start(statuses)
            if self._has_started and (following := self._change(statuses) or self._exchange()):
                self._save(following)
                self._remind_at, self._paused = self.tree.now + REMINDER, False
            else:
                self.tree.announce(self.terms())
                self.tree.wait()

    def terms(self) -> Terms:
        terms = Terms(revoked=self.roster.now().revoked, notices=self._admissions.notices)
        terms.MergeFrom(self.schedule.state.terms)
        terms.ClearField("settings")
        terms.digests.update(self._digests)
        waiting = self._study.waiting
        terms.drop_after = waiting.drop_after
        terms.beat = min(waiting.deadline, waiting.drop_after) / BEATS_A_DEADLINE
        return terms

    def _save(self, schedule: Schedule) -> None:
        schedule.state.usual.update(self._attendance.usual)
        ledger.record(self.kit, self.schedule.state, schedule.state, schedule.dropped)
        store.save(self._record, schedule.payload)
        ledger.complete(self._ledger, schedule.state)
        self.schedule = schedule

    def _follow_the_key(self) -> None:
        """A study that has not started yet does not start under a key that has been retired."""
        state, key_id = self.schedule.state, self.roster.now().key_id
        if state.request.step == GATHER and state.terms.key_id != key_id:
            anew = schedules.begin(self._study, state.terms.settings, key_id)
            self._save(schedules.with_left(anew, state.left))
            self.tree.announce(self.terms())

    def _may_start(self, statuses: Statuses) -> bool:
        """Each edition first waits for those on the roster who have never been members, and
        for those whose leaving would end it at once."""
        state, waiting = self.schedule.state, self._study.waiting
        callers = self._admissions.callers(statuses)
        known = {member.name for each in state.counted for member in each.members}
        known |= {*callers, *(member.name for member in state.request.members)}
        missing = self.roster.now().hospitals.keys() - {self._study.analyst, *state.left, *known}
        missing |= self._admissions.needed_back(state, statuses)
        now = self.tree.now
        if len(known) < waiting.quorum:
            self._below_quorum_at = now
        # If the quorum has come at the end of an outage, the others are on their way.
        settled = now - self._below_quorum_at > min(REDIAL, waiting.start_after)
        if missing and not (settled and now - self._started > waiting.start_after):
            self.tree.view = View(server=self.tree.server, doing="start", waiting_for=missing)
            self._remind(f"{len(callers)} hospitals are here; waiting for {listed(missing)}")
            return False
        if missing:
            log.warning(f"starting without {listed(missing)}, who may join later")
        return True

    def _change(self, statuses: Statuses) -> Schedule | None:
        """A set-up, or an ending, at the start and when the members or their rows have changed."""
        state, request = self.schedule.state, self.schedule.request
        if request.step == GATHER:
            callers = self._admissions.callers(statuses)
            review = membership.first_review(callers, self._study.waiting.quorum)
        else:
            self._observe(statuses)
            review = self._admissions.review(state, statuses, self._attendance.overdue())
            if membership.same(review.members, request.members):
                return None
            _log_change(request.members, review)
        if review.obstacle:
            following = schedules.ended(
                self.schedule, review.members, review.obstacle, failed=False
            )
        else:
            following = schedules.set_up(self.schedule, review.members, review.width)
        return replace(following, dropped=review.dropped)

    def _observe(self, statuses: Statuses) -> None:
        request = self.schedule.request
        self._hearing.observe(request.members, statuses)
        self._attendance.observe(request, statuses, self.answered(request), self._hearing.now)

    def _exchange(self) -> Schedule | None:
        request, missed = self.schedule.request, self._attendance.missed()
        needed = schedules.indispensable(self.schedule, self._study.training)
        needed |= membership.exposed_if_held(self.schedule.state, missed - needed, self._study)
        excused = missed - needed
        if not membership.is_quorum(request.members, excused, self._study.waiting.quorum):
            excused = set()
        for member in request.members:
            member.awaited = member.name not in excused
        result = self.poll(Payload(request.SerializeToString(), self.schedule.totals))
        if result is None:
            self._say_who_is_missing(missed - excused, needed)
            return None
        answer = Answer.FromString(result.body)
        self._observe(self.tree.statuses())
        if answer.failure:
            return schedules.ended(self.schedule, request.members, answer.failure, failed=True)
        stale = {member.name for member in request.members} - fresh(answer.sum)
        if membership.exposed_if_held(self.schedule.state, stale, self._study):
            return None  # some came back after all, and the rest no longer hide each other
        training = self._study.training
        return schedules.after_sum(self.schedule, training, self._coins, answer, result.blobs[0])

    def _say_who_is_missing(self, holding_up: set[str], needed: set[str]) -> None:
        request, waiting = self.schedule.request, self._study.waiting
        why, advice = f"below the quorum of {waiting.quorum}", ""
        if self._hearing.cut_off_for > min(waiting.deadline, REMINDER):
            statuses = self.tree.statuses()
            holding_up = {member.name for member in request.members if is_lost(member, statuses)}
            advice = ". The fault may be in this server's own link, so nobody is dropped"
        elif holding_up & needed:
            why = "as it cannot use a held candidate"
        if holding_up and not self._paused:
            self._remind_at = 0
        self._paused = self._paused or bool(holding_up)
        if holding_up:
            self.tree.view.doing = f"{describe(request)} is paused"
            self._remind(f"{self.tree.view.doing}, {why}: waiting for {listed(holding_up)}{advice}")
        else:
            self._remind(f"{describe(request)}: waiting for {listed(self.tree.view.waiting_for)}")

    def _remind(self, text: str) -> None:
        if self.tree.now >= self._remind_at:
            self._remind_at = self.tree.now + REMINDER
            log.info(text)


def _log_change(members: Sequence[Member], review: Review) -> None:
    for name, reason in review.dropped.items():
        log.warning(f"dropped {name}: {reason}")
    before = {member.name: member.rows_id for member in members}
    for member in [] if review.obstacle else review.members:
        if member.name not in before:
            log.info(f"{member.name} becomes a member of the study")
        elif member.rows_id != before[member.name]:
            log.info(f"{member.name} has new rows")
