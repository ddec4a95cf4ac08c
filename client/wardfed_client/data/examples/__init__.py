"""From a folder, an .npz or a list of files to a network's examples, with labels and patients.

file_kinds, listing  →  arrays, pictures, wfdb_records, signal_table  →  reading  →  cache, prepare
"""
