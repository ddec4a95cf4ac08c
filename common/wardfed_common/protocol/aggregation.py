"""The Flower strategy that every server shares: pass an ask down, and gather a sealed sum.

A server keeps no clock here. The ask says which hospitals are awaited, and the central server
sends it again, with fewer, when a deadline passes. Anyone else who has not answered by then is
added from the last candidate that the server holds; where it holds none, it goes on waiting.
"""

from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy
from google.protobuf.message import DecodeError

from wardfed_common.crypto import sealed_sum
from wardfed_common.crypto.kit import Kit
from wardfed_common.logs import log
from wardfed_common.names import listed
from wardfed_common.payload import Payload, spool
from wardfed_common.protocol import flower
from wardfed_common.protocol.answers import Part, fresh, malformed, unsigned
from wardfed_common.protocol.fanout import Fanout, by_child
from wardfed_common.protocol.round_log import RoundLog, describe
from wardfed_common.protocol.tree import Tree
from wardfed_common.storage import store
from wardfed_common.wire_pb2 import (
    TRAIN,
    Answer,
    Layout,
    Member,
    Notice,
    Request,
    Sum,
    View,
)


class Aggregation(Strategy):
    def __init__(self, tree: Tree, kit: Kit, folder: Path) -> None:
        self.tree, self.kit, self.folder = tree, kit, folder
        self.rounds = RoundLog()
        self._fanout = Fanout(tree)
        self._request = Request()
        self._below: dict[str, list[Member]] = {}
        self._parts: dict[str, Part] = {}
        self._held: dict[str, Part | None] = {}
        self._failure = ""

    @abstractmethod
    def combine(self, parts: Sequence[sealed_sum.Chunks], described: Sum) -> sealed_sum.Chunks:
        """Adds the children's ciphertexts."""

    def poll(self, payload: Payload) -> Payload | None:
        """Sends what is still to be sent of this ask, and gives the answer once there is one."""
        arrays = flower.to_arrays(payload)
        self._fanout.push(self.configure_train(0, arrays, ConfigRecord(), self.tree))
        total, _ = self.aggregate_train(self._request.round, self._fanout.pull())
        return None if total is None else flower.from_arrays(total)

    def answered(self, request: Request) -> set[str]:
        if request.exchange != self._request.exchange:
            return set()
        return {name for part in self._parts.values() for name in fresh(part.answer.sum)}

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        payload = flower.from_arrays(arrays)
        request = Request.FromString(payload.body)
        if (request.run, request.exchange) != (self._request.run, self._request.exchange):
            self._parts, self._held, self._failure = {}, {}, ""
            self.rounds.begin(request)
        self._request, self._below = request, by_child(request.members, self.tree.server)
        messages = self._fanout.messages(request, payload.blobs, self._below)
        self.rounds.count(len(messages) * sum(blob.size for blob in payload.blobs))
        return messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Gives nothing until the replies so far are enough."""
        for reply in replies:
            self._accept(self._fanout.sender(reply), flower.payload_of(reply))
        parts = None if self._failure else self._enough()
        if self._failure:
            failed = Answer(exchange=self._request.exchange, failure=self._failure)
            return flower.to_arrays(Payload(failed.SerializeToString())), None
        total = self._add(parts) if parts else None
        missing = [] if total else self._missing()
        self.tree.view = View(
            server=self.tree.server, doing=describe(self._request), waiting_for=missing
        )
        if total is None:
            return None, None
        self.rounds.end(total.answer, len(self._request.members))
        report = total.answer.report
        metrics = MetricRecord({"loss": report.loss, "distance": report.distance})
        return flower.to_arrays(total.payload), metrics

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        """Servers cannot read an evaluation: it is one more sealed sum, gathered like the rest."""
        return []

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> None:
        return None

    def summary(self) -> None:
        log.info(f"{describe(self._request)}: waiting for {listed(self._missing())}")

    def _missing(self) -> list[str]:
        statuses, answered = self.tree.statuses(), self.answered(self._request)
        return [
            name
            for name in (member.name for member in self._request.members)
            if name not in answered
            and not (name in statuses and statuses[name].answered == self._request.exchange)
        ]

    def _accept(self, child: str, payload: Payload) -> None:
        try:
            answer = Answer.FromString(payload.body)
        except DecodeError:
            self._refuse(child, "its answer cannot be parsed")
            return
        if answer.exchange != self._request.exchange or child not in self._below:
            return
        if answer.failure:
            self._failure = answer.failure
        elif fault := malformed(answer, payload.blobs, self._below[child]):
            self._refuse(child, fault)
        elif fault := unsigned(self.kit, self._request.run, child, answer.sum, payload.blobs[0]):
            self._refuse(child, f"its contribution is not properly signed: {fault}")
        else:
            self._parts[child] = Part(answer, payload.blobs[0])
            self.rounds.count(payload.blobs[0].size)

    def _refuse(self, child: str, fault: str) -> None:
        self._parts.pop(child, None)
        self._held[child] = None
        self.tree.dismiss(child, Notice(kind=Notice.REFUSE, text=fault))

    def _enough(self) -> dict[str, Part] | None:
        """A part for each child, or None while one is still needed."""
        answered = self.answered(self._request)
        if not answered or any(m.awaited and m.name not in answered for m in self._request.members):
            return None
        if not self._agree_in_shape():
            return None
        layout = next(iter(self._parts.values())).answer.sum.layout
        parts: dict[str, Part] = {}
        for child, members in self._below.items():
            part = self._parts.get(child)
            if layout.step == TRAIN and self._request.omit_absent:
                parts |= {child: part} if part else {}
                continue
            part = part or self._held_part(child)
            if not part or part.answer.sum.layout != layout:
                return None
            if part.hospitals != {member.name for member in members}:
                return None
            parts[child] = part
        return parts

    def _votes(self, of: Callable[[Answer], bytes]) -> Counter[bytes]:
        """How many hospitals have said each thing. All should say the same of the totals."""
        parts = (self._parts[child] for child in sorted(self._parts))
        return Counter(of(part.answer) for part in parts for _ in fresh(part.answer.sum))

    def _agree_in_shape(self) -> bool:
        """A child that differs from most is refused. Without a majority, nobody can be blamed."""
        votes = self._votes(_shape)
        ((usual, count),) = votes.most_common(1)
        if 2 * count <= votes.total():
            self._failure = f"{listed(self._parts)} sealed vectors of different shapes"
        elif len(votes) > 1:
            for child in [c for c, part in self._parts.items() if _shape(part.answer) != usual]:
                self._refuse(child, "its sealed vector has another shape than the others'")
        return len(votes) == 1

    def _held_part(self, child: str) -> Part | None:
        if child not in self._held:
            try:
                saved = store.load(self._held_path(child))
            except store.Damaged:
                log.warning(f"the held candidate of {child} is damaged: waiting for a new one")
                saved = None
            self._held[child] = Part(Answer.FromString(saved.body), *saved.blobs) if saved else None
        return self._held[child]

    def _held_path(self, child: str) -> Path:
        return self.folder / "held" / f"{child}-{self._request.run.hex()[:8]}"

    def _hold(self, layout: Layout) -> None:
        if layout.step == TRAIN and not self._request.omit_absent:
            for child, part in self._parts.items():
                store.save(self._held_path(child), part.payload)

    def _add(self, parts: dict[str, Part]) -> Part | None:
        children = sorted(parts)
        sums = [parts[child].answer.sum for child in children]
        answer = Answer()
        answer.CopyFrom(self._parts[min(self._parts)].answer)
        answer.sum.basis = self._votes(lambda each: each.sum.basis).most_common(1)[0][0]
        reports = self._votes(lambda each: each.report.SerializeToString(deterministic=True))
        answer.report.ParseFromString(reports.most_common(1)[0][0])
        answer.sum.seeded = False
        del answer.sum.contributions[:]
        answer.sum.contributions.extend(each for one in sums for each in one.contributions)
        chunks = [
            parts[child].blob.pieces(sealed_sum.chunk_size(one))
            for child, one in zip(children, sums, strict=True)
        ]
        # SEAL holds the interpreter and the disk does not, so the two go side by side.
        with ThreadPoolExecutor(1) as disk:
            holding = disk.submit(self._hold, answer.sum.layout)
            try:
                blob = spool(self.combine(chunks, answer.sum), self.folder)
            except sealed_sum.BadPart as error:
                holding.result()
                self._held_path(children[error.index]).unlink(missing_ok=True)
                self._refuse(children[error.index], str(error))
                return None
        holding.result()
        return Part(answer, blob)


def _shape(answer: Answer) -> bytes:
    return Sum(layout=answer.sum.layout, repeat=answer.sum.repeat).SerializeToString()
