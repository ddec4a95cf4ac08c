"""Commands that score and export a model, and that deal a data set out for a simulation."""

import json
from pathlib import Path
from typing import Annotated

import typer

from wardfed_common.errors import WardfedError
from wardfed_deploy.cli import options

app = typer.Typer()

ModelDir = Annotated[Path, typer.Argument(metavar="MODEL_DIR", help="A hospital's model folder.")]
Factory = Annotated[
    Path | None,
    typer.Option("--study", metavar="STUDY", help="For a custom network: its study file."),
]


@app.command()
def evaluate(
    model: ModelDir,
    data: Annotated[Path, typer.Argument(metavar="DATA", help="A test set, with its labels.")],
    columns: options.Columns = None,
    hospital: Annotated[
        str | None, typer.Option(metavar="NAME", help="Use this hospital's own intercept.")
    ] = None,
    study: Factory = None,
) -> None:
    """Score a model on a test set, and print the figures as JSON."""
    from wardfed_client.prediction.evaluate import evaluate

    figures = evaluate(model, data, columns, hospital, study)
    lines = (f"  {json.dumps(name)}: {json.dumps(value)}" for name, value in figures.items())
    print("{", ",\n".join(lines), "}", sep="\n")


@app.command()
def export(
    model: ModelDir,
    out: Annotated[Path, typer.Option(metavar="FILE", help="To write.")] = Path("model.onnx"),
    study: Factory = None,
    data: Annotated[
        Path | None,
        typer.Option(metavar="PATH", help="For a custom network: data for its factory."),
    ] = None,
) -> None:
    """Write a network as ONNX, preprocessing included."""
    from wardfed_client.models.regression.model_file import read_model
    from wardfed_client.networks import needing_torch
    from wardfed_client.prediction.predict import is_network

    if not is_network(model):
        raise WardfedError(
            f"export is for networks. A {read_model(model).model.kind} model is its "
            "coefficients, which are in coefficients.csv beside its folder"
        )
    with needing_torch():
        from wardfed_client.networks.export import export

        export(model, out, study, data)
    print(f"Wrote {out}")


@app.command()
def split(
    data: Annotated[Path, typer.Argument(metavar="DATA", help="A table, an .npz or a folder.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new folder, for `simulate --data`.")],
    hospitals: Annotated[int | None, typer.Option(min=3, help="How many to deal to.")] = None,
    by: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Or else one for each of its values.")
    ] = None,
    dirichlet: Annotated[
        float | None,
        typer.Option(
            metavar="ALPHA", help="Skew the labels: 0.1 is severe, 10 mild. Default: even."
        ),
    ] = None,
    label: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="The labels to skew by.")
    ] = None,
    patient: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Keep each patient in one hospital.")
    ] = None,
    file: Annotated[str, typer.Option(metavar="COLUMN", help="That names the files.")] = "file",
    local_servers: Annotated[int, typer.Option(min=0, help="In the federation file.")] = 0,
    seed: Annotated[int, typer.Option(min=0, help="Of the deal.")] = 0,
) -> None:
    """Deal a data set out to simulated hospitals, with a federation file."""
    from wardfed_client.networks import needing_torch
    from wardfed_deploy.simulation.split import FEDERATION, Deal, split

    with needing_torch():
        counts = split(
            data, out, Deal(hospitals, by, dirichlet, label, patient, seed, file), local_servers
        )
    for name, count in counts.items():
        print(f"{name}: {count:,}")
    print(f"Next: wardfed simulate {out / FEDERATION} STUDY --data {out} --out DIR")
