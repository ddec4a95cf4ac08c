"""A saved model, for prediction. What that takes is slow to import, and waits until it is used."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from wardfed.frames import Table, as_file, scratch_folder
from wardfed_common.errors import WardfedError


@dataclass(frozen=True)
class Model:
    folder: Path
    kind: str
    features: tuple[str, ...]
    converged: bool

    def predict(
        self,
        table: Table,
        *,
        columns: Path | str | None = None,
        hospital: str | None = None,
        time: float | Iterable[float] = (),
    ) -> pl.DataFrame:
        """What `wardfed predict` prints: a row for each row, null where a value is missing.

        `time` is one time or several, by which a flexible survival model gives each row's risk.
        """
        from wardfed_client.prediction.predict import predict

        times = [*time] if isinstance(time, Iterable) else [time]
        with scratch_folder() as scratch:
            file = as_file(table, scratch, "table")
            return predict(
                self.folder, file, Path(columns) if columns else None, hospital, times=times
            )


def load_model(folder: Path | str) -> Model:
    """From the `model/` folder that a study leaves at each hospital."""
    from wardfed_client.models.regression.model_file import read_model
    from wardfed_client.prediction.predict import is_network

    if is_network(Path(folder)):
        raise WardfedError(
            f"{folder} holds a network: use `wardfed predict`, or in PyTorch "
            "model.load_state_dict(safetensors.torch.load_file(...)) on its model.safetensors"
        )
    saved = read_model(Path(folder))
    return Model(Path(folder).resolve(), saved.spec.kind, saved.spec.sources, saved.converged)
