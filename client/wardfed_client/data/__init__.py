"""Reads a hospital's files: `tables` into rows, and `examples` into pictures and signals.

A new format of table is one file in `tables` that gives a `RawTable`, with its suffix in
`tables/files.py`. A new format of picture or signal is one file in `examples` that gives an
`Example`; `examples/file_kinds.py` recognises it, and `examples/reading.py` chooses its reader.
"""
