"""R's notation for formulas and arithmetic, read into a tree. Nothing in it is ever run."""

import re
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from math import inf, nan
from typing import Literal

LONGEST = 20_000  # characters
DEEPEST = 100  # operations within one another

WORDS = {"TRUE": 1.0, "FALSE": 0.0, "NA": nan, "Inf": inf}
COMPARISONS = ("==", "!=", "<", "<=", ">", ">=")

_LOOSEST_FIRST = ("~", "|", "&", "!", " ".join(COMPARISONS), "+ -", "* /", "%in% %% %/%", ":")
_BINDING = {sign: rank for rank, line in enumerate(_LOOSEST_FIRST, 1) for sign in line.split()}
_PREFIX = {"!": _BINDING.pop("!"), "-": 10, "+": 10}
_BINDING["^"] = 11
_SYNONYMS = {"**": "^", "&&": "&", "||": "|"}
_TYPED_NA = ("NA_real_", "NA_integer_", "NA_character_")
_NAME = r"(?:[^\W\d_]|\.(?!\d))[\w.]*"
_TOKEN = re.compile(
    rf"""(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?L?)
    |(?:{_NAME}::)?(?P<name>{_NAME})
    |(?P<quoted>"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|`(?:[^`\\]|\\.)*`)
    |(?P<sign>%in%|%/?%|\*\*|&&|\|\||[=!<>]=|[-+*/^:~|&!<>=(),])|(?P<other>\S)""",
    re.VERBOSE | re.DOTALL,
)


class Refusal(ValueError):
    def __init__(self, at: int, problem: str) -> None:
        super().__init__(problem)
        self.at = at


@contextmanager
def located(setting: str, text: str) -> Iterator[None]:
    """Turns a `Refusal` into an error that shows the text, and the place in it."""
    try:
        yield
    except Refusal as refusal:
        start, end = max(0, refusal.at - 100), refusal.at + 100
        shown = "…" * (start > 0) + text[start:end] + "…" * (end < len(text))
        raise ValueError(f"{setting} {shown!r}, character {refusal.at + 1}: {refusal}") from None


@dataclass(frozen=True)
class Node:
    kind: Literal["number", "word", "text", "name", "sign", "call"]
    """Brackets are the sign "(", and a named argument is the sign "=" between name and value."""
    word: str
    at: int = field(default=0, compare=False)
    parts: tuple["Node", ...] = ()

    def is_sign(self, *signs: str) -> bool:
        return self.kind == "sign" and self.word in signs

    def is_call(self, *functions: str) -> bool:
        return self.kind == "call" and self.word in functions

    def __str__(self) -> str:
        """As R prints it, so that spacing and quotation marks make no second column."""
        parts = [str(part) for part in self.parts]
        if self.kind == "call" or self.is_sign("("):
            return f"{self.word.strip('(')}({', '.join(parts)})"
        if len(parts) == 2:
            return (self.word if self.is_sign(*"/^:") else f" {self.word} ").join(parts)
        if self.kind in ("name", "text"):
            return written_name(self.word) if self.kind == "name" else written_text(self.word)
        return self.word + "".join(parts)

    def walk(self) -> Iterator[tuple["Node", int]]:
        """From left to right, each with its depth. A long sum is too deep for recursion."""
        waiting = [(self, 0)]
        while waiting:
            node, depth = waiting.pop()
            yield node, depth
            operands = node.parts[node.is_sign("=") :]
            waiting += ((part, depth + 1) for part in reversed(operands))


def written_name(name: str) -> str:
    is_plain = re.fullmatch(_NAME, name) and name not in (*WORDS, *_TYPED_NA)
    return name if is_plain else written_text(name, "`")


def written_text(text: str, mark: str = '"') -> str:
    return mark + text.replace("\\", "\\\\").replace(mark, f"\\{mark}") + mark


def written_number(number: float) -> str:
    return repr(number).removesuffix(".0").replace("inf", "Inf")


