"""What a study has left in a hospital's state folder."""

import json
from pathlib import Path
from typing import Any


def description_of(folder: Path) -> dict[str, Any] | None:
    """Of the plan or the model in a hospital's folder for a study."""
    files = (folder / "plan.json", folder / "model" / "model.json")
    return next((json.loads(file.read_bytes()) for file in files if file.exists()), None)


def result_edition(folder: Path) -> int | None:
    description = description_of(folder)
    return description["provenance"]["edition"] if description else None


def failures_in(folder: Path) -> dict[str, str]:
    """Each analysis of a plan that could not be fitted, with the cause."""
    analyses = (description_of(folder) or {}).get("analyses", {})
    return {name: each["failure"] for name, each in analyses.items() if each["failure"]}
