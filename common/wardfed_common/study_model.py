"""The `[data]` and `[model]` sections of a study: what is read, and what is fitted to it."""

from pydantic import Field

from wardfed_common.config import Settings


class Data(Settings):
    label: str
    classes: tuple[str, ...] | None = None
    numeric: tuple[str, ...] = ()
    categorical: dict[str, tuple[str, ...]] = Field(default_factory=dict)
    holdout: float = Field(0.0, ge=0, lt=1)


class Model(Settings):
    kind: str
    l2: float = Field(0.0, ge=0)
    factory: str | None = Field(None, pattern=r"^.+\.py:\w+$")


def check_sections(data: Data | None, model: Model) -> None:
    """Raises ValueError, naming the setting, where the two sections do not fit together."""
    if (model.kind == "custom") != (model.factory is not None):
        raise ValueError('model.factory, as in "objective.py:build", goes with kind = "custom"')
    if model.kind != "custom" and data is None:
        raise ValueError(f"a {model.kind} model needs a [data] section")
