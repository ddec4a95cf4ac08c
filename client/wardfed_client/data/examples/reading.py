"""A data set as examples that are read on demand, with their labels and patients."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from math import nan
from pathlib import Path
from typing import Literal

import numpy as np

from wardfed_client.data.examples import arrays, listing
from wardfed_client.data.examples.file_kinds import is_record
from wardfed_client.data.examples.findings import findings_in, findings_of
from wardfed_client.data.examples.form import NOBODY, Example, Identifiers, Indices, Kind
from wardfed_client.data.examples.labels import are_classes, labels_from, labels_in
from wardfed_client.data.examples.listing import LABEL, texts_of
from wardfed_client.data.examples.scans import Scans, are_volumes, classes_of, scans_in
from wardfed_client.data.examples.signal_gaps import bridged
from wardfed_client.data.examples.signal_table import FIRST_COLUMN, signals_in, whole_table
from wardfed_client.data.tables.cells import ALWAYS_MISSING
from wardfed_client.data.tables.files import Table, read_table
from wardfed_client.data.tables.headers import spelling_in
from wardfed_client.data.tables.own_names import OwnNames, read_own_names
from wardfed_client.data.tables.patients import patient_place
from wardfed_client.data.tables.rows import Rows, read_features, read_rows
from wardfed_client.settings.data import Data
from wardfed_client.settings.spelling import folded_code
from wardfed_common.crypto.fixed_point import Vector
from wardfed_common.errors import WardfedError
from wardfed_common.logs import log

MOST_EXAMPLES = 10_000_000

Purpose = Literal["train", "evaluate", "predict"]


@dataclass(frozen=True)
class Examples:
    kind: Kind
    read: Callable[[int], Example]
    name: Callable[[int], str]
    """For messages."""
    labels: Vector
    """The place of each class in the study's list, or a number; NaN where there is none.

    With findings, a row of them for each example."""
    patients: Sequence[str] = ()
    """As folded codes, so that P1 and p1, or 007 and 7, are one."""
    files: Sequence[Path] = ()
    identifiers: Callable[[int], Identifiers] = lambda index: NOBODY
    classes_in: Path | None = None
    """The folder of class folders, if that is where the files are."""
    validation_from: int = MOST_EXAMPLES
    """The examples from here on are the file's own validation set."""
    table: Rows | None = None
    """Where the examples are a table's rows."""
    patient_column: str | None = None
    """As `OwnNames.patient_column` gives it."""

    def __len__(self) -> int:
        return len(self.labels)


@dataclass(frozen=True)
class _Options:
    data: Data
    own: OwnNames
    purpose: Purpose
    samples: int
    is_format_1: bool
    private: bool
    by_slice: bool

    @property
    def patient(self) -> str | None:
        """The column that must be read to know the patients."""
        return self.own.patient_column(self.data) if self.purpose == "train" else None

    @property
    def header(self) -> Sequence[str] | None:
        """For a file that has none."""
        return self.own.columns or [*map(self.own.column, self.data.columns or ())] or None


def read_examples(
    path: Path,
    data: Data,
    columns: Path | None,
    purpose: Purpose,
    samples: int = 0,
    is_format_1: bool = False,
    *,
    private: bool = False,
    by_slice: bool = False,
) -> Examples:
    """`samples`, the length of its signals, and `is_format_1` are of a saved model.

    A DICOM series is one example, unless `by_slice` or a size with two sides asks for pictures.
    """
    data = data.model_copy(update={"label": data.label or LABEL})
    own, by_slice = read_own_names(columns, data), by_slice or len(data.size) == 2
    options = _Options(data, own, purpose, samples, is_format_1, private, by_slice)
    if data.features:
        examples = _from_features(path, columns, options)
    else:
        index, files = listing.locate(path)
        if index is None:
            examples = _from_folders(path, files, options)
        elif index.suffix.lower() == ".npz":
            examples = _from_arrays(index, options)
        else:
            examples = _from_table(index, files, options)
    _check_count(path, len(examples))
    if examples.kind == "signals" and not examples.files:
        read, rate = examples.read, data.sampling_rate or 0
        examples = replace(examples, read=lambda index: _with_bridges(read(index), rate))
    patients = [*map(cache(folded_code), examples.patients)]
    if "" in patients:
        raise WardfedError(f"{examples.name(patients.index(''))} has no {options.patient}")
    return replace(examples, patients=patients, patient_column=options.patient)


