"""The model kinds, and the one place that says which code reads which."""

from pkgutil import resolve_name

from wardfed_client.contract import Cohort, Site
from wardfed_client.networks import needing_torch
from wardfed_client.settings.sections import NETWORK_KINDS, TABLE_KINDS
from wardfed_common.errors import WardfedError

# By name, so that only the kind in use is imported: table libraries and PyTorch are slow to load.
KINDS = {
    **dict.fromkeys(TABLE_KINDS, "wardfed_client.models.regression.cohort:read_table_cohort"),
    **dict.fromkeys(NETWORK_KINDS, "wardfed_client.networks.built_in:read_built_in"),
    "custom": "wardfed_client.models.custom:read_custom",
}


def check_kind(kind: str) -> None:
    if kind not in KINDS:
        raise WardfedError(f"model.kind must be one of {', '.join(KINDS)}, not {kind!r}")


def read_cohort(site: Site) -> Cohort:
    check_kind(site.study.model.kind)
    with needing_torch():
        cohort: Cohort = resolve_name(KINDS[site.study.model.kind])(site)
    return cohort
