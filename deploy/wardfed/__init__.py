"""wardfed from Python: simulate a study on data frames, and predict with a saved model."""

from wardfed.frames import Table
from wardfed.model import Model, load_model
from wardfed.results import Results, simulate
from wardfed_common.errors import WardfedError

__all__ = ["Model", "Results", "Table", "WardfedError", "load_model", "simulate"]
