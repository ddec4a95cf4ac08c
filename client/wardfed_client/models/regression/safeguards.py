"""What the set-up sum rules out, before any product of two columns is sealed.

A Hessian's row for a level is the sum of the records of those who have it. With one such patient it
is that patient's record, and so is the difference between the two fits if one of them is held out.
"""

import numpy as np

from wardfed_client.algorithms.blocks import Blocks
from wardfed_client.algorithms.moments import mean_and_variance, two_codes
from wardfed_client.data.tables.rows import Mask, Rows
from wardfed_client.models.regression.families import family_of
from wardfed_client.models.regression.set_up import Grouping, groupings, patient_counts, unusual
from wardfed_client.models.regression.terms import Term
from wardfed_client.settings.sections import Data, Model
from wardfed_common.crypto.fixed_point import Vector
from wardfed_common.errors import StudyError

FEWEST_ROWS = 10
_LEAST_VARIANCE = 1e-13  # of the mean square: below it, rounding is most of the difference
_LEAST_SQUARES = 1e-20  # the wide format resolves 1e-24
_GROUP_OR_KEEP = (
    "group that level with another, or both take it off the list and leave its rows out with "
    "none_of in data.keep"
)


def hiding_rows(terms: tuple[Term, ...]) -> int:
    """Rows whose sums and products leave a patient's values undetermined, with room to spare."""
    return max(FEWEST_ROWS, 2 * (len(terms) + 1))


def check_counts(total: Blocks, data: Data, model: Model) -> None:
    rows, family = total["rows"][0], family_of(data, model)
    if _patients(total)[0] < FEWEST_ROWS:
        raise StudyError("the hospitals together have too few rows to hide a patient")
    for grouping in groupings(data, model):
        for name, count in zip(grouping.names, patient_counts(total, grouping.key)[0], strict=True):
            if count == 0:
                raise StudyError(f"no complete row has {name}: {_remedy(grouping, data)}")
            if count < data.smallest_count:
                raise StudyError(
                    f"too few patients have {name}, and the fit would expose their records: "
                    f"{_remedy(grouping, data)}"
                )
    amounts = (*data.numeric, *([data.label] if family.label_is_amount else []))
    for column in amounts:
        mean, variance = mean_and_variance(total, column)
        if variance <= _LEAST_VARIANCE * mean * mean or variance * rows < _LEAST_SQUARES:
            raise StudyError(
                f"{column} is constant, or varies too little for its size or unit: take it out of "
                "the study, or subtract a round number and change its unit"
            )
    for column in amounts:
        counts = two_codes(total[f"moments {column}"], rows)
        if column in data.numeric:
            counts = np.append(counts, patient_counts(total, f"unusual {column}")[0])
        if (counts < data.smallest_count).any():
            raise StudyError(
                f"{column} is the same for all but a few patients, and the fit would expose their "
                "records: take it out of the study"
            )
    if family.label_is_count and total[f"moments {data.label}"][0] < data.smallest_count:
        raise StudyError(f"{data.label} has too few events to fit a model to")


def _remedy(grouping: Grouping, data: Data) -> str:
    if len(grouping.columns) > 1:
        return "take that interaction out, or group one of those levels with another"
    if len(grouping.names) > 2:
        return _GROUP_OR_KEEP
    if grouping.columns == (data.label,):
        return "check data.classes, and which rows data.keep and missing values leave out"
    return "take that column out of the study"


def lone_patient(sums: Blocks, data: Data, model: Model, with_label: bool) -> str | None:
    """A level that just one of these rows has. A smallest count of 1 accepts such levels."""
    if data.smallest_count == 1:
        return None
    for grouping in groupings(data, model):
        counts = patient_counts(sums, grouping.key)[0]
        if (with_label or grouping.columns != (data.label,)) and (counts == 1).any():
            return grouping.names[int((counts == 1).argmax())]
    lone = (c for c in data.numeric if (patient_counts(sums, f"unusual {c}")[0] == 1).any())
    return next((f"an unusual {column}" for column in lone), None)


def check_others(
    total: Blocks, own: Blocks, terms: tuple[Term, ...], data: Data, model: Model
) -> None:
    """A hospital can take its own part from every total, so the rest must hide a patient too."""
    others = {name: total[name] - own[name] for name in total}
    rows, held = _patients(others)
    if rows < hiding_rows(terms) or (data.holdout and min(held, rows - held) < FEWEST_ROWS):
        raise StudyError(
            "one hospital has so much of the data that the others' rows, or their holdout, are too "
            "few to hide a patient from it: bring in more hospitals, or use [privacy]"
        )
    if group := lone_patient(others, data, model, with_label=True):
        raise StudyError(
            f"outside one hospital too few patients have {group}, and the fit would show it their "
            f"records: {_GROUP_OR_KEEP}"
        )


def check_holdout(
    first: Blocks, latest: Blocks, terms: tuple[Term, ...], data: Data, model: Model
) -> None:
    if not data.holdout:
        return
    advice = "move data.holdout towards 0.5, or set it to 0"
    if data.classes and _is_rare(first, f"levels {data.label}", data).any():
        raise StudyError(f"a class of {data.label} is too rare to be split by a holdout: {advice}")
    keys = [*(g.key for g in groupings(data, model)), *(f"unusual {c}" for c in data.numeric)]
    kept_in = sum(latest[key][1, _is_rare(first, key, data)].sum() for key in keys)
    rows, held = _patients(latest)
    if min(held - kept_in, rows - held) < hiding_rows(terms):
        raise StudyError(
            f"the holdout leaves too few rows on one side to hide a patient in this model: {advice}"
        )


def without_rare_levels(held: Mask, rows: Rows, first: Blocks, data: Data, model: Model) -> Mask:
    """Holds out nobody from a level that would leave only a few patients on either side."""
    if not data.holdout:
        return held
    for grouping in groupings(data, model):
        held = held & ~_is_rare(first, grouping.key, data)[grouping.groups(rows.columns)]
    for column in data.numeric:
        for index in np.flatnonzero(_is_rare(first, f"unusual {column}", data)):
            held = held & ~unusual(rows, column)[index]
    if rows.patients is not None:
        held = ~np.isin(rows.patients, rows.patients[~held])
    return held


def _patients(total: Blocks) -> Vector:
    """All of them, and the held-out ones."""
    return total["rows"][:2] - total["repeats"]


def _is_rare(total: Blocks, key: str, data: Data) -> Mask:
    everyone, held = patient_counts(total, key)
    return np.asarray(np.minimum(held, everyone - held) < data.smallest_count)
