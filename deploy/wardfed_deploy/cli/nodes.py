"""Commands for operators: run a node, and look after it."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from wardfed_common.logs import log, name_study, printable, start_logging
from wardfed_common.systems import check_can_run_nodes
from wardfed_deploy.cli import options
from wardfed_deploy.cli.options import LogFormat

if TYPE_CHECKING:
    from wardfed_common.crypto.kit import Kit

app = typer.Typer()


def _open(folder: Path, role: str, log_format: LogFormat = LogFormat.TEXT) -> "Kit":
    from wardfed_common.crypto.identity import Role
    from wardfed_common.crypto.kit import expiry_warning, misplaced, read_kit

    start_logging(role, as_json=log_format == LogFormat.JSON)
    check_can_run_nodes()
    kit = read_kit(folder, Role(role))
    start_logging(kit.name, as_json=log_format == LogFormat.JSON)
    if not kit.expired() and (warning := expiry_warning(kit.certificate)):
        log.warning(warning)
    if slip := misplaced(folder):
        log.warning(slip)
    return kit


@app.command()
def server(
    kit: options.Kit,
    state: options.State,
    study: options.MaybeStudy = None,
    listen: options.Listen = None,
    stay: options.Stay = False,
    metrics: options.Metrics = None,
    log_format: options.Format = LogFormat.TEXT,
) -> None:
    """Run the central server.

    It waits for the hospitals, runs the rounds, and writes STATE/<study>/summary.json. With --stay
    it runs proposed studies, and the next study when a study file is replaced by one of a new name.
    """
    from wardfed_client.settings.proposed import proposed_agreement
    from wardfed_client.settings.study import read_agreement
    from wardfed_common.storage.owner import claim
    from wardfed_server.app import run_server

    if not (study or stay):
        raise typer.BadParameter("give --study, or --stay to take proposed studies")
    opened = _open(kit, "central server", log_format)
    claim(state, opened)
    run_server(opened, read_agreement, proposed_agreement, study, state, listen, metrics, stay)


@app.command()
def local_server(
    kit: options.Kit,
    state: options.State,
    listen: options.Listen = None,
    connect: options.Connect = None,
    stay: options.Stay = False,
    metrics: options.Metrics = None,
    log_format: options.Format = LogFormat.TEXT,
) -> None:
    """Run a local server, which adds its cluster's ciphertexts."""
    from wardfed_common.storage.owner import claim
    from wardfed_local_server.app import run_local_server

    opened = _open(kit, "local server", log_format)
    claim(state, opened)
    run_local_server(opened, state, listen, connect, metrics, stay)


@app.command()
def client(
    kit: options.Kit,
    state: options.State,
    study: options.MaybeStudy = None,
    data: options.Data = None,
    stay: Annotated[bool, typer.Option("--stay", help="Stay up for proposed studies.")] = False,
    dataset: options.Datasets = None,
    columns: options.Columns = None,
    policy: options.Policy = None,
    connect: options.Connect = None,
    device: options.Device = None,
    log_format: options.Format = LogFormat.TEXT,
    through: Annotated[Path | None, typer.Option(hidden=True)] = None,
) -> None:
    """Run a hospital, which trains on its own data.

    It opens no port, and writes its results to STATE/<study>/. After a stop or a crash, the same
    command carries on. Only the study's analyst runs it without --data. With --stay it has no study
    of its own, and runs each proposed one that is approved here.
    """
    from wardfed_client.runtime.app import run_hospital
    from wardfed_client.runtime.hospital import site_of
    from wardfed_client.standing import workers
    from wardfed_common.link.dial import route_up
    from wardfed_common.link.false_start import reporting_false_start
    from wardfed_common.link.tunnel import Tunnelled
    from wardfed_common.storage.owner import claim
    from wardfed_common.storage.state_folder import occupied

    if (stay and (study or data)) or not (stay or (study and not dataset)):
        raise typer.BadParameter("give --study with --data, or else --stay with --dataset")
    if device:
        os.environ["WARDFED_DEVICE"] = device
    opened = _open(kit, "hospital", log_format)
    route = route_up(opened, connect)
    if not study:
        from wardfed_client.standing.app import run_standing
        from wardfed_client.standing.intake import Offer

        offer = Offer(opened, state, options.datasets_of(dataset or ()), columns, policy)
        command = [sys.executable, "-Pm", "wardfed_deploy", "client", f"--log-format={log_format}"]
        claim(state, opened)
        run_standing(offer, route, [*command, f"--connect={route.address}"])
    if through:
        route = Tunnelled(opened, route.address, through / workers.SOCKET)
    with reporting_false_start(route):
        site = site_of(opened, study, data, columns, policy)
        name_study(site.study.name, is_proposed=bool(through))
        if through:
            workers.work(through, site, state, lambda: run_hospital(opened, site, state, route))
        else:
            claim(state, opened)
            with occupied(state):
                run_hospital(opened, site, state, route)


