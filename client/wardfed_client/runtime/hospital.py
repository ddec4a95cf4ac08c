"""A hospital's part in a study: from a request to an answer, with its state saved in between."""

import hashlib
import json
import math
import os
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from wardfed_client.contract import Cohort, Site
from wardfed_client.privacy.budget import statement
from wardfed_client.privacy.differences.released import Overtaken
from wardfed_client.program import Outcome
from wardfed_client.results.provenance import provenance_of
from wardfed_client.runtime import format_1, policy
from wardfed_client.runtime.disclosure import cohort_under, disclosure_of
from wardfed_client.runtime.events import Events
from wardfed_client.runtime.journal import Journal
from wardfed_client.runtime.keyring import Cheated, Keyring, Lacking, keys_in
from wardfed_client.runtime.opening import Opener, Total
from wardfed_client.runtime.parts import PartMaker
from wardfed_client.runtime.promises import Promises
from wardfed_client.runtime.runner import Runner
from wardfed_client.runtime.sealing import PART, Sealer
from wardfed_client.runtime.shared_state import State
from wardfed_client.runtime.shelf import Shelf
from wardfed_client.runtime.totals import Follower
from wardfed_client.settings.study import agreement_of, read_study
from wardfed_common.crypto.kit import Kit
from wardfed_common.errors import Public, StudyError, WardfedError
from wardfed_common.link.frames import MOST_VALUES
from wardfed_common.logs import log, log_ending
from wardfed_common.payload import Blob, Payload
from wardfed_common.protocol.admission import PROTOCOL
from wardfed_common.protocol.answers import SUMS
from wardfed_common.protocol.fanout import stands_by
from wardfed_common.storage import store
from wardfed_common.study import check_hospitals
from wardfed_common.wire_pb2 import (
    FINISH,
    HAND_OVER,
    SET_UP,
    TRAIN,
    UNMASK,
    Answer,
    Draft,
    Hello,
    Release,
    Request,
    Rows,
    Sum,
)

METRICS = "metrics.json"


def site_of(
    kit: Kit, study_file: Path, data: Path | None, columns: Path | None, policy: Path | None = None
) -> Site:
    """Columns are those given, or the data set's, or the kit's. The analyst has no rows."""
    study = read_study(study_file)
    data = None if study.analyst == kit.name else data
    own = kit.folder / f"columns-{study.dataset}.toml"
    if not columns and study.dataset and os.path.lexists(own):
        columns = own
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
    )


def delete_secrets(study_folder: Path) -> None:
    """What `Hospital.forget_secrets` does, for a client that is not running."""
    keys_in(study_folder).unlink(missing_ok=True)
    Shelf(store.records_of(study_folder), PART).keep_only([])


