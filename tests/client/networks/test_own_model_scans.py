"""A factory's masks and regions: their figures, their files and their export."""

import nibabel
import numpy as np
import onnxruntime
import pytest
import torch
from monai import metrics, transforms
from monai.data import MetaTensor

from network_studies import NAMES, run, write_study
from wardfed_client.data.examples.scans import scans_in
from wardfed_client.data.examples.volumes import read_volume
from wardfed_client.networks import own_metrics
from wardfed_client.networks.export import export
from wardfed_client.networks.tasks.classes import Classifying
from wardfed_client.networks.tasks.voxels import Regions, Voxels
from wardfed_client.prediction.evaluate import evaluate
from wardfed_client.prediction.predict import predict
from wardfed_client.prediction.source_grid import on_source_grid
from wardfed_common.errors import WardfedError

# The model finds values above 0.5 and above 1.5. It takes only even sides, as a U-Net might.
REGIONS = """
from monai import transforms as t
from monai.data import Dataset
from monai.inferers import SlidingWindowInferer
from monai.losses import DiceLoss
from monai.metrics import MeanIoU

class Net(nn.Conv3d):
    def forward(self, x):
        return super().forward(x) + 0 * nn.functional.interpolate(x[..., ::2], scale_factor=(1,1,2))

def build(folder):
    model, images = Net(1, 2, 1), sorted(folder.glob("*.nii"))
    model.weight.data[:], model.bias.data[:] = 20, torch.tensor([-10.0, -30])
    parts = dict(model=model, inferer=SlidingWindowInferer([4] * 3, 99, overlap=0))
    load = t.LoadImage(ensure_channel_first=True)
    if folder.name == "new":
        return parts | dict(test=Dataset(images, load))
    cases = [dict(image=x, label=1.0 * torch.cat([x > 0, x > 2])) for x in map(load, images)]
    crops = Dataset(cases, t.RandSpatialCropd(["image", "label"], [4] * 3))
    parts |= dict(data=crops, validation=cases, loss=DiceLoss(sigmoid=True), task="regions")
    return parts | dict(metrics=dict(iou=MeanIoU()))
"""
TURNED = np.array([[0, -2, 0, 9], [0, 0, 1, -4], [1.5, 0, 0, 2], [0, 0, 0, 1]])


def scans(folder):
    """Of two sizes, each with twelve voxels of 1, 2 and 3."""
    folder.mkdir()
    for place in range(2):
        image = np.zeros((5 + place, 6, 7 + place), np.float32)
        image[place : place + 3, 1:4, 2:6] = np.arange(1, 4)[:, None]
        nibabel.save(nibabel.Nifti1Image(image, TURNED), folder / f"{place}.nii")
    return folder


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("regions")
    data = {"classes": ["whole", "core"], "smallest_count": 5}
    study = write_study(folder, data, factory=REGIONS, rounds=1, local_steps=1, batch_size=2)
    return run(study, dict.fromkeys(NAMES, scans(folder / "scans"))), scans(folder / "new")


def test_regions_that_overlap_each_have_a_dice(trained):
    result, new = trained
    expected = {"dice_whole": 1, "dice_core": 2 / 3, "dice": 5 / 6, "own_iou": 3 / 4}
    found = evaluate(result.model, new.with_name("scans"), study=result.study)
    for figures in (result.summary["metrics"], found):
        assert {name: figures[name] for name in expected} == pytest.approx(expected, abs=1e-4)
    assert "core 0.667" in result.text and "its own grid" not in result.text


def test_new_scans_need_no_labels_and_nothing_to_train_on(trained, tmp_path):
    result, new = trained
    written = predict(result.model, new, study=result.study, out=tmp_path / "masks")
    assert len(written) == 2
    for image, mask in (map(nibabel.load, pair) for pair in written.iter_rows()):
        np.testing.assert_array_equal(mask.get_fdata(), image.get_fdata()[..., None] > [0.5, 1.5])
        np.testing.assert_array_equal(mask.affine, TURNED)


def test_a_factory_that_fails_on_new_scans_is_told_what_it_may_leave_out(trained, tmp_path):
    study = write_study(tmp_path, factory="def build(path):\n    return [][0]")
    with pytest.raises(IndexError, match="nothing to train on"):
        predict(trained[0].model, trained[1], study=study, out=tmp_path / "masks")


