from wardfed_client.settings.study import read_agreement
from wardfed_client.stock import app as client
from wardfed_server.app import server_app

server = server_app(read_agreement)

__all__ = ["client", "server"]
