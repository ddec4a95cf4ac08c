"""Reads a TOML file into frozen settings, and names each setting that is wrong."""

import codecs
import re
import tomllib
import unicodedata
from io import BytesIO, TextIOWrapper
from pathlib import Path
from typing import Annotated, TypeVar

import tomli_w
from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError
from pydantic_core import ErrorDetails

from wardfed_common.errors import WardfedError
from wardfed_common.names import checked_name

LARGEST_FILE = 1 << 20
MOST_PARTS = 32  # of a key, as in a.b.c: parsing takes the square of this in time and memory
MOST_DIGITS = 100
_MOST_PROBLEMS = 20

_PART = r"""[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+'"""
_TOO_DOTTED = re.compile(rf"(?:\.[ \t]*+(?:{_PART})[ \t]*+){{{MOST_PARTS}}}")

Name = Annotated[str, AfterValidator(checked_name)]


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


S = TypeVar("S", bound=Settings)


def read_settings(path: Path, kind: type[S]) -> S:
    return parse_settings(_table_of(_text_of(path), path), kind, str(path))


def _text_of(path: Path) -> str:
    try:
        with path.open("rb") as file:  # a pipe states no size
            data = file.read(LARGEST_FILE + 1)
        if len(data) > LARGEST_FILE:
            raise WardfedError(f"{path} is over the limit of 1 MiB for a settings file")
        return TextIOWrapper(BytesIO(data), "utf-8-sig").read()
    except OSError as error:
        raise WardfedError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        is_utf_16 = error.object.startswith(codecs.BOM_UTF16_LE)
        cause = ". The > of Windows PowerShell writes UTF-16, and that of cmd does not" * is_utf_16
        raise WardfedError(f"{path} is not UTF-8 text: save it again as UTF-8{cause}") from None


def _table_of(text: str, path: Path) -> dict[str, object]:
    """Every node parses a proposed study before anyone has approved it."""
    if _TOO_DOTTED.search(text):
        raise WardfedError(f"{path} has a key of over {MOST_PARTS} parts")
    try:
        if not _has_long_number(table := tomllib.loads(text)):
            return table
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise WardfedError(f"{path} is not valid TOML: {error}{_pasted(text, error)}") from None
    except ValueError:  # Python's own limit on digits
        pass
    raise WardfedError(f"{path} has a whole number of over {MOST_DIGITS} digits")


def _has_long_number(value: object) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_long_number, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int) and abs(value) >= 10**MOST_DIGITS


def _pasted(text: str, error: Exception) -> str:
    """A word processor's spaces and quotation marks look just like the plain ones."""
    place = re.search(r"line (\d+), column (\d+)", str(error))
    found = text.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :][:1] if place else ""
    return (
        "" if found.isascii() else f". It has a {unicodedata.name(found, 'symbol').lower()} there"
    )


def parse_settings(table: object, kind: type[S], source: str) -> S:
    try:
        return kind.model_validate(table)
    except ValidationError as error:
        problems = [*map(_describe, error.errors()[:_MOST_PROBLEMS])]
        if more := error.error_count() - len(problems):
            problems.append(f"and {more} more")
        raise WardfedError(f"{source}: {'; '.join(problems)}") from None


def toml_text(text: str) -> str:
    return tomli_w.dumps({"v": text}).removeprefix("v = ").strip()


def toml_key(name: str) -> str:
    return tomli_w.dumps({name: 0}).removesuffix(" = 0\n")


def _describe(problem: ErrorDetails) -> str:
    # Parts in angle brackets are the tags of a union's branches, which users never write.
    where = ".".join(str(part) for part in problem["loc"] if not str(part).startswith("<"))
    if problem["type"] == "too_long":
        return f"{where}: it may have at most {problem['ctx']['max_length']} entries"
    what = {"extra_forbidden": "there is no such setting", "missing": "it is required"}.get(
        problem["type"],
        problem["msg"].removeprefix("Value error, ").replace("Input should", "must"),
    )
    return f"{where}: {what}" if where else what
