"""Runs a study on this machine, with every node a real process, and gathers its results."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import tomli_w

from wardfed.frames import Table, as_file, scratch_folder
from wardfed.results import Results, load_results
from wardfed_client.data.tables.files import find_table
from wardfed_client.settings.kinds import TABLE_KINDS
from wardfed_client.settings.study import Study, read_study
from wardfed_common.config import parse_settings
from wardfed_common.crypto.kit import POLICY
from wardfed_common.errors import WardfedError
from wardfed_common.names import checked_name
from wardfed_deploy.simulation.starter import Starter

_PROCESSES = 4  # for the hospitals together


def simulate(
    study: Mapping[str, Any] | Path | str,
    hospitals: Mapping[str, Table],
    out: Path | str,
    *,
    policy: Mapping[str, Any] | None = None,
    on_line: Callable[[str], None] | None = None,
) -> Results:
    """`study` is a study file, or the same settings as a dictionary.

    Results stay under `out`. Data frames are written to a private temporary folder for the run.
    `on_line=print` shows progress. `policy` has the settings of every hospital's policy.
    """
    if isinstance(study, Mapping):
        settings = parse_settings(study, Study, "the study")
    else:
        settings = read_study(Path(study))
    if not settings.analysis and settings.model.kind not in TABLE_KINDS:
        kinds = ", ".join(TABLE_KINDS)
        raise WardfedError(f"from Python, model.kind must be one of {kinds}, or the study a plan")
    analysts = [settings.analyst] if settings.analyst else []
    members = [*hospitals, *analysts]
    with Starter() as starter, scratch_folder() as scratch:
        from wardfed_deploy.simulation import run  # slow, so while the fork server imports too

        (data := scratch / "data").mkdir()
        for hospital, table in hospitals.items():
            _place(hospital, table, data)
        if policy:
            _write(data / POLICY, policy)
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
            starter=starter,
        )
    reports = {member: Path(out, member, settings.name, "report.html") for member in members}
    results = load_results(run.result_folder(Path(out), summary))
    return replace(results, reports=reports, exchanges=summary["exchanges"])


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
