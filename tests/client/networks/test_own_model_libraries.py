"""MONAI's and Hugging Face's own objects, on tiny data. Nothing is downloaded."""

import json
import shutil

import nibabel
import numpy as np
import onnxruntime
import pytest
import safetensors.torch
import torch

from harness import ROOT
from network_studies import NAMES, cohort_of, problems_of, run, write_study
from wardfed_client.networks.export import export
from wardfed_client.networks.tasks.voxels import Voxels
from wardfed_client.prediction.evaluate import evaluate
from wardfed_client.prediction.predict import predict
from wardfed_common.errors import WardfedError

MONAI = """
from monai import transforms as t
from monai.data import ArrayDataset, DataLoader, Dataset
from monai.inferers import SlidingWindowInferer
from monai.losses import DiceCELoss

def build(folder):
    images = sorted(folder.glob("imagesTr/*"))
    files = [dict(image=file, label=folder / "labelsTr" / file.name) for file in images]
    both = ["image", "label"]
    prepare = [
        t.LoadImaged(both, ensure_channel_first=True),
        t.Orientationd(both, "LPS", labels=None),
        t.CropForegroundd(both, "image", margin=2),
        t.SpatialPadd(both, 6),
    ]
    crops = t.RandCropByPosNegLabeld(both, "label", [6] * 3, num_samples=3)
    noisy = t.Compose([*prepare, crops, t.RandGaussianNoised("image", 1, std=0.01)])
    model = nn.Conv3d(1, 2, 1)
    model.weight.data.view(2)[:], model.bias.data[:] = torch.tensor([[0, 8.0], [0, -4]])
    whole = DataLoader(Dataset(files, t.Compose(prepare)))
    return dict(
        model=model,
        data=DataLoader(Dataset(files, noisy), batch_size=2),
        validation=whole,
        test=whole,
        loss=DiceCELoss(to_onehot_y=True, softmax=True),
        inferer=SlidingWindowInferer([6] * 3, 8),
        task="masks",
    )
"""
TURNED = np.array([[0, -2, 0, 9], [0, 0, 1, -4], [1.5, 0, 0, 2], [0, 0, 0, 1]])


def volumes(folder, count, side=10):
    """A bright block of 3 × 4 × 4, of which the mask has a half."""
    for place in range(count):
        image, mask = np.zeros((2, side + place, side + 1, side + 2), np.float32)
        image[place : place + 3, 1:5, 6:10], mask[place : place + 3, 1:3, 6:10] = 1, 1
        for part, values in {"imagesTr": image, "labelsTr": mask}.items():
            (folder / part).mkdir(parents=True, exist_ok=True)
            nibabel.save(nibabel.Nifti1Image(values, TURNED), folder / part / f"{place}.nii")
    return folder


def test_a_monai_script_reports_dice_and_writes_masks_on_their_own_grid(tmp_path, caplog):
    data = {"classes": ["background", "block"], "smallest_count": 5}
    study = write_study(tmp_path, data, factory=MONAI, rounds=1, local_steps=1)
    folder = volumes(tmp_path / "scans", 2)
    result = run(study, dict.fromkeys(NAMES, folder))
    assert result.summary["metrics"]["dice_block"] == pytest.approx(2 / 3, abs=1e-4)
    assert evaluate(result.model, folder, study=study)["dice"] == pytest.approx(2 / 3, abs=1e-4)
    with pytest.raises(WardfedError, match="--out"):
        predict(result.model, folder, study=study)
    saved = result.model / "model.json"
    saved.write_text(json.dumps(json.loads(saved.read_text()) | {"diverged": True}))
    written = predict(result.model, folder, study=study, out=tmp_path / "masks")
    assert "the training of this model oscillated or diverged" in caplog.text
    assert written["example"].to_list() == [str(folder / "imagesTr" / f"{k}.nii") for k in (0, 1)]
    for image, mask in (map(nibabel.load, pair) for pair in written.iter_rows()):
        np.testing.assert_array_equal(mask.get_fdata(), image.get_fdata())
        np.testing.assert_array_equal(mask.affine, TURNED)


def test_a_cache_that_would_hide_most_examples_is_refused(tmp_path):
    factory = MONAI.replace("ArrayDataset", "SmartCacheDataset").replace(
        "Dataset(files, noisy)", "SmartCacheDataset(files, noisy, cache_num=2, progress=False)"
    )
    with pytest.raises(WardfedError, match="`data` shows 2 of its 3 examples"):
        cohort_of(write_study(tmp_path, factory=factory), volumes(tmp_path / "scans", 3))


def test_monais_random_crops_repeat_after_a_restart(tmp_path):
    study = write_study(tmp_path, factory=MONAI, local_steps=1)
    files = {"a": volumes(tmp_path / "scans", 2)}
    steady = problems_of(study, files)["a"].method
    first = steady.step({}, None, 1)
    again = problems_of(study, files)["a"].method.step(first, None, 2)
    np.testing.assert_equal(steady.step(first, None, 2), again)
    network = steady.local.network
    network.module.train()
    one, other = (network.batch(np.arange(2))[0] for _ in "12")
    assert one.shape == (6, 1, 6, 6, 6) and not torch.equal(one, other)


