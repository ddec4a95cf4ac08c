"""Rounds of Flower's SecAgg+, at its best: a process a client, on bare pipes with no TLS.

It uses the fewest shares that Flower accepts, and its default quantisation. Prints JSON.
"""

import json
import logging
import multiprocessing
import sys
import time

import psutil
from workload import error_of, peak_megabytes, weights

from wardfed_common import flower  # turns Flower's telemetry off

# isort: split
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


def client(node, size, pipe):
    logging.disable()
    flower.own_context()
    vector = weights(node - 1, size)

    class Fixed(NumPyClient):
        def fit(self, parameters, config):
            return [vector], 1, {}

    app = ClientApp(client_fn=lambda context: Fixed().to_client(), mods=[secaggplus_mod])
    context = Context(1, node, {}, RecordDict(), {})
    while data := pipe.recv_bytes():
        reply = app(message_from_proto(Message.FromString(data)), context)
        pipe.send_bytes(message_to_proto(reply).SerializeToString())
    pipe.send(peak_megabytes())


class PipeGrid:
    run = flower.empty_run()

    def __init__(self, pipes):
        self.pipes, self.bytes = pipes, 0

    def get_node_ids(self):
        return list(self.pipes)

    def send_and_receive(self, messages, timeout=None):
        asked = []
        for message in messages:
            asked.append(self.pipes[message.metadata.dst_node_id])
            asked[-1].send_bytes(data := message_to_proto(message).SerializeToString())
            self.bytes += len(data)
        replies = [pipe.recv_bytes() for pipe in asked]
        self.bytes += sum(map(len, replies))
        return [message_from_proto(Message.FromString(data)) for data in replies]


def measure(size, hospitals):
    logging.disable()
    spawn, pipes, clients, marks = multiprocessing.get_context("spawn"), {}, [], []
    for node in range(1, hospitals + 1):
        pipes[node], other_end = spawn.Pipe()
        process = spawn.Process(target=client, args=[node, size, other_end], daemon=True)
        process.start()
        clients.append(psutil.Process(process.pid))
    grid, means = PipeGrid(pipes), []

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
    for pipe in pipes.values():
        pipe.send_bytes(b"")
    memory = {
        "hospital": max(pipe.recv() for pipe in pipes.values()),
        "central server": peak_megabytes(),
    }
    figures = {"cpu": {"hospitals": cpu, "central server": server}, "wall": wall, "bytes": link}
    return figures | {"memory": memory, "error": error_of(means[0], hospitals)}


if __name__ == "__main__":
    print(json.dumps(measure(*map(int, sys.argv[1:]))))
