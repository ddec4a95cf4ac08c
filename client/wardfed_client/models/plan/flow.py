"""The flow of patients, from the rows that were read to those that each analysis used."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from wardfed_client.algorithms.blocks import summed
from wardfed_client.data.repeats import patient_count
from wardfed_client.data.tables.rows import Mask
from wardfed_client.models.analysis import Cases
from wardfed_client.program import Program
from wardfed_client.results.page import Section, Table
from wardfed_client.results.small_counts import ShownCounts, is_small, shown
from wardfed_client.settings.data import Data
from wardfed_common.crypto.fixed_point import Vector

MANY_LOST = 0.1  # of an analysis's eligible rows
MANY_ASIDE = 0.01  # of a plan's. They are lost even to a trial's primary analysis.
SET_ASIDE = (
    "Before any analysis, the study set aside some eligible rows, so that no difference of two "
    "sums would show a patient's record: see Patients."
)
_IMPUTED = (
    "Regressions impute missing values, so there a row is left out only if it lacks the outcome or "
    "a value that cannot be imputed. Tables and curves use the observed values alone."
)


@dataclass(frozen=True)
class Flow:
    study: Vector
    """Rows that are not eligible, that lack a value, that are set aside, and that are left."""
    missing: Vector
    analyses: Mapping[str, Vector]
    """Of those left: not eligible, lacking a value, and analysed; and the patients analysed."""

    @property
    def set_aside(self) -> bool:
        return bool(self.study[2])


def counted(
    cases: Cases, data: Data, analyses: Mapping[str, tuple[Mask, Mask]], aside: Mask
) -> Program[Flow]:
    def counts(about: Mask, complete: Mask) -> list[int]:
        parts = [each & ~aside for each in (~about, about & ~complete, complete)]
        return [*(int(each.sum()) for each in parts), patient_count(cases.patients[parts[-1]])]

    rows = cases.rows
    ours = {
        "study": np.array([rows.excluded, rows.dropped, aside.sum(), (~aside).sum()]),
        "missing": rows.missing - [np.isnan(rows.columns[c][aside]).sum() for c in data.used],
        "analyses": np.array([counts(*each) for each in analyses.values()]),
    }
    total = yield from summed(ours)
    return Flow(
        total["study"], total["missing"], dict(zip(analyses, total["analyses"], strict=True))
    )


def flow_section(flow: Flow, data: Data, is_plan: bool, counts: ShownCounts) -> Section:
    """A count is rounded where it would give a small one away."""
    least, (excluded, incomplete, aside, left) = data.smallest_count, flow.study
    each = np.array([*flow.analyses.values()])
    hides_column, hides_analysis = (is_small(n, least).any() for n in (flow.missing, each[:, :2]))
    hides_any = is_small(flow.study, least).any() or hides_analysis

    def cell(count: float, is_rounded: bool | np.bool_ = False) -> str:
        about = f"about {2 * least * np.floor(count / (2 * least) + 0.5):,.0f}"
        return about if is_rounded and count >= least else shown(count, least)

    lines = [
        ["Read", cell(flow.study.sum(), hides_any or (hides_column and incomplete > 0))],
        ["Not eligible", cell(excluded)],
        ["Missing a value", cell(incomplete, hides_column)],
        ["Set aside", cell(aside)],
        ["Left for the analyses" if is_plan else "Analysed", cell(left, hides_analysis)],
    ]
    note = (_IMPUTED if data.missing == "impute" else "No value was filled in.") + bool(aside) * (
        " Rows are set aside where two sums would differ by so few patients that subtracting them "
        "would show a record."
        + " That includes the rows that lack a column, if they are few."
        * (data.missing == "impute")
    )
    parts = [Table(["Rows", "Count"], [row for row in lines if row[1] != "0"], note, "flow")]
    if is_plan:
        rows = [
            [name, *(cell(n, hides_analysis) for n in line[:2]), *map(cell, line[2:])]
            for name, line in flow.analyses.items()
        ]
        header = ["Analysis", "Not eligible", "Missing a value", "Analysed", "Patients"]
        note = "Rows that were set aside are in no count from here on, even if they lack a value."
        parts.append(Table(header, rows, note * bool(aside), "flow-by-analysis"))
    for analysed in each[:, 2]:
        counts.may_show({}, analysed)
    missing = [[data.title(c), cell(n)] for c, n in zip(data.used, flow.missing, strict=True) if n]
    parts += [Table(["Column", "Missing"], missing, name="missing")] * bool(missing)
    return Section("Patients", parts)


def warnings(flow: Flow, data: Data, is_plan: bool) -> list[str]:
    aside, left = flow.study[2:]
    is_many = len(flow.analyses) > 1 and aside >= max(MANY_ASIDE * left, data.smallest_count)
    return _many_lost(flow, is_plan) + [
        f"{aside:,.0f} rows were set aside from every analysis, also from those that could have "
        "used them. Most often they lack a value that only some analyses need. Analyses that must "
        "have every patient belong in a study of their own, run before the others."
    ] * bool(is_plan and is_many)


def _many_lost(flow: Flow, is_plan: bool) -> list[str]:
    _, incomplete, aside, left = flow.study
    shares = {
        name * is_plan: 1 - left / (incomplete + aside + left) * analysed / (lacking + analysed)
        for name, (_, lacking, analysed, _) in flow.analyses.items()
        if analysed
    }
    many = [f"{x:.0%}" + f" in {name}" * is_plan for name, x in shares.items() if x >= MANY_LOST]
    return [
        f"Many eligible rows were left out: {', '.join(many)}. If those patients differ from the "
        "rest, the results are biased. The section Patients has the causes."
    ] * bool(many)
