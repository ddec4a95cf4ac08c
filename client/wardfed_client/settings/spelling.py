"""When two names, or two codes, are the same."""

import re
import unicodedata
from collections.abc import Iterable
from decimal import Decimal

_PLAIN_NUMBER = re.compile(r"[+-]?(\d{1,18}([.,]\d{0,9}0*)?|[.,]\d{1,9})(e[+-]\d\d)?", re.ASCII)
_LEADING_ZEROS = re.compile(r"0+(?=\d)", re.ASCII)
_INVISIBLE = dict.fromkeys(map(ord, "\0\u200b\ufeff"))


def folded(name: str) -> str:
    """What is left of a name when case and padding do not count."""
    text = unicodedata.normalize("NFKC", name).translate(_INVISIBLE)
    return " ".join(text.casefold().split())


def folded_code(code: str) -> str:
    """The same for a cell, where 1, 1.0, 01 and 1e+00 are also one code."""
    text = folded(code).replace("−", "-")
    if _PLAIN_NUMBER.fullmatch(text):
        return format((Decimal(text.replace(",", ".")) + 0).normalize(), "f")
    return text


def exact_code(code: str) -> str:
    """The same but for leading zeros, since 01882 and 1882 are two diseases."""
    zeros = _LEADING_ZEROS.match(text := folded(code))
    return zeros[0] + folded_code(text[zeros.end() :]) if zeros else folded_code(text)


def check_once(names: Iterable[str], message: str) -> None:
    seen: set[str] = set()
    for name in names:
        if name in seen:
            raise ValueError(message.format(name))
        seen.add(name)
