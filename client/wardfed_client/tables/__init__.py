"""Regressions on clinical tables.

Data flows one way:

    files, cells, own_names  →  rows  →  terms, summary  →  glm, cox  →  fits  →  newton
    →  scores, survival, inference  →  model_file, cohort_table, methods, reporting

`cohort` and `problem` join these to the contract that the hospital drives.
"""
