"""The central server's ServerApp, and the process that runs it over wardfed's own links."""

from collections.abc import Callable
from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from wardfed_common.crypto.identity import Role
from wardfed_common.crypto.kit import Kit, read_kit
from wardfed_common.errors import NoModel, WardfedError
from wardfed_common.link.service import serving
from wardfed_common.logs import log, start_logging
from wardfed_common.protocol import flower
from wardfed_common.protocol.metrics import serve_metrics
from wardfed_common.protocol.tree import Tree, Wakeup
from wardfed_common.storage.state_folder import occupied
from wardfed_common.study import Agreement
from wardfed_common.wire_pb2 import View
from wardfed_server.stock import StockGrid
from wardfed_server.study_run import run_study, schedule_of

Reader = Callable[[Path], Agreement]
"""Reads a study file. A server is given one, as it knows nothing of the settings of models."""


def server_app(read: Reader) -> ServerApp:
    app = ServerApp()

    @app.main()
    def main(grid: Grid, context: Context) -> None:
        """The run's configuration gives three paths: `kit`, `study` and `state`."""
        folder, file, state = (Path(str(context.run_config[k])) for k in ("kit", "study", "state"))
        kit = read_kit(folder, Role.SERVER)
        if isinstance(grid, Tree):
            failure = run_study(grid, kit, read(file), state)
        else:
            start_logging(kit.name)
            with occupied(state):
                failure = run_study(StockGrid(grid, kit), kit, read(file), state)
        if failure:
            raise NoModel(f"the study failed: {failure}")

    return app


def run_server(
    kit: Kit,
    read: Reader,
    file: Path,
    state: Path,
    listen: str | None,
    metrics: str | None,
    stay: bool,
) -> None:
    app, context = server_app(read), flower.own_context()
    context.run_config = {"kit": str(kit.folder), "study": str(file), "state": str(state)}
    with occupied(state):
        schedule_of(kit, study := read(file), state)  # a bad study is refused before a port opens
        with serving(kit, listen, state, Wakeup()) as grid:
            serve_metrics(grid, metrics)
            while True:
                try:
                    app(grid, context)
                except NoModel as error:
                    if not stay:
                        raise
                    log.error(str(error))
                if not stay:
                    return
                log.info(f"staying up: put the next study, under a new name, in {file}")
                grid.view = View(server=kit.name, doing="waiting for the next study")
                study = _next_study(grid, kit, lambda: read(file), study, state)


def _next_study(
    tree: Tree, kit: Kit, read: Callable[[], Agreement], last: Agreement, state: Path
) -> Agreement:
    complaint = ""
    while True:
        tree.wait()
        try:
            if (study := read()) != last:
                schedule_of(kit, study, state)
                if (study.name, study.edition) != (last.name, last.edition):
                    return study
        except WardfedError as error:
            if str(error) != complaint:
                complaint = str(error)
                log.error(complaint)
