"""Writes pictures and signals as users save them, and reads them back as a hospital does."""

from pathlib import Path

import numpy as np
import pydicom
import wfdb
from PIL import Image
from pydicom.dataset import Dataset, FileMetaDataset

from network_studies import CNN, TWO, cohort_of, write_study

SAMPLES = Path(pydicom.data.__file__).parent / "test_files"
PICTURE = np.arange(12 * 16, dtype=np.uint8).reshape(12, 16)


def write_dicom(path, stored, meaning="MONOCHROME2", bits=None, **tags):
    file = Dataset()
    file.file_meta = FileMetaDataset()
    file.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    file.set_pixel_data(stored, meaning, bits or 8 * stored.itemsize)
    file.update(tags)
    path.parent.mkdir(parents=True, exist_ok=True)
    file.save_as(path, enforce_file_format=True)
    return path


def write_png(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)
    return path


def write_record(folder, name, millivolts, leads, rate=100, unit="mV"):
    folder.mkdir(exist_ok=True)
    values, count = millivolts.T * (1000 if unit == "uV" else 1), len(leads)
    wfdb.wrsamp(
        name, rate, [unit] * count, leads, values, fmt=["16"] * count, write_dir=str(folder)
    )


def read(tmp_path, path, data=TWO, columns=None, model=CNN):
    """A hospital's examples at the network's size, and their labels."""
    cohort = cohort_of(write_study(tmp_path / "study", data, model), path, columns=columns)
    found = cohort.found.store
    return found.take(cohort.used).numpy(), found.examples.labels[cohort.used]


def item(**tags):
    file = Dataset()
    file.update(tags)
    return [file]
