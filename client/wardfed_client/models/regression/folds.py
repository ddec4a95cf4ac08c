"""Deals patients into folds, each of which hides a patient.

Fits on the folds' complements can be subtracted, so each fold is in effect summed alone. Every
patient draws one of ten lots, the same in every analysis, and settling keeps each lot's differences
from other sums large. The lots are then halved, again and again, for as long as both halves hide a
patient. So no patient is moved, and two analyses' folds differ only by whole lots.

    patients in each run of lots  →  by level, in those that are large enough  →  objections
"""

import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from pathlib import Path

import numpy as np
import polars as pl
from numpy.typing import NDArray

from wardfed_client.contract import Keys, Site
from wardfed_client.data import repeats
from wardfed_client.data.row_keys import drawn
from wardfed_client.data.tables.rows import Mask
from wardfed_client.models.analysis import Cases
from wardfed_client.models.regression import magnitudes
from wardfed_client.models.regression.families import family_of
from wardfed_client.models.regression.random_intercepts import CROWD
from wardfed_client.models.regression.set_up import beside_thresholds, groupings, unusual
from wardfed_client.models.regression.specification import Specification
from wardfed_client.privacy.subsets import FIRST_LOT, Subset
from wardfed_client.program import Program, Sum
from wardfed_client.results.small_counts import is_small
from wardfed_client.results.spreadsheet import as_csv
from wardfed_client.settings.analyses import BY_HOSPITAL
from wardfed_common.crypto.fixed_point import Vector
from wardfed_common.errors import StudyError
from wardfed_common.study import HANDFUL

LOTS = range(10)
FEW_FOLDS = 5  # with fewer, the report warns
MOST_HOSPITALS = 40  # that are left out one by one, as each is a refit. Any more are grouped.
_MOST_JOINING = 5
_SMALL_HOSPITAL = "are in a hospital that (1 | hospital) sets apart"
Hides = Callable[[range], bool]


@dataclass(frozen=True)
class Folds:
    count: int
    of_rows: NDArray[np.intp]
    """From 0, for each of the cases in their order."""
    numbers: NDArray[np.int64] | None
    """Of the cases' rows in the file. The analyst has none."""
    rare: str = ""
    """Completes "few patients ...", where there would otherwise be more folds."""

    def save(self, folder: Path) -> None:
        if self.numbers is not None and len(self.numbers):
            frame = pl.DataFrame({"row of the file": self.numbers, "fold": self.of_rows + 1})
            (folder / "folds-of-this-hospital.csv").write_text(as_csv(frame), "utf-8")


def subsets(site: Site, spec: Specification, cases: Cases, whole: Subset) -> list[Subset]:
    """What an analysis must declare beside `whole`, if it has its cases `dealt`."""
    lots = _lots(site, cases.patients, spec.imputation)
    return [replace(whole, rows=lots == lot, fold=FIRST_LOT + lot) for lot in LOTS]


def dealt(site: Site, spec: Specification, cases: Cases) -> Program[Folds]:
    """Three exchanges, which can go beside `posed`. There are from two to ten folds."""
    if cases.no_folds:
        raise StudyError(cases.no_folds)
    lots = _lots(site, cases.patients, spec.imputation)
    found, rare = yield from _hiding(spec, cases, lots, [*_runs(LOTS)], partial(_halved, LOTS))
    if len(found) < 2:
        raise _too_few(rare, "even two folds")
    return _folds(found, lots, cases, rare)


