"""A data set as examples that are read on demand, with their labels and patients."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import isfinite, nan
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from wardfed_client.networks import arrays, listing
from wardfed_client.networks.form import Example, Kind
from wardfed_client.networks.listing import LABEL, column_named, texts_of
from wardfed_client.tables.cells import ALWAYS_MISSING, read_numbers
from wardfed_client.tables.files import Table, read_table
from wardfed_client.tables.own_names import OwnNames, read_own_names
from wardfed_client.tables.rows import read_features, read_rows
from wardfed_common.errors import WardfedError
from wardfed_common.fixed_point import Vector
from wardfed_common.logs import log
from wardfed_common.study_model import EVERY_COLUMN, Data, codes_of, folded, folded_code

MOST_EXAMPLES = 10_000_000

Purpose = Literal["train", "evaluate", "predict"]
Indices = NDArray[np.intp]


@dataclass(frozen=True)
class Examples:
    kind: Kind
    read: Callable[[int], Example]
    name: Callable[[int], str]
    """For messages."""
    labels: Vector
    """The place of each class in the study's list, or a number; NaN where there is none."""
    patients: Sequence[str] = ()
    files: Sequence[Path] = ()
    validation_from: int = MOST_EXAMPLES
    """The examples from here on are the file's own validation set."""

    def __len__(self) -> int:
        return len(self.labels)


@dataclass(frozen=True)
class _Request:
    data: Data
    own: OwnNames
    purpose: Purpose
    samples: int

    def column(self, name: str) -> str:
        return self.own.names.get(name, name)

    @property
    def patient(self) -> str | None:
        return self.data.patient if self.purpose == "train" else None


def read_examples(
    path: Path, data: Data, columns: Path | None, purpose: Purpose, samples: int = 0
) -> Examples:
    """A table with no header has its labels first, unless it has only a model's `samples`."""
    data = data.model_copy(update={"label": data.label or LABEL})
    # A columns file may rename the columns of files and patients too.
    extra = (*data.numeric, data.file, *filter(None, [data.patient]))
    own = read_own_names(columns, data.model_copy(update={"numeric": extra}))
    request = _Request(data, own, purpose, samples)
    if data.features:
        examples = _from_features(path, columns, request)
    else:
        index, files = listing.locate(path)
        if index is None:
            examples = _from_folders(path, files, request)
        elif index.suffix.lower() == ".npz":
            examples = _from_arrays(index, request)
        else:
            examples = _from_table(index, files, request)
    if not 0 < len(examples) <= MOST_EXAMPLES:
        raise WardfedError(f"{path} has {len(examples):,} examples, not 1 to {MOST_EXAMPLES:,}")
    if "" in examples.patients:
        raise WardfedError(f"{examples.name(examples.patients.index(''))} has no {data.patient}")
    return examples


def labelled(examples: Examples, data: Data) -> Indices:
    missing = np.isnan(examples.labels)
    if missing.all() or (missing.any() and data.missing == "refuse"):
        raise WardfedError(
            f"{examples.name(int(missing.argmax()))} has no label, and {missing.sum():,} of "
            f'{len(missing):,} lack one. Complete them, or agree on missing = "drop" under [data]'
        )
    if missing.any():
        log.info(f"{missing.sum():,} examples have no label, and are left out")
    return np.flatnonzero(~missing)


def _from_arrays(path: Path, request: _Request) -> Examples:
    keys = arrays.keys_of(path)
    prefixes: tuple[str, ...] = ("", "train_", "val_")
    if request.purpose != "train":
        there = (
            p for p in ("", "test_", "val_", "train_") if {p + "images", p + "signals"} & {*keys}
        )
        prefixes = (next(there, ""),)
    found = arrays.read_parts(path, prefixes)
    first = next(iter(found.values()))
    parts = [first, found["val_"]] if "val_" in found and first.prefix != "val_" else [first]
    if first.prefix and request.purpose != "train":
        log.info(f"using {first.prefix}{first.kind} of {path}")
    count = len(first.values)

    def name(index: int) -> str:
        part, place = (first, index) if index < count else (parts[1], index - count)
        return f"{path}, {part.prefix}{part.kind}[{place}]"

    def read(index: int) -> Example:
        return first.example(index) if index < count else parts[1].example(index - count)

    def texts(key: str) -> list[str]:
        return [text for part in parts for text in part.texts(key)]

    labels = np.full(count, nan)
    if request.purpose != "predict":
        key = request.column(request.data.label)
        key = key if first.prefix + key in keys else "labels"
        labels = _labels(texts(key), name, request)
    patients = texts(request.column(request.patient)) if request.patient else []
    return Examples(first.kind, read, name, labels, patients, validation_from=count)


def _from_folders(folder: Path, files: Sequence[Path], request: _Request) -> Examples:
    if request.patient:
        raise WardfedError(
            f"data.patient needs a table of files in {folder}, with that column. Without the "
            "setting, DICOM files are grouped by their PatientID"
        )
    examples = _from_files(files, request.data)
    if request.purpose == "predict":
        return examples
    names = listing.class_folders(folder, files)
    return replace(examples, labels=_labels(names, examples.name, request))


def _from_files(files: Sequence[Path], data: Data) -> Examples:
    is_record = {file.suffix.lower() == listing.RECORD for file in files}
    if len(is_record) > 1:
        raise WardfedError(f"there are both images and WFDB records, from {files[0]} on")
    reader: Callable[[Path], Example]
    if True in is_record:
        from wardfed_client.networks.records import read_record

        reader = partial(read_record, data=data)
    else:
        from wardfed_client.networks.pictures import read_picture

        reader = read_picture
    return Examples(
        "signals" if True in is_record else "images",
        lambda index: reader(files[index]),
        lambda index: str(files[index]),
        np.full(len(files), nan),
        files=files,
    )


