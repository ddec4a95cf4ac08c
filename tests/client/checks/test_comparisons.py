"""Each hospital checks its rows against the rest's: faults end the study, and case mix does not."""

import numpy as np
import polars as pl
import pytest

from harness import ROOT, shared
from in_memory import InMemory
from private_studies import BUDGET, PRIVATE, SHORT, study_table, world_of
from table_studies import patients
from wardfed_common.errors import WardfedError

SIZES = (400, 300, 250)
HEART = ("cleveland", "hungarian", "switzerland", "va")
YES_NO = {"yes": "no", "no": "yes"}


def strong(seed=0, sizes=SIZES):
    """With a weight that goes with sex, and an illness that goes clearly with the rest."""
    draws, frames = np.random.default_rng(seed), {}
    for name, frame in patients(seed, sizes).items():
        male, count = (frame["sex"] == "M").to_numpy(), len(frame)
        eta = 0.1 * (frame["age"] - 64) - 0.4 * (frame["dose"] - 3) + 1.0 * male - 0.5
        frames[name] = frame.with_columns(
            weight=(np.exp(draws.normal(4.2, 0.15, count)) + 14 * male).round(1),
            ill=np.where(draws.logistic(size=count) < eta.to_numpy(), "yes", "no"),
            pressure=(130 + 8 * eta + draws.normal(0, 9, count)).round(1),
        )
    return frames


@pytest.fixture
def ending(tmp_path, monkeypatch):
    def run(frames, outcome="logistic", data=None, folder="run", **sections):
        data = {"numeric": ["age", "dose", "weight"]} | (data or {})
        table = study_table(outcome, data, **sections)
        summary = world_of(tmp_path / folder, frames, table, monkeypatch).run_to_the_end()
        assert summary["failed"] != any((tmp_path / folder).glob("*/study/model"))
        return summary["cause"] if summary["failed"] else None

    return run


def changed(frames, name="h01", **columns):
    return frames | {name: frames[name].with_columns(**columns)}


