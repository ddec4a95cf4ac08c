"""`wardfed init`: drafts a study file from one table, and says what only a person can decide."""
