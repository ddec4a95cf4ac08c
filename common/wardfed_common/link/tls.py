"""A kit's TLS credentials. Both ends always show a certificate of the federation's authority."""

import ssl

import grpc

from wardfed_common.crypto.kit import AUTHORITY, CERTIFICATE, TLS_KEY, Kit


def for_server(kit: Kit) -> grpc.ServerCredentials:
    pair = kit.read(TLS_KEY), kit.pem()
    return grpc.ssl_server_credentials([pair], kit.authority_pem(), require_client_auth=True)


def for_child(kit: Kit) -> grpc.ChannelCredentials:
    return grpc.ssl_channel_credentials(kit.authority_pem(), kit.read(TLS_KEY), kit.pem())


def for_diagnosis(kit: Kit) -> ssl.SSLContext:
    """Python's TLS gives the cause of a failed handshake as a code, where gRPC gives none."""
    context = ssl.create_default_context(cafile=kit.folder / AUTHORITY)
    context.load_cert_chain(kit.folder / CERTIFICATE, kit.folder / TLS_KEY)
    context.set_alpn_protocols(["h2"])
    return context
