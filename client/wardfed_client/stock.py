"""The hospital's ClientApp as a stock SuperNode loads it: `wardfed_client.stock:app`.

The SuperNode's own `--node-config` gives `kit`, `study`, `data`, `state` and, optionally,
`columns`. Nothing is taken from the run's configuration, which comes from the server.
"""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from flwr.app import Context, Message

from wardfed_client.runtime.app import client_app, for_servers
from wardfed_client.runtime.hospital import Hospital, site_of
from wardfed_common.crypto.identity import Role
from wardfed_common.crypto.kit import read_kit
from wardfed_common.errors import WardfedError
from wardfed_common.logs import log, start_logging
from wardfed_common.names import listed
from wardfed_common.payload import Payload
from wardfed_common.protocol import flower
from wardfed_common.storage.owner import claim
from wardfed_common.storage.state_folder import occupied
from wardfed_common.wire_pb2 import Notice, SignedHello


@contextmanager
def _opened(context: Context) -> Iterator[Hospital]:
    """Each message has a process of its own here, so the hospital comes from disk every time."""
    start_logging("hospital")
    try:
        paths = {key: Path(str(value)) for key, value in context.node_config.items()}
        if lacking := {"kit", "study", "state"} - paths.keys():
            raise WardfedError(f"--node-config has no {listed(lacking)}: see docs/stock-flower.md")
        kit = read_kit(paths["kit"], Role.HOSPITAL)
        site = site_of(kit, paths["study"], paths.get("data"), paths.get("columns"))
        start_logging(kit.name)
        claim(paths["state"], kit)
        with occupied(paths["state"]):
            hospital = Hospital(kit, site, paths["state"])
            yield hospital
        if hospital.journal.finished and (failure := hospital.journal.state.confirmation.failure):
            log.error(f"the study failed: {failure}")
    except Exception as error:
        # A SuperNode sends the text of an exception to the server.
        log.error(str(error) if isinstance(error, WardfedError) else traceback.format_exc())
        raise WardfedError(for_servers(error)) from None


app = client_app(_opened, inline=True)


@app.query("hello")
def _hello(message: Message, context: Context) -> Message:
    with _opened(context) as hospital:
        hello, kit = hospital.hello().SerializeToString(), hospital.kit
    greeting = flower.greeting(flower.payload_of(message).body, context.node_id, hello)
    signed = SignedHello(hello=hello, certificate=kit.pem(), signature=kit.sign(greeting))
    return _reply(message, signed.SerializeToString())


@app.query("notice")
def _notice(message: Message, _: Context) -> Message:
    start_logging("hospital")
    log.warning(f"the server says: {Notice.FromString(flower.payload_of(message).body).text}")
    return _reply(message, b"")


def _reply(message: Message, body: bytes) -> Message:
    return Message(flower.content(Payload(body), inline=True), reply_to=message)
