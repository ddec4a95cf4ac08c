"""Commands that make kits: a node's own, and the key authority's. They need no network."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from wardfed_common.names import checked_name, listed
from wardfed_deploy.cli import options

if TYPE_CHECKING:
    from wardfed_deploy.kits.provision import Requested

app = typer.Typer()

_Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The folder that `provision` wrote.")]
_Requests = Annotated[
    Path | None,
    typer.Option(
        exists=True,
        file_okay=False,
        metavar="CSRS",
        help="A folder of NAME.csr files from `enrol`.",
    ),
]


def _name(name: str) -> str:
    try:
        return checked_name(name)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None


@app.command()
def enrol(
    name: Annotated[str, typer.Argument(callback=_name, help="As in the federation file.")],
    out: Annotated[Path, typer.Option(metavar="KIT", help="This node's kit, new or in use.")],
) -> None:
    """Make this node's key, which stays in its kit, and a request for the key authority.

    In a kit that is in use, it makes the next key. The kit works as before until that is certified.
    """
    from wardfed_common.crypto.identity import short_fingerprint
    from wardfed_deploy.kits.enrolment import enrol

    fingerprint = short_fingerprint(enrol(name, out))
    print(f"Send {out / name}.csr to the key authority, and nothing else. It holds no secret.")
    print(f"Request of {name}: {fingerprint}")
    print("Compare that with the authority by phone. Then copy what is in the folder that it")
    print(f"sends back into {out}. Back up {out}: nobody else has its keys.")


@app.command()
def provision(
    federation: options.Federation,
    out: Annotated[Path, typer.Option(metavar="DIR", help="DIR/<node>/ is for that node.")],
    requests: _Requests = None,
    days: options.Days = 730,
    refresh: Annotated[
        bool, typer.Option("--refresh", help="Also rewrite every kit's compose files and README.")
    ] = False,
) -> None:
    """Certify the nodes of a federation. A node with no request has its keys made here.

    Run it again after adding a hospital to the file: keys are never overwritten, and the central
    server's kit only gains a roster with the new name.
    """
    from wardfed_deploy.kits import provision as kits
    from wardfed_deploy.kits.authority import open_authority
    from wardfed_deploy.kits.enrolment import read_requests
    from wardfed_deploy.kits.federation import AUTHORITY, read_federation

    members = read_federation(federation)
    names = {node.name for node in members.nodes()}
    requested = read_requests(requests, names) if requests else {}
    if refresh:
        open_authority(out)  # or a typo would give every node a kit that overwrites its keys
    is_new = not (out / AUTHORITY).exists()
    written = kits.provision(members, out, days, requested)
    if is_new:
        print("Made a new key authority. Its kits do not work with those of any earlier one.")
    if written:
        print(f"Wrote to {out}: {listed(written, 20)}.")
    elif not refresh:
        print(f"{out} is up to date.")
    _say_what_to_send(out, written, requested)
    if refresh:
        print(f"Rewrote compose*.yml and README.txt for {listed(kits.refresh(out), 20)}.")
        print(f"Send each node those files from its folder in {out}. They hold no secret.")
    print(f"Keep {out / AUTHORITY} offline and backed up: whoever has it can certify any node.")


@app.command()
def renew(
    folder: _Folder,
    nodes: Annotated[
        list[str] | None, typer.Argument(help="Default: every node, or those with requests.")
    ] = None,
    requests: _Requests = None,
    days: options.Days = 730,
) -> None:
    """Renew certificates: for the same keys, or for the new ones that nodes request."""
    from wardfed_deploy.kits import provision as kits
    from wardfed_deploy.kits.authority import open_authority
    from wardfed_deploy.kits.enrolment import read_requests

    names = open_authority(folder).register().certificates
    requested = read_requests(requests, names) if requests else {}
    renewed = kits.renew(folder, nodes or (), days, requested)
    print(f"Renewed {listed(renewed, 20)}.")
    if requested:
        _say_what_to_send(folder, renewed, requested)
    else:
        print(f"Copy {folder}/<node>/node.crt into each node's kit.")
    print("Then restart the node. It will carry on.")


def _say_what_to_send(out: Path, written: list[str], requested: "Requested") -> None:
    from wardfed_common.crypto.identity import short_fingerprint
    from wardfed_deploy.kits.authority import open_authority
    from wardfed_deploy.kits.provision import with_keys

    if enrolled := [name for name in written if name in requested]:
        print("Before you send a folder, compare its request and the authority by phone.")
    for name in enrolled:
        print(f"Request of {name}: {short_fingerprint(requested[name])}")
    print(f"Key authority: {short_fingerprint(open_authority(out).certificate)}")
    mailed = with_keys(out, written)
    if public := set(written).difference(mailed):
        print(f"Nothing secret is in the folder of {listed(public, 20)}: copy it over the kit.")
    if mailed:
        names = listed(mailed, len(mailed) if requested else 20)
        print(f"The key authority made the keys of {names}.")
        print("Those folders are secret: give each to its node privately. Its README.txt says how")
        print("to start it. With `wardfed enrol`, a node makes a key that nobody else sees.")


@app.command()
def revoke(folder: _Folder, node: Annotated[str, typer.Argument(help="Its name.")]) -> None:
    """Shut a node out for good."""
    from wardfed_deploy.kits.authority import open_authority
    from wardfed_deploy.kits.provision import revoke
    from wardfed_deploy.kits.register import unrevoked

    revoke(folder, node)
    print(f"Copy {folder}/server/roster into the central server's kit: it then refuses {node}.")
    print("If that server is in Docker, also run its `docker compose up -d` or `launch` again.")
    nodes = unrevoked(open_authority(folder).register())
    if below := [name for name, each in nodes.items() if node in each.route]:
        print(f"That also cuts off {listed(below, 20)}.")
        print("Put them under another server in the federation file, and run `provision` again.")
