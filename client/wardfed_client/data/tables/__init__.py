"""From a table, however it was saved, to a hospital's eligible rows as numbers.

text_files, workbooks, labelled_files  →  files  →  cells, codes  →  levels, amounts  →  rows
"""
