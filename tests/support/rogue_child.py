"""A child with a good kit that breaks the protocol."""

import hashlib
import threading

import grpc

from wardfed_client.contract import Site
from wardfed_client.runtime.hospital import Hospital
from wardfed_client.settings.study import read_study
from wardfed_common.crypto.kit import read_kit
from wardfed_common.crypto.signatures import sign_contribution
from wardfed_common.link.dial import route_up
from wardfed_common.payload import Payload
from wardfed_common.wire_pb2 import (
    Answer,
    Envelope,
    Frame,
    Notice,
    Request,
)


class Rogue:
    """Connects with a hospital's kit, and sends what the test says."""

    def __init__(self, net, name):
        kit = read_kit(net.kits / name)
        site = Site(name, read_study(net.study), net.study, net.data / f"{name}.json")
        self.hospital = Hospital(kit, site, net.folder / name)
        self.hospital.state.mkdir(exist_ok=True)
        self.route = route_up(kit, None)

    def signed(self, request, answer, blob):
        """A letter with anything in it, and a good signature over that."""
        run, described = Request.FromString(request.body).run, answer.sum
        digest = hashlib.sha256(blob).digest()
        sign_contribution(
            self.hospital.kit, run, described.layout, described.contributions[0], digest
        )
        return letter(request, answer, blob)

    def refusal(self, make_frames, hello=True):
        """Why the server ended the call. `make_frames` gets an honest answer to spoil."""
        requested, done, frames = threading.Event(), threading.Event(), []

        def requests():
            if hello:
                yield Frame(hello=self.hospital.hello()).SerializeToString()
                requested.wait(60)
            for frame in frames if hello else make_frames():
                yield frame if isinstance(frame, bytes) else frame.SerializeToString()
            done.wait(60)

        with self.route.channel() as channel:
            try:
                for frame in map(
                    Frame.FromString, channel.stream_stream("/wardfed.Link/Join")(requests())
                ):
                    if frame.notice.kind == Notice.REFUSE:
                        return frame.notice.text
                    if frame.HasField("envelope") and not requested.is_set():
                        payload = self.hospital.answer(Payload(frame.envelope.body))
                        frames += make_frames(
                            frame.envelope,
                            Answer.FromString(payload.body),
                            payload.blobs[0].whole(),
                        )
                        requested.set()
            except grpc.RpcError as error:
                return error.code().name
            finally:
                done.set()
        return "closed"


def letter(request, answer, blob, size=None):
    body = answer if isinstance(answer, bytes) else answer.SerializeToString()
    envelope = Envelope(id=request.id, body=body, sizes=[size or len(blob)])
    return [Frame(envelope=envelope), blob]
