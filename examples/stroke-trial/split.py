"""Deals the trial's one file out to its countries, and writes a federation of them.

python split.py ist.csv sites
"""

import sys
from pathlib import Path

import polars as pl
import tomli_w

LOCAL_SERVERS = ("first", "second", "third")


def split(published: Path, out: Path) -> None:
    # Only columns of plain letters and digits are used, whatever the encoding of the free text.
    trial = pl.read_csv(published, infer_schema=False, encoding="utf8-lossy")
    countries = sorted(trial["COUNTRY"].unique())
    out.mkdir(parents=True, exist_ok=True)
    for country in countries:
        trial.filter(COUNTRY=country).write_csv(out / f"{country}.csv")
    local_servers = {
        name: {"address": f"{name}.example.org:9401", "hospitals": countries[index::3]}
        for index, name in enumerate(LOCAL_SERVERS)
    }
    federation = {
        "name": "stroke-trial",
        "server": {"address": "central.example.org:9400"},
        "local_servers": local_servers,
    }
    (out / "federation.toml").write_text(tomli_w.dumps(federation))


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    split(Path(sys.argv[1]), Path(sys.argv[2]))
