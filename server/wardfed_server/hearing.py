"""The central server's time: it passes only while the server could hear a hospital that spoke.

A server cannot test its own link, but it can count who gets through. A quorum of hospitals will do,
or more than are lost. Fewer than that may just be its neighbours, on its own side of the fault.
"""

from collections.abc import Mapping, Sequence

from wardfed_common.link.dial import TIMEOUT
from wardfed_common.link.uplink import LONGEST_PAUSE
from wardfed_common.protocol.tree import CONNECTED, Tree, is_lost, way_to
from wardfed_common.wire_pb2 import Member, Status

REDIAL = LONGEST_PAUSE + 2 * TIMEOUT
"""Seconds within which every child is back, once it can be."""


class Hearing:
    def __init__(self, tree: Tree, quorum: int) -> None:
        self.now = 0.0
        self.cut_off_for = 0.0
        """Seconds for which too many links have been closed."""
        self._tree, self._quorum = tree, quorum
        self._looked = tree.now, tree.frozen
        self._grace = 0.0

    def observe(self, members: Sequence[Member], statuses: Mapping[str, Status]) -> None:
        passed, frozen = self._tree.now - self._looked[0], self._tree.frozen - self._looked[1]
        self._looked = self._tree.now, self._tree.frozen
        lost = sum(is_lost(member, statuses) for member in members)
        ways = [way_to(member, statuses) for member in members]
        connected = [way for way in ways if way[-1].state in CONNECTED]
        # Only beats show that an open link still works, and a busy link may have none.
        live = sum(all(each.line == Status.LIVE for each in way) for way in connected)
        deaf = not self._is_enough(live, lost + len(connected) - live)
        self.cut_off_for = 0 if self._is_enough(len(connected), lost) else self.cut_off_for + passed
        # Children dial less and less often, so after an outage they come back one by one.
        self._grace = min(REDIAL, self._grace + frozen + passed * deaf)
        if not deaf:
            self.now += max(0, passed - self._grace) if lost else passed
            self._grace = max(0, self._grace - passed)

    def _is_enough(self, heard: int, unheard: int) -> bool:
        return heard >= self._quorum or heard > unheard or not unheard
