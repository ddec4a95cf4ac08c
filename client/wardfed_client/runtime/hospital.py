"""A hospital's part in a study: from an ask to an answer, with its state saved in between."""

import json
import math
import uuid
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

import numpy as np

from wardfed_client.contract import Census, Cohort, Grouped, Outcome, Problem, Site
from wardfed_client.privacy.budget import statement
from wardfed_client.results.provenance import provenance_of
from wardfed_client.runtime import policy
from wardfed_client.runtime import shared_state as bases
from wardfed_client.runtime.disclosure import disclosure_of
from wardfed_client.runtime.journal import Journal
from wardfed_client.runtime.shared_state import Basis
from wardfed_client.settings.study import agreement_of, read_study
from wardfed_common.crypto import fixed_point, sealed_sum
from wardfed_common.crypto.fixed_point import Values
from wardfed_common.crypto.keys import HospitalKeys
from wardfed_common.crypto.kit import Kit
from wardfed_common.crypto.signatures import sign_contribution
from wardfed_common.errors import StudyError, WardfedError
from wardfed_common.logs import log, log_ending
from wardfed_common.payload import Payload, spool
from wardfed_common.protocol.admission import PROTOCOL
from wardfed_common.storage import store
from wardfed_common.study import check_hospitals
from wardfed_common.wire_pb2 import (
    EVALUATE,
    FINISH,
    SET_UP,
    TRAIN,
    Answer,
    Contribution,
    Hello,
    Report,
    Request,
    Rows,
    Step,
)

METRICS = "metrics.json"


def site_of(
    kit: Kit, study_file: Path, data: Path | None, columns: Path | None, policy: Path | None = None
) -> Site:
    """The kit's columns file holds unless another is given. The study's analyst has no rows."""
    study = read_study(study_file)
    data = None if study.analyst == kit.name else data
    return Site(kit.name, study, study_file, data, columns or kit.columns(), policy)


def introduction(kit: Kit, site: Site) -> Hello:
    """A hello with nothing in it that comes from data."""
    agreement = agreement_of(site.study, site.study_file)
    check_hospitals(agreement, [kit.name])
    return Hello(
        protocol=PROTOCOL,
        session=uuid.uuid4().hex,
        study=site.study.name,
        edition=site.study.edition,
        settings=agreement.digests(kit),
        key_ids=kit.key_ids(),
    )


