"""The central server's schedule on disk, with the ledger that goes with it."""

from pathlib import Path

from wardfed_common.crypto.kit import Kit
from wardfed_common.protocol.ledger import LEDGER
from wardfed_common.storage import store
from wardfed_server import ledger
from wardfed_server.schedule import Schedule, record_in


class Record:
    def __init__(self, kit: Kit, folder: Path, schedule: Schedule) -> None:
        """`folder` is the study's."""
        self.schedule, self.folder, self._kit = schedule, folder, kit
        ledger.complete(folder / LEDGER, schedule.state)
        self.save(Schedule.of(schedule.payload))

    def save(self, schedule: Schedule) -> None:
        ledger.record(self._kit, self.schedule.state, schedule.state, schedule.dropped)
        store.save(record_in(self.folder), schedule.payload)
        ledger.complete(self.folder / LEDGER, schedule.state)
        self.schedule = schedule
