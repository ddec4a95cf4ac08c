"""Study and federation files: what is refused, and what counts as the same study."""

import pytest

from harness import FLAT, wardfed, write_data, write_federation, write_study
from wardfed_client.settings.study import read_agreement, read_study
from wardfed_common.errors import WardfedError
from wardfed_common.study import differing
from wardfed_deploy.kits.federation import read_federation
from wardfed_deploy.simulation.inputs import find_inputs

HEAD = 'name = "s"\n[model]\nkind = "custom"\nfactory = "f.py:build"\n'
CODE = 'def build(data):\n    text = """a # b\n\n"""\n    return 1\n'


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("step_size = 0", "training.step_size: must be greater than 0"),
        ("step_size = -0.1", "training.step_size"),
        ("step_size = nan", "training.step_size"),
        ("penalty = 0.0", "training.penalty"),
        ("local_steps = 0", "training.local_steps: must be greater than 0"),
        ("local_steps = 1.5", "training.local_steps"),
        ("local_steps = true", "training.local_steps"),
        ("local_steps = { a = 1, b = -1 }", "training.local_steps.b"),
        ("skip_probability = 1.01", "training.skip_probability"),
        ("skip_probability = -0.01", "training.skip_probability"),
        ("tolerance = 1e-15", "training.tolerance: sealed sums resolve no finer"),
        ("rounds = 0", "training.rounds"),
        ('algorithm = "sgd"', "training.algorithm"),
        ("stepsize = 1", "training.stepsize: there is no such setting"),
        ("step_size = ", "not valid TOML"),
        ("[waiting]\nquorum = 2", "waiting.quorum"),
    ],
)
def test_a_bad_setting_is_refused_by_name(tmp_path, line, named):
    (tmp_path / "s.toml").write_text(f"{HEAD}[training]\n{line}\n")
    with pytest.raises(WardfedError, match=named):
        read_study(tmp_path / "s.toml")


@pytest.mark.parametrize(
    ("clusters", "training", "named"),
    [
        (FLAT, {"local_steps": {"a": 1, "b": 2}}, "training.local_steps has no entry for c"),
        (FLAT, {"penalty": -1}, "training.penalty"),
        ({"server": ["a", "b"]}, {}, "needs 3 hospitals"),
        ({"server": ["a", "b", "nowhere"]}, {}, "nowhere needs one file"),
    ],
)
def test_simulate_refuses_before_anything_starts(tmp_path, clusters, training, named):
    federation = write_federation(tmp_path / "f.toml", clusters)
    study = write_study(tmp_path / "s.toml", **training)
    data = write_data(tmp_path / "data", dict.fromkeys("abc"))
    result = wardfed("simulate", federation, study, "--data", data, "--out", tmp_path / "out")
    assert result.returncode == 1
    assert named in result.stderr
    assert "Traceback" not in result.stderr
    assert not list(tmp_path.glob("out/*/node.log"))


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ('hospitals = ["a", "A"]', "used twice"),
        ('hospitals = ["authority"]', "reserved"),
        ('hospitals = ["../a"]', "cannot be a name"),
        ('[local_servers.n]\naddress = "n"', "local_servers.n.address.*not HOST:PORT"),
        ('[local_servers.n]\naddress = "n:1"\nparent = "x"', "there is no server x"),
        ('[local_servers.n]\naddress = "n:1"\nparent = "n"', "lead back"),
        (f"hospitals = {[f'h{n}' for n in range(4097)]}", "at most 4096"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_federation_is_refused_by_name(tmp_path, text, named):
    (tmp_path / "f.toml").write_text(f'name = "f"\n[server]\naddress = "s:1"\n{text}\n')
    with pytest.raises(WardfedError, match=named):
        read_federation(tmp_path / "f.toml")


def test_each_file_of_a_simulation_goes_to_one_hospital_in_any_letter_case(tmp_path):
    files = ["Oslo.CSV", "old.oslo.csv", "OSLO.Policy.toml", "processed.john.data"]
    for name in (*files, "processed.john.columns.toml"):
        (tmp_path / name).touch()
    (tmp_path / "st.john").mkdir()
    assert find_inputs(["oslo", "john", "st.john"], tmp_path) == {
        "oslo": {"--data": tmp_path / "Oslo.CSV", "--policy": tmp_path / "OSLO.Policy.toml"},
        "john": {
            "--data": tmp_path / "processed.john.data",
            "--columns": tmp_path / "processed.john.columns.toml",
        },
        "st.john": {"--data": tmp_path / "st.john"},
    }


@pytest.mark.parametrize(
    ("files", "named"),
    [
        (["st.john.csv"], "john needs one file .* and has nothing"),
        (["st.john.csv", "john.csv", "John.xlsx"], "has John.xlsx and john.csv"),
        (["st.john.csv", "john.csv", "a.john.policy.toml", "b.john.policy.toml"], "policy.toml, "),
    ],
)
def test_a_simulation_does_not_guess_between_files(tmp_path, files, named):
    for name in files:
        (tmp_path / name).touch()
    with pytest.raises(WardfedError, match=named):
        find_inputs(["st.john", "john"], tmp_path)


def prints(folder, study, code=CODE):
    (folder / "s.toml").write_bytes(study.encode())
    (folder / "f.py").write_bytes(code.encode())
    return read_agreement(folder / "s.toml").fingerprints


def test_comments_line_ends_order_and_defaults_do_not_change_a_study(tmp_path):
    first = prints(tmp_path, f"{HEAD}[training]\npenalty = 2\nlocal_steps = {{a = 1, b = 2}}\n")
    study = (
        f"\ufeff# ours\n{HEAD}\n[training]\nlocal_steps = {{b = 2, a = 1}}\npenalty = 2.0\nseed = 0"
    )
    code = "# ours\n\n" + CODE.replace("return 1", "return 1  # one")
    study += "\n[waiting]\ndeadline = 5"
    assert prints(tmp_path, study.replace("\n", "\r\n"), code.replace("\n", "\r\n")) == first


def test_files_that_the_factory_imports_from_beside_it_count_too(tmp_path):
    (tmp_path / "layers").mkdir()
    code, seen = "import os\nfrom models import Net\n" + CODE, set()
    (tmp_path / "models.py").write_text("import layers.conv")
    for file, text in [
        ("layers/conv.py", "a = 1"),
        ("layers/conv.py", "a = 2"),
        ("unused.py", "b"),
    ]:
        (tmp_path / file).write_text(text)
        seen.add(prints(tmp_path, HEAD, code)["the code of model.factory"])
    assert len(seen) == 2


@pytest.mark.parametrize("change", [("return 1", "return 2"), ("# b", "# c"), ("b\n\n", "b\n")])
def test_any_other_change_to_the_factory_is_another_study(tmp_path, change):
    changed = prints(tmp_path, HEAD, CODE.replace(*change))
    assert differing(prints(tmp_path, HEAD), changed) == "the code of model.factory"
