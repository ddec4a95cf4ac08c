"""The central server's ServerApp, and the process that runs it over wardfed's own links."""

from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from wardfed_client.settings.study import read_study
from wardfed_common.crypto.identity import Role
from wardfed_common.crypto.kit import Kit, read_kit
from wardfed_common.errors import NoModel, WardfedError
from wardfed_common.link.service import serving
from wardfed_common.logs import log, start_logging
from wardfed_common.protocol import flower
from wardfed_common.protocol.metrics import serve_metrics
from wardfed_common.protocol.tree import Tree, Wakeup
from wardfed_common.storage.state_folder import occupied
from wardfed_common.wire_pb2 import View
from wardfed_server.stock import StockTree
from wardfed_server.study_run import Plan, plan_study, run_study

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    """The run's configuration gives three paths: `kit`, `study` and `state`."""
    folder, study, state = (Path(str(context.run_config[key])) for key in ("kit", "study", "state"))
    kit = read_kit(folder, Role.SERVER)
    if isinstance(grid, Tree):
        failure = run_study(grid, plan_study(kit, study, state))
    else:
        start_logging(kit.name)
        with occupied(state):
            failure = run_study(StockTree(grid, kit), plan_study(kit, study, state))
    if failure:
        raise NoModel(f"the study failed: {failure}")


def run_server(
    kit: Kit, study: Path, state: Path, listen: str | None, metrics: str | None, stay: bool
) -> None:
    context = flower.own_context()
    context.run_config = {"kit": str(kit.folder), "study": str(study), "state": str(state)}
    with occupied(state):
        plan = plan_study(kit, study, state)  # a bad study is refused before a port opens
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
                log.info(f"staying up: put the next study, under a new name, in {study}")
                grid.view = View(server=kit.name, doing="waiting for the next study")
                plan = _next_plan(grid, plan, study, state)


def _next_plan(tree: Tree, last: Plan, file: Path, state: Path) -> Plan:
    complaint = ""
    while True:
        tree.wait()
        try:
            if read_study(file) != last.study:
                plan = plan_study(last.kit, file, state)
                if (plan.study.name, plan.study.edition) != (last.study.name, last.study.edition):
                    return plan
        except WardfedError as error:
            if str(error) != complaint:
                complaint = str(error)
                log.error(complaint)
