"""Reaching a server, directly or through a proxy, and saying why that failed."""

import base64
import http.client
import os
import socket
import ssl
import threading
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import cast
from urllib.parse import unquote_to_bytes, urlsplit

import grpc

from wardfed_common.addresses import split_address
from wardfed_common.crypto.identity import tls_name
from wardfed_common.crypto.kit import Kit
from wardfed_common.errors import WardfedError
from wardfed_common.link import inner, tls
from wardfed_common.link.frames import REFUSAL, SERVICE, channel_options
from wardfed_common.link.listener import knock_line
from wardfed_common.link.pump import pump, shut
from wardfed_common.proposal import PIECE
from wardfed_common.wire_pb2 import Hello, Piece, View

TIMEOUT = 10
_QUICK = ("Check", "Status")  # other calls wait for the central server's disk
_SLOW_CALL = 90
_SLOWEST_LINK = 20_000  # bytes a second

# OpenSSL's X509_V_ERR codes.
_NOT_YET_VALID, _EXPIRED, _WRONG_PURPOSE, _WRONG_NAME = 9, 10, 26, 62


@dataclass(frozen=True)
class Trouble:
    text: str
    lasting: bool = False
    """Waiting will not mend it."""


@dataclass(frozen=True)
class Proxy:
    host: str
    port: int
    login: str = field(repr=False)
    """In base 64."""


def parse_proxy(url: str) -> Proxy:
    """A password may hold any character as it is, or escaped as in a URL."""
    scheme, _, rest = url.partition("://")
    login, _, place = rest.rpartition("@")
    with suppress(ValueError):
        parts, (user, _, password) = urlsplit(f"//{place}"), login.partition(":")
        if scheme.lower() == "http" and parts.hostname:
            secret = unquote_to_bytes(os.fsencode(f"{user}:{password}")) if login else b""
            return Proxy(parts.hostname, parts.port or 80, base64.b64encode(secret).decode())
    raise WardfedError(
        "the proxy (https_proxy, WARDFED_PROXY or --proxy) must look like "
        "http://proxy.example.org:3128"
    )


@dataclass
class _Line:
    """One connection, which gRPC makes through a local socket and the pump."""

    channel: grpc.Channel
    listener: socket.socket
    users: int = 0
    is_dead: bool = False


