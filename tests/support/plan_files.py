"""A plan's settings, and its rows from a few lines of text."""

from wardfed_client.data.tables.rows import read_rows
from wardfed_client.settings.study import Study
from wardfed_common.config import parse_settings

DATA = {
    "numeric": ["age", "bmi", "days", "entry", "visits", "ph.karno", "heart rate"],
    "categorical": {
        "sex": ["F", "M"],
        "arm": {"placebo": 0, "drug": [1, 2]},
        "rankin": [0, 1, 2, 3],
        "status": ["alive", "dead"],
    },
    "dates": ["admitted", "seen"],
}


def plan(*analyses, data=DATA, **sections):
    named = [{"name": f"a{number}"} | each for number, each in enumerate(analyses)]
    return parse_settings({"name": "s", "data": data, "analysis": named} | sections, Study, "s")


def plan_rows(folder, content, *analyses, own="", name="table.csv", **data):
    if content is not None:
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    (folder / "columns.toml").write_text(own)
    table = plan(*analyses, data=data).table
    return read_rows(folder / name, table, folder / "columns.toml", complete=False)
