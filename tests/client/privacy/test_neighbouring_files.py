"""One more patient's files change nothing about who the others are, or who is held out."""

import numpy as np
import pydicom
import pytest
from PIL import Image

from private_studies import BUDGET, private_cohort, written
from wardfed_client.contract import Site
from wardfed_client.models.kinds import read_cohort
from wardfed_client.settings.study import read_study
from wardfed_common.errors import WardfedError

FILES = 24


def write_image(stem, number, tags):
    """A PNG where there are no tags, and otherwise DICOM."""
    pixels = np.random.default_rng(number).integers(0, 255, (8, 8), np.uint8)
    stem.parent.mkdir(parents=True, exist_ok=True)
    if tags is None:
        return Image.fromarray(pixels).save(stem.with_suffix(".png"))
    file = pydicom.Dataset()
    file.file_meta = pydicom.FileMetaDataset()
    file.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    file.set_pixel_data(pixels, "MONOCHROME2", 8)
    file.update(tags)
    return file.save_as(stem.with_suffix(".dcm"), enforce_file_format=True)


def hospital(folder, tags_of, holdout=0.5, **data):
    """Both class folders use the same names."""
    for k in range(FILES):
        write_image(folder / f"data/{k % 2}/{k // 2:02}", k, tags_of(k))
    data |= {"classes": [0, 1], "holdout": holdout}
    table = {"name": "s", "data": data, "model": {"kind": "cnn"}}
    return written(folder / "study.toml", table | {"privacy": BUDGET}), folder / "data"


@pytest.mark.parametrize(
    ("tags_of", "patients"),
    [
        (lambda k: {"PatientID": f"p{k // 3}", "StudyInstanceUID": f"1.2.3.{k}"}, 8),
        (lambda k: {"StudyInstanceUID": f"1.2.3.{k // 3}"}, 8),
        (lambda k: {"PatientID": "p"} if k < 12 else {}, 13),
        (lambda k: {"PatientID": "p", "StudyInstanceUID": f"1.2.3.{k}"} if k else {}, 2),
        (lambda k: {}, FILES),
        (lambda k: None, FILES),
    ],
    ids=["ids", "examinations", "one id", "one id with examinations", "no tags", "photos"],
)
def test_one_more_patient_leaves_the_others_as_they_were(tmp_path, tags_of, patients):
    study, data = hospital(tmp_path, tags_of)
    before = private_cohort(study, data, tmp_path)
    for k in (98, 99):
        write_image(data / f"1/{k}", k, {"PatientID": "new", "StudyInstanceUID": f"1.2.4.{k}"})
    after = private_cohort(study, data, tmp_path)
    together = [each.patient[:FILES, None] == each.patient[:FILES] for each in (before, after)]
    np.testing.assert_array_equal(*together)
    np.testing.assert_array_equal(before.plain.is_held, after.plain.is_held[:FILES])
    assert (len(set(before.patient)), len(set(after.patient))) == (patients, patients + 1)


@pytest.mark.parametrize("holdout", [0, 0.5])
def test_a_placeholder_for_every_patient_is_refused_when_the_data_is_checked(tmp_path, holdout):
    def tags_of(k):
        return {"PatientID": "Anonymous", "StudyInstanceUID": f"1.2.3.{k}"}

    study, data = hospital(tmp_path, tags_of, holdout)
    with pytest.raises(WardfedError, match="would count as one patient"):
        read_cohort(Site("a", read_study(study), study, data))


def test_examples_of_several_sizes_need_the_study_to_give_one(tmp_path):
    study, data = hospital(tmp_path, lambda k: None)
    Image.new("L", (12, 12)).save(data / "1/99.png")
    with pytest.raises(WardfedError, match="differ in size"):
        read_cohort(Site("a", read_study(study), study, data))
    assert private_cohort(*hospital(tmp_path, lambda k: None, size=[8, 8]), tmp_path).width
