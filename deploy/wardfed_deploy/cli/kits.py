"""Commands for the key authority, which needs no network."""

from pathlib import Path
from typing import Annotated

import typer

from wardfed_common.names import listed
from wardfed_deploy.cli import options

app = typer.Typer()

_Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The folder that `provision` wrote.")]

_CARE = """\
Give each node its own folder, privately. Its README.txt says how to start it.
Keep {out}/authority and every hospital's kit off every server: they hold the decryption key.
No hospital may run the central server: with both kits, it could read each cluster's sum."""


@app.command()
def provision(
    federation: options.Federation,
    out: Annotated[Path, typer.Option(metavar="DIR", help="DIR/<node>/ is that node's kit.")],
    days: options.Days = 730,
    refresh: Annotated[
        bool, typer.Option("--refresh", help="Also rewrite every kit's compose files and README.")
    ] = False,
) -> None:
    """Write a kit for each node of a federation.

    Run it again after adding a hospital to the file: keys are never overwritten, and the central
    server's kit only gains a roster with the new name.
    """
    from wardfed_deploy.kits import provision as kits
    from wardfed_deploy.kits.federation import read_federation

    written = kits.provision(read_federation(federation), out, days)
    written = kits.refresh(out) if refresh else written
    print(f"Wrote to {out}: {listed(written, 20)}." if written else f"{out} is up to date.")
    print(_CARE.format(out=out))


@app.command()
def renew(
    folder: _Folder,
    nodes: Annotated[list[str] | None, typer.Argument(help="Default: every node.")] = None,
    days: options.Days = 730,
) -> None:
    """Renew certificates. The keys stay the same."""
    from wardfed_deploy.kits.provision import renew

    print(f"Renewed {listed(renew(folder, nodes or (), days), 20)}.")
    print(f"Copy {folder}/<node>/node.crt into each node's kit, and restart it. It will carry on.")


@app.command()
def revoke(folder: _Folder, node: Annotated[str, typer.Argument(help="Its name.")]) -> None:
    """Shut a node out for good, and make a new decryption key."""
    from wardfed_deploy.kits.provision import revoke

    revoke(folder, node)
    print(f"Copy {folder}/server/roster/ into the central server's kit: it then refuses {node}.")
    print(f"Copy {folder}/<hospital>/shared-keys/ into each other hospital's, for later studies.")


@app.command()
def save_image(
    out: Annotated[Path, typer.Option(metavar="FILE", help="To write.")] = Path("wardfed.tar"),
    image: options.Image = "wardfed",
) -> None:
    """Save the Docker image as a file, for firewalled hosts."""
    from wardfed_deploy.containers.launch import save_image

    checksum = save_image(image, out)
    print(f"Send {out} and {checksum}. On the other host:")
    print(f"  sha256sum -c {checksum.name} && docker load -i {out.name}")