def labelled(examples: Examples, data: Data) -> Indices:
    missing = np.isnan(examples.labels).reshape(len(examples), -1).min(axis=1)
    if missing.all() or (missing.any() and data.missing == "refuse" and not data.findings):
        raise WardfedError(
            f"{examples.name(int(missing.argmax()))} has no label, and {missing.sum():,} of "
            f'{len(missing):,} lack one. Complete them, or agree on missing = "drop" under [data]'
        )
    if missing.any():
        log.info(f"{missing.sum():,} examples have no label, and are left out")
    return np.flatnonzero(~missing)


def _with_bridges(signal: Example, rate: int) -> Example:
    if not np.isnan(signal.values).any():
        return signal
    leads, had_gaps = zip(*(bridged(lead, rate) for lead in signal.values), strict=True)
    return Example(np.stack(leads), is_bridged=any(had_gaps))


def _check_count(path: Path, count: int) -> None:
    if not 0 < count <= MOST_EXAMPLES:
        raise WardfedError(f"{path} has {count:,} examples, not 1 to {MOST_EXAMPLES:,}")


def _from_arrays(path: Path, options: _Options) -> Examples:
    keys = arrays.keys_of(path)
    prefixes: tuple[str, ...] = ("", "train_", "val_")
    if options.purpose != "train":
        there = (p for p in ("", "test_", "val_", "train_") if arrays.has_subset(keys, p))
        prefixes = (next(there, ""),)
    found = arrays.read_subsets(path, prefixes)
    first = next(iter(found.values()))
    parts = [first, found["val_"]] if "val_" in found and first.prefix != "val_" else [first]
    if first.prefix and options.purpose != "train":
        log.info(f"using {first.prefix}{first.key} of {path}")
    count = len(first.values)
    _check_count(path, sum(len(part.values) for part in parts))  # before a label is read for each

    def name(index: int) -> str:
        part, place = (first, index) if index < count else (parts[1], index - count)
        return f"{path}, {part.prefix}{part.key}[{place}]"

    def read(index: int) -> Example:
        return first.example(index) if index < count else parts[1].example(index - count)

    def texts(key: str, several: bool = False) -> list[str]:
        return [text for part in parts for text in part.texts(key, several)]

    labels = np.full(count, nan)
    if options.purpose != "predict":
        key = options.own.column(options.data.label)
        key = key if arrays.key_named(path, first.prefix + key) else "labels"
        if options.data.findings:
            labels = findings_of(texts(key, several=True), path, name, options.data, options.own)
        else:
            labels = labels_from(texts(key), name, options.data, options.own)
    patients = texts(options.patient) if options.patient else []
    return Examples(first.kind, read, name, labels, patients, validation_from=count)


def _from_folders(folder: Path, files: Sequence[Path], options: _Options) -> Examples:
    if options.patient:
        raise WardfedError(
            f"data.patient needs a table of files in {folder}, with that column. Without the "
            "setting, files are grouped by their DICOM headers or their folders"
        )
    scans = {} if options.by_slice else scans_in(files)
    examples = replace(_from_files([*scans] or files, options, scans), classes_in=folder)
    if options.purpose == "predict":
        return examples
    if options.data.findings:
        raise WardfedError(f"data.findings needs a table of files in {folder}, with their findings")
    names = classes_of(folder, scans) if scans else listing.class_folders(folder, files)
    return replace(examples, labels=labels_from(names, examples.name, options.data, options.own))


def _from_files(files: Sequence[Path], options: _Options, scans: Scans) -> Examples:
    are_records = {*map(is_record, files)}
    if len(are_records) > 1:
        raise WardfedError(f"there are both images and WFDB records, from {files[0]} on")
    reader: Callable[[Path], Example]
    kind: Kind = "signals" if True in are_records else "images"
    if scans or (kind == "images" and are_volumes(files)):
        from wardfed_client.data.examples.volumes import read_scan

        kind, reader = "volumes", lambda path: read_scan(path, scans.get(path, ()))
    elif kind == "signals":
        from wardfed_client.data.examples.wfdb_records import read_record

        reader = partial(read_record, data=options.data, is_format_1=options.is_format_1)
    else:
        from wardfed_client.data.examples import format_1_pictures, pictures

        is_old = options.is_format_1
        reader = format_1_pictures.picture_reader() if is_old else pictures.read_picture
    seen: list[Identifiers | None] = [None] * len(files)  # so that no header is parsed twice

    def read(index: int) -> Example:
        example = reader(files[index])
        seen[index] = example.identifiers
        return example

    return Examples(
        kind,
        read,
        lambda index: str(files[index]),
        np.full(len(files), nan),
        files=files,
        identifiers=lambda index: seen[index] or read(index).identifiers,
    )


