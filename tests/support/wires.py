"""A proxy that tests put between a child and its parent, to watch, slow or cut the link."""

import socket
import socketserver
import threading
import time
from contextlib import suppress

from wardfed_common.addresses import split_address


class Wire(socketserver.ThreadingTCPServer):
    """Forwards to `target`. With `connect`, it first wants an HTTP CONNECT, for any name."""

    daemon_threads = True

    def __init__(self, target, connect=False, cut_after=(), rate=None, cuts_down=False):
        """The nth connection is cut when `cut_after[n]` bytes have gone up, or with `cuts_down`
        down. `rate` is the most bytes a second, each way."""
        super().__init__(("127.0.0.1", 0), _Forward)
        self.target, self.connect, self.cut_after = split_address(target), connect, list(cut_after)
        self.requests, self.sockets, self.up, self.cuts = [], [], bytearray(), 0
        self.silenced, self.rate, self.is_down, self.cuts_down = [], rate, False, cuts_down
        self.left = {}
        """Until a cut: bytes, by whether they go up."""
        self.address = f"127.0.0.1:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def __exit__(self, *details):
        self.shutdown()
        self.cut()
        super().__exit__(*details)

    def cut(self):
        for each in self.sockets:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def cut_soon(self, size, is_down):
        """Once so many more bytes have gone up, or down."""
        self.left[not is_down] = size

    def silence(self):
        """Today's connections swallow everything from now on, as behind a firewall that forgot."""
        self.silenced = list(self.sockets)

    def go_down(self):
        """Nothing gets through, and neither end is told."""
        self.is_down = True
        self.silence()

    def come_back(self):
        self.is_down = False


class _Forward(socketserver.BaseRequestHandler):
    def handle(self):
        wire, child = self.server, self.request
        if wire.is_down:
            return
        if wire.connect:
            request = b""
            while not request.endswith(b"\r\n\r\n") and (byte := child.recv(1)):
                request += byte
            wire.requests.append(request.decode())
            child.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
        with suppress(OSError), socket.create_connection(wire.target) as parent:
            wire.sockets += [child, parent]
            threading.Thread(target=self.pump, args=[parent, child, False], daemon=True).start()
            self.pump(child, parent, True)

    def pump(self, source, sink, upward):
        wire, sent = self.server, 0
        with suppress(OSError):
            while data := source.recv(rate // 20 if (rate := wire.rate) else 1 << 16):
                time.sleep(len(data) / rate if rate else 0)
                sent += len(data)
                if upward != wire.cuts_down and wire.cut_after and sent > wire.cut_after[0]:
                    wire.cut_after.pop(0)
                    wire.cuts += 1
                    break
                if (left := wire.left.pop(upward, None)) is not None:
                    if left < len(data):
                        sink.sendall(data[:left])
                        break
                    wire.left[upward] = left - len(data)
                if source not in wire.silenced:
                    wire.up += data if upward else b""
                    sink.sendall(data)
        for each in (source, sink) if source not in wire.silenced else ():
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