class Hospital:
    def __init__(self, kit: Kit, site: Site, state: Path) -> None:
        if site.data is None and site.study.analyst != kit.name:
            raise WardfedError("a hospital needs --data")
        self.kit, self.state, self.folder = kit, state, state / site.study.name
        self._hello = introduction(kit, site)
        self._runner = Runner(lambda census: self.cohort.program(census))
        self._follower = Follower(self._runner, site.study)
        self.journal = Journal(
            self.folder, site.study, agreement_of(site.study, site.study_file).fingerprints
        )
        self.site = replace(site, began_in_format_1=self.journal.began_in_format_1)
        self._disclosure = disclosure_of(kit, site, state)
        records, self.keyring = store.records_of(self.folder), Keyring(kit, self.folder)
        self._opener = Opener(self.keyring, records)
        self._promises = Promises(kit, site.study, records)
        self._sealer = Sealer(kit, site.study, self.keyring, self._promises, records)
        if self.journal.finished:
            self.forget_secrets()

    @cached_property
    def cohort(self) -> Cohort:
        scratch = None if os.environ.get("TMPDIR") else self.state  # /tmp is often memory
        return cohort_under(self._disclosure, replace(self.site, scratch=scratch))

    @cached_property
    def _maker(self) -> PartMaker:
        events = Events(self.folder / "tensorboard" / f"edition-{self.site.study.edition}")
        return PartMaker(
            self.site, self.cohort, self._disclosure, self._runner, self.journal, events
        )

    @cached_property
    def _rows(self) -> Rows:
        """Nothing is offered to a study, or made for it, until the policy has been met."""
        if self.site.data:
            policy.enforce(self.kit.folder, self.site, self.state, lambda: self.cohort)
        return self._described()

    def _described(self) -> Rows:
        if self.cohort.width > MOST_VALUES:
            raise WardfedError(
                f"the model has {self.cohort.width:,} values, and a sealed sum holds at most "
                f"{MOST_VALUES:,}: train a part of it"
            )
        return self._disclosure.describe(self.cohort)

    def hello(self) -> Hello:
        """With its rows, or with the reason why its policy declines the study."""
        try:
            rows = None if self.journal.finished else self._rows
            hello = Hello(rows=rows, card=self.keyring.card)
            if not self.journal.finished:
                self.keyring.save()
        except policy.Declined as refusal:
            log.warning(f"declining the study {self.site.study.name}: {refusal}")
            hello = Hello(leaving=str(refusal))
        hello.MergeFrom(self._hello)
        return hello

    def answer(self, payload: Payload) -> Payload | None:
        """None for a request that was made for an edition, rows or keys that are not its own.

        Raises `Declined`, before anything is released, if other studies have spent since its hello
        what its policy allowed this one.
        """
        request = Request.FromString(payload.body)
        is_over = self.journal.finished and request.step != FINISH
        if is_over or request.edition != self.site.study.edition:
            return None
        if request.step == UNMASK:
            release = self._promises.release(request, self.keyring.seed)
            release = release or Release(hospital=self.kit.name)
            return _plain(Answer(trip=request.trip, releases=[release]))
        if stands_by(request, request.members):
            return _plain(Answer(trip=request.trip))
        asked_for = [(member.rows_id, member.card_id) for member in request.members]
        if request.step in SUMS and asked_for != [(self._rows.id, self.keyring.card.id)]:
            return None
        self.journal.follow(request, self.kit.authority)
        if request.step == FINISH:
            return _plain(self._finish(request, payload.blobs))
        try:
            if request.step == HAND_OVER:
                return self._opener.hand_over(request, payload.blobs)
            return self._contribute(request, self._opener.totals(request, payload.blobs))
        except StudyError as error:
            return _plain(Answer(trip=request.trip, failure=str(error)))
        except Lacking:
            return _plain(Answer(trip=request.trip, lacking=self.kit.name))
        except Overtaken:
            log.info("another study has begun to sum patients here: comparing with it first")
            return _plain(Answer(trip=request.trip, lacking=self.kit.name))  # brings a set-up

    def work_ahead(self) -> bool:
        return self._sealer.work_ahead()

    def rehearse(self) -> None:
        """Makes a first sum and sends it nowhere, for `check`. The state folder must be a copy."""
        self._described()
        with suppress(policy.Declined):  # `check` reports the policy by itself
            self._maker.make(Request(step=SET_UP), State())

    def forget_secrets(self) -> None:
        self.keyring.delete()
        self._sealer.forget()

    def _contribute(self, request: Request, totals: Sequence[Total]) -> Payload:
        state, count = self._follow(request, totals), len(request.totals)
        last = totals[count - 1].described if count else Sum()
        members = state.census.hospitals if state.census else ()
        is_stale = request.step == last.layout.step == TRAIN and request.round <= last.round
        is_next = members and last.exchange + 1 == request.exchange and not is_stale
        if request.step != SET_UP and not is_next:
            raise Cheated("asked for a sum again, as if the last had not been made")
        self._promises.check(request, members)
        self.journal.warn_if_lost(request, was_member=self.kit.name in members)
        view = self._view(request, totals)
        if not self._sealer.has_part(request, last):
            answer, values = self._maker.make(request, state)
            if values is None:
                answer.trip = request.trip
                return _plain(answer)
            self.journal.save()
            draft = Draft(answer=answer, view=view)
            self._sealer.keep_part(draft, values, last, members)
        sealed = self._sealer.seal(request, view, last, members)
        if base := Answer.FromString(sealed.body).sum.base:
            self._opener.save(base)
        return sealed

    def _view(self, request: Request, totals: Sequence[Total]) -> bytes:
        """All that a part is made from, besides rows. Masks cancel only between equal views."""
        r, settings = request, sorted((k, v.hex()) for k, v in self._hello.settings.items())
        asked = [r.edition, r.exchange, r.step, r.round, r.after, r.stop_below, r.hospitals]
        text = json.dumps([r.run.hex(), asked, settings, [each.digest.hex() for each in totals]])
        return hashlib.sha256(text.encode()).digest()

    def _finish(self, request: Request, blobs: Sequence[Blob]) -> Answer:
        if not self.journal.finished:
            self.journal.save()
            answer = Answer(confirmed=[self.kit.name])
            try:
                if request.ending.failed:
                    raise StudyError(request.ending.cause)
                format_1.check_result(request, self.site.study)
                state = self._follow(request, self._opener.totals(request, blobs))
                answer.report.metrics.update(_for_servers(self._save_result(request, state)))
            except StudyError as error:
                answer.failure = str(error)
            except Lacking:
                raise Public(
                    f"the study {self.site.study.name} has ended, and this node has no key to its "
                    "result, as it lost its state or came too late: copy it from a hospital"
                ) from None
            self.journal.state.confirmation.CopyFrom(answer)
            self.journal.save()
            self.forget_secrets()
        return self.journal.state.confirmation

    def _save_result(self, request: Request, state: State) -> Mapping[str, float]:
        ending, settings = request.ending, self.journal.state.settings
        result = self._runner.result(state, ending.cause)
        provenance = provenance_of(request, settings, statement(self.site.study))
        how = ending.converged, ending.cause, ending.rounds, tuple(ending.hospitals)
        with store.drafting(self.folder) as draft:
            result.save(draft, Outcome(*how, provenance, self.journal.own))
            finite = {name: value for name, value in result.metrics.items() if math.isfinite(value)}
            (draft / METRICS).write_text(json.dumps(finite, indent=2) + "\n")
        log_ending(ending)
        return result.metrics

    def _follow(self, request: Request, totals: Sequence[Total]) -> State:
        count = len(request.totals)
        return self._follower.follow(totals[:count], totals[count:])


def _plain(answer: Answer) -> Payload:
    return Payload(answer.SerializeToString())


def _for_servers(metrics: Mapping[str, float]) -> dict[str, float]:
    """Without the number of rows, which the last digits of a ratio of counts would give too."""
    ratios = ("accuracy_", "sensitivity_", "specificity_", "auc_", "concordance_", "c_index_")
    return {
        name: round(value, 4) if f"{name}_".startswith(ratios) else value
        for name, value in metrics.items()
        if name != "evaluated_rows"
    }
