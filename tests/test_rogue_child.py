"""A child with a good kit that breaks the protocol."""

import hashlib
import socket
import threading

import grpc
import psutil

from harness import wardfed
from wardfed_client.contract import Site
from wardfed_client.hospital import Hospital
from wardfed_common.addresses import split_address
from wardfed_common.attest import sign_contribution
from wardfed_common.kit import read_kit
from wardfed_common.link.dial import route_up
from wardfed_common.parcel import Parcel
from wardfed_common.study import read_study
from wardfed_common.wire_pb2 import (
    Answer,
    Ask,
    Envelope,
    Frame,
    Hello,
    Notice,
    Roll,
    Standing,
)


class Rogue:
    """Connects with a hospital's kit, and sends what the test says."""

    def __init__(self, net, name):
        kit = read_kit(net.kits / name)
        site = Site(name, read_study(net.study), net.study, net.data / f"{name}.json")
        self.hospital = Hospital(kit, site, net.folder / name)
        self.hospital.state.mkdir(exist_ok=True)
        self.route = route_up(kit, None)

    def signed(self, ask, answer, blob):
        """A letter with anything in it, and a good signature over that."""
        run, described = Ask.FromString(ask.body).run, answer.sum
        digest = hashlib.sha256(blob).digest()
        sign_contribution(
            self.hospital.kit, run, described.layout, described.contributions[0], digest
        )
        return letter(ask, answer, blob)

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
                        parcel = self.hospital.answer(Parcel(frame.envelope.body))
                        frames += make_frames(
                            frame.envelope, Answer.FromString(parcel.body), parcel.blobs[0].whole()
                        )
                        asked.set()
            except grpc.RpcError as error:
                return error.code().name
            finally:
                done.set()
        return "closed"


def letter(ask, answer, blob, size=None):
    body = answer if isinstance(answer, bytes) else answer.SerializeToString()
    envelope = Envelope(id=ask.id, body=body, sizes=[size or len(blob)])
    return [Frame(envelope=envelope), blob]


def posing(ask, answer, blob):
    answer.sum.contributions[0].hospital = "a"
    return letter(ask, answer, blob)


def without_a_lock(ask, answer, blob):
    answer.sum.contributions[0].mask_key = bytes(32)
    return letter(ask, answer, blob)


def without_a_report(ask, answer, blob):
    answer.ClearField("report")
    return letter(ask, answer, blob)


def with_a_binary_certificate(ask, answer, blob):
    answer.sum.contributions[0].certificate += b"\xff"
    return letter(ask, answer, blob)


def misshapen(answer):
    answer.sum.layout.wide += 1
    return answer


MISDEEDS = [
    (lambda *_: [b"\xff\xff\xff"], "cannot be parsed"),
    (lambda *_: [Frame(hello=Hello())], "out of turn"),
    (lambda *_: [Frame(roll=Roll(standings=[Standing(name="a")]))], "not a local server"),
    (lambda ask, answer, blob: letter(ask, answer, blob, size=1 << 60), "over the limit"),
    (lambda ask, answer, blob: letter(ask, answer, blob, size=10), "do not add up"),
    (lambda ask, answer, blob: letter(ask, answer, blob[:-8]), "do not have the size"),
    (lambda ask, answer, blob: letter(ask, b"\xff", blob), "cannot be parsed"),
    (lambda ask, answer, blob: letter(ask, answer, bytes(len(blob))), "signed other ciphertexts"),
    (lambda ask, answer, blob: letter(ask, b"", blob) * 2, "nobody asked for"),
    (posing, "in the name of another hospital"),
    (without_a_report, "incomplete"),
    (with_a_binary_certificate, "not text"),
    (without_a_lock, "second lock"),
    (lambda ask, answer, blob: letter(ask, misshapen(answer), blob), "the signature is wrong"),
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
        (lambda ask, answer, blob: rogue.signed(ask, answer, b"\xff" * len(blob)), "SEAL rejects"),
        (lambda ask, answer, blob: rogue.signed(ask, misshapen(answer), blob), "another shape"),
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
