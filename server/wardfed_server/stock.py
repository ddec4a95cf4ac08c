"""Flower's own SuperLink in place of wardfed's links, with every hospital directly under it.

That runtime has no mutual TLS, so each SuperNode is first asked to sign a challenge with the key
in its kit. From then on it is a connection like any other.
"""

import os
from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from math import inf

from cryptography import x509
from flwr.app import Message
from flwr.common.constant import ErrorCode
from flwr.serverapp import Grid
from google.protobuf.message import DecodeError

from wardfed_common.crypto.identity import Role, signer
from wardfed_common.crypto.kit import Kit
from wardfed_common.link.frames import Letter
from wardfed_common.link.grid import Connection, LinkGrid
from wardfed_common.logs import log
from wardfed_common.names import SERVER
from wardfed_common.payload import Payload
from wardfed_common.protocol import flower
from wardfed_common.protocol.tree import LONGEST_REASON, SECOND_COPY, Wakeup
from wardfed_common.wire_pb2 import Hello, SignedHello

_OnReply = Callable[[Message], None]


class StockGrid(LinkGrid):
    def __init__(self, grid: Grid, kit: Kit) -> None:
        super().__init__(SERVER, Wakeup())
        self._flower, self._kit, self._challenge = grid, kit, os.urandom(32)
        self._greeted: set[int] = set()
        self._supernodes: dict[int, Connection] = {}
        self._in_flight: dict[str, _OnReply] = {}

    def wait(self) -> None:
        online = set(self._flower.get_node_ids())
        for stranger in online - self._greeted:
            self._post(stranger, flower.HELLO, Payload(self._challenge), self._take_hello)
        self._greeted = online
        for gone in self._supernodes.keys() - online:
            self.depart(self._supernodes.pop(gone))
        for node, connection in self._supernodes.items():
            for item in connection.outbox.drain():
                if isinstance(item, Letter):
                    on_reply = partial(self._take_reply, connection, item)
                    self._post(node, item.type, item.payload, on_reply)
                elif item.notice.text:
                    notice = Payload(item.notice.SerializeToString())
                    self._post(node, flower.NOTICE, notice, lambda _: None)
        for reply in self._flower.pull_messages(list(self._in_flight)) if self._in_flight else []:
            self._in_flight.pop(reply.metadata.reply_to_message_id)(reply)
        super().wait()

    def _post(self, node: int, kind: str, payload: Payload, on_reply: _OnReply) -> None:
        message = Message(flower.content(payload, inline=True), node, kind, ttl=flower.LIFETIME)
        (id_,) = self._flower.push_messages([message])
        if id_:  # or the SuperNode has just gone
            self._in_flight[id_] = on_reply

    def _take_hello(self, reply: Message) -> None:
        source = reply.metadata.src_node_id
        try:
            if reply.has_error():
                raise ValueError(str(reply.error.reason)[:LONGEST_REASON])
            signed = SignedHello.FromString(flower.payload_of(reply).body)
            data = flower.greeting(self._challenge, source, signed.hello)
            peer = signer(self._kit.authority, signed.certificate, data, signed.signature)
            hello = Hello.FromString(signed.hello)
            certificate = x509.load_pem_x509_certificate(signed.certificate)
            if certificate.not_valid_after_utc < datetime.now(UTC):
                raise ValueError(f"the certificate of {peer.name} has expired")
            if peer.role != Role.HOSPITAL:
                raise ValueError("it does not have a hospital's kit")
        except (ValueError, KeyError, DecodeError) as error:
            log.warning(f"refused SuperNode {source}: {error}")
            return
        hello.session = str(source)
        if peer.name in self._connections:  # as after a restart, until the first goes offline
            log.warning(f"a second {peer.name} waits, as SuperNode {source}: {SECOND_COPY}")
        self._supernodes[source] = self.arrive(replace(peer, parent=SERVER), hello)
        self._supernodes[source].heard = inf  # the SuperLink watches its beats

    def _take_reply(self, connection: Connection, letter: Letter, reply: Message) -> None:
        if not reply.has_error():
            self.take_answer(connection, replace(letter, payload=flower.payload_of(reply)))
        elif reply.error.code == ErrorCode.NODE_UNAVAILABLE:
            self._send(connection)
        else:
            self.take_failure(connection, str(reply.error.reason))
