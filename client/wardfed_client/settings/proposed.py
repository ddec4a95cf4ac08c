"""What a study must be, to be proposed: it names a data set, and no file outside its own folder."""

import os
from collections.abc import Sequence
from pathlib import Path

from wardfed_client.settings.factory import factory_code, factory_of
from wardfed_client.settings.study import Study, agreement_of, read_study
from wardfed_common.errors import WardfedError
from wardfed_common.proposal import STUDY_FILE, check_size, check_source_size
from wardfed_common.study import Agreement

_LITTER = {"__pycache__", ".DS_Store"}


def read_proposed(file: Path) -> Study:
    study = read_study(file)
    if not study.dataset:
        raise WardfedError(
            'a proposed study needs dataset = "NAME" at its top: the data set that hospitals offer'
        )
    for named in _named(study, file):
        _path_of(named, file)
    return study


def proposed_agreement(file: Path) -> Agreement:
    return agreement_of(read_proposed(file), file)


def files_of(file: Path, beside: Sequence[Path]) -> dict[str, bytes]:
    """The study, its weights, its factory's code, and what else that reads."""
    study = read_proposed(file)
    if beside and not study.model.factory:
        raise WardfedError("--with is for the files that a factory reads, and this study has none")
    found = [
        *_named(study, file),
        *(factory_code(study.model, file, check_source_size) if study.model.factory else ()),
    ]
    for each in beside:
        inner = (path for path in each.rglob("*") if _LITTER.isdisjoint(path.parts))
        found += filter(Path.is_file, inner) if each.is_dir() else [each]
    paths = {_path_of(each, file): each for each in found}
    if not paths.setdefault(STUDY_FILE, file).samefile(file):
        raise WardfedError(f"only the study itself may be called {STUDY_FILE}")
    if key := next((path for path in paths if path.endswith(".key")), None):
        raise WardfedError(f"{key} looks like a private key, and every hospital would get it")
    check_size(sum(each.stat().st_size for each in paths.values()))
    return {path: each.read_bytes() for path, each in paths.items()}


def _named(study: Study, file: Path) -> list[Path]:
    named = [factory_of(study.model, file)[0]] if study.model.factory else []
    return named + ([file.parent / study.model.weights] if study.model.weights else [])


def _path_of(named: Path, study: Path) -> str:
    path, folder = (Path(os.path.normpath(each.absolute())) for each in (named, study.parent))
    if folder not in path.parents:
        raise WardfedError(f"{named} is not inside the study's folder, so it cannot be proposed")
    if not path.is_file():
        raise WardfedError(f"there is no file {named}")
    return path.relative_to(folder).as_posix()
