"""Sorts the files under a folder into examples, what is plainly none, and what might be one."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from wardfed_common.errors import WardfedError

RECORD = ".hea"
_PHOTOS = (".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".tif", ".tiff", ".bmp")
_DICOM = (".dcm", ".dicom", ".ima")
_START = 1024  # bytes, which hold a DICOM file's mark and class
_NO_EXAMPLE = re.compile(
    r"(read_?me|licen[cs]e|copying|changes|changelog|version|lockfile|records(-\w+)?|annotators"
    r"|(md5|sha\d*|check)sums?|dicomdir|icon\r|~\$.*|.*:zone\.identifier"
    r"|.*\.(txt|md|rst|rtf|pdf|docx?|odt|pptx?|html?|css|xml|json|ya?ml|toml|ini|inf|cfg|log|bib"
    r"|csv|tsv|xls[xmb]?|ods|parquet|md5|sha\d*|sfv|db|lnk|url|ico|exe|dll|jar|bat|cmd|sh|js|py"
    r"|pyc|ipynb|r|m))",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Sorted:
    examples: list[Path]
    """Pictures, and the headers of whole records."""
    unread: list[Path]
    """Of no kind that can be read, and not plainly something else."""
    aside: list[Path]
    """Documents, programs, annotations, whatever is hidden, and second links to a folder."""


def sort_files(folder: Path) -> Sorted:
    files, aside = _walk(folder)
    found, headers = Sorted([], [], aside), [*filter(is_record, files)]
    parts, stems = _parts_of(headers), {_stem(header) for header in headers}
    for file in files:
        if parts and file in parts:
            continue
        verdict = is_example(file)
        if verdict is None and _stem(file) in stems:  # a record's annotations
            verdict = False
        {True: found.examples, None: found.unread, False: found.aside}[verdict].append(file)
    return found


def is_record(example: Path) -> bool:
    return example.suffix.lower() == RECORD


def is_example(file: Path) -> bool | None:
    """None where nothing says. Scanners give DICOM files any name."""
    suffix = file.suffix.lower()
    if suffix in (*_PHOTOS, RECORD):
        return True
    with suppress(OSError):
        if file.is_file() and is_dicom(start := start_of(file)):
            from wardfed_client.data.examples.dicom import is_document

            return not is_document(file, start)
    if suffix in _DICOM:
        return True
    return False if _NO_EXAMPLE.fullmatch(file.name) else None


def start_of(file: Path) -> bytes:
    with file.open("rb", buffering=0) as opened:
        return opened.read(_START)


def is_dicom(start: bytes) -> bool:
    """It has the mark, or begins with an element of group 2 or 8 and soon names a DICOM class."""
    is_bare = start[:2] in (b"\2\0", b"\x08\0", b"\0\x08") and b"1.2.840.10008." in start
    return is_bare or start[128:132] == b"DICM"


def _parts_of(headers: list[Path]) -> set[Path]:
    """The records' segments and signal files."""
    parts: set[Path] = set()
    for header in headers:
        from wardfed_client.data.examples.wfdb_records import files_of

        with suppress(WardfedError):  # it is named if it is used
            parts.update(files_of(header)[1:])
    return parts


def _stem(file: Path) -> str:
    return str(file).removesuffix(file.suffix).lower()


def _walk(folder: Path) -> tuple[list[Path], list[Path]]:
    """The files in order, and what was passed over."""
    found: list[Path] = []
    passed: list[Path] = []
    seen: set[Path] = set()
    for above, folders, names in os.walk(folder, onerror=_fail, followlinks=True):
        if (real := Path(above).resolve()) in seen:
            passed.append(Path(above))
            folders.clear()
            continue
        seen.add(real)
        hidden = {name for name in (*folders, *names) if name[0] == "." or name == "__MACOSX"}
        folders[:] = sorted({*folders} - hidden)
        found += [Path(above, name) for name in names if name not in hidden]
        passed += [Path(above, name) for name in sorted(hidden)]
    return sorted(found), passed


def _fail(error: OSError) -> None:
    raise WardfedError(f"cannot read {error.filename}: {error.strerror}")
