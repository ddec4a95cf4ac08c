"""HOST:PORT."""

import re

_ADDRESS = re.compile(r"(?:\[([0-9A-Fa-f:.]+)\]|([A-Za-z0-9_][A-Za-z0-9_.-]*)):([0-9]{1,5})")


def split_address(address: str) -> tuple[str, int]:
    match = _ADDRESS.fullmatch(address)
    if not match or int(match[3]) > 65535:
        raise ValueError(f"{address!r} is not HOST:PORT, as in central.example.org:9400")
    return match[1] or match[2], int(match[3])


def checked_address(address: str) -> str:
    split_address(address)
    return address