def _from_table(path: Path, files: Sequence[Path], request: _Request) -> Examples:
    """A table either lists files, or has a signal in each row."""
    data, own = request.data, request.own
    table, has_header = listing.open_table(path, own.columns or data.columns, own.sheet)
    label, file = request.column(data.label), request.column(data.file)

    def row(index: int) -> str:
        return f"{path}, row {table.rows[index]}"

    if files or column_named(table, file):
        files = files or listing.files_under(path.parent)
        named = listing.named_files(table, file, files)
        if unnamed := len(set(files) - set(named)):
            log.info(f"{unnamed:,} files are not in {path}, and are left out")
        examples = _from_files(named, data)
    else:
        is_unlabelled = request.purpose == "predict" and table.cells.width == request.samples
        label = label if has_header or is_unlabelled else "1"
        others = [label, *map(request.column, filter(None, [data.patient]))]
        signals = _signals(table, others, own)
        examples = Examples(
            "signals", lambda i: Example(signals[i]), row, np.full(len(signals), nan)
        )
    if request.purpose != "predict":
        examples = replace(examples, labels=_labels(texts_of(table, label), row, request))
    if request.patient:
        examples = replace(examples, patients=texts_of(table, request.column(request.patient)))
    return examples


def _signals(table: Table, others: Sequence[str], own: OwnNames) -> NDArray[np.float32]:
    """The samples' columns are named alike, and go in the order of the numbers in their names."""
    names = [name for name in table.cells.columns if folded(name) not in map(folded, others)]
    stems = [re.sub(r"\d+", "#", folded(name)) for name in names]
    usual = max(set(stems), key=lambda stem: (stems.count(stem), stem), default="")
    if odd := [n for n, stem in zip(names, stems, strict=True) if stem != usual or "#" not in stem]:
        raise WardfedError(
            f"{table.path}: the column {odd[0]!r} is not the label, the patient, the file or a "
            "numbered sample of a signal. Name it in data.label, data.patient or data.file; for "
            "a table of features, list them in data.numeric and data.categorical"
        )
    if not names:
        raise WardfedError(f"{table.path} has no samples beside its label")
    names.sort(key=lambda name: [int(digits) for digits in re.findall(r"\d+", name)])
    missing = set(map(folded_code, ALWAYS_MISSING))
    numbers = read_numbers(table, dict.fromkeys(names, missing), own.decimal)
    return np.stack([numbers[name] for name in names], axis=1, dtype=np.float32)[:, None]


def _from_features(path: Path, columns: Path | None, request: _Request) -> Examples:
    data, own, patient = request.data, request.own, request.patient
    if patient:  # read as one more column of levels, it follows the rows that are kept
        header = own.columns or (data.columns and [*map(request.column, data.columns)])
        table = read_table(path, {patient: request.column(patient)}, header, own.sheet)
        codes = {*map(folded_code, texts_of(table, patient))} - {*map(folded_code, ALWAYS_MISSING)}
        levels = sorted(codes)
        data = data.model_copy(update={"categorical": data.categorical | {patient: tuple(levels)}})
    if request.purpose == "predict":
        values = read_features(path, data, columns)
    else:
        values = read_rows(path, data, "mlp", columns).columns
    rows = np.stack([values[name] for name in request.data.features], axis=1, dtype=np.float32)
    return Examples(
        "table",
        lambda index: Example(rows[index][None]),
        lambda index: f"{path}, usable row {index + 1}",
        values.get(data.label, np.full(len(rows), nan)),
        [levels[int(place)] for place in values[patient]] if patient else [],
    )


def _labels(texts: Sequence[str], name: Callable[[int], str], request: _Request) -> Vector:
    data, own = request.data, request.own
    sources = (data.missing_codes, own.missing_codes)
    missing = [c for s in sources for key in (data.label, EVERY_COLUMN) for c in s.get(key, ())]
    meanings = dict.fromkeys(map(folded_code, (*ALWAYS_MISSING, *missing)), nan)
    classes = data.classes or ()
    for place, (title, codes) in enumerate(zip(classes, codes_of(classes), strict=True)):
        meanings |= dict.fromkeys(map(folded_code, (title, *codes)), place)
    for title, codes in own.levels.get(data.label, {}).items():
        if folded_code(title) not in meanings:
            raise WardfedError(f"the columns file maps {title!r}, which is not in data.classes")
        meanings |= dict.fromkeys(map(folded_code, codes), meanings[folded_code(title)])
    found = {}
    for text in dict.fromkeys(texts):
        number = _number(text)
        code = folded_code(f"{number:.15g}" if isfinite(number) else text)
        code = folded_code(text) if folded_code(text) in meanings else code
        if code not in meanings and (classes or not isfinite(number)):
            expected = f"one of {', '.join(classes)}" if classes else "a number: list data.classes"
            raise WardfedError(f"{name(texts.index(text))}: the label {text!r} is not {expected}")
        found[text] = meanings.get(code, number)
    return np.array([found[text] for text in texts], float)


def _number(text: str) -> float:
    """NumPy's savetxt writes the class 1 as 1.000000000000000000e+00."""
    try:
        return float(text.replace(",", "."))
    except ValueError:
        return nan
