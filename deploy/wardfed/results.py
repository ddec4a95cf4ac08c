"""Runs a study on this machine, with every node a real process, and gathers its results."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import polars as pl
import tomli_w

from wardfed.frames import Table, as_file
from wardfed.model import Model, load_model
from wardfed_client.data.tables.files import find_table
from wardfed_client.settings.kinds import TABLE_KINDS
from wardfed_client.settings.study import Study, read_study
from wardfed_common.config import parse_settings
from wardfed_common.errors import WardfedError
from wardfed_common.names import checked_name
from wardfed_deploy.simulation import run

_TEXT = {"term": pl.String, "outcome": pl.String}
_PROCESSES = 4  # for the hospitals together


@dataclass(frozen=True)
class Results:
    converged: bool
    exchanges: int
    metrics: Mapping[str, float]
    coefficients: pl.DataFrame
    model: Model
    reports: Mapping[str, Path]
    """The HTML report of each hospital, and of the analyst."""


def simulate(
    study: Mapping[str, Any] | Path | str,
    hospitals: Mapping[str, Table],
    out: Path | str,
    *,
    on_line: Callable[[str], None] | None = None,
) -> Results:
    """`study` is a study file, or the same settings as a dictionary.

    Results stay under `out`. Data frames are written to a private temporary folder for the run.
    `on_line=print` shows progress.
    """
    if isinstance(study, Mapping):
        settings = parse_settings(study, Study, "the study")
    else:
        settings = read_study(Path(study))
    if settings.model.kind not in TABLE_KINDS:
        raise WardfedError(f"from Python, model.kind must be one of {', '.join(TABLE_KINDS)}")
    analysts = [settings.analyst] if settings.analyst else []
    members = [*hospitals, *analysts]
    with TemporaryDirectory(prefix="wardfed-") as name:
        scratch = Path(name)
        (data := scratch / "data").mkdir()
        for hospital, table in hospitals.items():
            _place(hospital, table, data)
        server = {"address": "localhost:9400", "hospitals": [*hospitals], "analysts": analysts}
        federation = _write(scratch / "federation.toml", {"name": "simulation", "server": server})
        written = settings.model_dump(mode="json", exclude_unset=True, exclude_none=True)
        summary = run.simulate(
            federation,
            _write(scratch / "study.toml", written),
            data,
            Path(out),
            per_process=-(-len(members) // _PROCESSES),
            on_line=on_line,
        )
    folders = {member: Path(out) / member / settings.name for member in members}
    results = run.result_folder(Path(out), summary)
    return Results(
        summary["converged"],
        summary["exchanges"],
        json.loads((results / "metrics.json").read_bytes()),
        pl.read_csv(results / "coefficients.csv", schema_overrides=_TEXT, infer_schema_length=None),
        load_model(results / "model"),
        {member: folder / "report.html" for member, folder in folders.items()},
    )


def _place(hospital: str, table: Table, data: Path) -> None:
    try:
        checked_name(hospital)
    except ValueError as error:
        raise WardfedError(str(error)) from None
    (folder := data / hospital).mkdir()
    file = find_table(as_file(table, folder, "table"))
    if not file.is_file():
        raise WardfedError(f"{hospital}: there is no file {file}")
    if file.parent != folder:
        (folder / file.name).symlink_to(file.resolve())


def _write(path: Path, settings: Mapping[str, Any]) -> Path:
    path.write_text(tomli_w.dumps(settings), "utf-8")
    return path