class Hospital:
    def __init__(self, kit: Kit, site: Site, state: Path) -> None:
        if site.data is None and site.study.analyst != kit.name:
            raise WardfedError("a hospital needs --data")
        self.kit, self.site, self.state = kit, site, state
        self.folder = state / site.study.name
        self._hello = introduction(kit, site)
        self._keys: dict[str, HospitalKeys] = {}
        self._problems: dict[bytes, Problem] = {}
        self.journal = Journal(
            self.folder, site.study, agreement_of(site.study, site.study_file).fingerprints
        )
        self._disclosure = disclosure_of(kit, site, state)

    @cached_property
    def cohort(self) -> Cohort:
        return self._disclosure.read_cohort()

    @cached_property
    def _rows(self) -> Rows:
        """Nothing is offered to a study, or made for it, until the policy has been met."""
        if self.site.data:
            policy.enforce(self.kit.folder, self.site, self.state, lambda: self.cohort)
        return self._disclosure.describe(self.cohort)

    def hello(self) -> Hello:
        """With its rows, or with the reason why its policy declines the study."""
        try:
            hello = Hello(rows=None if self.journal.finished else self._rows)
        except policy.Declined as refusal:
            log.warning(f"declining the study {self.site.study.name}: {refusal}")
            hello = Hello(leaving=str(refusal))
        hello.MergeFrom(self._hello)
        return hello

    def answer(self, payload: Payload) -> Payload | None:
        """None for an ask that was made for rows which this hospital no longer has."""
        request = Request.FromString(payload.body)
        if request.step != FINISH and [member.rows_id for member in request.members] != [
            self._rows.id
        ]:
            return None
        self.journal.follow(request, self.kit.authority)
        if request.step == FINISH:
            return Payload(self._finish(request, payload).SerializeToString())
        try:
            return self._contribute(request, self._basis(request, payload))
        except StudyError as error:
            return Payload(
                Answer(exchange=request.exchange, failure=str(error)).SerializeToString()
            )

    def rehearse(self) -> None:
        """Seals a first sum and sends it nowhere, for `check`. The state folder must be a copy."""
        request = Request(step=SET_UP, key_id=self._hello.key_ids[0], omit_absent=True)
        self._disclosure.describe(self.cohort)
        self._contribute(request, Basis())

    def _contribute(self, request: Request, basis: Basis) -> Payload:
        progress, disclosure = basis.progress, self._disclosure
        disclosure.prepare(request, self.cohort)
        if request.step == SET_UP:
            values = disclosure.set_up(self.cohort, basis.census is None, request.hospitals)
            return self._seal(request, basis, SET_UP, values)
        assert basis.census, "the first total of every study is a set-up"
        problem = self._problem(basis.census)
        if isinstance(self.cohort, Grouped):
            self.cohort.check_others(basis.census)
        disclosure.compare(self.cohort, basis.census, basis.comparison)
        if basis.evaluation is not None and request.totals[-1].layout.step == EVALUATE:
            report = Report(loss=progress.loss, distance=progress.distance)
            agreed = (
                0 < self.site.study.training.tolerance >= progress.distance
                and request.step == TRAIN
            )
            done = Answer(exchange=request.exchange, done=True, converged=agreed, report=report)
            return Payload(done.SerializeToString())
        is_over = request.step == EVALUATE or 0 < request.stop_below >= progress.distance
        if is_over and not progress.repeat:
            sums = disclosure.evaluation(problem, progress)
            return self._seal(request, basis, EVALUATE, Values(sums))
        if not (progress.repeat and self.journal.own):
            self._train(request, basis, problem)
        return self._seal(
            request, basis, TRAIN, problem.method.candidate(self.journal.own, progress)
        )

    def _train(self, request: Request, basis: Basis, problem: Problem) -> None:
        """Runs the rounds that the coin skipped, and then this one, unless that is done already."""
        centre = basis.progress.centre
        averaged = {each.hospital for each in request.totals[-1].contributions}
        if (
            self.site.study.training.absent == "omit"
            and self.journal.own
            and self.kit.name not in averaged
        ):
            centre = None  # the textbook rule: whoever missed the average keeps its own candidate
        for round_ in range(max(self.journal.state.round, request.after) + 1, request.round + 1):
            with np.errstate(over="ignore", invalid="ignore"):  # sealing names the cause
                self.journal.own = problem.method.step(self.journal.own, centre, round_)
            self.journal.state.round, centre = round_, None

    def _seal(
        self, request: Request, basis: Basis, step: "Step.ValueType", values: Values
    ) -> Payload:
        self.journal.save()
        unfit = not fixed_point.fits(values)
        if unfit:
            log.error(f"this hospital's update {_fault(values)}, so the study has to end")
        values, keys = bases.flagged(values, unfit), self._keys_for(request)
        layout = sealed_sum.layout_of(values, step, basis.since)
        source = Contribution(
            hospital=self.kit.name,
            exchange=request.exchange,
            round=self.journal.state.round,
            basis=basis.number,
        )
        described, chunks = sealed_sum.seal(values, keys, request.run, layout, source)
        if step == TRAIN:
            described.exposes = int(not isinstance(self.cohort, Grouped))  # type: ignore[assignment]
            described.state = bases.pack(basis, keys, request.run)
            described.repeat = basis.progress.repeat
            log.info(f"round {self.journal.state.round}: sealed a candidate")
        report = Report(loss=basis.progress.loss, distance=basis.progress.distance)
        blob = spool(chunks, None)
        sign_contribution(self.kit, request.run, layout, described.contributions[0], blob.digest)
        answer = Answer(exchange=request.exchange, sum=described, report=report)
        return Payload(answer.SerializeToString(), (blob,))

    def _finish(self, request: Request, payload: Payload) -> Answer:
        if not self.journal.finished:
            self.journal.save()
            answer = Answer(exchange=request.exchange, confirmed=[self.kit.name])
            try:
                if request.ending.failed:
                    raise StudyError(request.ending.cause)
                metrics = self._save_result(request, self._basis(request, payload))
                answer.report.metrics.update(_for_servers(metrics))
            except StudyError as error:
                answer.failure = str(error)
            self.journal.state.confirmation.CopyFrom(answer)
            self.journal.save()
        return self.journal.state.confirmation

    def _save_result(self, request: Request, basis: Basis) -> dict[str, float]:
        problem, progress, ending = self._problem(basis.census), basis.progress, request.ending
        if progress.repeat:
            raise StudyError(f"{ending.cause}, before an overflow could be put right")
        metrics = {} if basis.evaluation is None else problem.metrics(progress, basis.evaluation)
        outcome = Outcome(
            evaluation=basis.evaluation,
            converged=ending.converged,
            cause=ending.cause,
            rounds=ending.rounds,
            hospitals=tuple(ending.hospitals),
            history=basis.history,
            provenance=provenance_of(
                request, self.journal.state.settings, statement(self.site.study)
            ),
        )
        with store.drafting(self.folder) as draft:
            problem.save(draft, progress, outcome)
            finite = {name: value for name, value in metrics.items() if math.isfinite(value)}
            (draft / METRICS).write_text(json.dumps(finite, indent=2) + "\n")
        log_ending(ending)
        return metrics

    def _basis(self, request: Request, payload: Payload) -> Basis:
        quorum = self.site.study.waiting.quorum
        return bases.follow(request, payload.blobs, self._keys_for(request), self._problem, quorum)

    def _problem(self, census: Census | None) -> Problem:
        assert census, "the first total of every study is a set-up"
        key = census.latest.tobytes() + repr((census.rows, census.hospitals)).encode()
        if key not in self._problems:
            self._problems = {key: self.cohort.problem(census)}
        return self._problems[key]

    def _keys_for(self, request: Request) -> HospitalKeys:
        if request.key_id not in self._keys:
            self._keys[request.key_id] = self.kit.hospital_keys(request.key_id)
        return self._keys[request.key_id]


def _for_servers(metrics: Mapping[str, float]) -> dict[str, float]:
    """Without the number of rows, which the last digits of a ratio of counts would give too."""
    ratios = {"accuracy", "sensitivity", "specificity", "auc", "concordance"}
    return {
        name: round(value, 4) if name in ratios else value
        for name, value in metrics.items()
        if name != "evaluated_rows"
    }


def _fault(values: Values) -> str:
    everything = np.concatenate([values.wide, values.narrow])
    if np.isnan(everything).any():
        return "holds NaN"
    return "holds infinity" if np.isinf(everything).any() else "is too large for a sealed sum"
