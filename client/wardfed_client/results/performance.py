"""How well a model predicts, less the figures that would give away a small count."""

from collections.abc import Mapping, Sequence

from wardfed_client.algorithms.blocks import Blocks
from wardfed_client.results import curves
from wardfed_client.results.formats import NAMES, NONE, number
from wardfed_client.results.page import Section, Table
from wardfed_client.results.plots import Plot
from wardfed_client.results.small_counts import is_small
from wardfed_common.crypto.fixed_point import Vector

_MOST_CURVES = 6  # the page has this many styles


def shown_figures(figures: Mapping[str, float], sums: Blocks, least: int) -> dict[str, float]:
    """For the report and the servers alike."""
    rows, hidden = figures["evaluated_rows"], set[str]()
    if is_small(rows, least):
        return {}
    if (confusion := sums.get("confusion")) is not None:
        if len(confusion) == 2 and is_small(confusion, least).any():
            hidden |= {"sensitivity", "specificity"}
        if is_small(rows - confusion.trace(), least) or is_small(confusion.trace(), least):
            hidden |= {"accuracy", "sensitivity", "specificity"}
        if is_small(confusion.sum(axis=1), least).any():
            hidden |= {"auc", "observed_to_expected"}
    return {name: value for name, value in figures.items() if name not in hidden}


def performance_section(
    figures: Mapping[str, float],
    sums: Blocks,
    least: int,
    is_held_out: bool,
    unit: str,
    classes: Sequence[str],
    edges: Vector,
) -> Section:
    """`unit` is what was evaluated, in the plural. `edges` are those of the histogram of risk."""
    if not (shown := shown_figures(figures, sums, least)):
        return Section("Performance", [f"Fewer than {least} {unit} were evaluated."])
    rows = shown["evaluated_rows"]
    lead = f"On the {rows:,.0f} training {unit}, so these figures are optimistic."
    if is_held_out:
        lead = f"On {rows:,.0f} held-out {unit}, predicted by a fit that did not see them."
    notes, plots = [], list[str | Plot]()
    if classes:
        notes.append("Each is given the most probable class.")
    if len(classes) > 2:
        notes.append("AUC, sensitivity and specificity are means over the classes.")
    if len(shown) < len(figures):
        notes.append(f"A dash hides a figure that could give away a count under {least}.")
    if 0 < len(classes) <= _MOST_CURVES:
        plots = curves.risk_plots(classes, sums["histogram"], edges, least)
    lines = [[NAMES[n], number(shown[n]) if n in shown else NONE] for n in figures if n in NAMES]
    return Section("Performance", [lead, Table(["", "Value"], lines, " ".join(notes)), *plots])
