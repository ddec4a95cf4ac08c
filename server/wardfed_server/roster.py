"""The roster in the central server's kit, read again while it runs so that a revocation bites."""

from time import monotonic

from wardfed_common.crypto.kit import Kit, Roster
from wardfed_common.errors import WardfedError
from wardfed_common.logs import log

REREAD = 1.0  # seconds


class LiveRoster:
    def __init__(self, kit: Kit) -> None:
        self._kit, self._roster, self._read_at = kit, kit.roster(), monotonic()
        self._complaint = ""

    def now(self) -> Roster:
        if monotonic() - self._read_at > REREAD:
            self._read_at = monotonic()
            try:
                self._roster = self._kit.roster()
            except WardfedError as error:  # it may be half copied
                if str(error) != self._complaint:
                    self._complaint = str(error)
                    log.warning(f"keeping the last roster: {error}")
        return self._roster
