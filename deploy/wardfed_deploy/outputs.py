"""What a study has left in a hospital's state folder."""

import json
from pathlib import Path


def model_edition(folder: Path) -> int | None:
    """Of the model in a hospital's folder for a study."""
    file = folder / "model" / "model.json"
    return json.loads(file.read_bytes())["provenance"]["edition"] if file.exists() else None
