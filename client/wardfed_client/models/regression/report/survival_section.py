"""The test of proportional hazards: in proportional_hazards.csv, and in the report."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import polars as pl

from wardfed_client.algorithms.blocks import Blocks
from wardfed_client.models.regression.families.survival import GLOBAL, proportional_hazards
from wardfed_client.results.formats import number, p_value
from wardfed_client.results.page import Section, Table
from wardfed_client.results.spreadsheet import as_csv

_NOTE = (
    "Grambsch and Therneau's score test against time itself, as R's cox.zph(transform = "
    '"identity") makes it. R\'s default transform, "km", needs the pooled curve at every event, '
    "and gives other p-values. A small p-value says that the hazard ratio changes during "
    "follow-up. Like R's, the test takes rows to be independent."
)


def survival_sections(
    folder: Path, terms: Mapping[str, Sequence[int]], sums: Blocks
) -> list[Section]:
    """Also writes the file. `terms` have the places of their coefficients."""
    if "hessians by time" not in sums or not (tests := proportional_hazards(terms, sums)):
        return []
    rows = [(test.term, test.statistic, test.degrees, test.p_value) for test in tests]
    frame = pl.DataFrame(rows, ["term", "statistic", "df", "p_value"], orient="row")
    (folder / "proportional_hazards.csv").write_text(as_csv(frame), "utf-8")
    lines = [
        ["All terms together" if term == GLOBAL else term, number(statistic), str(df), p_value(p)]
        for term, statistic, df, p in rows
    ]
    return [Section("Proportional hazards", [Table(["Term", "χ²", "df", "p"], lines, _NOTE)])]
