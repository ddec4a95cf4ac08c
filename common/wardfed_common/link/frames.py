"""Frames on a stream: payloads go in pieces, one frame at a time, within stated limits."""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path

import grpc
from google.protobuf.message import DecodeError

from wardfed_common.link.inflow import Inflow
from wardfed_common.link.pump import keepalive
from wardfed_common.payload import Payload, Withdrawn, in_memory
from wardfed_common.wire_pb2 import Beat, Envelope, Frame

SERVICE = "wardfed.Link"
REFUSAL = grpc.StatusCode.FAILED_PRECONDITION  # its details are a whole message for the caller
LARGEST_FRAME = 64 << 20
LARGEST_BLOB = 8 << 30
MOST_VALUES = 1_200_000_000  # of float32 in such a blob, at 7 bytes each
MOST_BLOBS = 8
SMALL = 1 << 17  # bytes of blobs that go in their envelope, as a frame costs more than copying them
FASTEST_BEAT = 0.1  # seconds
_NEVER = 2**31 - 1  # as a gRPC timeout

Options = list[tuple[str, int | str]]


class Malformed(Exception):
    """The other end broke the protocol. The text reads after its name."""


@dataclass(frozen=True)
class Letter:
    """A payload with its address."""

    id: str
    type: str
    trip: int
    payload: Payload


def channel_options() -> Options:
    """For both ends. gRPC pings, for callers that send no beats, but never cuts a link itself."""
    return [
        ("grpc.max_receive_message_length", LARGEST_FRAME),
        ("grpc.compression_enabled_algorithms_bitset", 1),  # none: nothing can be inflated
        ("grpc.keepalive_time_ms", round(1000 * keepalive())),
        ("grpc.keepalive_timeout_ms", _NEVER),
        ("grpc.http2.ping_timeout_ms", _NEVER),
        ("grpc.http2.settings_timeout", _NEVER),
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.http2.max_ping_strikes", 0),  # the two ends may have different periods
    ]


class Outbox:
    """What is still to be sent. Only the latest of each kind matters, so it cannot grow."""

    def __init__(self, beat: Callable[[], Beat]) -> None:
        self._beat, self._their_period = beat, math.inf
        self._changed = threading.Condition()
        self._items: dict[str | None, Frame | Letter] = {}
        self._closed = False

    def heed(self, beat: Beat) -> None:
        """Beats as often as the other end asks."""
        if beat.period != self._their_period:
            self._their_period = beat.period
            self.put(Frame(beat=self._beat()))

    def put(self, item: Frame | Letter) -> None:
        kind = "letter" if isinstance(item, Letter) else item.WhichOneof("kind")
        with self._changed:
            if not self._closed:
                self._items[kind] = item
                self._changed.notify()

    def drain(self) -> list[Frame | Letter]:
        with self._changed:
            items, self._items = self._items, {}
        return [*items.values()]

    def close(self) -> None:
        """Ends the stream once it is empty."""
        with self._changed:
            self._closed = True
            self._changed.notify()

    def __iter__(self) -> Iterator[bytes]:
        # gRPC asks for a frame only when the one before has gone: that is the backpressure.
        while True:
            period = max(FASTEST_BEAT, min(self._beat().period, self._their_period))
            with self._changed:
                self._changed.wait_for(lambda: self._items or self._closed, period)
                if self._closed and not self._items:
                    return
                item = self._items.pop(next(iter(self._items), None), None)
            item = item or Frame(beat=self._beat())
            yield from _serialised(item) if isinstance(item, Letter) else [item.SerializeToString()]


def _serialised(letter: Letter) -> Iterator[bytes]:
    body, blobs = letter.payload.body, letter.payload.blobs
    frame = Frame(envelope=Envelope(id=letter.id, type=letter.type, trip=letter.trip, body=body))
    if sum(blob.size for blob in blobs) <= SMALL:
        with suppress(Withdrawn):
            frame.envelope.blobs.extend([blob.whole() for blob in blobs])
            yield frame.SerializeToString()
        return
    frame.envelope.sizes.extend(blob.size for blob in blobs)
    yield frame.SerializeToString()
    try:
        for blob in blobs:
            yield from map(bytes, blob.pieces())
    except Withdrawn:
        yield b""


def parse(stream: Iterator[bytes]) -> Iterator[Frame]:
    try:
        yield from map(Frame.FromString, stream)
    except DecodeError:
        raise Malformed("it sent a frame that cannot be parsed") from None


def receive(
    envelope: Envelope,
    stream: Iterator[bytes],
    folder: Path | None,
    early: Callable[[Letter], None] | None = None,
) -> Letter:
    """Reads the pieces that follow `envelope`. Only `early` sees the letter before it is whole.

    A parent that passes on what it is still receiving withdraws it with an empty piece.
    """
    sizes = envelope.sizes
    if len(sizes) + len(envelope.blobs) > MOST_BLOBS or max(sizes, default=0) > LARGEST_BLOB:
        raise Malformed(f"it announced a sealed sum over the limit of {LARGEST_BLOB >> 30} GiB")

    def pieces(left: int) -> Iterator[bytes]:
        while left:
            piece = next(stream, None)
            if piece is None:
                raise EOFError
            if early and not piece:
                raise Withdrawn
            if not 0 < len(piece) <= left:
                raise Malformed("it sent pieces that do not add up to the size it announced")
            left -= len(piece)
            yield piece

    with ExitStack() as stack:
        inflows = [stack.enter_context(closing(Inflow(size, folder))) for size in sizes]
        blobs = *map(in_memory, envelope.blobs), *(each.blob() for each in inflows)
        letter = Letter(envelope.id, envelope.type, envelope.trip, Payload(envelope.body, blobs))
        if early:
            early(letter)
        for inflow, size in zip(inflows, sizes, strict=True):
            inflow.fill(pieces(size))
    return letter