@pytest.mark.long
def test_an_export_takes_the_inferers_windows(trained, tmp_path):
    result, new = trained
    export(result.model, tmp_path / "model.onnx", result.study, new)
    x = np.random.default_rng(0).integers(3, size=(5, 1, 4, 4, 4)).astype(np.float32)
    mask, chances = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"input": x})
    np.testing.assert_array_equal(mask, np.concatenate([x > 0.5, x > 1.5], 1))
    np.testing.assert_allclose(chances, mask, atol=1e-3)


def test_a_target_of_regions_is_a_map_of_0_and_1_for_each():
    for targets in (torch.zeros(1, 1, 4), torch.full((1, 2, 4), 2)):
        with pytest.raises(WardfedError, match="only 0 and 1"):
            Regions(("a", "b")).records(torch.zeros(1, 2, 4), targets, 1)


def test_nifti_files_bring_no_advice_about_dicom(tmp_path, caplog):
    caplog.set_level("INFO")
    assert len(scans_in([*scans(tmp_path / "scans").iterdir()])) == 2 and not caplog.text


def measured(metric, task, outputs, targets):
    checked = own_metrics.checked({"m": metric}, task)
    above, below, *_ = own_metrics.sums_of(checked, outputs, targets, len(outputs))[0]
    return above / below


@pytest.mark.parametrize("maps", [1, 2])
def test_monais_metrics_get_masks_and_not_logits(maps):
    task, targets = Voxels(("0", "1")), torch.tensor([[[[0, 1, 1, 1]]]])
    outputs = torch.tensor([[[[0, 0, 0, 0]], [[-2, -1, 0.3, 7]]]])[:, -maps:]
    dice = metrics.DiceMetric(include_background=maps == 1)
    assert measured(dice, task, outputs, targets) == pytest.approx(2 * 2 / (2 + 3))


def test_the_distance_to_an_empty_mask_does_not_end_a_study():
    targets, metric = torch.eye(3, 4)[None, None], metrics.SurfaceDistanceMetric(True)
    with pytest.warns(UserWarning, match="all 0"):
        assert measured(metric, Voxels(("0", "1")), targets - 2, targets) == 5


def test_monais_metrics_of_a_whole_data_set_are_refused_and_those_of_numbers_are_not():
    outputs, targets = torch.tensor([[1.0], [4]]), torch.tensor([[0.0], [1]])
    assert measured(metrics.MAEMetric(), Classifying(), outputs, targets) == 2
    with pytest.raises(WardfedError, match="ROCAUCMetric"):
        measured(metrics.ROCAUCMetric(), Classifying(), outputs, targets)
    with pytest.raises(WardfedError, match="ConfusionMatrixMetric"):
        measured(metrics.ConfusionMatrixMetric(), Voxels(("0", "1")), *torch.ones(2, 1, 1, 3, 3))


def ball(folder, *steps):
    """Off centre, as values that fall smoothly through 0, and as a model would be given it."""
    away = np.indices((24, 22, 20)).T - [9.3, 12.1, 8.4]
    values = (1 - np.square(away / [7, 6, 5]).sum(-1)).T.astype(np.float32)
    nibabel.save(nibabel.Nifti1Image(values, TURNED), file := folder / "ball.nii")
    image = transforms.Compose([transforms.LoadImage(ensure_channel_first=True), *steps])(file)
    return image, read_volume(file)


def mask_of(image: MetaTensor, source):
    return on_source_grid(image.as_tensor(), Voxels(("0", "1")).labels, image, source)


def test_a_mask_from_a_coarse_grid_has_none_of_its_steps(tmp_path, monkeypatch):
    monkeypatch.setattr("wardfed_client.prediction.source_grid._SLAB", 4000)
    turned = transforms.Orientation("PIL", labels=None), transforms.Flip(0)
    image, source = ball(tmp_path, transforms.Spacing([3, 4, 2]), *turned)
    found, truth = mask_of(image, source), source.voxels[0] > 0
    assert 2 * (found & truth).sum() / (found.sum() + truth.sum()) > 0.95  # by the nearest, 0.85


@pytest.mark.parametrize(
    "step", [transforms.Transpose([0, 3, 1, 2]), transforms.Lambda(lambda x: x.flip(1))]
)
def test_axes_that_moved_without_their_affine_give_no_misplaced_mask(tmp_path, step):
    with pytest.raises(WardfedError, match="swapped or mirrored"):
        mask_of(*ball(tmp_path, step, transforms.ScaleIntensity()))
