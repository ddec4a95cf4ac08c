"""A child with a good kit that breaks the protocol."""

import hashlib
import socket
import threading

import grpc
import psutil

from harness import wardfed
from wardfed_client.contract import Site
from wardfed_client.runtime.hospital import Hospital
from wardfed_client.settings.study import read_study
from wardfed_common.addresses import split_address
from wardfed_common.crypto.kit import read_kit
from wardfed_common.crypto.signatures import sign_contribution
from wardfed_common.link.dial import route_up
from wardfed_common.payload import Payload
from wardfed_common.wire_pb2 import (
    Answer,
    Envelope,
    Frame,
    Hello,
    Notice,
    Request,
    Roll,
    Status,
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
        asked, done, frames = threading.Event(), threading.Event(), []

        def requests():
            if hello:
                yield Frame(hello=self.hospital.hello()).SerializeToString()
                asked.wait(60)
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
                    if frame.HasField("envelope") and not asked.is_set():
                        payload = self.hospital.answer(Payload(frame.envelope.body))
                        frames += make_frames(
                            frame.envelope,
                            Answer.FromString(payload.body),
                            payload.blobs[0].whole(),
                        )
                        asked.set()
            except grpc.RpcError as error:
                return error.code().name
            finally:
                done.set()
        return "closed"


def letter(request, answer, blob, size=None):
    body = answer if isinstance(answer, bytes) else answer.SerializeToString()
    envelope = Envelope(id=request.id, body=body, sizes=[size or len(blob)])
    return [Frame(envelope=envelope), blob]


def posing(request, answer, blob):
    answer.sum.contributions[0].hospital = "a"
    return letter(request, answer, blob)


def without_a_lock(request, answer, blob):
    answer.sum.contributions[0].mask_key = bytes(32)
    return letter(request, answer, blob)


def without_a_report(request, answer, blob):
    answer.ClearField("report")
    return letter(request, answer, blob)


def with_a_binary_certificate(request, answer, blob):
    answer.sum.contributions[0].certificate += b"\xff"
    return letter(request, answer, blob)


def misshapen(answer):
    answer.sum.layout.wide += 1
    return answer


MISDEEDS = [
    (lambda *_: [b"\xff\xff\xff"], "cannot be parsed"),
    (lambda *_: [Frame(hello=Hello())], "out of turn"),
    (lambda *_: [Frame(roll=Roll(statuses=[Status(name="a")]))], "not a local server"),
    (lambda request, answer, blob: letter(request, answer, blob, size=1 << 60), "over the limit"),
    (lambda request, answer, blob: letter(request, answer, blob, size=10), "do not add up"),
    (lambda request, answer, blob: letter(request, answer, blob[:-8]), "do not have the size"),
    (lambda request, answer, blob: letter(request, b"\xff", blob), "cannot be parsed"),
    (
        lambda request, answer, blob: letter(request, answer, bytes(len(blob))),
        "signed other ciphertexts",
    ),
    (lambda request, answer, blob: letter(request, b"", blob) * 2, "nobody asked for"),
    (posing, "in the name of another hospital"),
    (without_a_report, "incomplete"),
    (with_a_binary_certificate, "not text"),
    (without_a_lock, "second lock"),
    (
        lambda request, answer, blob: letter(request, misshapen(answer), blob),
        "the signature is wrong",
    ),
]


def test_malformed_and_oversized_messages_are_refused_and_the_server_carries_on(federation):
    net = federation({"server": list("abcd")})
    net.start_all(but=["d"])
    server, rogue = psutil.Process(net["server"].popen.pid), Rogue(net, "d")
    net["server"].says("[abc] joined", 3)
    cap = server.memory_info().data + (300 << 20)
    server.rlimit(psutil.RLIMIT_DATA, (cap, cap))
    assert "begin with a hello" in rogue.refusal(lambda: [Frame(roll=Roll())], hello=False)
    assert rogue.refusal(lambda: [bytes(600 << 20)], hello=False) in (
        "RESOURCE_EXHAUSTED",
        "UNAVAILABLE",
    )
    well_signed = [
        (
            lambda request, answer, blob: rogue.signed(request, answer, b"\xff" * len(blob)),
            "SEAL rejects",
        ),
        (
            lambda request, answer, blob: rogue.signed(request, misshapen(answer), blob),
            "another shape",
        ),
    ]
    for misdeed, named in MISDEEDS + well_signed:
        assert named in rogue.refusal(misdeed)
        net["server"].says(f"refused d: .*{named}")
    for junk in (
        b"GET / HTTP/1.1\r\n\r\n",
        b"\x16" + bytes(5000),
        b"wardfed-knock authority \x1b[2J\n",
    ):
        with socket.create_connection(split_address(net.addresses["server"])) as plain:
            plain.sendall(junk)
    assert "waiting for d\n" in wardfed("status", "--kit", net.kits / "server").stdout
    net.start("d")
    assert net.finish()["converged"]
    assert net.error() < 1e-5
    assert "Traceback" not in net["server"].log
