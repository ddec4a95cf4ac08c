"""Regressions on clinical tables.

Data flows one way:

    headers  →  text_files, workbooks  →  files, totals  →  cells, own_names, codes
    →  conditions  →  rows  →  terms, summary, safeguards  →  plan
    →  glm, cox  →  fits  →  newton  →  scores, survival, inference  →  evaluation
    →  model_file, reporting

`cohort` and `problem` join these to the contract that the hospital drives.
"""
