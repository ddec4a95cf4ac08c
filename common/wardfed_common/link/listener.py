"""The listening socket. It passes TLS through to gRPC, unread, and hears knocks.

gRPC tells a server nothing of a handshake that fails. So a child that cannot shake hands knocks:
it sends one plain line with its name and the cause, and the operator reads that in the log. A
knock proves nothing and changes nothing.
"""

import re
import socket
import socketserver
import threading
from collections.abc import Callable
from contextlib import suppress
from time import monotonic

from wardfed_common.addresses import split_address
from wardfed_common.errors import WardfedError
from wardfed_common.link.pump import pump
from wardfed_common.logs import log
from wardfed_common.names import is_name

KNOCKS = {
    "authority": "its kit is from another provisioning, or another federation",
    "expired": "its certificate has expired",
    "name": "it belongs under another server",
}
KNOCKS_A_MINUTE = 30
MOST_CONNECTIONS = 5000
HANDSHAKE_SECONDS = 20
_KNOCK = re.compile(rb"wardfed-knock ([a-z]+) ([!-~]+)\n")


def knock_line(name: str, cause: str) -> bytes:
    return f"wardfed-knock {cause} {name}\n".encode()


def every_interface(port: int) -> str:
    return f"[::]:{port}" if socket.has_dualstack_ipv6() else f"0.0.0.0:{port}"


class Listener(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 1024

    def __init__(self, address: str, to_grpc: Callable[[], socket.socket]) -> None:
        self.to_grpc = to_grpc
        self.room = threading.BoundedSemaphore(MOST_CONNECTIONS)
        self._knocks: list[float] = []
        self._quiet_until = 0.0
        host, port = split_address(address)
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            super().__init__((host, port), _Visit)
        except OSError as error:
            raise WardfedError(f"cannot listen on {address}: {error.strerror}") from None
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def server_bind(self) -> None:
        if self.address_family == socket.AF_INET6:  # so that [::] takes IPv4 too
            self.socket.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        super().server_bind()

    def note_full(self) -> None:
        if monotonic() >= self._quiet_until:
            self._quiet_until = monotonic() + 60
            log.warning(f"refusing callers, at the limit of {MOST_CONNECTIONS:,} connections")

    def hear(self, line: bytes, host: str) -> None:
        knock = _KNOCK.fullmatch(line)
        self._knocks = [when for when in self._knocks if monotonic() - when < 60]
        if knock and len(self._knocks) < KNOCKS_A_MINUTE:
            cause, name = knock[1].decode(), knock[2].decode()
            if cause in KNOCKS and is_name(name):
                self._knocks.append(monotonic())
                log.warning(f"refused {name} (its own word, from {host}): {KNOCKS[cause]}")


class _Visit(socketserver.BaseRequestHandler):
    server: Listener

    def handle(self) -> None:
        if self.server.room.acquire(blocking=False):
            try:
                with suppress(OSError):
                    self._pass_through(self.request)
            finally:
                self.server.room.release()
        else:
            self.server.note_full()

    def _pass_through(self, outer: socket.socket) -> None:
        outer.settimeout(HANDSHAKE_SECONDS)
        opening = outer.recv(128)
        if not opening.startswith(b"\x16"):  # the first byte of every TLS handshake
            self.server.hear(opening, self.client_address[0].removeprefix("::ffff:"))
            return
        with self.server.to_grpc() as inner:
            inner.sendall(opening)
            pump(outer, inner)
