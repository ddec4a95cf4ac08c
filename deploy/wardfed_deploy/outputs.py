"""What a study has left in a hospital's state folder."""

import json
from pathlib import Path
from typing import Any

from wardfed_common.errors import WardfedError

_PLAN_FORMAT = 1  # the newest that can be read


def description_of(folder: Path) -> dict[str, Any] | None:
    """Of the plan or the model in a hospital's folder for a study."""
    plan, model = folder / "plan.json", folder / "model" / "model.json"
    if not (file := plan if plan.exists() else model).exists():
        return None
    found: dict[str, Any] = json.loads(file.read_bytes())
    if file is plan and found["format"] > _PLAN_FORMAT:
        raise WardfedError(f"{plan} has format {found['format']}: upgrade wardfed")
    return found


def result_edition(folder: Path) -> int | None:
    description = description_of(folder)
    return description["provenance"]["edition"] if description else None


def failures_in(folder: Path) -> dict[str, str]:
    """Each analysis of a plan that could not be fitted, with the cause."""
    analyses = (description_of(folder) or {}).get("analyses", {})
    return {name: each["failure"] for name, each in analyses.items() if each["failure"]}
