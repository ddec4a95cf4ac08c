"""`wardfed split` loses nothing, doubles nothing, and skews as asked."""

import numpy as np
import polars as pl
import pytest

from example_files import write_dicom, write_png, write_record
from harness import shared
from network_studies import TWO, cohort_of, pictures, saved, write_study
from wardfed_common.errors import WardfedError
from wardfed_deploy import cli
from wardfed_deploy.kits.federation import read_federation
from wardfed_deploy.simulation.split import Deal, split


@pytest.fixture
def table(tmp_path):
    rows = np.arange(3000)
    sites = np.array(["St. Olav's", "../up", "server", "Server"])[rows % 4]
    frame = pl.DataFrame({"id": rows, "who": rows // 5, "site": sites, "label": rows // 5 % 20})
    frame.write_csv(tmp_path / "all.csv")
    return tmp_path / "all.csv"


def frames(folder):
    return [pl.read_csv(file) for file in sorted(folder.glob("*.csv"))]


def test_by_a_column_with_names_that_are_safe(tmp_path, table):
    options = ["--by", "Site", "--local-servers", "2", "--out", str(tmp_path / "out")]
    assert cli.run(["split", str(table), *options]) == 0
    federation = read_federation(tmp_path / "out/federation.toml")
    names = [name for server in federation.local_servers.values() for name in server.hospitals]
    assert sorted(names) == sorted(file.stem for file in (tmp_path / "out").glob("*.csv"))
    assert [each["site"].n_unique() for each in frames(tmp_path / "out")] == [1] * 4
    assert pl.concat(frames(tmp_path / "out")).sort("id").equals(pl.read_csv(table))


def test_a_table_keeps_its_separator_and_so_its_doubts_about_thousands(tmp_path):
    rows = "".join(f"{site}\t1.250\tyes\n{site}\t980\tno\n" for site in "abc")
    (file := tmp_path / "all.tsv").write_text("site\tdose\tlabel\n" + rows)
    assert cli.run(["split", str(file), "--by", "site", "--out", str(tmp_path / "out")]) == 0
    assert (tmp_path / "out/a.csv").read_text() == "site\tdose\tlabel\na\t1.250\tyes\na\t980\tno\n"


def test_evenly_keeps_patients_whole_and_follows_the_seed(tmp_path, table):
    for name, seed in (("one", 0), ("again", 0), ("other", 1)):
        counts = split(table, tmp_path / name, Deal(6, patient="who", seed=seed))
        assert [*counts.values()] == [500] * 6
    one, again, other = (frames(tmp_path / name) for name in ("one", "again", "other"))
    assert one[0].equals(again[0]) and not one[0].equals(other[0])
    assert sum(each["who"].n_unique() for each in one) == 600


@pytest.mark.parametrize("alpha", [0.2, 5.0])
def test_the_skew_has_the_dirichlet_variance(tmp_path, table, alpha):
    split(table, tmp_path / "out", Deal(10, dirichlet=alpha))
    shares = (
        np.array([np.bincount(f["label"], minlength=20) for f in frames(tmp_path / "out")]) / 150
    )
    np.testing.assert_allclose(shares.sum(axis=0), 1)
    assert shares.var() == pytest.approx(
        0.09 * (150 + 10 * alpha) / 150 / (1 + 10 * alpha), rel=0.3
    )


def test_medmnists_test_set_stays_behind(tmp_path):
    parts = {"train": pictures(0, 90), "val": pictures(1, 30), "test": pictures(2, 30)}
    arrays = {f"{part}_{key}": v for part, each in parts.items() for key, v in each.items()}
    split(saved(tmp_path / "all.npz", arrays), tmp_path / "out", Deal(3, dirichlet=1.0))
    dealt = [dict(np.load(file)) for file in (tmp_path / "out").glob("*.npz")]

    def pairs(files, part):
        both = (zip(each[f"{part}_images"], each[f"{part}_labels"], strict=True) for each in files)
        return sorted((image.tobytes(), label) for each in both for image, label in each)

    assert all(pairs(dealt, part) == pairs([arrays], part) for part in ("train", "val"))
    assert not [key for each in dealt for key in each if key.startswith("test")]


@pytest.mark.parametrize("kind", ["folders", "records"])
def test_files_that_are_dealt_out_read_as_the_same_examples(tmp_path, kind):
    source, study = tmp_path / "all", write_study(tmp_path, TWO)
    for k, image in enumerate(pictures(0, 9)["images"]):
        if kind == "folders":
            write_png(source / str(k % 2) / f"{k}.png", image)
        else:
            write_record(source, f"r{k}", image[:2] / 100, ["I", "II"])
    if kind == "records":
        rows = "".join(f"r{k},{k % 2}\n" for k in range(9))
        (source / "index.csv").write_text(f"file,label\n{rows}")
    names = split(source, tmp_path / "out", Deal(3))
    keys = np.concatenate([cohort_of(study, tmp_path / "out" / name).row_keys for name in names])
    assert sorted(keys) == sorted(cohort_of(study, source).row_keys)


@pytest.mark.parametrize("is_listed", [False, True])
def test_dicom_files_of_one_patient_go_to_one_hospital(tmp_path, is_listed):
    for k, image in enumerate(pictures(0, 27)["images"]):
        write_dicom(tmp_path / f"all/0/{k // 3}-{k}.dcm", image, PatientID=f"p{k // 3}")
    if is_listed:
        rows = "".join(f"{k // 3}-{k},0\n" for k in range(27))
        (tmp_path / "all/labels.csv").write_text(f"Scans\nimage,label\n{rows}")
    options = ["--hospitals", "3", "--out", str(tmp_path / "out"), *["--file", "image"] * is_listed]
    assert cli.run(["split", str(tmp_path / "all"), *options]) == 0
    files = [*(tmp_path / "out").rglob("*.dcm")]
    assert len(files) == 27 and len({(file.parent, file.name[0]) for file in files}) == 9


def test_a_patient_goes_to_one_hospital_however_the_id_is_written(tmp_path):
    who = [f"{letter}{k}" for k in range(30) for letter in "pP"]
    pl.DataFrame({"who": who, "label": 0}).write_csv(file := tmp_path / "all.csv")
    split(file, tmp_path / "out", Deal(3, patient="who"))
    assert sum(f["who"].str.to_lowercase().n_unique() for f in frames(tmp_path / "out")) == 30
    file.write_text(file.read_text() + ",0\n")
    with pytest.raises(WardfedError, match="1 rows have no who"):
        split(file, tmp_path / "other", Deal(3, patient="who"))


def test_a_file_outside_the_lists_folder_is_named_before_anything_is_written(tmp_path):
    for name, image in zip(("all/a", "all/b", "c"), pictures(0)["images"], strict=False):
        write_png(tmp_path / f"{name}.png", image)
    (tmp_path / "all/labels.csv").write_text("file,label\na,0\nb,1\n../c.png,0\n")
    with pytest.raises(WardfedError, match="lies outside"):
        split(tmp_path / "all", tmp_path / "out", Deal(3))
    assert not (tmp_path / "out").exists()


def test_the_published_ecg_file_has_no_header_and_loses_no_beat(tmp_path):
    source, study = (
        shared("data/ecg/ECG5000_TRAIN.tsv"),
        write_study(tmp_path, {"classes": [1, 2, 3, 4, 5]}),
    )
    names = split(source, tmp_path / "out", Deal(5, dirichlet=0.5))
    keys = [cohort_of(study, tmp_path / "out" / f"{name}.csv").row_keys for name in names]
    assert sorted(np.concatenate(keys)) == sorted(cohort_of(study, source).row_keys)
    assert sum(names.values()) == 500


@pytest.mark.parametrize(
    ("deal", "message"),
    [
        (Deal(), "either --hospitals or --by"),
        (Deal(by="site", dirichlet=1.0), "goes with --hospitals"),
        (Deal(by="site", patient="who"), "--patient goes with --hospitals"),
        (Deal(3, dirichlet=float("nan")), "--dirichlet is a number"),
        (Deal(by="ward"), "no column 'ward'"),
        (Deal(700, patient="who"), "600 at most"),
        (Deal(3, dirichlet=1.0, label="id"), "needs classes"),
        (Deal(100, dirichlet=0.001), "no deal gives"),
    ],
)
def test_an_impossible_deal_is_named_and_writes_nothing(tmp_path, table, deal, message):
    with pytest.raises(WardfedError, match=message):
        split(table, tmp_path / "out", deal)
    assert not (tmp_path / "out").exists()
    with pytest.raises(WardfedError, match="not empty"):
        split(table, tmp_path, Deal(3))