EVERY_THIRD = pl.int_range(pl.len()) % 3 == 0
FAULTS = {
    "months": ({"age": pl.col("age") * 12}, "age seems to be in another unit"),
    "grams": ({"dose": pl.col("dose") / 1000}, "dose seems to be in another unit"),
    "pounds": ({"weight": pl.col("weight") * 2.2046}, "weight seems to be in another unit"),
    "year of birth": ({"age": 2020 - pl.col("age")}, "age seems to be in another unit"),
    "two units": (
        {"weight": pl.col("weight") * pl.when(EVERY_THIRD).then(1000).otherwise(1)},
        "weight seems to be in two units",
    ),
    "never measured": ({"weight": pl.lit(0)}, "weight is the same for every patient"),
    "a default": ({"weight": pl.lit(70)}, "weight is the same for every patient"),
    "hardly filled": (
        {"weight": pl.when(pl.int_range(pl.len()) < 25).then("weight")},
        "weight is nearly always missing",
    ),
    "label": ({"ill": pl.col("ill").replace(YES_NO)}, "ill seems to be the wrong way round"),
    "level": (
        {"sex": pl.col("sex").replace({"F": "M", "M": "F"})},
        "sex seems to be the wrong way round",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_ends_the_study_with_its_column_and_no_figure(ending, caplog, fault):
    columns, expected = FAULTS[fault]
    cause = ending(changed(strong(), **columns), data={"missing": "drop"})
    assert cause.startswith(f"the data of h01 does not fit the other hospitals': {expected}")
    assert f'differs = ["{next(iter(columns))}"]' in cause
    assert not any(map(str.isdigit, cause.replace("h01", "")))
    assert (
        len([line for line in caplog.messages if line.startswith(f"{next(iter(columns))}: ")]) == 1
    )


def test_a_score_that_runs_backwards_at_one_hospital(ending):
    cause = ending(changed(strong(), pressure=260 - pl.col("pressure")), "linear")
    assert "pressure seems to be the wrong way round" in cause


def test_half_of_the_hospitals_in_each_unit(ending):
    frames = strong(sizes=(200,) * 4)
    for name in ("h00", "h02"):
        frames = changed(frames, name, dose=pl.col("dose") * 88.4)
    assert "dose seems to be in another unit" in ending(frames)


def test_the_largest_hospital_is_named_when_it_is_the_odd_one(ending):
    frames = changed(strong(sizes=(3000, 80, 60)), "h00", weight=pl.col("weight") * 1000)
    assert ending(frames).startswith("the data of h00")


def test_a_strong_swapped_label_does_not_put_the_blame_on_a_sound_hospital(tmp_path, monkeypatch):
    files = {name: shared(f"data/heart-disease/processed.{name}.data") for name in HEART}
    rows = [line.rpartition(",") for line in files["hungarian"].read_text().split()]
    files["hungarian"] = tmp_path / "swapped.data"
    files["hungarian"].write_text("\n".join(f"{row},{1 - int(ill)}" for row, _, ill in rows))
    world = InMemory(tmp_path, ROOT / "examples/heart-disease/study.toml", files, monkeypatch)
    assert world.run_to_the_end()["cause"].startswith("the data of hungarian does not fit")


def test_the_study_can_say_that_a_difference_is_real(ending):
    frames = changed(strong(), weight=pl.col("weight") / 25, ill=pl.col("ill").replace(YES_NO))
    assert "ill seems" in ending(frames, data={"differs": ["weight"]})
    assert ending(frames, data={"differs": ["weight", "ill"]}, folder="both") is None


def test_the_same_rows_in_another_order_at_two_hospitals(ending):
    frames = strong()
    assert "very same rows as another hospital" in ending(frames | {"h02": frames["h00"].reverse()})


def test_coarse_rows_that_are_alike_by_chance_are_no_twins(ending):
    cells = pl.DataFrame({"sex": ["F", "F", "M", "M"], "ill": ["no", "yes"] * 2})
    frames = {name: pl.concat([cells] * 8) for name in "abc"}
    assert ending(frames, data={"numeric": [], "categorical": {"sex": ["F", "M"]}}) is None


def ages(low, high):
    return low + (pl.col("age").rank() / pl.len()) * (high - low)


CASE_MIX = {
    "children": lambda frame: frame.with_columns(
        age=ages(0.1, 17), weight=4 + 3.3 * ages(0.1, 17) * pl.col("weight") / 75
    ),
    "infants, in whom the youngest are the sickest": lambda frame: frame.with_columns(
        age=ages(3, 0.02)
    ),
    "maternity": lambda frame: frame.filter(sex="F").with_columns(age=pl.col("age") * 0.42),
    "the very old": lambda frame: frame.with_columns(age=ages(84, 103)),
    "far higher scores": lambda frame: frame.with_columns(
        score=np.random.default_rng(0).poisson(18, len(frame))
    ),
    "men": lambda frame: frame.filter(sex="M"),
    "nearly all ill": lambda frame: frame.filter((pl.col("ill") == "yes") | (pl.col("age") > 66)),
    "all ill": lambda frame: frame.filter(ill="yes"),
    "late stages and high doses": lambda frame: frame.filter(pl.col("stage") != "I").with_columns(
        dose=pl.col("dose") * 3
    ),
}


@pytest.mark.parametrize("mix", CASE_MIX)
def test_other_patients_pass(ending, mix):
    frames = strong(1, (500, 900, 250))
    frames = {
        n: f.with_columns(score=np.random.default_rng(1).poisson(6, len(f)))
        for n, f in frames.items()
    }
    numeric = {"numeric": ["age", "dose", "weight", "score"]}
    assert ending(frames | {"h01": CASE_MIX[mix](frames["h01"])}, data=numeric) is None


@pytest.mark.parametrize("privacy", [BUDGET, PRIVATE], ids=["no bounds", "bounds"])
@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        FAULTS["months"],
        ({"dose": pl.col("dose") * 88}, "dose seems to be in another unit"),
        FAULTS["label"],
        ({"age": ages(0.1, 17)}, None),
    ],
    ids=["months", "unit", "label", "children"],
)
def test_under_privacy(ending, privacy, columns, expected):
    frames = changed(strong(sizes=(1500, 900, 1500)), **columns)
    cause = ending(frames, data={"numeric": ["age", "dose"]}, privacy=privacy, training=SHORT)
    assert expected in cause if expected else cause is None


@pytest.mark.parametrize("sections", [{}, {"privacy": PRIVATE, "training": SHORT}], ids=str)
def test_another_hospitals_file_after_a_restart(tmp_path, monkeypatch, sections):
    frames, table = strong(), study_table(**sections)
    world = world_of(tmp_path, frames, table, monkeypatch)

    def swapping(name, request, waited):
        if name == "h01" and request.round == 2:
            strong(5)["h01"].write_csv(world.data[name])
            world.start(name)

    world.is_away = swapping
    with pytest.raises(WardfedError, match=r"100% of the rows .* another hospital's file"):
        world.run_to_the_end()
