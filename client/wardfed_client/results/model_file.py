"""A saved model's folder: its tensors, and a description with the fields that all models share."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python
from safetensors import SafetensorError

from wardfed_client.program import Outcome
from wardfed_client.settings.study import Study
from wardfed_common.errors import WardfedError

WEIGHTS, DESCRIPTION = "model.safetensors", "model.json"


def save_model(
    folder: Path, study: Study, outcome: Outcome, weights: bytes, fields: Mapping[str, Any]
) -> None:
    """`fields` are this sort of model's own, and include its `format`."""
    shared = {"kind": study.model.kind, "study": study.name, "converged": outcome.converged}
    description = {"format": fields["format"], **shared, **fields, "provenance": outcome.provenance}
    text = json.dumps(description, indent=2, ensure_ascii=False, default=to_jsonable_python)
    folder.mkdir()
    # Not safetensors' `save_file`, which would make it readable by a container's user alone.
    (folder / WEIGHTS).write_bytes(weights)
    (folder / DESCRIPTION).write_text(text + "\n", "utf-8")


@contextmanager
def open_model(folder: Path, newest_format: int) -> Iterator[dict[str, Any]]:
    """Gives the description. What is then missing from it or the tensors is named as damage."""
    try:
        description = json.loads((folder / DESCRIPTION).read_bytes())
        if (found := description["format"]) > newest_format:
            raise WardfedError(f"{folder / DESCRIPTION} has format {found}: upgrade wardfed")
        yield description
    except OSError as error:
        raise WardfedError(
            f"cannot read a model in {folder}: {error.strerror or error}. Name the folder that "
            f"holds {DESCRIPTION} and {WEIGHTS}{_models_near(folder)}"
        ) from None
    except (ValueError, KeyError, TypeError, SafetensorError) as error:
        raise WardfedError(f"the model in {folder} is damaged: {error!r}") from None


def _models_near(folder: Path) -> str:
    """`folder` may be a study's or an analysis's, or a `model` that neither has."""
    home = folder if folder.name != "model" else folder.parent
    found = [*home.glob(f"model/{DESCRIPTION}"), *home.glob(f"analyses/*/model/{DESCRIPTION}")]
    if (home / "failure.txt").is_file():
        return f". This analysis could not be fitted: {home / 'failure.txt'} says why"
    return f": {' or '.join(sorted(str(file.parent) for file in found))}" if found else ""
