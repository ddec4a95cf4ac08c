"""Which of a factory's examples `predict`, `evaluate` and `export` take."""

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

from factories import READ
from network_studies import cohort_of, hospitals, pictures, run, saved, write_study
from wardfed_client.networks.export import export
from wardfed_client.prediction.evaluate import evaluate
from wardfed_client.prediction.network import apply
from wardfed_client.prediction.predict import predict
from wardfed_common.errors import WardfedError

FACTORY = """
from torch.utils.data import DataLoader, TensorDataset, random_split

class Noisy(TensorDataset):
    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        return image + torch.rand(()), label

def build(path):
    model, (x, y) = nn.Sequential(nn.Flatten(), nn.Linear(64, 2)), read(path)
    rows = TensorDataset(x, y)
    return dict(model=model, loss=nn.CrossEntropyLoss(), **dict({}))
"""


def study_with(folder, parts):
    return write_study(folder, factory=READ + FACTORY.format(parts), rounds=1, seed=3)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The model, a file that it has not seen, and its probabilities for that file's images."""
    folder = tmp_path_factory.mktemp("applied")
    result, unseen = run(study_with(folder, "data=rows"), hospitals(folder)), pictures(9)
    x = torch.tensor(unseen["images"] / 255).float().flatten(1)
    expected = (x @ result.state["1.weight"].T + result.state["1.bias"]).softmax(1)[:, 1]
    return result.model, saved(folder / "unseen.npz", unseen), expected


@pytest.mark.parametrize(
    "parts",
    [
        "data=rows",
        "data=DataLoader(rows, 8, shuffle=True)",
        "zip(('data', 'validation'), random_split(rows, [30, 10]))",
        "data=Noisy(x, y), test=rows",
    ],
)
def test_every_example_is_scored_in_the_files_order(trained, tmp_path, parts):
    (model, unseen, expected), study = trained, study_with(tmp_path, parts)
    found = predict(model, unseen, study=study)["probability"]
    np.testing.assert_allclose(found, expected, atol=1e-6)
    assert evaluate(model, unseen, study=study)["evaluated_rows"] == 40


def test_a_part_is_evaluated_by_name_but_never_passed_off_as_the_files_rows(
    trained, tmp_path, caplog
):
    model, unseen, _ = trained
    study = study_with(tmp_path, "data=(x[:30], y[:30]), validation=(x[30:], y[30:])")
    assert evaluate(model, unseen, study=study)["evaluated_rows"] == 10
    assert "10 examples of `validation`" in caplog.text
    with pytest.raises(WardfedError, match='also return "test"'):
        predict(model, unseen, study=study)


def test_augmented_examples_are_not_scored_but_do_for_an_export(trained, tmp_path):
    (model, unseen, _), study = trained, study_with(tmp_path, "data=Noisy(x, y)")
    with pytest.raises(WardfedError, match="change at random"):
        predict(model, unseen, study=study)
    export(model, tmp_path / "model.onnx", study, unseen)
    assert (tmp_path / "model.onnx").stat().st_size > 64 * 2 * 4


def test_a_random_test_part_is_the_one_that_training_left_aside(trained, tmp_path):
    model, file, _ = trained
    study = study_with(tmp_path, "zip(('data', 'test'), random_split(rows, [30, 10]))")
    networks = cohort_of(study, file).network, apply(model, file, None, study, "evaluate").network
    seen, scored = ({x.numpy().tobytes() for x in n.batch(n.training)[0]} for n in networks)
    assert len(seen | scored) == 40


def test_targets_that_are_no_class_do_for_predict_and_not_for_evaluate(trained, tmp_path):
    (model, unseen, expected), study = trained, study_with(tmp_path, "data=rows, test=(x, 0*y - 1)")
    found = predict(model, unseen, study=study)["probability"]
    np.testing.assert_allclose(found, expected, atol=1e-6)
    with pytest.raises(WardfedError, match="target is -1"):
        evaluate(model, unseen, study=study)


def test_examples_to_predict_need_no_target(trained, tmp_path):
    (model, unseen, expected), study = trained, study_with(tmp_path, "test=[*x]")
    found = predict(model, unseen, study=study)["probability"]
    np.testing.assert_allclose(found, expected, atol=1e-6)
    with pytest.raises(WardfedError, match="last the target"):
        evaluate(model, unseen, study=study)


def test_one_hot_targets_are_classes_if_the_loss_takes_a_softmax(trained, tmp_path):
    (model, unseen, expected), parts = trained, "data=(x, torch.eye(2)[y]), task='classes'"
    study, labels = study_with(tmp_path, parts), np.load(unseen)["labels"]
    assert cohort_of(study, unseen).network.task.gives == "logits"
    auc = evaluate(model, unseen, study=study)["auc"]
    assert auc == pytest.approx(roc_auc_score(labels, expected), abs=1e-3)
    code = tmp_path / "factory.py"
    code.write_text(code.read_text().replace("CrossEntropyLoss", "BCEWithLogitsLoss"))
    with pytest.raises(WardfedError, match="judged by itself"):
        cohort_of(study, unseen)
    with pytest.raises(WardfedError, match="no class, or several"):
        cohort_of(study_with(tmp_path, parts.replace("eye(2)", "ones(2, 2).tril()")), unseen)


@pytest.mark.parametrize(("part", "warns"), [("Noisy(x, y)", True), ("rows", False)])
def test_held_out_examples_that_are_augmented_are_warned_of(trained, tmp_path, caplog, part, warns):
    cohort_of(study_with(tmp_path, f"data=Noisy(x, y), validation={part}"), trained[1])
    assert ("held-out examples change at random" in caplog.text) == warns


def test_a_schedule_that_is_shorter_than_the_study_is_told_its_length(trained, tmp_path, caplog):
    cosine = "torch.optim.lr_scheduler.CosineAnnealingLR(sgd, T_max=2)"
    parts = f"data=rows, optimizer=(sgd := torch.optim.SGD(model.parameters())), schedule={cosine}"
    cohort_of(write_study(tmp_path, factory=READ + FACTORY.format(parts), rounds=4), trained[1])
    assert "T_max, of the study's 4 rounds" in caplog.text
