"""A draft as TOML, with the comments that a person checking it needs."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from textwrap import wrap

import tomli_w

from wardfed_client.tables.codes import likely_missing_codes
from wardfed_deploy.draft.columns import LIKELY_MISSING, Column
from wardfed_deploy.draft.features import Features

Groups = Mapping[str, Sequence[str]]


@dataclass(frozen=True)
class Draft:
    kind: str
    outcome: Column
    groups: Groups
    """The outcome's classes with their codes, where codes have been grouped."""
    unknown: Sequence[str]
    """The outcome's codes for a value that is not known."""
    advice: str
    follow_up: Column | None
    features: Features
    left_out: Mapping[str, str]
    """Columns, each with the reason."""
    header: Sequence[str] | None
    """For a file that has none."""

    @property
    def used(self) -> list[Column]:
        return [self.outcome, *filter(None, [self.follow_up]), *self.features.columns]

    @property
    def likely_missing(self) -> dict[str, list[str]]:
        """By column, numbers such as 999 that lie apart from the rest."""
        found = {c.name: likely_missing_codes(c.values) for c in self.used if not c.levels}
        return {name: codes for name, codes in found.items() if codes}


def text_of(draft: Draft) -> str:
    outcome, follow_up, chosen = draft.outcome, draft.follow_up, draft.features
    lines = [
        "# A draft from one table. Check it before the hospitals agree on it: take out any column",
        "# that is known only after the outcome, and add the levels that other hospitals have.",
        f"name = {_text(_study_name(outcome.name))}",
        "",
        "[data]",
        *(f"# {line}" for line in wrap(draft.advice, 96)),
        f"label = {_text(outcome.name)}",
    ]
    if outcome.levels:
        first = "censored" if draft.kind == "cox" else "the reference"
        lines.append(f"classes = {_table(draft.groups) or _list(outcome.levels)}  # {first} first")
    if follow_up:
        lines.append(f"time = {_text(follow_up.name)}")
    lines.append(f"numeric = {_list([c.name for c in chosen.columns if not c.levels])}")
    if draft.header:
        lines.append(f"columns = {_list(draft.header)}")
    lines += [*_missing_lines(draft), *_keep_lines(chosen)]
    lines.append("# holdout = 0.2  # measures performance on rows that a second fit did not see")
    lines += [f"# Left out: {_text(name)} {reason}." for name, reason in draft.left_out.items()]
    if chosen.levels:
        lines += ["", "[data.categorical]  # the first level is the reference"]
        lines += [f"{_text(name)} = {_list(levels)}" for name, levels in chosen.levels.items()]
    return "\n".join([*lines, "", "[model]", f'kind = "{draft.kind}"', ""])


def _missing_lines(draft: Draft) -> list[str]:
    codes = frozenset[str]().union(*(column.missing_codes for column in draft.used))
    guessed, label = draft.likely_missing, draft.outcome.name
    by_column = guessed | {label: [*draft.unknown, *guessed.get(label, ())]}
    listed = _table({"*": sorted(codes.intersection(LIKELY_MISSING)), **by_column})
    lines = [
        f"# {_text(name)} = {', '.join(found)} lies far from the other values: taken as missing."
        for name, found in guessed.items()
    ]
    policy = (
        'missing = "drop"  # incomplete rows are left out, and counted in the report'
        if codes or listed
        else 'missing = "refuse"  # "drop" leaves incomplete rows out, and counts them'
    )
    return [*lines, f"missing_codes = {listed}", policy] if listed else [policy]


def _keep_lines(chosen: Features) -> list[str]:
    """Lists the common levels, since a rare one may be one patient's value."""
    conditions = [
        f"    {{ column = {_text(column.name)}, one_of = {_list(levels)} }},"
        for column in chosen.columns
        if (levels := chosen.levels.get(column.name, ())) != column.levels
    ]
    if not conditions:
        return []
    return [
        "# Every hospital leaves out its rows with any other level. To use such a level, list or",
        "# group it under [data.categorical], and delete its column's line here.",
        "keep = [",
        *conditions,
        "]",
    ]


def _study_name(label: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", label.lower()).strip("-")[:60] or "study"


def _text(text: str) -> str:
    return tomli_w.dumps({"v": text}).removeprefix("v = ").strip()


def _list(texts: Sequence[str]) -> str:
    items = [_text(text) for text in texts]
    if len(line := ", ".join(items)) < 70:
        return f"[{line}]"
    return "[\n" + "".join(f"    {item},\n" for item in items) + "]"


def _table(groups: Groups) -> str:
    """Empty if no group has a code."""
    pairs = [f"{_text(name)} = {_list(codes)}" for name, codes in groups.items() if codes]
    return f"{{ {', '.join(pairs)} }}" if pairs else ""
