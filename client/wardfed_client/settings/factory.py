"""A factory's code: its own file, and the files beside it that it imports."""

import ast
import runpy
import sys
import threading
import tokenize
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from wardfed_client.settings.model import Model
from wardfed_common.errors import WardfedError

MOST_ROWS = 100_000_000
ONE_AT_A_TIME = threading.RLock()
"""Hospitals that share a process share its random generators, on which factories draw."""

_LINE_ENDS = (tokenize.COMMENT, tokenize.NL, tokenize.NEWLINE)


def factory_of(model: Model, study_file: Path) -> tuple[Path, str]:
    """The file and the function that `model.factory` names."""
    file, _, function = str(model.factory).rpartition(":")
    return study_file.parent / file, function


def factory_code(
    model: Model, study_file: Path, check_size: Callable[[int], None] = lambda size: None
) -> dict[Path, list[str]]:
    """The lines of each file, without comments, blank lines and trailing space.

    `check_size` sees each file's size before it is parsed, which takes hundreds of times that.
    """
    first = factory_of(model, study_file)[0]
    code: dict[Path, list[str]] = {}
    waiting = [first]
    while waiting:
        if (path := waiting.pop()) in code:
            continue
        try:
            check_size(path.stat().st_size)
            with tokenize.open(path) as file:
                lines = file.readlines()
            waiting += _beside(ast.parse("".join(lines), path.name), first.parent)
        except OSError as error:
            raise WardfedError(f"model.factory: cannot read {path}: {error.strerror}") from None
        except (SyntaxError, ValueError) as error:
            raise WardfedError(f"model.factory: {path} is not valid Python: {error}") from None
        except (RecursionError, MemoryError):  # the parser raises either, for its own stack
            raise WardfedError(f"model.factory: {path} is nested too deeply for Python") from None
        code[path] = _bare(lines)
    return code


def run_factory(model: Model, study_file: Path, data: Path) -> Any:
    file, function = factory_of(model, study_file)
    with ONE_AT_A_TIME:
        if (folder := str(file.parent.resolve())) not in sys.path:
            sys.path.append(folder)  # for the files beside it, which the fingerprint covers
        build = runpy.run_path(str(file), run_name="wardfed_factory").get(function)
        if not callable(build):
            raise WardfedError(f"model.factory: {file} has no function {function}")
        return build(data)


def _beside(tree: ast.AST, folder: Path) -> Iterator[Path]:
    for node in ast.walk(tree):
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        if isinstance(node, ast.ImportFrom) and node.module and not node.level:
            names = [node.module]
        for top in (name.partition(".")[0] for name in names):
            yield from (*folder.glob(f"{top}.py"), *folder.glob(f"{top}/**/*.py"))


def _bare(lines: list[str]) -> list[str]:
    bare = list(lines)
    for token in tokenize.generate_tokens(iter(lines).__next__):
        row, column = token.start
        if token.type in _LINE_ENDS and row <= len(bare):
            bare[row - 1] = bare[row - 1][:column].rstrip()
    return [line for line in bare if line]
