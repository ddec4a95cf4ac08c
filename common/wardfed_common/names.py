"""Names of nodes, federations and studies. They become folders, certificates and containers."""

import re
from collections.abc import Iterable, Sequence

SERVER = "server"
DEEPEST_TREE = 32  # local servers above one hospital
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}")


def is_name(text: str) -> bool:
    return _NAME.fullmatch(text) is not None


def checked_name(text: str) -> str:
    if not is_name(text):
        raise ValueError(
            f"{text[:100]!r} cannot be a name: use up to 63 of A-Z, a-z, 0-9, '.', '_' and '-', "
            "starting with a letter or a digit"
        )
    return text


def listed(names: Iterable[str], most: int = 8) -> str:
    """Names for a log line, cut short when there are many."""
    ordered = sorted(names)
    more = f" and {len(ordered) - most} more" if len(ordered) > most else ""
    return ", ".join(ordered[:most]) + more


def quoted(texts: Sequence[str], most: int = 30) -> str:
    """Users' own names or codes for a message, in their order."""
    return ", ".join(repr(text[:40]) for text in texts[:most]) + ", …" * (len(texts) > most)
