"""The hospital: data readers, models, local solvers and prediction."""
