"""Neural networks on images, signals and tables: `mlp`, `cnn`, `unet`, and a factory's own.

Data flows one way:

    built_in, unet_cohort or own_model  →  network  →  local_round  →  method  →  program

What a hospital seals is listed in `set_up`, `figures`, `choice` and `program`.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from wardfed_common.errors import WardfedError

MAPS = ("masks", "regions")
"""The tasks in which a factory's model says something of each voxel."""

_EXTRA = (
    "torch",
    "PIL",
    "pydicom",
    "imagecodecs",
    "wfdb",
    "nibabel",
    "monai",
    "onnx",
    "onnxscript",
    "tensorboardX",
)


@contextmanager
def needing_torch() -> Iterator[None]:
    """Goes around the import of anything that the extra brings."""
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name not in _EXTRA:
            raise
        raise WardfedError(
            f"networks need the extra wardfed[torch], and {error.name} is not installed: run "
            "`pip install '.[torch]'` in the wardfed project's folder, or in Docker use the "
            "image wardfed-torch"
        ) from None
