"""A node's reports, logs and state are its owner's alone."""

import os
import shutil

import polars as pl
import pytest

import wardfed
from harness import FLAT, ROOT
from wardfed_common.storage.state_folder import IMAGE_ID, occupied
from wardfed_deploy.containers.services import USER
from wardfed_deploy.handover import hand_over

LINEAR = {"name": "s", "data": {"label": "y", "numeric": ["x"]}, "model": {"kind": "linear"}}


@pytest.fixture(autouse=True)
def _usual_umask():
    before = os.umask(0o022)
    yield
    assert os.umask(before) == 0o022


def open_to_others(folder):
    return [path for path in (folder, *folder.rglob("*")) if path.stat().st_mode & 0o077]


def as_0_1_left_it(target):
    folder = shutil.copytree(ROOT / "tests/samples/format-1/out/a", target)
    assert len(open_to_others(folder)) > 10
    return folder


def test_a_simulation_from_python(tmp_path):
    rows = pl.DataFrame({"x": range(90), "y": [k * 7 % 31 + k / 9 for k in range(90)]})
    hospitals = {name: rows.gather_every(3, at) for at, name in enumerate("abc")}
    results = wardfed.simulate(LINEAR, hospitals, tmp_path)
    assert results.reports["a"].exists()
    assert (tmp_path / "a/node.log").exists()
    assert [open_to_others(tmp_path / name) for name in (*"abc", "server")] == [[]] * 4


def test_a_client_closes_what_an_earlier_version_left_open(federation):
    net = federation(FLAT, rounds=1)
    as_0_1_left_it(net.folder / "a")
    net.start_all()
    net.finish()
    assert open_to_others(net.folder / "a") == open_to_others(net.folder / "b") == []


def test_a_users_other_files_are_left_as_they_are(tmp_path):
    folder = as_0_1_left_it(tmp_path / "home")
    (folder / "notes").mkdir()
    (folder / "regression/link").symlink_to(folder / "notes")
    with occupied(folder):
        pass
    assert set(open_to_others(folder)) == {folder, folder / "notes", folder / "regression/link"}


@pytest.mark.skipif(os.getuid() != 0, reason="needs root, as the step in the container has")
def test_the_images_user_is_only_lent_the_state_folder(federation, tmp_path):
    kit, state = federation(FLAT).kits / "a", as_0_1_left_it(tmp_path / "state")
    with occupied(state):
        pass
    os.chown(kit, 1234, 1234)
    hand_over(kit, tmp_path / "copy", state, USER)
    found = state.stat()
    assert (found.st_uid, found.st_gid, found.st_mode & 0o777) == (1234, IMAGE_ID, 0o770)
    assert all(path.stat().st_mode & 0o004 for path in state.rglob("*"))
