"""Regressions on clinical tables.

Data flows one way:

    own_names, headers  →  text_files, workbooks, labelled_files  →  files, totals
    →  cells, codes  →  levels, amounts, placeholders  →  conditions, patients
    →  rows  →  terms, summary, safeguards  →  plan
    →  glm, cox  →  fits  →  newton  →  scores, survival, inference  →  evaluation
    →  model_file, reporting

`cohort` and `problem` join these to the contract that the hospital drives.
"""
