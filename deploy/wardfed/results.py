"""What a study has left at a hospital, as data frames."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import polars as pl

from wardfed.model import Model, load_model
from wardfed_client.results.spreadsheet import from_csv
from wardfed_common.errors import WardfedError
from wardfed_deploy.outputs import description_of


class _Absent(WardfedError, AttributeError):
    """Also the error that `hasattr` and notebooks expect."""


@dataclass(frozen=True)
class Analysis:
    """Each of its CSV files is an attribute: `coefficients`, `tests`, `table`, `curve` ..."""

    folder: Path
    tables: Mapping[str, pl.DataFrame] = field(repr=False)
    failure: str | None
    """Why it could not be fitted."""

    @cached_property
    def model(self) -> Model:
        if not (self.folder / "model").is_dir():
            raise self._lacks("model")
        return load_model(self.folder / "model")

    def __getattr__(self, name: str) -> pl.DataFrame:
        if name.startswith("_"):
            raise AttributeError(name)
        if name not in self.tables:
            raise self._lacks(name)
        return self.tables[name]

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self.tables]

    def _lacks(self, name: str) -> _Absent:
        why = f"it could not be fitted: {self.failure}" if self.failure else self._remedy()
        return _Absent(f"{self.folder.name} has no {name}: {why}")

    def _remedy(self) -> str:
        return f"its tables are {', '.join(self.tables) or 'none'}"


@dataclass(frozen=True)
class Results(Analysis):
    """A `[model]` study's tables and model are its own attributes. A plan's are in `analyses`."""

    converged: bool
    """Every model that was fitted did. One that could not be has a `failure`."""
    metrics: Mapping[str, float]
    analyses: Mapping[str, Analysis]
    reports: Mapping[str, Path]
    """The HTML report of each hospital, and of the analyst."""
    exchanges: int | None = None
    """Known after a simulation. Otherwise the central server's summary.json has it."""

    def _remedy(self) -> str:
        if not (self.folder / "plan.json").exists():
            return super()._remedy()
        return f"look in .analyses[NAME], where NAME is one of {', '.join(self.analyses)}"


def load_results(folder: Path | str) -> Results:
    """From `STATE/<study>/`, the folder that a study leaves at each hospital."""
    folder = Path(folder).resolve()
    try:
        if (description := description_of(folder)) is None:
            raise WardfedError(
                f"{folder} holds no finished study. Name a hospital's STATE/<study> folder, "
                "which has report.html"
            )
        inner = folder / "analyses"
        names = description.get("analyses") or sorted(each.name for each in inner.glob("*/"))
        models = (description_of(each) for each in (folder, *(inner / name for name in names)))
        return Results(
            *_contents(folder),
            all(each.get("converged", True) for each in models if each),
            json.loads((folder / "metrics.json").read_bytes()),
            {name: Analysis(*_contents(inner / name)) for name in names},
            {folder.parent.name: folder / "report.html"},
        )
    except (OSError, ValueError, KeyError, TypeError, pl.exceptions.PolarsError) as error:
        raise WardfedError(f"cannot read the results in {folder}: {error!r}") from None


def _contents(folder: Path) -> tuple[Path, dict[str, pl.DataFrame], str | None]:
    files, failure = sorted(folder.glob("*.csv")), folder / "failure.txt"
    tables = {
        file.stem: from_csv(file.read_bytes(), _text_in(file))
        for file in files
        if file.stem.isidentifier()
    }
    return folder, tables, failure.read_text("utf-8").strip() if failure.exists() else None


def _text_in(file: Path) -> set[str]:
    """These stay text where they look like numbers. A covariance's other headings are terms."""
    return (
        {"term"} if file.stem == "covariance" else {"term", "outcome", "column", "level", "group"}
    )
