"""A network's hospitals check their examples against the rest's, and count patients."""

import numpy as np
import pytest

from network_studies import MLP, TWO, hospitals, pictures, run, saved, waves, write_study
from table_studies import FEATURES, OUTCOMES, patients, write_tables


@pytest.mark.parametrize(
    ("make", "change", "expected"),
    [
        (
            pictures,
            lambda own, _: own | {"labels": 1 - own["labels"]},
            "label seems to be the wrong",
        ),
        (waves, lambda own, _: own | {"signals": 1e3 * own["signals"]}, "values seems to be in"),
        (pictures, lambda _, other: other, "very same rows"),
        (pictures, lambda own, _: own | {"images": own["images"] // 3}, "ran all its rounds"),
    ],
)
def test_examples_are_compared(tmp_path, make, change, expected):
    files = hospitals(tmp_path, make, count=80)
    saved(files["b"], change(make(1, count=80), make(0, count=80)))
    assert expected in run(write_study(tmp_path, TWO, rounds=1), files).summary["cause"]


def test_two_of_many_classes_swapped(tmp_path):
    files, own = hospitals(tmp_path, count=240, side=16, classes=4), pictures(1, 240, 16, 4)
    saved(files["b"], own | {"labels": np.array([0, 3, 2, 1])[own["labels"]]})
    summary = run(write_study(tmp_path, {"classes": [0, 1, 2, 3]}, rounds=1), files).summary
    assert summary["cause"].startswith("the data of b does not fit")


def test_a_table_is_compared_by_column(tmp_path):
    frames = patients()
    frames["h01"] = frames["h01"].with_columns(dose=frames["h01"]["dose"] * 1000)
    study = write_study(tmp_path, FEATURES | OUTCOMES["logistic"], MLP, rounds=1)
    assert (
        "dose seems to be in another" in run(study, write_tables(tmp_path, frames)).summary["cause"]
    )


def of_patients(count):
    return lambda seed: pictures(seed, 60) | {"patient": np.arange(60) % count}


def test_many_pictures_of_one_patient_hide_nobody(tmp_path):
    study = write_study(tmp_path, TWO | {"patient": "patient"}, rounds=1)
    summary = run(study, hospitals(tmp_path, of_patients(1))).summary
    assert summary["failed"] and "to hide a patient" in summary["cause"]


def test_the_report_and_the_servers_get_no_figure_of_a_few_patients(tmp_path):
    study = write_study(tmp_path, TWO | {"patient": "patient", "holdout": 0.08}, rounds=1)
    done = run(study, hospitals(tmp_path, of_patients(10)))
    held = [each.cohort.patients[each.cohort.is_held] for each in done.net.hospitals.values()]
    assert sum(len(set(each)) for each in held) < 5 <= sum(map(len, held))
    assert done.summary["metrics"] == {}
    assert "Fewer than 40 examples were evaluated" in done.text