def test_an_image_and_its_mask_stay_in_step_where_equal_seeds_keep_them_so(tmp_path):
    factory = """
    from monai.transforms import Compose, RandSpatialCrop
    crops = [Compose([RandSpatialCrop([4])]).set_random_state(7) for _ in "xy"]

    class Pairs:
        def __len__(self):
            return 9

        def __getitem__(self, index):
            return [crop(torch.arange(99.0)[None]) for crop in crops]

    def build(path):
        return dict(model=nn.Conv1d(1, 1, 1), data=Pairs(), loss=nn.MSELoss())
    """
    images, masks = cohort_of(write_study(tmp_path, factory=factory), tmp_path).network.batch(
        np.arange(9)
    )
    assert torch.equal(images, masks) and len(images[:, 0, 0].unique()) > 4


@pytest.mark.parametrize(
    ("targets", "found"),
    [
        ([[0, 1, 1, 1]], 0.8),
        ([[1, 0, 0, 0], [0, 1, 1, 1]], 0.8),
        ([[1, 1, 0, 0], [0, 1, 1, 1]], "channels of a mask overlap"),
        ([[0, 0.5, 1, 1]], "not a whole number"),
        ([[0, 255, 1, 1]], "from 0 to 1"),
        ([[0, 1]], "do not fit"),
    ],
)
def test_masks_are_classes_or_one_hot(targets, found):
    task, outputs = Voxels(("0", "1")), torch.tensor([[[1.0, 1, 0, 0], [0, 0, 1, 1]]])
    if isinstance(found, str):
        with pytest.raises(WardfedError, match=found):
            task.records(outputs, torch.tensor([targets]), 1)
    else:
        assert task.records(outputs, torch.tensor([targets]), 1).item() == found


LORA = """
from peft import LoraConfig, get_peft_model
from transformers import BertForSequenceClassification, BertTokenizer, DataCollatorWithPadding
from transformers import get_linear_schedule_with_warmup

def build(path):
    words = "[PAD] [UNK] [CLS] [SEP] [MASK] no fever".split()
    tokenizer = BertTokenizer(vocab={word: place for place, word in enumerate(words)})
    notes = [tokenizer("no " * (k % 2) + "fever") | {"label": k % 2} for k in range(12)]
    base = BertForSequenceClassification.from_pretrained("somebody/tiny", local_files_only=True)
    model = get_peft_model(base, LoraConfig(task_type="SEQ_CLS", r=2))
    adam = torch.optim.AdamW(model.parameters(), 0.03)
    data = torch.utils.data.DataLoader(notes, 4, collate_fn=DataCollatorWithPadding(tokenizer))
    schedule = lambda steps: get_linear_schedule_with_warmup(adam, 2, steps)
    return dict(model=model, data=data, test=data, optimizer=adam, schedule=schedule)
"""


def publish(cache, seed):
    """A tiny model without its pooler, in a cache such as the hub's client keeps."""
    from transformers import BertConfig, BertModel

    home, revision = cache / "models--somebody--tiny", "0" * 40
    torch.manual_seed(seed)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "initializer_range": 0.5}
    config = BertConfig(vocab_size=7, num_hidden_layers=1, num_attention_heads=1, **sizes)
    shutil.rmtree(home, ignore_errors=True)
    BertModel(config, add_pooling_layer=False).save_pretrained(home / "snapshots" / revision)
    (home / "refs").mkdir()
    (home / "refs/main").write_text(revision)


@pytest.mark.long
def test_lora_saves_what_cannot_be_had_again_and_refuses_another_base(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    publish(tmp_path / "hub", 0)
    study = write_study(tmp_path, factory=LORA, rounds=6, local_steps=4)
    result = run(study, dict.fromkeys(NAMES, tmp_path))
    assert result.summary["metrics"]["auc"] == 1
    names = " ".join(safetensors.torch.load_file(result.model / "model.safetensors"))
    assert "lora_A" in names and "pooler.dense.weight" in names and "word_embeddings" not in names
    found = predict(result.model, tmp_path, study=study)
    assert found["prediction"].to_list() == ["0", "1"] * 6
    publish(tmp_path / "hub", 1)
    with pytest.raises(WardfedError, match="on top of a published model"):
        predict(result.model, tmp_path, study=study)


@pytest.mark.long
def test_the_monai_example_runs_and_is_exported(tmp_path):
    factory = (ROOT / "examples/monai/factory.py").read_text() + "\nbuild = main\n"
    study = write_study(tmp_path, factory=factory, rounds=1, local_steps=1)
    folder = volumes(tmp_path / "scans", 5, side=27)
    result = run(study, dict.fromkeys(NAMES, folder))
    assert len(predict(result.model, folder, study=study, out=tmp_path / "masks")) == 5
    export(result.model, tmp_path / "model.onnx", study, folder)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (mask,) = session.run(["mask"], {"input": np.zeros((1, 1, 32, 32, 32), np.float32)})
    assert mask.shape == (1, 32, 32, 32)
