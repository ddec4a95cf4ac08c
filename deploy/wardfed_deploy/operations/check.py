"""`wardfed check`: is this site ready? It sends its parent nothing that comes from data."""

from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path

from wardfed_client.contract import Cohort, Site
from wardfed_client.models.kinds import read_cohort
from wardfed_client.privacy.spending import spent
from wardfed_client.runtime.hospital import Hospital, introduction, site_of
from wardfed_client.runtime.journal import Journal
from wardfed_client.runtime.policy import (
    Declined,
    Policy,
    enforce,
    leaves_hospitals_out,
    policy_files,
)
from wardfed_client.settings.kinds import check_kind
from wardfed_client.settings.study import agreement_of, read_agreement, read_study
from wardfed_client.standing import inbox
from wardfed_common.config import read_settings
from wardfed_common.crypto.identity import Role, short_fingerprint
from wardfed_common.crypto.kit import Kit, expiry_warning, misplaced
from wardfed_common.errors import WardfedError
from wardfed_common.link.dial import route_up
from wardfed_common.names import listed
from wardfed_common.protocol.admission import PROTOCOL
from wardfed_common.storage import owner, store
from wardfed_common.storage.state_folder import check_writable, is_new
from wardfed_common.wire_pb2 import Hello, Notice
from wardfed_deploy.operations.rehearsal import rehearsal
from wardfed_server.study_run import check_roster, schedule_of

Finding = tuple[bool, str, str]


def check_site(
    kit: Kit,
    study: Path | None,
    data: Path | None,
    columns: Path | None,
    connect: str | None,
    policy: Path | None = None,
    state: Path | None = None,
) -> Iterator[Finding]:
    role = kit.identity.role
    yield _finding("kit", lambda: _kit(kit))
    if role == Role.SERVER:
        yield _finding("roster", lambda: _roster(kit))
    site = None
    if study:
        finding = _finding("study", lambda: _study(kit, study))
        yield finding
        if finding[0]:
            site = site_of(kit, study, data, columns, policy)
    if state:
        yield _finding("state", lambda: _state(kit, site, state))
    cohort = None
    if data and role == Role.HOSPITAL:
        read = cache(lambda: _cohort(kit, site, state))
        finding = _finding("data", lambda: f"{len(read().row_keys)} rows are usable")
        yield finding
        cohort = read if finding[0] else None
    needs_consent = site and leaves_hospitals_out(site)
    policies = policy_files(kit.folder, policy, site.study.dataset if site else None)
    if role == Role.HOSPITAL and (state or needs_consent or policies):
        yield _finding("policy", lambda: _policy(kit, site, policies, state, cohort))
    if role != Role.SERVER:
        yield _finding("route", lambda: _route(kit, site, connect))


def _finding(what: str, check: Callable[[], str]) -> Finding:
    try:
        return True, what, check()
    except (WardfedError, OSError) as error:
        return False, what, str(error)


def _kit(kit: Kit) -> str:
    if fault := misplaced(kit.folder) or kit.expired():
        raise WardfedError(fault)
    if loose := [path for path in kit.folder.rglob("*.key") if path.stat().st_mode & 0o077]:
        raise WardfedError(f"other users can read {loose[0]}: run `chmod -R go-rwx {kit.folder}`")
    if kit.identity.role == Role.HOSPITAL:
        kit.tag(b"check", b"")  # these read the keys, and name a damaged one
    if kit.identity.role != Role.LOCAL_SERVER:
        kit.settings_tag(b"")
    who = f"{kit.name}, a {kit.identity.role} of {kit.description.federation}"
    valid = f"valid until {kit.certificate.not_valid_after_utc:%Y-%m-%d}"
    authority = f"key authority {short_fingerprint(kit.authority)}"
    return f"{who}; {expiry_warning(kit.certificate) or valid}; {authority}"


def _roster(kit: Kit) -> str:
    roster = kit.roster()
    revoked = listed(roster.revoked, 20) or "nobody"
    return f"hospitals: {listed(roster.hospitals, 20)}; revoked: {revoked}"


def _study(kit: Kit, file: Path) -> str:
    study = read_study(file)
    check_kind(study.model.kind)
    agreement = agreement_of(study, file)
    if kit.identity.role == Role.SERVER:
        check_roster(agreement, kit.roster())
    if study.analysis:
        return f"{study.name}, a plan of {listed([each.name for each in study.analysis])}"
    return f"{study.name}, a {study.model.kind} model"


def _state(kit: Kit, site: Site | None, state: Path) -> str:
    check_writable(state)
    owner.check_owner(state, kit)
    if state.exists() and not inbox.is_alive(state):  # a standing client may be asked about
        with store.claimed(state):
            pass
    if site:
        for folder in (state / site.study.name, store.records_of(state / site.study.name)):
            check_writable(folder)
        agreement = read_agreement(site.study_file)
        with rehearsal(state) as copy:
            if kit.identity.role == Role.SERVER:
                schedule_of(kit, agreement, copy)
            elif kit.identity.role == Role.HOSPITAL:
                Journal(copy / site.study.name, site.study, agreement.fingerprints)
    return f"{state} can be used" + f"; it {owner.NEW}" * is_new(state)


def _cohort(kit: Kit, site: Site | None, state: Path | None) -> Cohort:
    if site is None:
        raise WardfedError("it can be checked only against a good --study")
    with rehearsal(state) as copy:
        hospital = Hospital(kit, site, copy)
        if hospital.journal.finished or not site.data:  # it has no sum to make
            return read_cohort(hospital.site)
        hospital.rehearse()
        return hospital.cohort


def _policy(
    kit: Kit,
    site: Site | None,
    files: list[Path],
    state: Path | None,
    cohort: Callable[[], Cohort] | None,
) -> str:
    policies = [read_settings(file, Policy) for file in files]
    used = f"private studies have spent {spent(state)}" if state else "--state shows what is spent"
    if site is None or not (policies or leaves_hospitals_out(site)):
        return f"{'it can be read' if policies else 'there is none'}; {used}"
    try:
        enforce(kit.folder, site, state, cohort)
    except Declined as refusal:
        raise WardfedError(f"{kit.name} would decline the study: {refusal}; {used}") from None
    return f"it allows the study; {used}"


def _route(kit: Kit, site: Site | None, connect: str | None) -> str:
    route = route_up(kit, connect)
    is_hospital = kit.identity.role == Role.HOSPITAL
    hello = introduction(kit, site) if site and is_hospital else Hello(protocol=PROTOCOL)
    notice = Notice.FromString(route.call("Check", hello.SerializeToString()))
    if notice.kind == Notice.REFUSE:
        raise WardfedError(f"{route.server} would refuse {kit.name}: {notice.text}")
    wait = f", but {kit.name} would wait: {notice.text}" if notice.text and site else ""
    return f"{route.server} at {route.address} accepts this kit{wait}"
