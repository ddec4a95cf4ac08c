"""wardfed from Python."""
