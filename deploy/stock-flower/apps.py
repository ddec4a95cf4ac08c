from wardfed_client.stock import app as client
from wardfed_server.app import app as server

__all__ = ["client", "server"]