def parse(text: str) -> Node:
    if len(text) > LONGEST:
        raise Refusal(LONGEST, f"it is over the limit of {LONGEST:,} characters")
    tokens = [*map(_token, _TOKEN.finditer(text)), Node("sign", "", len(text))][::-1]
    tree = _expression(tokens, 0, 0)
    _expect(tokens, "", "an operator such as + is needed")
    return tree


def _token(match: re.Match[str]) -> Node:
    word, at = match[0], match.start()
    if match["number"]:
        if (number := float(word.removesuffix("L"))) == inf:
            raise Refusal(at, "this number is too large")
        return Node("number", written_number(number), at)
    if match["name"]:
        word = "NA" if match["name"] in _TYPED_NA else match["name"]  # without its package
        return Node("word" if word in WORDS else "name", word, at)
    if match["quoted"]:
        inner = re.sub(r"""\\([\\"'`])""", r"\1", word[1:-1])
        return Node("name" if word[0] == "`" else "text", inner, at)
    if match["sign"]:
        return Node("sign", _SYNONYMS.get(word, word), at)
    if word in "\"'`":
        raise Refusal(at, f"this {word} is never closed")
    called = unicodedata.name(word, "symbol").lower()
    raise Refusal(at, f"{word!r} ({called}) has no meaning here. An odd name goes in `backticks`")


def _expression(tokens: list[Node], floor: int, depth: int) -> Node:
    """Takes from the end of `tokens` all that binds more tightly than `floor`."""
    if depth > DEEPEST:
        raise Refusal(tokens[-1].at, f"it is nested over the limit of {DEEPEST} deep")
    left = _operand(tokens, depth + 1)
    while (sign := tokens[-1]).is_sign(*_BINDING) and (rank := _BINDING[sign.word]) > floor:
        if sign.is_sign(*COMPARISONS) and left.is_sign(*COMPARISONS):
            raise Refusal(sign.at, "comparisons cannot be chained: join two with &")
        tokens.pop()
        right = _expression(tokens, rank - sign.is_sign("^"), depth + 1)
        left = Node("sign", sign.word, sign.at, (left, right))
    return left


def _operand(tokens: list[Node], depth: int) -> Node:
    token = tokens.pop()
    if token.is_sign(*_PREFIX):
        inner = _expression(tokens, _PREFIX[token.word], depth)
        return Node("sign", token.word, token.at, (inner,))
    if token.is_sign("("):
        inner = _expression(tokens, 0, depth)
        _expect(tokens, ")", f"the ( at character {token.at + 1} needs its )")
        return Node("sign", "(", token.at, (inner,))
    if token.kind == "sign":
        raise Refusal(token.at, f"a column or a value is needed {_before(token)}")
    if token.kind != "name" or not tokens[-1].is_sign("("):
        return token
    if written_name(token.word) != token.word:
        raise Refusal(token.at, f"there is no function {token.word!r}")
    parts: list[Node] = []
    while not parts or tokens[-1].is_sign(","):
        tokens.pop()
        parts.append(_argument(tokens, depth))
    _expect(tokens, ")", f"{token.word}( needs its ) or a comma")
    return Node("call", token.word, token.at, (*parts,))


def _argument(tokens: list[Node], depth: int) -> Node:
    if tokens[-1].kind == "name" and tokens[-2].is_sign("="):
        name, _ = tokens.pop(), tokens.pop()
        return Node("sign", "=", name.at, (name, _expression(tokens, 0, depth)))
    return _expression(tokens, 0, depth)


def _expect(tokens: list[Node], sign: str, problem: str) -> None:
    if not (token := tokens.pop()).is_sign(sign):
        if token.is_sign("="):
            raise Refusal(token.at, "write == to compare")
        if token.is_sign(")"):
            raise Refusal(token.at, "this ) closes nothing")
        raise Refusal(token.at, f"{problem} {_before(token)}")


def _before(token: Node) -> str:
    return "at the end" if token.is_sign("") else f"before {token.word[:40]!r}"
