"""Gives each child its share of a request, once."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from flwr.app import Message

from wardfed_common.payload import Blob, Payload
from wardfed_common.protocol import flower
from wardfed_common.protocol.tree import Tree, child_towards, node_id
from wardfed_common.wire_pb2 import Member, Request


def by_child(members: Iterable[Member], server: str) -> dict[str, list[Member]]:
    below: defaultdict[str, list[Member]] = defaultdict(list)
    for member in members:
        below[child_towards(member.name, member.route, server)].append(member)
    return dict(below)


class Fanout:
    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._sent: dict[str, object] = {}
        self._ids: dict[int, str] = {}
        self._names: dict[int, str] = {}

    def messages(
        self, request: Request, totals: tuple[Blob, ...], below: Mapping[str, Sequence[Member]]
    ) -> list[Message]:
        """For each child that has not had this request, or below which others are now awaited."""
        messages = []
        for child, members in below.items():
            deeper = [
                (each.name, each.awaited, *each.route) for each in members if each.name != child
            ]
            version = (request.run, request.exchange, deeper)
            if self._sent.get(child) == version:
                continue
            self._sent[child], self._names[node_id(child)] = version, child
            share = Request()
            share.CopyFrom(request)
            share.hospitals = request.hospitals or len(request.members)
            del share.members[:]
            share.members.extend(members)
            content = flower.content(Payload(share.SerializeToString(), totals))
            kind, exchange = flower.MESSAGE_TYPES[request.step], str(request.exchange)
            messages.append(
                self._tree.create_message(content, kind, node_id(child), exchange, flower.LIFETIME)
            )
        return messages

    def push(self, messages: Sequence[Message]) -> None:
        if messages:
            targets = [message.metadata.dst_node_id for message in messages]
            self._ids.update(zip(targets, self._tree.push_messages(messages), strict=True))

    def pull(self) -> Iterable[Message]:
        return self._tree.pull_messages(self._ids.values())

    def sender(self, reply: Message) -> str:
        return self._names[reply.metadata.src_node_id]
