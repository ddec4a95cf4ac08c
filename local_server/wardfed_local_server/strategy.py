"""The relay strategy."""

from collections.abc import Sequence

from wardfed_common.crypto import sealed_sum
from wardfed_common.protocol.aggregation import Aggregation
from wardfed_common.wire_pb2 import Sum


class Relay(Aggregation):
    """Passes a sum upward, never a mean, so the tree equals the flat federation.

    The masks stay on: a local server has no key of any kind.
    """

    def combine(self, parts: Sequence[sealed_sum.Chunks], described: Sum) -> sealed_sum.Chunks:
        return sealed_sum.add(parts, described.layout)
