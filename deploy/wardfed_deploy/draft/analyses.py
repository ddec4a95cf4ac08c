"""The `[[analysis]]` tables with which most papers begin."""

from collections.abc import Sequence

from wardfed_client.settings.syntax import written_name
from wardfed_deploy.draft.columns import Column

STAND_IN = (
    "The unadjusted model has {!r} only because that column comes first. Put the exposure or "
    "treatment there, or name it with --by."
)

Table = dict[str, str]
"""An analysis's settings, and under "#" what is to be said of it."""


def analyses(
    kind: str, outcome: Column, follow_up: Column | None, features: Sequence[Column], by: str | None
) -> list[Table]:
    names = sorted((column.name for column in features), key=lambda name: name != by)
    terms, left = [*map(written_name, names)], written_name(outcome.name)
    groups = by or (outcome.name if outcome.levels else None)
    tables = [{"name": "table-1", "kind": "describe"} | ({"by": groups} if groups else {})]
    if follow_up:
        left = f"Surv({written_name(follow_up.name)}, {left})"
        formula = f"{left} ~ {written_name(by) if by else 1}"
        tables.append({"name": "curves", "kind": "kaplan_meier", "formula": formula})
    doubt = {"#": STAND_IN.format(names[0])} if not by and terms[1:] else {}
    tables.append({"name": "unadjusted", "kind": kind, **doubt, "formula": f"{left} ~ {terms[0]}"})
    if terms[1:]:
        formula = f"{left} ~ {' + '.join(terms)}"
        tables.append(
            {"name": "adjusted", "kind": kind, "formula": formula, "compare": "unadjusted"}
        )
    return tables
