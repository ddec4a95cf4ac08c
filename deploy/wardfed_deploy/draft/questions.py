"""What only the researcher can decide, and a draft therefore asks."""

from collections.abc import Iterator, Sequence

import numpy as np

from wardfed_client.data.tables.amounts import settling_lines
from wardfed_client.data.tables.files import Table
from wardfed_client.data.tables.patients import doubt_about, patient_hashes
from wardfed_client.data.tables.placeholders import placeholders
from wardfed_common.config import toml_key
from wardfed_deploy.draft.columns import Column
from wardfed_deploy.draft.features import SMALLEST_COUNT, Features, unnamed_levels


def open_questions(table: Table, outcomes: Sequence[Column], features: Features) -> Iterator[str]:
    """`outcomes` are the label and any follow-up time."""
    used = [*outcomes, *features.columns]
    for column in (column for column in used if not column.levels):
        settled = [0.0] * any(column is time for time in outcomes[1:])
        if found := placeholders(column.values, settled):
            missing, measured = settling_lines(table, column.name, found)
            yield (
                f"{column.name!r} has values that stand apart, as placeholders do. If they stand "
                f"for a missing value, add\n{missing}\nand drop incomplete rows. If they are "
                f"measurements, add\n{measured}"
            )
        if column.has_limits:
            yield (
                f"{column.name!r} has results beyond a limit. Say whether one below a limit counts "
                'as the "limit", "half" of it, the limit over "root-two", or "zero":\n'
                f'beyond_limit = {{ {toml_key(column.name)} = "half" }}'
            )
    for column in filter(unnamed_levels, features.columns):
        yield (
            f"{column.name!r} has levels that fewer than {SMALLEST_COUNT} rows here have. They are "
            "not named, as they may be about one patient. List them or group them with another."
        )
    if table.identifiers is not None:
        values = {column.name: column.values for column in used}
        patients, name = patient_hashes(table.identifiers, values), table.identifiers.name
        if doubt := doubt_about(name, patients, values.values()):
            yield f"Patients repeat: {doubt}."
        elif len(np.unique(patients)) < len(patients):
            yield (
                f"Patients repeat in {name!r}. All their rows are used, and each patient counts "
                'once. If each row is a patient of its own, add\npatient = ""'
            )
