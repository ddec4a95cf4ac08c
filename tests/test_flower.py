"""What wardfed assumes of Flower, and the rules of who may import whom."""

import ast
import gc
import subprocess
import sys
import weakref

import pytest
from flwr.app import Message
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import Strategy

from harness import ROOT
from wardfed_client import stock
from wardfed_common.link.grid import LinkGrid
from wardfed_common.payload import Blob, Payload, in_memory, spool
from wardfed_common.protocol import flower
from wardfed_local_server.strategy import Relay
from wardfed_server import app
from wardfed_server.strategy import FedPD

ROLES = {
    "server": "wardfed_server",
    "local_server": "wardfed_local_server",
    "client": "wardfed_client",
}


def test_the_roles_are_flowers():
    assert issubclass(FedPD, Strategy)
    assert issubclass(Relay, Strategy)
    assert issubclass(LinkGrid, Grid)
    assert isinstance(app.app, ServerApp)
    assert isinstance(stock.app, ClientApp)


def test_flowers_internals_contract():
    context = flower.own_context()
    asked = flower.arrived(Payload(b"ask"), "train", 7, source=5, id_="first")
    reply = Message(flower.content(Payload(b"answer", (in_memory(b"bulk"),))), reply_to=asked)
    assert (asked.metadata.group_id, reply.metadata.reply_to_message_id) == ("7", "first")
    assert flower.payload_of(reply).blobs[0].whole() == b"bulk"
    assert Message(flower.content(Payload(b"")), 5, "train").metadata.run_id == context.run_id
    assert flower.empty_run().run_id == context.run_id


def test_a_message_does_not_read_its_blobs_unless_it_is_inline():
    reads = []
    payload = Payload(b"", (Blob(3, lambda length, offset: reads.append(length) or b"abc"),))
    assert flower.from_arrays(flower.to_arrays(payload)) == payload
    assert reads == []
    assert flower.to_arrays(payload, inline=True)["0"].data == b"abc"


def test_a_blobs_file_closes_with_its_message(tmp_path):
    gc.disable()
    try:
        message = flower.arrived(Payload(b"", (spool([b"bulk"], tmp_path),)), "train", 1, 1)
        read = weakref.ref(flower.payload_of(message).blobs[0].read)
        del message
        assert read() is None
    finally:
        gc.enable()


def imports(folder):
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((path.name, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield path.name, node.module


@pytest.mark.parametrize("folder", [*ROLES, "common"])
def test_roles_import_common_and_never_each_other(folder):
    used = {module.split(".")[0] for _, module in imports(folder)}
    assert {name for name in used if name.startswith("wardfed")} <= {
        "wardfed_common",
        ROLES.get(folder),
    }
    assert not used & {"pickle", "marshal", "shelve"}


def test_seal_and_flowers_internals_each_have_one_module():
    everything = [pair for folder in (*ROLES, "common", "deploy") for pair in imports(folder)]
    assert {file for file, module in everything if module.startswith("tenseal")} == {"bfv.py"}
    assert {file for file, module in everything if module.startswith("flwr.supercore")} == {
        "flower.py"
    }


def test_mathematics_and_cryptography_do_no_input_or_output():
    pure = {"fedpd.py", "averaging.py", "fixed_point.py", "sealed_sum.py", "keys.py"}
    used = {
        module
        for folder in ("common", "client")
        for file, module in imports(folder)
        if file in pure
    }
    assert not used & {
        "pathlib",
        "socket",
        "grpc",
        "logging",
        "wardfed_common.storage.store",
        "wardfed_common.logs",
    }


def test_servers_load_no_table_library_and_no_pytorch():
    servers = "wardfed_deploy.cli, wardfed_server.app, wardfed_local_server.app"
    script = f"import sys, {servers}; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert not {"torch", "polars", "pandas", "wardfed_client"} & set(loaded.stdout.split())
