"""Flower's own SuperLink as a Tree, with every hospital directly under the central server.

That runtime has no mutual TLS, so each SuperNode is first asked to sign a challenge with the key
in its kit. Until it has, it gets no message.
"""

import os
import uuid
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial

from cryptography import x509
from flwr.app import Message
from flwr.common.constant import ErrorCode
from flwr.serverapp import Grid
from google.protobuf.message import DecodeError

from wardfed_common.crypto.identity import Identity, Role, signer
from wardfed_common.crypto.kit import Kit
from wardfed_common.logs import log
from wardfed_common.names import SERVER
from wardfed_common.payload import Payload
from wardfed_common.protocol import flower
from wardfed_common.protocol.admission import admit
from wardfed_common.protocol.tree import (
    LONGEST_REASON,
    SECOND_COPY,
    Tree,
    Wakeup,
    node_id,
    status_after,
)
from wardfed_common.wire_pb2 import Hello, Notice, SignedHello, Status, Terms

_OnReply = Callable[[Message], None]


@dataclass
class _Node:
    id: int
    peer: Identity
    hello: Hello
    verdict: Notice | None = None
    delivered: str = ""
    """Our id of the last message that it was sent."""


class StockTree(Tree):
    def __init__(self, grid: Grid, kit: Kit) -> None:
        super().__init__(SERVER, Wakeup())
        self._grid, self._kit = grid, kit
        self._terms = Terms()
        self._challenge = os.urandom(32)
        self._greeted: set[int] = set()
        self._nodes: dict[str, _Node] = {}
        self._spares: dict[str, _Node] = {}
        """Second SuperNodes with a hospital's kit. One that restarts is that for a while."""
        self._letters: dict[int, tuple[str, Message]] = {}
        self._in_flight: dict[str, _OnReply] = {}
        self._replies: dict[str, Message] = {}

    def announce(self, terms: Terms) -> None:
        self._terms = terms

    def dismiss(self, child: str, notice: Notice) -> None:
        if child in self._nodes:
            self._rule(self._nodes.pop(child), notice)

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        letters = {each.metadata.dst_node_id: (uuid.uuid4().hex, each) for each in messages}
        self._letters |= letters
        return [id_ for id_, _ in letters.values()]

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        replies, self._replies = self._replies, {}
        return [replies[id_] for id_ in message_ids if id_ in replies]

    def wait(self) -> None:
        online = set(self._grid.get_node_ids())
        for stranger in online - self._greeted:
            self._send(stranger, flower.HELLO, Payload(self._challenge), self._take_hello)
        self._greeted = online
        for name, node in list(self._nodes.items()):
            if node.id in online:
                self._serve(node)
                continue
            del self._nodes[name]
            if node.verdict is not None:
                self._amend(name, state=Status.GONE)
        for name in self._spares.keys() - self._nodes.keys():
            self._nodes[name] = self._spares.pop(name)
        for reply in self._grid.pull_messages(list(self._in_flight)) if self._in_flight else []:
            self._in_flight.pop(reply.metadata.reply_to_message_id)(reply)
        super().wait()

    def _send(self, node: int, kind: str, payload: Payload, on_reply: _OnReply) -> None:
        message = Message(flower.content(payload, inline=True), node, kind, ttl=flower.LIFETIME)
        (id_,) = self._grid.push_messages([message])
        if id_:  # or the SuperNode has just gone
            self._in_flight[id_] = on_reply

    def _serve(self, node: _Node) -> None:
        name = node.peer.name
        verdict = admit(node.peer.parent, node.peer, node.hello, self._terms)
        if verdict.kind == Notice.REFUSE:
            self.dismiss(name, verdict)
        elif verdict != node.verdict:
            self._rule(node, verdict)
        id_, message = self._letters.get(node_id(name), (node.delivered, None))
        if message and id_ != node.delivered and verdict.kind == Notice.WELCOME:
            node.delivered, about = id_, message.metadata
            on_reply = partial(self._take_answer, node, id_)
            self._send(node.id, about.message_type, flower.payload_of(message), on_reply)

    def _rule(self, node: _Node, notice: Notice) -> None:
        node.verdict = notice
        self._note(status_after(node.peer.name, node.hello, notice))
        if notice.text:
            self._send(node.id, flower.NOTICE, Payload(notice.SerializeToString()), lambda _: None)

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
        if peer.name in self._nodes and self._nodes[peer.name].id != source:
            log.warning(f"a second {peer.name} waits, as SuperNode {source}: {SECOND_COPY}")
            self._spares[peer.name] = _Node(source, peer, hello)
        else:
            self._nodes[peer.name] = _Node(source, peer, hello)

    def _take_answer(self, node: _Node, id_: str, reply: Message) -> None:
        name = node.peer.name
        if self._nodes.get(name) is not node:
            return  # it has gone offline since, and is asked again when it is back
        if reply.has_error() and reply.error.code == ErrorCode.NODE_UNAVAILABLE:
            node.delivered = ""
            return
        if reply.has_error():
            self._amend(name, state=Status.FAILED, reason=str(reply.error.reason)[:LONGEST_REASON])
            return
        current, asked = self._letters[node_id(name)]
        exchange = int(asked.metadata.group_id) if current == id_ else 0
        payload, kind = flower.payload_of(reply), asked.metadata.message_type
        self._replies[id_] = flower.arrived(payload, kind, exchange, node_id(name), reply_to=id_)
        self._amend(name, answered=exchange, activity=self._statuses[name].activity + 1)
