"""The `[[analysis]]` tables with which most papers begin."""

from collections.abc import Sequence

from wardfed_client.settings.syntax import DEEPEST, written_name
from wardfed_deploy.draft.draft import Draft

Settings = dict[str, str]
"""An analysis's, with any comment under a key that begins with #."""


def analyses(draft: Draft) -> list[Settings]:
    by, outcome = draft.by, draft.outcome
    exposure, *others = (written_name(column.name) for column in draft.features.columns)
    left, groups = written_name(outcome.name), by or (outcome.name if outcome.levels else None)
    tables = [{"name": "table-1", "kind": "describe"} | ({"by": groups} if groups else {})]
    if draft.follow_up:
        left = f"Surv({written_name(draft.follow_up.name)}, {left})"
        formula = f"{left} ~ {exposure if by else 1}"
        tables.append({"name": "curves", "kind": "kaplan_meier", "formula": formula})
    unadjusted = {"name": "unadjusted", "kind": draft.kind, "formula": f"{left} ~ {exposure}"}
    if not others:
        return [*tables, unadjusted]
    formula = " + ".join([unadjusted["formula"], *others])
    adjusted = unadjusted | {"name": "adjusted", "formula": formula, "compare": "unadjusted"}
    if doubt := stand_in(draft):
        unadjusted["# exposure"] = doubt
    if draft.has_gaps:
        unadjusted["# keep"] = "Two models can be compared only on the same patients."
        unadjusted["keep"] = _all_of([f"!is.na({name})" for name in others])
    return [*tables, unadjusted, adjusted]


def stand_in(draft: Draft) -> str:
    """Only the researcher knows which column is the exposure."""
    first, *others = draft.features.columns
    return (
        f"The unadjusted model has {first.name!r} only because that column comes first. Put the "
        "exposure or treatment in its place, or run init again with --by COLUMN."
    ) * bool(draft.is_plan and others and not draft.by)


def _all_of(conditions: Sequence[str]) -> str:
    """Many go in brackets, as an expression may be only so many steps deep."""
    most = DEEPEST // 2
    parts = [" & ".join(conditions[at : at + most]) for at in range(0, len(conditions), most)]
    return parts[0] if len(parts) == 1 else " & ".join(f"({part})" for part in parts)