@app.command()
def check(
    kit: options.Kit,
    study: options.MaybeStudy = None,
    data: options.Data = None,
    columns: options.Columns = None,
    policy: options.Policy = None,
    state: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The node's own. It is left as it is.")
    ] = None,
    connect: options.Connect = None,
) -> None:
    """Check this site's kit, study, state, data, policy and route to its parent.

    It starts the node on a copy of its state, as far as the first sum. Nothing derived from the
    data is sent.
    """
    from wardfed_common.crypto.kit import read_kit
    from wardfed_deploy.operations.check import check_site

    check_can_run_nodes()
    failed = False
    for good, what, text in check_site(read_kit(kit), study, data, columns, connect, policy, state):
        print(f"{'ok' if good else 'FAILED':7}{what:7}{printable(text)}")
        failed |= not good
    raise typer.Exit(failed)


@app.command()
def status(kit: options.Kit, connect: options.Connect = None) -> None:
    """Show each study, who is connected, and who is being waited for.

    A server's kit asks that server. A hospital's kit asks its parent.
    """
    import rich

    from wardfed_common.crypto.kit import read_kit
    from wardfed_deploy.operations.status import draw, route_to_ask

    rich.print(draw(route_to_ask(read_kit(kit), connect).view()))


@app.command()
def leave(
    kit: options.Kit,
    study: options.Study,
    reason: Annotated[str, typer.Option(help="Goes into the servers' logs.")],
    state: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The hospital's own, to delete the study's keys from it."),
    ] = None,
    connect: options.Connect = None,
) -> None:
    """Decline a study, or leave one that is running.

    It stops this hospital's client, if that is connected. Running the client again rejoins.
    """
    from wardfed_client.contract import Site
    from wardfed_client.runtime.app import leave
    from wardfed_client.settings.study import read_study
    from wardfed_common.link.dial import route_up

    opened = _open(kit, "hospital")
    leave(
        route_up(opened, connect), Site(opened.name, read_study(study), study, None), reason, state
    )


@app.command()
def audit(
    folder: Annotated[
        Path, typer.Argument(metavar="STUDY_STATE_DIR", help="The central server's STATE/<study>.")
    ],
    hospitals: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="[HOSPITAL_STATE_DIR]...", help="To compare the heads that they kept."
        ),
    ] = None,
    kit: Annotated[
        Path | None, typer.Option(help="Any kit, to check the key authority by.")
    ] = None,
) -> None:
    """Verify a study's ledger, offline.

    Exits 1 at the first fault, and 3 if the ledger is sound but the study is unfinished.
    """
    from wardfed_common.crypto.kit import read_authority
    from wardfed_deploy.operations.audit import audit

    found = audit(folder, hospitals or [], read_authority(kit) if kit else None)
    print(*map(printable, found.describe()), sep="\n")
    raise typer.Exit(0 if found.ending else 3)
