"""Rounds of Flower's SecAgg+, at its best: a process a client, on a bare gRPC stream with TLS.

It uses the fewest shares that Flower accepts and its default quantisation, and saves no state.
Prints JSON.
"""

import json
import logging
import multiprocessing
import queue
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import psutil
from workload import error_of, peak_megabytes, weights

from wardfed_common.crypto.identity import Identity, Role
from wardfed_common.protocol import flower
from wardfed_deploy.kits import certificates

# isort: split
import grpc
from flwr.app import Context, RecordDict
from flwr.client import NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.proto.message_pb2 import Message
from flwr.server import LegacyContext, ServerConfig
from flwr.server.strategy import FedAvg
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow

WARM_UP, ROUNDS = 1, 3


OPTIONS = [("grpc.max_receive_message_length", -1), ("grpc.ssl_target_name_override", "localhost")]


def client(node, size, port, authority):
    logging.disable()
    flower.own_context()
    vector = weights(node - 1, size)

    class Fixed(NumPyClient):
        def fit(self, parameters, config):
            return [vector], 1, {}

    app = ClientApp(client_fn=lambda context: Fixed().to_client(), mods=[secaggplus_mod])
    context = Context(1, node, {}, RecordDict(), {})
    replies = queue.SimpleQueue()
    replies.put(str(node).encode())
    channel = grpc.secure_channel(
        f"127.0.0.1:{port}", grpc.ssl_channel_credentials(authority), OPTIONS
    )
    for data in channel.stream_stream("/bench/Join")(iter(replies.get, None)):
        reply = app(message_from_proto(Message.FromString(data)), context)
        replies.put(message_to_proto(reply).SerializeToString())


def serve(joined):
    """Each client's name, outbox and replies go into `joined`."""
    key, identity = certificates.new_key(), Identity("server", Role.SERVER, "server")
    authority = certificates.authority_certificate(key, "bench")
    own = certificates.node_certificate(
        authority, key, key.public_key(), identity, "localhost:1", timedelta(1)
    )

    def join(replies, _):
        outbox = queue.SimpleQueue()
        joined.put((int(next(replies)), (outbox, replies)))
        yield from iter(outbox.get, None)

    handler = grpc.method_handlers_generic_handler(
        "bench", {"Join": grpc.stream_stream_rpc_method_handler(join)}
    )
    server = grpc.server(ThreadPoolExecutor(64), [handler], options=OPTIONS)
    credentials = grpc.ssl_server_credentials([(certificates.key_pem(key), certificates.pem(own))])
    port = server.add_secure_port("127.0.0.1:0", credentials)
    server.start()
    return server, port, certificates.pem(authority)


class StreamGrid:
    run = flower.empty_run()

    def __init__(self, streams):
        self.streams, self.bytes, self.readers = streams, 0, ThreadPoolExecutor(len(streams))

    def get_node_ids(self):
        return list(self.streams)

    def send_and_receive(self, messages, timeout=None):
        asked = []
        for message in messages:
            asked.append(self.streams[message.metadata.dst_node_id])
            asked[-1][0].put(data := message_to_proto(message).SerializeToString())
            self.bytes += len(data)
        replies = list(self.readers.map(next, (replies for _, replies in asked)))
        self.bytes += sum(map(len, replies))
        return [message_from_proto(Message.FromString(data)) for data in replies]


def measure(size, hospitals):
    logging.disable()
    spawn, joined, clients, marks = (
        multiprocessing.get_context("spawn"),
        queue.SimpleQueue(),
        [],
        [],
    )
    running, *address = serve(joined)
    for node in range(1, hospitals + 1):
        process = spawn.Process(target=client, args=[node, size, *address], daemon=True)
        process.start()
        clients.append(psutil.Process(process.pid))
    streams = dict(joined.get() for _ in clients)
    grid, means = StreamGrid(streams), []

    def after_a_round(_, parameters, __):
        means[:] = parameters
        cpu = sum(sum(each.cpu_times()[:2]) for each in clients)
        marks.append((time.perf_counter(), time.process_time(), cpu, grid.bytes / hospitals))

    strategy = FedAvg(
        fraction_evaluate=0,
        min_fit_clients=hospitals,
        min_available_clients=hospitals,
        initial_parameters=ndarrays_to_parameters([weights(0, size)]),
        evaluate_fn=after_a_round,
    )
    context = LegacyContext(flower.own_context(), ServerConfig(WARM_UP + ROUNDS), strategy)
    DefaultWorkflow(SecAggPlusWorkflow(3, 2, max_weight=1))(grid, context)
    wall, server, cpu, link = (
        (b - a) / ROUNDS for a, b in zip(marks[WARM_UP], marks[-1], strict=True)
    )
    memory = {"hospitals": peak_megabytes(clients[0].pid), "central server": peak_megabytes()}
    for outbox, _ in streams.values():
        outbox.put(None)
    running.stop(1).wait()
    figures = {"cpu": {"hospitals": cpu, "central server": server}, "wall": wall, "bytes": link}
    return figures | {"memory": memory, "error": error_of(means[0], hospitals)}


if __name__ == "__main__":
    print(json.dumps(measure(*map(int, sys.argv[1:]))))
