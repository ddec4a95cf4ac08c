"""Commands for researchers, on one machine."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from wardfed_deploy.cli import networks, options

app = typer.Typer()


@app.command()
def demo(
    out: Annotated[Path, typer.Option(metavar="DIR", help="For its files.")] = Path("wardfed-demo"),
) -> None:
    """Train six synthetic hospitals together, and compare."""
    from wardfed_deploy.simulation.demo import run_demo

    run_demo(out)


@app.command()
def simulate(
    federation: Annotated[Path, typer.Argument(metavar="FEDERATION", help="Who takes part.")],
    study: Annotated[Path, typer.Argument(metavar="STUDY", help="What is trained.")],
    data: Annotated[
        Path, typer.Option(metavar="DIR", help="Holds <hospital>.<ext> or <hospital>/ for each.")
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="DIR/<node>/ is that node's state.")],
    per_process: Annotated[int, typer.Option(min=1, max=500, help="Hospitals in one process.")] = 1,
) -> None:
    """Run every node as a real process on this machine.

    It shows the central server's log. After Ctrl-C, the same command carries on.
    """
    from wardfed_deploy.simulation.run import result_folder, simulate

    def show(line: str) -> None:
        print(line, flush=True)

    summary = simulate(federation, study, data, out, per_process=per_process, on_line=show)
    folder = result_folder(out, summary)
    print(f"Every hospital has the result, such as {next(folder.glob('*.html'), folder / 'model')}")


@app.command()
def predict(
    model: Annotated[Path, typer.Argument(metavar="MODEL_DIR", help="A hospital's model folder.")],
    data: Annotated[Path, typer.Argument(metavar="DATA", help="The rows to predict for.")],
    columns: options.Columns = None,
    hospital: Annotated[
        str | None, typer.Option(metavar="NAME", help="Use this hospital's own intercept.")
    ] = None,
    study: networks.Factory = None,
) -> None:
    """Print a prediction for each row, as CSV."""
    from wardfed_client.prediction.predict import predict
    from wardfed_client.results.spreadsheet import as_csv

    sys.stdout.buffer.write(as_csv(predict(model, data, columns, hospital, study)).encode())


@app.command()
def init(
    data: Annotated[Path, typer.Argument(metavar="DATA", help="One hospital's table.")],
    label: Annotated[str, typer.Option(metavar="COLUMN", help="The outcome.")],
    kind: Annotated[
        str | None, typer.Option(help="linear, logistic, poisson or cox. Default: by the label.")
    ] = None,
    time: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Follow-up times, for a Cox model.")
    ] = None,
    event: Annotated[
        str, typer.Option(metavar="CODES", help="The label's codes for the event, as in 1,2.")
    ] = "",
    unknown: Annotated[
        str, typer.Option(metavar="CODES", help="The label's codes for not known, as in 0,9.")
    ] = "",
    features: Annotated[
        str, typer.Option(metavar="COLUMNS", help="Use just these, as in age,sex.")
    ] = "",
    without: Annotated[str, typer.Option(metavar="COLUMNS", help="Leave these out.")] = "",
    columns: options.Columns = None,
) -> None:
    """Print a draft study file for a table."""
    from wardfed_deploy.draft.study import draft_study

    lists = {"event": event, "unknown": unknown, "features": features, "without": without}
    items = {
        option: [item.strip() for item in text.split(",") if item.strip()]
        for option, text in lists.items()
    }
    sys.stdout.buffer.write(draft_study(data, label, kind, time, columns, **items).encode())
