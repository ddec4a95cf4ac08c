"""Finds what a path holds: an .npz, a table, or files with their labels."""

import csv
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from wardfed_client.tables.files import PARQUET, TEXT, WORKBOOKS, Table, read_table
from wardfed_common.errors import WardfedError
from wardfed_common.study_model import folded

PHOTOS = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp")
DICOM = (".dcm", ".dicom", ".ima")
RECORD = ".hea"
TABLES = (*TEXT, *WORKBOOKS, *PARQUET)
LABEL = "label"

_DICOM_MARK = 128  # where a DICOM file says so
_LONGEST_LINE = 1 << 17
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?|nan|NaN|NA|\?|")


def locate(path: Path) -> tuple[Path | None, list[Path]]:
    """The .npz or table at a path, if there is one, and the images or records under it, sorted."""
    if not path.exists():
        raise WardfedError(f"cannot read {path}: there is no such file or folder")
    if not path.is_dir():
        return (None, [path]) if is_example(path) else (path, [])
    files = [file for file in _walk(path) if is_example(file)]
    beside = [f for f in sorted(path.iterdir()) if f.is_file() and f.name[0] not in ".~"]
    found = [file for file in beside if file.suffix.lower() in (".npz", *TABLES)]
    # Beside other data, a text file is a read-me or a list of checksums.
    found = [f for f in found if f.suffix.lower() != ".txt" or not (files or len(found) > 1)]
    if len(found) > 1:
        raise WardfedError(
            f"{path} holds {' and '.join(file.name for file in found[:3])}: name the one to read"
        )
    if not found and not files:
        raise WardfedError(f"{path} holds no .npz, table, image, DICOM file or WFDB record")
    return (found[0] if found else None), files


def files_under(folder: Path) -> list[Path]:
    return [file for file in _walk(folder) if is_example(file)]


def is_example(file: Path) -> bool:
    """Scanners write DICOM files with no suffix, or with a number for one."""
    suffix = file.suffix.lower()
    if suffix in (*PHOTOS, *DICOM, RECORD):
        return True
    if (suffix and not suffix[1:].isdigit()) or file.name == "DICOMDIR" or not file.is_file():
        return False
    with file.open("rb") as opened:
        return opened.read(_DICOM_MARK + 4)[_DICOM_MARK:] == b"DICM"


def _walk(folder: Path) -> list[Path]:
    found: list[Path] = []
    seen: set[Path] = set()
    for above, folders, names in os.walk(folder, onerror=_fail, followlinks=True):
        if (real := Path(above).resolve()) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if name[0] != "." and name != "__MACOSX")
        found += [Path(above, name) for name in names if name[0] != "."]
    return sorted(found)


def _fail(error: OSError) -> None:
    raise WardfedError(f"cannot read {error.filename}: {error.strerror}")


def class_folders(folder: Path, files: Sequence[Path]) -> list[str]:
    """Each file's label: the name of the topmost folder that it is in."""
    if loose := [file for file in files if folder in (file, file.parent)]:
        raise WardfedError(
            f"{loose[0]} has no label: put each file in a folder named after its class, or add "
            "a table of files and labels"
        )
    return [file.relative_to(folder).parts[0] for file in files]


def open_table(path: Path, columns: Sequence[str] | None, sheet: str | None) -> tuple[Table, bool]:
    """Every column, and whether they have names. Those of a file with no header count from 1."""
    top = [] if columns or path.suffix.lower() in (*WORKBOOKS, *PARQUET) else _first_row(path)
    names, has_header = [name for name in top if name], not _is_data(top)
    if not has_header:
        table = read_table(path, None, [str(place + 1) for place in range(len(top))])
    else:  # a first row of one cell is a title
        wanted = {name: name for name in names} if len(names) > 1 else None
        table = read_table(path, wanted, columns, sheet)
    if not len(table.rows):
        raise WardfedError(f"{path} has a header and no rows")
    return table, has_header


def _first_row(path: Path) -> list[str]:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        line = file.readline(_LONGEST_LINE)
    separator = next((mark for mark in "\t;|" if mark in line), ",")
    return [cell.strip() for row in csv.reader([line], delimiter=separator) for cell in row]


def _is_data(row: list[str]) -> bool:
    """Numbers after the first cell, which may be a class; but not columns named 0, 1, 2."""
    counting = [[str(first + place) for place in range(len(row) - 1)] for first in (0, 1, 2)]
    return any(row[1:]) and all(map(_NUMBER.fullmatch, row[1:])) and row[1:] not in counting


def column_named(table: Table, name: str) -> str | None:
    return next((column for column in table.cells.columns if folded(column) == folded(name)), None)


def texts_of(table: Table, name: str) -> list[str]:
    if (column := column_named(table, name)) is None:
        some = ", ".join(map(repr, table.cells.columns[:8]))
        raise WardfedError(f"{table.path} has no column {name!r}. Its columns start with {some}")
    return [cell.strip() for cell in table.cells[column].cast(str).fill_null("")]


def named_files(table: Table, column: str, files: Sequence[Path]) -> list[Path]:
    """The file of each row, named by its path from the table or by itself, with any suffix."""
    known: dict[str, set[Path]] = defaultdict(set)
    for file in files:
        within = file.relative_to(table.path.parent)
        for name in (within, within.with_suffix(""), file.name, file.stem):
            known[str(name)].add(file)
    found = []
    for row, name in zip(table.rows, texts_of(table, column), strict=True):
        path = Path(name.replace("\\", "/"))
        matches = known.get(str(path), set())
        if (table.path.parent / path) in matches or (not matches and _is_elsewhere(table, path)):
            matches = {table.path.parent / path}
        if len(matches) != 1:
            problem = f"{len(matches)} files: give its path" if matches else "no image or record"
            raise WardfedError(f"{table.path}, row {row}: {name!r} names {problem}")
        found.append(next(iter(matches)))
    return found


def _is_elsewhere(table: Table, path: Path) -> bool:
    return (file := table.path.parent / path).is_file() and is_example(file)
