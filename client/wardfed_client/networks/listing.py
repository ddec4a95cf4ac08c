"""Finds what a path holds: an .npz, a table, or files with their labels."""

import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from wardfed_client.tables.files import PARQUET, TEXT, WORKBOOKS, Table
from wardfed_common.errors import WardfedError
from wardfed_common.logs import log
from wardfed_common.names import quoted
from wardfed_common.study_model import folded

PHOTOS = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp")
DICOM = (".dcm", ".dicom", ".ima")
RECORD = ".hea"
TABLES = (*TEXT, *WORKBOOKS, *PARQUET)
LABEL = "label"

_DICOM_MARK = 128  # where a DICOM file says so
_OTHER_IMAGES = (".webp", ".gif", ".jfif", ".jp2", ".heic", ".avif", ".pgm", ".nii", ".gz", ".npy")


def locate(path: Path) -> tuple[Path | None, list[Path]]:
    """The .npz or table at a path, if there is one, and the images or records under it, sorted."""
    if not path.exists():
        raise WardfedError(f"cannot read {path}: there is no such file or folder")
    if not path.is_dir():
        return (None, [path]) if is_example(path) else (path, [])
    everything = _walk(path)
    files = [*filter(is_example, everything)]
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
    others = [file for file in everything if file.suffix.lower() in _OTHER_IMAGES]
    if others and not found:
        log.warning(
            f"{len(others):,} files are left out, as {others[0].suffix.lower()} cannot be read: "
            f"convert {others[0]} and the like to PNG"
        )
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


def is_dicom(example: Path) -> bool:
    return example.suffix.lower() not in (*PHOTOS, RECORD)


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


def column_named(table: Table, name: str) -> str | None:
    return next((column for column in table.cells.columns if folded(column) == folded(name)), None)


def column_of(table: Table, name: str) -> str:
    if (column := column_named(table, name)) is None:
        some = quoted(table.cells.columns, 8)
        raise WardfedError(f"{table.path} has no column {name!r}. Its columns start with {some}")
    return column


def texts_of(table: Table, name: str) -> list[str]:
    return [cell.strip() for cell in table.cells[column_of(table, name)].cast(str).fill_null("")]


def named_files(table: Table, column: str, files: Sequence[Path]) -> list[Path]:
    """The file of each row, named by its path from the table or by itself, with any suffix.

    A name with no exact match may take a file that no other row has, if they are `_alike`.
    """
    folder, texts = table.path.parent, texts_of(table, column)
    known: dict[str, set[Path]] = defaultdict(set)
    for file in files:
        within = file.relative_to(folder)
        for name in map(str, (within, within.with_suffix(""), file.name, file.stem)):
            known[name].add(file)

    def exactly(path: Path) -> set[Path]:
        matches = known.get(str(path), set())
        is_path = folder / path in matches or (not matches and _is_elsewhere(folder / path))
        return {folder / path} if is_path else matches

    paths = [Path(text.replace("\\", "/")) for text in texts]
    found = [*map(exactly, paths)]
    if not all(found):
        taken, spare = set().union(*found), defaultdict[str, set[Path]](set)
        for name, matches in known.items():
            spare[_alike(name)] |= matches - taken
        found = [each or spare[_alike(str(path))] for each, path in zip(found, paths, strict=True)]
    for row, text, matches in zip(table.rows, texts, found, strict=True):
        if len(matches) != 1:
            problem = f"{len(matches)} files: give its path" if matches else "no image or record"
            raise WardfedError(f"{table.path}, row {row}: {text!r} names {problem}")
    return [file for (file,) in found]


def _alike(name: str) -> str:
    """Windows ignores letter case, and Excel turns 007 into 7."""
    return name.lstrip("0").zfill(1) if name.isdecimal() else folded(name)


def _is_elsewhere(file: Path) -> bool:
    return file.is_file() and is_example(file)
