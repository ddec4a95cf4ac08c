"""Reaching a server, directly or through a proxy, and saying why that failed."""

import base64
import http.client
import socket
import ssl
import urllib.request
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import SplitResult, unquote, urlsplit

import grpc

from wardfed_common.addresses import split_address
from wardfed_common.errors import WardfedError
from wardfed_common.identity import tls_name
from wardfed_common.kit import Kit
from wardfed_common.link import tls
from wardfed_common.link.door import knock_line
from wardfed_common.link.frames import SERVICE, channel_options

TIMEOUT = 10

# OpenSSL's X509_V_ERR codes.
_NOT_YET_VALID, _EXPIRED, _WRONG_PURPOSE, _WRONG_NAME = 9, 10, 26, 62


@dataclass(frozen=True)
class Trouble:
    text: str
    lasting: bool = False
    """Waiting will not mend it."""


@dataclass(frozen=True)
class Route:
    kit: Kit
    server: str
    address: str

    def channel(self) -> grpc.Channel:
        proxy = self._proxy()
        options = [
            *channel_options(),
            ("grpc.ssl_target_name_override", tls_name(self.server)),
            ("grpc.http_proxy", proxy.geturl()) if proxy else ("grpc.enable_http_proxy", 0),
            ("grpc.use_local_subchannel_pool", 1),  # or gRPC's own backoff outlives the channel
            ("grpc.service_config_disable_resolution", 1),
            ("grpc.enable_retries", 0),  # they would keep what has been sent in memory
        ]
        return grpc.secure_channel(f"dns:///{self.address}", tls.for_child(self.kit), options)

    def call(self, method: str, request: bytes) -> bytes:
        if expired := self.kit.expired():
            raise WardfedError(expired)
        with self.channel() as channel:
            try:
                call: grpc.UnaryUnaryMultiCallable[bytes, bytes]
                call = channel.unary_unary(f"/{SERVICE}/{method}")
                return call(request, timeout=TIMEOUT)
            except grpc.RpcError as error:
                trouble = self.diagnose() or Trouble(f"{self.server} answered: {error.details()}")
                raise WardfedError(trouble.text) from None

    def diagnose(self) -> Trouble | None:
        where, context = f"{self.server} at {self.address}", tls.for_diagnosis(self.kit)
        try:
            with self._socket() as plain:
                context.wrap_socket(plain, server_hostname=tls_name(self.server)).close()
        except ssl.SSLCertVerificationError as error:
            return Trouble(self._distrust(error.verify_code), lasting=True)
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

    def _proxy(self) -> SplitResult | None:
        url = urllib.request.getproxies().get("https")
        if not url or urllib.request.proxy_bypass(self.address):
            return None
        proxy = urlsplit(url)
        if proxy.scheme != "http" or not proxy.hostname:
            raise WardfedError(
                "the proxy (https_proxy, WARDFED_PROXY or --proxy) must look like "
                "http://proxy.example.org:3128"
            )
        return proxy

    def _socket(self) -> socket.socket:
        proxy = self._proxy()
        if not proxy:
            return socket.create_connection(split_address(self.address), TIMEOUT)
        headers = {}
        if proxy.username:
            secret = unquote(f"{proxy.username}:{proxy.password or ''}").encode()
            headers["Proxy-Authorization"] = f"Basic {base64.b64encode(secret).decode()}"
        tunnel = http.client.HTTPConnection(str(proxy.hostname), proxy.port, timeout=TIMEOUT)
        tunnel.set_tunnel(*split_address(self.address), headers)
        tunnel.connect()
        tunnelled: socket.socket = tunnel.sock
        return tunnelled


def route_up(kit: Kit, address: str | None) -> Route:
    return Route(kit, kit.identity.parent, address or str(kit.description.parent_address))
