"""The relay strategy."""

from collections.abc import Sequence
from typing import cast

from flwr.app import ArrayRecord, ConfigRecord, Message
from flwr.serverapp import Grid

from wardfed_common.crypto import sealed_sum
from wardfed_common.protocol.aggregation import Aggregation
from wardfed_common.wire_pb2 import Request, Sum


class Relay(Aggregation):
    """Passes a sum upward, never a mean, so the tree equals the flat federation.

    The masks stay on: a local server has no key of any kind.
    """

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        """The config holds the parent's request, and each child gets its own share of that."""
        return self.messages(Request.FromString(cast(bytes, config["request"])), arrays)

    def combine(self, parts: Sequence[sealed_sum.Chunks], described: Sum) -> sealed_sum.Chunks:
        return sealed_sum.add(parts, described.layout)