def by_hospital(
    site: Site, spec: Specification, cases: Cases, hospitals: Sequence[str]
) -> Program[Folds]:
    """A fold for each hospital that hides a patient alone. The others draw lots as patients do.

    Where all of those together would not hide one, the first of the rest join them. A group
    stays as it is in later studies, as two that overlap would give a small hospital's sums.
    """

    def own() -> Vector:
        sizes = [_patients(cases, mask).sum() for mask in _groups(spec, cases).values()]
        hides = repeats.patient_count(cases.patients) >= _least(spec) and 1 not in sizes
        marks = [hides, not hides and len(cases.keys) > 0, cases.released.group()]
        return np.outer(marks, np.array(hospitals) == site.name)

    def lot_of(name: str) -> int:
        if name in large:
            return len(LOTS) + large.index(name) % MOST_HOSPITALS
        return int(_lots(replace(site, name=name), np.zeros(1, np.uint64))[0])

    is_large, is_small, before = np.reshape((yield Sum(own)), (3, -1))
    large, present = [*compress(hospitals, is_large)], [*compress(hospitals, is_large + is_small)]
    lots = np.full(len(cases.keys), lot_of(site.name))
    end = len(LOTS) + min(len(large), MOST_HOSPITALS)
    joined = [range(stop) for stop in range(len(LOTS) + 1, end)][:_MOST_JOINING]

    def chosen(hides: Hides) -> list[range]:
        return _halved(LOTS, hides) if hides(LOTS) else [*filter(hides, joined)][:1]

    found, rare = list[range](), ""
    if is_small.any():
        found, rare = yield from _hiding(spec, cases, lots, [*_runs(LOTS), *joined], chosen)
    rest = [range(k, k + 1) for k in range(found[-1].stop if found else len(LOTS), end)]
    if len(found + rest) < 2 or (is_small.any() and not found):
        raise _too_few(rare, "two groups of hospitals")
    members = ([name for name in present if lot_of(name) in run] for run in found)
    groups = {name: 1 + zlib.crc32(repr(each).encode()) for each in members for name in each}
    saved = {name: old for name, old in zip(hospitals, before, strict=True) if old}
    is_other = not saved.items() <= groups.items()
    if not is_other and saved != groups:  # another study may have grouped them meanwhile
        is_other = yield Sum(lambda: not cases.released.join_group(groups.get(site.name, 0)))
    if is_other:
        raise StudyError(
            "another study or analysis left small hospitals out in other groups, and the two "
            'together would expose their patients: use validation = "cross"'
        )
    return _folds(found + rest, lots, cases, rare)


def _hiding(
    spec: Specification,
    cases: Cases,
    lots: NDArray[np.intp],
    runs: Sequence[range],
    chosen: Callable[[Hides], list[range]],
) -> Program[tuple[list[range], str]]:
    """The runs that are `chosen` of those that hide a patient, and a group that held them back."""
    least, groups = _least(spec), _groups(spec, cases)

    def patients(among: Mask) -> Vector:
        by_lot = np.bincount(lots[_patients(cases, among)])
        return np.array([by_lot[run.start : run.stop].sum() for run in runs], float)

    # No hospital adds more than `least`, so twice that leaves enough whichever takes its part out.
    here = patients(np.ones(len(lots), bool))
    hospitals, *sizes = yield Sum(lambda: np.r_[len(lots) > 0, np.minimum(here, least)])
    large = chosen(lambda run: sizes[runs.index(run)] >= 2 * least)
    is_opened = np.array([any({*fold} <= {*run} for fold in large) for run in runs])
    own = np.ravel([patients(among) * is_opened for among in groups.values()])
    terms = {f"have a large {name}": term for name, term in magnitudes.computed(spec).items()}
    terms = terms if spec.data.smallest_count > 1 else {}
    spread = _magnitudes(terms, cases, lots, [*compress(runs, is_opened)])
    total, everyones = (yield {"levels": Sum(lambda: own), "terms": Sum(lambda: spread)}).values()
    is_shown = _shown_by_mixing(spec, here, repeats.patient_count(cases.patients), hospitals)

    def objected() -> Mask:
        is_heavy = np.zeros((len(terms), len(runs)), bool)
        for term, fold in np.ndindex(spread.shape[:2]):
            counts = np.vstack([everyones[term, fold], (everyones - spread)[term, fold]])
            is_heavy[term, np.flatnonzero(is_opened)[fold]] = magnitudes.rests_on_few(counts, 2)
        is_lone = (total == 1) | (total - own == 1)
        return np.concatenate([is_lone, is_heavy.ravel(), is_shown & is_opened])

    is_lone = (yield Sum(objected)).reshape(-1, len(runs)) > 0
    names = [*groups, *terms, _SMALL_HOSPITAL]
    hides = is_opened & ~is_lone.any(axis=0)
    found, widest = chosen(lambda run: hides[runs.index(run)]), (is_lone * [*map(len, runs)]).max(1)
    return found, names[widest.argmax()] if found != large else ""