class Route:
    def __init__(self, kit: Kit, server: str, address: str) -> None:
        self.kit, self.server, self.address = kit, server, address
        self._lock, self._line = threading.Lock(), cast(_Line | None, None)

    @contextmanager
    def channel(self) -> Iterator[grpc.Channel]:
        """All who use it at once share one connection. It is not made again when it is lost."""
        with self._lock:
            if not self._line or self._line.is_dead:
                self._line = self._new_line()
            line = self._line
            line.users += 1
        try:
            yield line.channel
        finally:
            with self._lock:
                line.users -= 1
                if not line.users:
                    line.is_dead = True
                    line.channel.close()
                    shut(line.listener)
                    line.listener.close()

    def call(self, method: str, request: bytes) -> bytes:
        if expired := self.kit.expired():
            raise WardfedError(expired)
        with self.channel() as channel:
            try:
                call: grpc.UnaryUnaryMultiCallable[bytes, bytes]
                call = channel.unary_unary(f"/{SERVICE}/{method}")
                patience = TIMEOUT if method in _QUICK else _SLOW_CALL
                size = PIECE if method == "Fetch" else len(request)
                return call(request, timeout=patience + size / _SLOWEST_LINK)
            except grpc.RpcError as error:
                if error.code() == REFUSAL:
                    raise WardfedError(str(error.details())) from None
                trouble = self.diagnose() or Trouble(f"{self.server} answered: {error.details()}")
                raise WardfedError(trouble.text) from None

    def view(self, proposal: str = "") -> View:
        return View.FromString(self.call("Status", Hello(proposal=proposal).SerializeToString()))

    def fetch(self, piece: Piece) -> Piece:
        return Piece.FromString(self.call("Fetch", piece.SerializeToString()))

    def diagnose(self) -> Trouble | None:
        where, context = f"{self.server} at {self.address}", tls.for_diagnosis(self.kit)
        try:
            with self._socket() as plain:
                context.wrap_socket(plain, server_hostname=tls_name(self.server)).close()
        except ssl.SSLCertVerificationError as error:
            return Trouble(self._distrust(error.verify_code), lasting=True)
        except ssl.SSLEOFError:
            return Trouble(
                f"what answers for {where} hung up. The server may be down behind a forwarded "
                "port, or have too many connections: see its log, and check the address"
            )
        except ssl.SSLError:
            return Trouble(f"what answers for {where} is not a wardfed server: check the address")
        except socket.gaierror:
            name = "the proxy's name" if self._proxy() else "that name"
            return Trouble(f"cannot reach {where}: {name} does not resolve")
        except (OSError, http.client.HTTPException) as error:
            if "407" in str(error):
                return Trouble(
                    "the proxy wants a password: give it as http://user:password@HOST:PORT."
                )
            through = " through the proxy" if self._proxy() else ""
            cause = getattr(error, "strerror", None) or error
            return Trouble(
                f"cannot reach {where}{through}: {cause}. "
                "Is it running, and are the address and the firewall right?"
            )
        return None

    def knock(self, cause: str) -> None:
        with suppress(OSError, http.client.HTTPException), self._socket() as plain:
            plain.sendall(knock_line(self.kit.name, cause))

    def _distrust(self, code: int) -> str:
        theirs = f"the certificate at {self.address}"
        if code in (_EXPIRED, _NOT_YET_VALID):
            return f"{theirs} has expired, or a clock is wrong: its operator must renew it"
        if code == _WRONG_PURPOSE:
            return f"{theirs} is not a server's: something is posing as {self.server}"
        if code == _WRONG_NAME:
            self.knock("name")
            return f"{theirs} lacks the name {self.server}: that address leads to another node"
        self.knock("authority")
        return (
            f"refused: {theirs} and the kit of {self.kit.name} come from different authorities. "
            "One is from another provisioning: ask the key authority for the current kit"
        )

    def _new_line(self) -> _Line:
        self._proxy()  # a mistake in it is raised here, and not on the pump's thread
        options = [
            *channel_options(),
            ("grpc.ssl_target_name_override", tls_name(self.server)),
            ("grpc.enable_http_proxy", 0),
            ("grpc.enable_retries", 0),  # they would keep what has been sent in memory
        ]
        credentials, (target, listener) = tls.for_child(self.kit), inner.listening()
        line = _Line(grpc.secure_channel(target, credentials, options), listener)
        threading.Thread(target=self._carry, args=[line], daemon=True).start()
        return line

    def _carry(self, line: _Line) -> None:
        with suppress(OSError, http.client.HTTPException), line.listener.accept()[0] as near:
            shut(line.listener)
            line.listener.close()
            with self._socket() as outer:
                pump(outer, near)
        line.is_dead = True

    def _proxy(self) -> Proxy | None:
        url = urllib.request.getproxies().get("https")
        return parse_proxy(url) if url and not urllib.request.proxy_bypass(self.address) else None

    def _socket(self) -> socket.socket:
        proxy = self._proxy()
        if not proxy:
            return socket.create_connection(split_address(self.address), TIMEOUT)
        headers = {"Proxy-Authorization": f"Basic {proxy.login}"} if proxy.login else {}
        tunnel = http.client.HTTPConnection(proxy.host, proxy.port, timeout=TIMEOUT)
        host, _, port = self.address.rpartition(":")  # an IPv6 address keeps its brackets
        tunnel.set_tunnel(host, int(port), headers)
        tunnel.connect()
        tunnelled: socket.socket = tunnel.sock
        return tunnelled


def join(
    channel: grpc.Channel, frames: Iterator[bytes], timeout: float | None = None
) -> "grpc._CallIterator[bytes]":
    call: grpc.StreamStreamMultiCallable[bytes, bytes] = channel.stream_stream(f"/{SERVICE}/Join")
    return call(frames, timeout=timeout)


def route_up(kit: Kit, address: str | None) -> Route:
    return Route(kit, kit.identity.parent, address or str(kit.description.parent_address))
