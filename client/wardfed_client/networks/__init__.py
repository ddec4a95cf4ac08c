"""Neural networks on images, signals and tables: the kinds `mlp` and `cnn`, and a factory's own.

Data flows one way:

    sorting, listing  →  arrays, pictures (dicom, grey), records, gaps, signal_table, labels
    →  examples, patients  →  form, store, prepare
    →  built_in  (or factory, own_optimiser  →  own_model)  →  network, weights
    →  local_round  →  method  →  scoring  →  model_file, reporting  →  own_saved, export

`built_in`, `own_model` and `problem` meet the contract that the hospital drives.
What a hospital seals is listed in `set_up`, `method.Figures` and `NetworkProblem.evaluation`.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from wardfed_common.errors import WardfedError

_EXTRA = ("torch", "PIL", "pydicom", "imagecodecs", "wfdb", "onnx", "onnxscript")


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
