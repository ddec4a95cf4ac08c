"""Finds the analyses whose folds would cost the whole plan its patients.

Where two analyses with folds differ by 100 patients, each tenth differs by about 10, which may be
too few to hide one. Settling would set all 100 aside, from every analysis. So the later of the two
goes without folds. The counts that show this are among those that settling opens.
"""

from collections.abc import Mapping, Sequence
from functools import cache
from itertools import combinations

import numpy as np

from wardfed_client.contract import Keys
from wardfed_client.privacy.differences.lattice import PATIENT
from wardfed_client.privacy.differences.remedies import OwnRows
from wardfed_client.privacy.subsets import FIRST_LOT, FOLDS, Subset
from wardfed_client.program import Program, Sum
from wardfed_client.settings.data import Data
from wardfed_common.crypto.fixed_point import Vector

_BEARABLE = 2  # times those who hide a patient. So few are mostly set aside, folds or not.


def without_lots(subsets: Sequence[Subset]) -> list[Subset]:
    """Also without each hospital's part of a lot."""
    return [each for each in subsets if max(divmod(each.fold, FOLDS)) < FIRST_LOT]


def refused(
    subsets: Mapping[str, Sequence[Subset]], patients: Keys, data: Data
) -> Program[dict[str, str]]:
    """The cause, for each analysis that can have no folds."""
    lots = {k: [s for s in some if FIRST_LOT <= s.fold < FOLDS] for k, some in subsets.items()}
    names = [name for name in lots if lots[name]]
    pairs = [(a, b) for a, b in combinations(names, 2) if _share(lots[a][0], lots[b][0], data)]
    if not pairs:
        return {}
    least = np.array([min(lots[name][0].least for name in pair) for pair in pairs]) * PATIENT

    @cache
    def own() -> Vector:
        """The weight of each pair's difference, by lot and pair."""
        first, second = np.array([[*map(names.index, pair)] for pair in pairs]).T
        whose = np.unique(patients, return_inverse=True)[1]
        sets = (np.array([s.rows for s in lot]) for lot in zip(*map(lots.get, names), strict=True))
        both = np.array([OwnRows(each, len(names), whose, (), patients).overlaps for each in sets])
        return both[:, first, first] + both[:, second, second] - 2 * both[:, first, second]

    def objections() -> Vector:
        parts = np.array([total, total - own()])
        return np.asarray(((parts > 0) & (parts < least)).any(axis=(0, 1)) & is_costly, float)

    total = yield Sum(own)
    is_costly = total.sum(axis=0) >= _BEARABLE * least
    objected = (yield Sum(objections)) if is_costly.any() else is_costly
    causes: dict[str, str] = {}
    for (earlier, later), is_rival in zip(pairs, objected, strict=True):
        if is_rival and earlier not in causes:
            causes.setdefault(later, _cause(earlier))
    return causes


def _share(first: Subset, second: Subset, data: Data) -> bool:
    """Whether their sums can be subtracted for more than a count."""
    columns = {*first.columns} & {*second.columns}
    return len(columns) > 1 or not all(map(data.levels_of, columns))


def _cause(earlier: str) -> str:
    return (
        f"{earlier!r} has folds too, on other patients, and in some fold the two would differ by "
        "too few to hide one. Give both the same patients, with a keep such as "
        '"!is.na(weight)", or use folds in just one'
    )
