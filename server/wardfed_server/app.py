"""The central server's ServerApp, and the process that runs it over wardfed's own links."""

from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from wardfed_common.crypto.identity import Role
from wardfed_common.crypto.kit import Kit, read_kit
from wardfed_common.errors import NoModel, WardfedError
from wardfed_common.link.service import serving
from wardfed_common.link.switchboard import Switchboard
from wardfed_common.logs import log, start_logging
from wardfed_common.proposal import PROPOSALS
from wardfed_common.protocol import flower
from wardfed_common.protocol.metrics import serve_metrics
from wardfed_common.protocol.tree import Tree
from wardfed_common.storage.owner import claim
from wardfed_common.storage.state_folder import occupied
from wardfed_common.study import Agreement
from wardfed_common.wire_pb2 import Terms, View
from wardfed_server import orders
from wardfed_server.docket import Docket, Reader
from wardfed_server.stock import StockGrid
from wardfed_server.study_run import run_study, schedule_of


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
            claim(state, kit)
            with occupied(state):
                failure = run_study(StockGrid(grid, kit), kit, read(file), state)
        if failure:
            raise NoModel(f"the study failed: {failure}")

    return app


def run_server(
    kit: Kit,
    read: Reader,
    read_proposed: Reader,
    file: Path | None,
    state: Path,
    listen: str | None,
    metrics: str | None,
    stay: bool,
) -> None:
    app, switchboard = server_app(read), Switchboard(kit.name)

    def run(grid: Tree, study_file: Path) -> None:
        context = flower.own_context()
        context.run_config = {"kit": str(kit.folder), "study": str(study_file), "state": str(state)}
        app(grid, context)

    def given() -> Agreement:
        assert file
        if (state / PROPOSALS / (study := read(file)).name).exists():
            raise WardfedError(f"a study {study.name} has been proposed: give {file} another name")
        schedule_of(kit, study, state)
        return study

    with occupied(state):
        study, lobby = file and given(), switchboard.lobby  # refused before a port opens
        if stay:
            switchboard.own_desk = Docket(kit, state, switchboard, read_proposed, run)
        with serving(kit, listen, state, switchboard):
            serve_metrics(switchboard.grids, metrics)
            if not (file and study):
                _stand(lobby)
            while stay:
                try:
                    run(lobby, file)
                except NoModel as error:
                    log.error(str(error))
                log.info(f"staying up: put the next study, under a new name, in {file}")
                lobby.view = View(server=kit.name, doing="waiting for the next study")
                study = _next_study(lobby, lambda: read(file), given, study)
            run(lobby, file)


def _stand(lobby: Tree) -> NoReturn:
    log.info("staying up for proposed studies")
    lobby.view = View(server=lobby.server, doing="taking proposals")
    lobby.announce(Terms(provisional=True))
    while True:
        lobby.wait()


def _next_study(
    tree: Tree, read: Callable[[], Agreement], checked: Callable[[], Agreement], last: Agreement
) -> Agreement:
    complaint = ""
    while True:
        tree.wait()
        while tree.orders:
            orders.answer(tree.orders.popleft()[1], lambda: f"the study {last.name} is over")
        try:
            if read() != last:
                study = checked()
                if (study.name, study.edition) != (last.name, last.edition):
                    return study
        except WardfedError as error:
            if str(error) != complaint:
                complaint = str(error)
                log.error(complaint)