def _magnitudes(
    terms: magnitudes.Computed, cases: Cases, lots: NDArray[np.intp], runs: Sequence[range]
) -> Vector:
    """By term and run. A patient whom all the others cover may still dwarf a fold's."""
    each = (magnitudes.sums(terms, cases.rows.only(np.isin(lots, run))) for run in runs if terms)
    counts = [[*by_term.values()] for by_term in each]
    return np.reshape(counts, (len(runs), len(terms), 2, len(magnitudes.POWERS))).swapaxes(0, 1)


def _shown_by_mixing(spec: Specification, parts: Vector, whole: int, hospitals: int) -> Mask:
    """A mixed model's rounds can show one hospital's sums, and so its part of a fold."""
    least, sides = spec.data.smallest_count, np.array([parts, whole - parts])
    if not spec.formula.random_intercepts or least == 1:
        return np.zeros(len(parts), bool)
    if hospitals < CROWD:
        return np.asarray(is_small(sides, least).any(axis=0))
    is_lone = (whole == 1) | (sides[1] == 1) | ((parts == 1) & spec.is_restricted)
    return np.asarray((parts > 0) & is_lone)


def _folds(runs: Sequence[range], lots: NDArray[np.intp], cases: Cases, rare: str) -> Folds:
    ends = [run.stop for run in runs]
    return Folds(len(runs), np.searchsorted(ends, lots, side="right"), cases.rows.numbers, rare)


def _too_few(rare: str, what: str) -> StudyError:
    if rare:
        remedy = "group that level with another, or take the column out of the model"
        remedy = (
            "leave that hospital out, or take the term out" if rare == _SMALL_HOSPITAL else remedy
        )
        return StudyError(f"too few patients {rare} for {what} to hide them: {remedy}")
    return StudyError(
        f"there are too few patients, in all or outside one hospital, for {what} to hide a "
        "patient in a model of this size: use fewer terms, or bring in more patients"
    )


def _patients(cases: Cases, among: Mask) -> Mask:
    """One row of each patient among these."""
    if cases.rows.patients is None:
        return among
    firsts = among.copy()
    firsts[among] = repeats.first_rows(cases.patients[among])
    return firsts


def _least(spec: Specification) -> int:
    return max(HANDFUL, 2 * family_of(spec).width)


def _groups(spec: Specification, cases: Cases) -> dict[str, Mask]:
    """The rows that sums of products set apart. A smallest count of 1 accepts a lone patient."""
    found: dict[str, Mask] = {}
    for each in groupings(spec):
        places = each.groups(cases.rows.columns)
        found |= {f"have {name}": places == k for k, name in enumerate(each.names) if name}
    for column in spec.numeric:
        masks = enumerate(unusual(cases.rows, column))
        found |= {f"have {column} other than {value}": mask for value, mask in masks}
    found |= {f"have {name}": mask for name, mask in beside_thresholds(cases.rows, spec)}
    if cases.imputations and spec.validation == BY_HOSPITAL:
        # These folds cannot be drawn anew, and another study fills the same gaps otherwise.
        for column in spec.columns:
            first, *others = (each.columns[column] for each in cases.imputations)
            found[f"lack {column}"] = np.any(first != np.array(others), axis=0)
    return found if spec.data.smallest_count > 1 else {}


def _lots(site: Site, keys: Keys, imputation: str = "") -> NDArray[np.intp]:
    """Each imputation has its own: one fold in two of them might differ by one incomplete row."""
    salt = f"/{site.study.name}/{site.study.edition}/{imputation}" * bool(imputation)
    draws = drawn(keys, site.study.training.seed, site.name + salt)
    return (draws % np.uint64(len(LOTS))).astype(np.intp)


def _halves(run: range) -> tuple[range, ...]:
    return (run[: len(run) // 2], run[len(run) // 2 :]) if len(run) > 1 else ()


def _runs(run: range) -> Iterator[range]:
    yield run
    for half in _halves(run):
        yield from _runs(half)


def _halved(run: range, hides: Hides) -> list[range]:
    if len(run) == 1 or not all(map(hides, _halves(run))):
        return [run]
    return [fold for half in _halves(run) for fold in _halved(half, hides)]
