"""The flow of patients, from the rows that were read to those that each analysis used."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from wardfed_client.algorithms.blocks import Blocks, summed
from wardfed_client.contract import Keys
from wardfed_client.data.tables.rows import Mask, Rows
from wardfed_client.program import Program
from wardfed_client.results.page import Section, Table
from wardfed_client.results.small_counts import ShownCounts, is_small, shown
from wardfed_client.settings.sections import Data
from wardfed_common.crypto.fixed_point import Vector

MANY_LOST = 0.1  # of an analysis's rows


@dataclass(frozen=True)
class Flow:
    excluded: float
    """By the study's conditions."""
    incomplete: float
    """Before any analysis."""
    missing: Vector
    analyses: Mapping[str, Vector]
    """Rows that it is not about, that lack a value, set aside, and analysed; and patients."""

    @property
    def read(self) -> float:
        return float(self.excluded + self.incomplete + next(iter(self.analyses.values()))[:4].sum())


def counted(
    rows: Rows, patients: Keys, analyses: Mapping[str, tuple[Mask, Mask]], aside: Mask
) -> Program[Flow]:
    def counts(about: Mask, complete: Mask) -> list[int]:
        used = complete & ~aside
        parts = ~about, about & ~complete, complete & aside, used
        return [*map(np.count_nonzero, parts), len(np.unique(patients[used]))]

    ours: Blocks = {
        "read": np.array([rows.excluded, rows.dropped]),
        "missing": rows.missing,
        "analyses": np.array([counts(*each) for each in analyses.values()]),
    }
    total = yield from summed(ours)
    excluded, incomplete = total["read"]
    each = dict(zip(analyses, total["analyses"], strict=True))
    return Flow(excluded, incomplete, total["missing"], each)


def flow_section(flow: Flow, names: Sequence[str], data: Data, counts: ShownCounts) -> Section:
    least = data.smallest_count
    rows = [_line(flow, name, least) for name in names]
    for name in names:
        counts.may_show({}, flow.analyses[name][3])
    header = ["Analysis", "Rows read", "Not eligible", "Missing a value", "Set aside", "Analysed"]
    header.append("Patients")
    note = "No value was filled in."
    if any(each[2] for each in flow.analyses.values()):
        note += (
            " Rows are set aside where two sums would differ by so few patients that subtracting "
            "them would show a record."
        )
    if any("about" in cell for row in rows for cell in row[1:]):
        note += f" Counts are rounded where they would give away one under {least}."
    return Section("Patients", [Table(header, rows, note, name="flow"), *_missing(flow, data)])


def _line(flow: Flow, name: str, least: int) -> list[str]:
    """With a small loss, the exact rows read would give it away. So would other analyses' lines."""
    other, lacking, aside, analysed, patients = flow.analyses[name]
    losses = flow.excluded + other, flow.incomplete + lacking, aside
    every = np.array([*flow.analyses.values()])[:, :3] + [flow.excluded, flow.incomplete, 0]
    is_rounded = is_small(every, least).any() or is_small(flow.missing, least).any()
    cells = [_about(each, least) if is_rounded else f"{each:,.0f}" for each in (flow.read, *losses)]
    return [name, *cells, shown(analysed, least), shown(patients, least)]


def _about(count: float, least: int) -> str:
    if count < least:
        return shown(count, least)
    return f"about {2 * least * np.floor(count / (2 * least) + 0.5):,.0f}"


def _missing(flow: Flow, data: Data) -> Iterator[Table]:
    counts = zip(data.used, flow.missing, strict=True)
    if rows := [[data.title(name), shown(n, data.smallest_count)] for name, n in counts if n]:
        yield Table(["Column", "Missing"], rows, "Among the eligible rows.", name="missing")


def warnings(flow: Flow, names: Sequence[str]) -> list[str]:
    lost = {}
    for name in names:
        _, lacking, aside, analysed, _ = flow.analyses[name]
        lost[name] = 1 - analysed / max(flow.incomplete + lacking + aside + analysed, 1)
    many = [f"{share:.0%} in {name}" for name, share in lost.items() if share >= MANY_LOST]
    return [
        f"Many eligible rows were left out: {', '.join(many)}. If those patients differ from the "
        "rest, the results are biased. The section Patients has the causes."
    ] * bool(many)
