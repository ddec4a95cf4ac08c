"""A child's end of the link. It dials its parent, and dials again for as long as it takes."""

import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from contextvars import copy_context
from dataclasses import replace
from functools import partial
from pathlib import Path
from random import SystemRandom
from time import monotonic

import grpc
from flwr.app import Message

from wardfed_common.errors import WardfedError
from wardfed_common.link import frames
from wardfed_common.link.dial import TIMEOUT, Route, Trouble, join
from wardfed_common.link.frames import Letter, Outbox
from wardfed_common.link.pump import keepalive
from wardfed_common.logs import log
from wardfed_common.payload import Withdrawn
from wardfed_common.protocol import flower
from wardfed_common.protocol.tree import Wakeup, node_id
from wardfed_common.wire_pb2 import Beat, Board, Frame, Hello, Notice, Outage, Roll, Terms

FIRST_PAUSE, LONGEST_PAUSE = 0.1, 10.0
REMINDER = 60.0  # seconds between lines about one trouble


class Refused(WardfedError):
    """The parent will not have this node."""


class Uplink:
    def __init__(
        self,
        route: Route,
        hello: Hello,
        folder: Path | None,
        wakeup: Wakeup,
        on_terms: Callable[[Terms | None], None] = lambda terms: None,
        on_board: Callable[[Board], None] = lambda board: None,
    ) -> None:
        """The last two run on the link's thread. `on_terms` gets None when the link is lost."""
        self.notice = Notice()
        """The last that the parent has given."""
        self._route, self._hello, self._folder = route, hello, folder
        self._wakeup, self._on_terms, self._on_board = wakeup, on_terms, on_board
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._outbox: Outbox | None = None
        self._roll: Roll | None = None
        self._next: tuple[Letter, Outbox] | None = None
        self._taken: tuple[Letter, Outbox] | None = None
        self._heard = self._ever_heard = self._receiving = self._gave_up = False
        self._heard_at, self._period = monotonic(), keepalive() / 2
        self._above: tuple[str, float] | None = None
        """A server further up that is out of reach, and since when."""
        self._cancel: Callable[[], object] = lambda: None
        self._thread = threading.Thread(
            target=copy_context().run, args=[self._keep_up], daemon=True
        )

    def __enter__(self) -> "Uplink":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        if outbox := self._outbox:
            outbox.close()
            self._thread.join(TIMEOUT if self._gave_up else 1)  # for the last frame to go
        self._cancel()

    @property
    def released(self) -> bool:
        return self.notice.kind == Notice.RELEASE

    @property
    def superseded(self) -> bool:
        return self._next is not None

    def outage(self) -> Outage | None:
        lost = self._above if self._heard and self._outbox else (self._route.server, self._heard_at)
        if not lost or self.released:
            return None
        return Outage(server=lost[0], seconds=monotonic() - lost[1])

    def take(self) -> Message | None:
        """The parent's latest message, if there is a new one. Its blobs may still be arriving."""
        with self._lock:
            self._taken, self._next = self._next, None
            if self._taken is None:
                return None
            letter, source = self._taken[0], node_id(self._route.server)
            return flower.arrived(letter.payload, letter.type, letter.trip, source, letter.id)

    def reply(self, message: Message) -> None:
        """Answers what was last taken. If the link is down, the parent will ask again."""
        with self._lock:
            taken, self._taken = self._taken, None
            if taken and message.has_content():
                letter, outbox = taken
                outbox.put(replace(letter, payload=flower.payload_of(message)))

    def report(self, roll: Roll | None = None) -> None:
        """Without a roll, sends the last one again."""
        with self._lock:
            self._roll = roll or self._roll
            if self._outbox and self._roll:
                self._outbox.put(Frame(roll=self._roll))

    def give_up(self, reason: str) -> None:
        if outbox := self._outbox:
            self._gave_up = True
            outbox.put(Frame(notice=Notice(kind=Notice.REFUSE, text=reason)))

    def _keep_up(self) -> None:
        try:
            self._dial_for_ever()
        except Exception as error:
            self._wakeup.wake(error)

    def _dial_for_ever(self) -> None:
        pause, said, said_at = FIRST_PAUSE, "", 0.0
        while not self._closed.is_set():
            if expired := self._route.kit.expired():
                self._route.knock("expired")
                raise WardfedError(expired)
            detail = self._connect()
            # A hospital that has been let go must not dial again, or it would rejoin.
            if self._closed.is_set() or (self.released and self._hello.study):
                return
            if self._heard:
                pause, trouble = FIRST_PAUSE, Trouble(f"lost the link to {self._route.server}.")
            else:
                trouble = self._route.diagnose() or Trouble(detail)
            # Once the parent has been seen, a strange certificate may be a passing intruder.
            if trouble.lasting and not self._ever_heard:
                raise Refused(trouble.text)
            news = self._heard or trouble.text != said or monotonic() - said_at > REMINDER
            if news and not self.released:
                stop = "." * (not trouble.text.endswith((".", "?")))
                log.warning(f"{trouble.text}{stop} Waiting, and trying again")
                said, said_at = trouble.text, monotonic()
            self._closed.wait(pause * SystemRandom().uniform(0.5, 1))
            pause = min(1.3 * pause, LONGEST_PAUSE)

    def _connect(self) -> str:
        """Runs one connection to its end."""
        outbox, self._heard, self._receiving = Outbox(self._beat), False, False
        outbox.put(Frame(hello=self._hello))
        outbox.put(Frame(beat=self._beat()))
        self._outbox = outbox
        try:
            with self._route.channel() as channel:
                call = join(channel, iter(outbox))
                self._cancel = call.cancel
                for frame in frames.parse(call):
                    self._welcome()
                    self._take_frame(frame, call, outbox)
        except (grpc.RpcError, EOFError, frames.Malformed):
            pass
        finally:
            outbox.close()
            self._cancel()  # the connection may go on, for other studies
            self._outbox = None
            self._on_terms(None)
        return f"{self._route.server} at {self._route.address} did not take the call."

    def _take_frame(self, frame: Frame, stream: Iterator[bytes], outbox: Outbox) -> None:
        match frame.WhichOneof("kind"):
            case "envelope":
                self._receiving = True
                with suppress(Withdrawn):
                    early = partial(self._deliver, outbox)
                    frames.receive(frame.envelope, stream, self._folder, early)
                self._receiving = False
            case "terms":
                self._on_terms(frame.terms)
                self.report()  # a parent without terms has ignored the last
            case "board":
                self._on_board(frame.board)
            case "beat":
                outbox.heed(frame.beat)
                outage = frame.beat.outage
                since = monotonic() - outage.seconds
                self._above = (outage.server, since) if outage.server else None
            case "echo":
                outbox.put(frame)
            case "notice":
                self._heed(frame.notice)

    def _beat(self) -> Beat:
        return Beat(period=self._period, receiving=self._receiving)

    def _welcome(self) -> None:
        self._heard_at = monotonic()
        if not self._heard:
            log.info(f"connected to {self._route.server} at {self._route.address}")
            self._heard = self._ever_heard = True

    def _deliver(self, outbox: Outbox, letter: Letter) -> None:
        with self._lock:
            taken = self._taken[0] if self._taken else None
            if taken and taken.id == letter.id and not taken.payload.is_withdrawn:
                self._taken = taken, outbox  # the work in hand is still wanted
            else:
                self._next = letter, outbox
        self._wakeup.wake()

    def _heed(self, notice: Notice) -> None:
        if notice.kind == Notice.REFUSE:
            raise Refused(f"{self._route.server} refused {self._route.kit.name}: {notice.text}")
        if notice.text:
            log.info(f"waiting: {notice.text}" if notice.kind == Notice.WAIT else notice.text)
        self.notice = notice
        self._wakeup.wake()
