"""What a hospital seals for the comparisons, and its verdict on their total."""

import json
from collections.abc import Collection, Iterable

import numpy as np

from wardfed_client.algorithms.blocks import pack, unpack
from wardfed_client.checks import amounts, directions, twins
from wardfed_client.checks.columns import Columns, Finding
from wardfed_common.crypto.fixed_point import Vector, narrow_steps
from wardfed_common.errors import StudyError
from wardfed_common.logs import log

_GRID = 1024  # figures travel as whole numbers, so that taking one's own away is exact


def sums(own: Columns, hospitals: int) -> Vector:
    """In the narrow format."""
    return pack(_blocks(own, hospitals)) / narrow_steps(paired=False)


def check(
    own: Columns, total: Vector, hospital: str, hospitals: int, differs: Collection[str]
) -> None:
    """Raises StudyError where these rows do not fit the rest's."""
    mine = _blocks(own, hospitals)
    whole = unpack(np.rint(total * narrow_steps(paired=False)) - pack(mine), mine)
    if twins.has_twin(mine["twins"], whole["twins"]):
        raise StudyError(
            f"{hospital} has the very same rows as another hospital, so they would count twice. "
            "Give each its own data, and start the study again under a new name"
        )
    rest = {name: block / _GRID for name, block in whole.items()}
    refuse(amounts.findings(own, rest), hospital, differs)
    refuse(directions.findings(own, rest, hospitals, amounts.outside(own, rest)), hospital, differs)


def refuse(findings: Iterable[Finding], hospital: str, differs: Collection[str]) -> None:
    if not (found := [each for each in findings if each.column not in differs]):
        return
    for each in found:
        log.warning(f"{each.column}: {each.figures}")
    faults = dict.fromkeys(f"{each.column} {each.fault}" for each in found)
    columns = json.dumps([*dict.fromkeys(each.column for each in found)], ensure_ascii=False)
    raise StudyError(
        f"the data of {hospital} does not fit the other hospitals': {'; '.join(faults)}. Its own "
        f"log says more. Correct its file or, if the difference is real, add differs = {columns} "
        "under [data]. Then start the study again under a new name"
    )


def _blocks(own: Columns, hospitals: int) -> dict[str, Vector]:
    figures = amounts.sums(own) | directions.sums(own)
    whole = {name: np.rint(block * _GRID) for name, block in figures.items()}
    return whole | {"twins": twins.slots(own, hospitals)}
