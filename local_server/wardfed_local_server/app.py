"""A local server: a ClientApp to its parent, and a Grid to its children.

It needs no study file. What it saves is its children's last candidates and, at the end, the result
that it owes them. Its parent tells it everything else again after a restart.
"""

import threading
import uuid
from pathlib import Path
from time import monotonic

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from wardfed_common.crypto.kit import Kit
from wardfed_common.errors import NoModel, WardfedError
from wardfed_common.link.dial import route_up
from wardfed_common.link.grid import LinkGrid
from wardfed_common.link.service import serving
from wardfed_common.link.uplink import Uplink
from wardfed_common.logs import log
from wardfed_common.names import is_name
from wardfed_common.payload import Payload
from wardfed_common.protocol import flower
from wardfed_common.protocol.admission import PROTOCOL
from wardfed_common.protocol.delivery import LINGER, PARTING, Delivery
from wardfed_common.protocol.metrics import serve_metrics
from wardfed_common.protocol.tree import Wakeup
from wardfed_common.storage import store
from wardfed_common.storage.state_folder import occupied
from wardfed_common.wire_pb2 import FINISH, Hello, Request, Roll, ServerState, Status, Terms
from wardfed_local_server.strategy import Relay

ROLL_PERIOD = 0.1  # seconds between reports of who stands where, for each ten nodes
PATIENCE = 5.0  # seconds for which confirmations are collected before some are passed up
_RECORD = "local-server"


class _LocalServer:
    def __init__(self, grid: LinkGrid, kit: Kit, state: Path, stay: bool) -> None:
        self._grid, self._kit, self._state, self._stay = grid, kit, state, stay
        self._study: tuple[bytes, int] | None = None
        self._relay: Relay | None = None
        self._delivery: Delivery | None = None
        self._patience, self._found_finished = PARTING, False
        self._resume()

    def on_terms(self, terms: Terms | None) -> None:
        if terms is None and self._grid.terms:
            terms = Terms.FromString(self._grid.terms.SerializeToString())
            terms.provisional = True
        if terms and is_name(terms.study):
            self._grid.announce(terms)

    def run(self, uplink: Uplink) -> None:
        app, context = ClientApp(), flower.own_context()

        @app.query()
        @app.train()
        @app.evaluate()
        def relay(message: Message, _: Context) -> Message:
            while not uplink.superseded and not self._may_exit(uplink):
                if answer := self._poll(flower.payload_of(message)):
                    return Message(flower.content(answer), reply_to=message)
                self._grid.wait()
            return flower.no_answer(message, "superseded")

        while not self._may_exit(uplink):
            if message := uplink.take():
                uplink.reply(app(message, context))
                continue
            self._follow_terms()
            if self._delivery:
                self._delivery.poll()
            self._grid.wait()
        self._save(released=uplink.released)
        if self._delivery and self._delivery.failure:
            raise NoModel(f"the study failed: {self._delivery.failure}")
        log.info("the study is over")

    @property
    def _terms(self) -> Terms:
        return self._grid.terms or Terms()

    @property
    def _folder(self) -> Path:
        return store.records_of(self._state / self._terms.study)

    def _resume(self) -> None:
        """Takes up the last study, if it had finished: its hospitals may still need the result."""
        records = store.records_of(Path("*")) / _RECORD
        last = max(self._state.glob(str(records)), key=lambda p: p.stat().st_mtime_ns, default=None)
        if saved := last and store.load(last):
            state = ServerState.FromString(saved.body)
            if state.request.step == FINISH:
                self._grid.announce(state.terms)
                self._study = state.terms.run, state.terms.edition
                self._owe(Payload(state.request.SerializeToString(), saved.blobs))
                self._patience = LINGER if state.released else PARTING
                self._found_finished = True

    def _follow_terms(self) -> None:
        terms = self._terms
        if terms.run and self._study != (terms.run, terms.edition):
            self._study, self._patience = (terms.run, terms.edition), PARTING
            self._found_finished = False
            self._relay, self._delivery = Relay(self._grid, self._kit, self._folder), None
            self._save()
            log.info(f"relaying the study {terms.study}")

    def _poll(self, payload: Payload) -> Payload | None:
        self._follow_terms()
        request = Request.FromString(payload.body)
        if (request.run, request.edition) != self._study:
            return None
        if request.step != FINISH:
            return self._relay.poll(payload) if self._relay else None
        if not self._delivery:
            self._owe(payload)
            self._save()
        assert self._delivery
        self._delivery.poll()
        missing = self._delivery.missing()
        news = any(member.awaited and member.name not in missing for member in request.members)
        if not missing or (news and monotonic() - self._delivery.last_news > PATIENCE):
            return Payload(self._delivery.answer.SerializeToString())
        return None

    def _owe(self, payload: Payload) -> None:
        self._delivery = Delivery(self._grid, self._folder, payload, self._terms.drop_after)

    def _save(self, released: bool = False) -> None:
        state = ServerState(terms=self._terms, released=released)
        if self._delivery:
            state.request.CopyFrom(self._delivery.request)
        blobs = self._delivery.totals if self._delivery else ()
        store.save(self._folder / _RECORD, Payload(state.SerializeToString(), blobs))

    def _may_exit(self, uplink: Uplink) -> bool:
        delivery = self._delivery
        if self._stay or not delivery or not delivery.over() or not self._terms.ended:
            return False
        next_study = any(s.state == Status.WAITING for s in self._grid.statuses().values())
        if next_study and self._found_finished:
            return False  # a parent that has only just started may release it from the last one
        if uplink.released:
            return True
        if delivery.missing():  # if nobody here has the result, the parent says how long to wait
            return bool(delivery.answer.confirmed or uplink.outage())
        return not next_study and monotonic() - delivery.last_news > self._patience


def run_local_server(
    kit: Kit, state: Path, listen: str | None, connect: str | None, metrics: str | None, stay: bool
) -> None:
    wakeup, stopped, route = Wakeup(), threading.Event(), route_up(kit, connect)
    flower.own_context()
    with occupied(state), serving(kit, listen, state, wakeup) as grid:
        serve_metrics(grid, metrics)
        server = _LocalServer(grid, kit, state, stay)
        hello = Hello(protocol=PROTOCOL, session=uuid.uuid4().hex)
        with Uplink(route, hello, state, wakeup, server.on_terms) as uplink:
            grid.outage = uplink.outage
            threading.Thread(target=_report, args=[grid, uplink, stopped], daemon=True).start()
            try:
                server.run(uplink)
            except NoModel:
                raise
            except WardfedError as error:
                uplink.give_up(str(error))
                raise
            finally:
                stopped.set()


def _report(grid: LinkGrid, uplink: Uplink, stopped: threading.Event) -> None:
    reported = Roll()
    while not stopped.wait(ROLL_PERIOD * min(max(1, len(reported.statuses) / 10), 20)):
        if (roll := grid.roll()) != reported:
            uplink.report(roll)
            reported = roll
