"""The model kinds, and the one place that says which code reads which."""

from wardfed_client.contract import Cohort, Site
from wardfed_client.networks import needing_torch
from wardfed_common.errors import WardfedError
from wardfed_common.study_model import NETWORK_KINDS, TABLE_KINDS

KINDS = (*TABLE_KINDS, *NETWORK_KINDS, "custom")


def check_kind(kind: str) -> None:
    if kind not in KINDS:
        raise WardfedError(f"model.kind must be one of {', '.join(KINDS)}, not {kind!r}")


def read_cohort(site: Site) -> Cohort:
    """Imports only the kind in use: table libraries are slow to load."""
    check_kind(site.study.model.kind)
    if site.study.model.kind in TABLE_KINDS:
        from wardfed_client.tables.cohort import read_table_cohort

        return read_table_cohort(site)
    with needing_torch():
        if site.study.model.kind in NETWORK_KINDS:
            from wardfed_client.networks.built_in import read_built_in

            return read_built_in(site)
        from wardfed_client.custom import read_custom

        return read_custom(site)