def _from_table(path: Path, files: Sequence[Path], options: _Options) -> Examples:
    """A table either lists files, or has a signal in each row."""
    data, own, column = options.data, options.own, options.own.column
    is_labelled, label = options.purpose != "predict", column(data.label)
    table, has_header = _open(path, files, options)
    if spelling_in(table.cells.columns, column(data.file)):
        files = files or listing.files_under(path.parent)
        named = listing.named_files(table, column(data.file), files)
        if unnamed := sum(map({*named}.isdisjoint, ((file, *file.parents) for file in files))):
            log.info(f"{unnamed:,} files are not in {path}, and are left out")
        examples = _with_listed_patients(_from_files(named, options, {}), table)
    else:
        if not has_header and (is_labelled or _starts_with_labels(table, options)):
            label = FIRST_COLUMN
        others = [label, own.patient_column(data) or label, *map(column, data.findings)]
        signals = signals_in(table, others, own.decimal)
        examples = Examples(
            "signals",
            lambda index: Example(signals[index]),
            lambda index: f"{path}, row {table.rows[index]}",
            np.full(len(signals), nan),
        )
    if is_labelled:
        found = (
            findings_in(table, data, own) if data.findings else labels_in(table, label, data, own)
        )
        examples = replace(examples, labels=found)
        _check_one_label_each(examples, table)
    if options.patient:
        examples = replace(examples, patients=texts_of(table, options.patient))
    return examples


def _with_listed_patients(examples: Examples, table: Table) -> Examples:
    """A column whose name says that it has the patients stands in for a header that has none."""
    if (cells := table.identifiers) is None:
        return examples
    missing = {*map(folded_code, (*ALWAYS_MISSING, str(None)))}

    def identifiers(index: int) -> Identifiers:
        own, code = examples.identifiers(index), folded_code(str(cells[index]))
        return own if any(own) or code in missing else (code, "")

    return replace(examples, identifiers=identifiers)


def _open(path: Path, files: Sequence[Path], options: _Options) -> tuple[Table, bool]:
    """A list of files is found by the study's names, whatever stands above or beside them."""
    data, header = options.data, options.header
    label = data.label if options.purpose != "predict" else None
    names = [*map(options.own.column, filter(None, [data.file, label]))]
    names += filter(None, [options.patient])
    own, private, wanted = options.own, options.private, dict(zip(names, names, strict=True))
    patient = partial(patient_place, taken=[*names, "id"])  # here, that is a picture's
    try:
        if data.findings and label:
            return read_table(path, None, header, names[0], own=own, patient=patient), True
        return read_table(path, wanted, header, own=own, private=private, patient=patient), True
    except WardfedError:
        if files:
            raise
        table, has_header = whole_table(
            path, options.own.column(data.label), header, own=own, private=private
        )
        if spelling_in(table.cells.columns, names[0]):
            raise
        return table, has_header


def _starts_with_labels(table: Table, options: _Options) -> bool:
    """Of signals to predict, with no header. Where the model cuts or pads, width says nothing."""
    if options.data.size and options.data.classes:
        return are_classes(texts_of(table, FIRST_COLUMN), options.data, options.own)
    return table.cells.width != options.samples


def _check_one_label_each(examples: Examples, table: Table) -> None:
    firsts: dict[Path, int] = {}
    for index, file in enumerate(examples.files):
        first = firsts.setdefault(file, index)
        if np.any(abs(examples.labels[first] - examples.labels[index]) > 0):
            raise WardfedError(
                f"{table.path}: rows {table.rows[first]} and {table.rows[index]} give {file} "
                "different labels. Keep one row each; for several labels, list data.findings"
            )


def _from_features(path: Path, columns: Path | None, options: _Options) -> Examples:
    data, table = options.data, None
    if options.purpose != "predict":
        training = options.purpose == "train"
        table = read_rows(path, data, columns, training=training, private=options.private)
    values = table.columns if table else read_features(path, data, columns)
    rows = np.stack([values[name] for name in data.features], axis=1, dtype=np.float32)
    labels = values.get(data.label, np.full(len(rows), nan))
    if table and table.numbers is not None and data.findings:
        whole = read_table(
            path, None, options.header, options.own.column(data.features[0]), own=options.own
        )
        labels = findings_in(whole.only(np.isin(whole.rows, table.numbers)), data, options.own)
    return Examples(
        "table",
        lambda index: Example(rows[index][None]),
        lambda index: f"{path}, usable row {index + 1}",
        labels,
        table=table,
    )
