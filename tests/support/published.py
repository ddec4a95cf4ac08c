"""The published tables, as the examples read them."""

import pandas as pd

from harness import ROOT, shared
from wardfed_client.settings.codes import codes_of
from wardfed_client.settings.study import read_study

HEART, STROKE = ROOT / "examples" / "heart-disease", ROOT / "examples" / "stroke-trial"
HEART_HOSPITALS = ("cleveland", "hungarian", "switzerland", "va")


def complete(rows, data):
    """The study's rows by pandas alone, with codes turned into the names of their levels."""
    rows = rows.copy()
    for column in {*data.numeric} & {*data.missing_codes}:
        rows = rows[~rows[column].isin(map(float, data.missing_codes[column]))]
    for column, levels in data.levels.items():
        as_read = float if rows[column].dtype.kind in "if" else str
        pairs = zip(levels, codes_of(levels), strict=True)
        rows[column] = rows[column].map({as_read(c): name for name, codes in pairs for c in codes})
    rows = rows[rows[data.exposure] > 0] if data.exposure else rows
    return rows.dropna(subset=list(data.used))


def heart_files():
    return {name: shared(f"data/heart-disease/processed.{name}.data") for name in HEART_HOSPITALS}


def heart_rows():
    names = read_study(HEART / "study.toml").data.columns
    return pd.concat(
        (
            pd.read_csv(file, names=names, na_values="?").assign(site=name)
            for name, file in heart_files().items()
        ),
        ignore_index=True,
    )
