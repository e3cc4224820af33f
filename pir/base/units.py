"""Byte counts to and from text, and times and rates as text."""

import re
from numbers import Integral

from pir.errors import InputError

_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?(b?)\s*", re.IGNORECASE | re.ASCII)


def parse_bytes(size: int | str) -> int:
    """Reads a count such as 4096, "512MiB" or "1.5 GB". KB is 1,000 bytes; KiB and a bare K are 1,024."""
    if isinstance(size, Integral) and not isinstance(size, bool) and size >= 0:
        return int(size)
    if isinstance(size, float) and size >= 0 and size != float("inf"):
        return int(size)
    if not isinstance(size, str) or not (match := _SIZE.fullmatch(size)):
        raise InputError(f"{size!r} is not a size: give a number of bytes, or text such as '512MiB'")
    number, prefix, binary, unit = match.groups()
    base = 1000 if unit and not binary else 1024
    whole, _, decimals = number.partition(".")
    return int(whole + decimals) * base ** (" kmgt".index(prefix.lower()) if prefix else 0) // 10 ** len(decimals)


def format_bytes(count: int) -> str:
    for unit, size in (("TiB", 2**40), ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count} B"


def format_seconds(seconds: float) -> str:
    for unit, size in (("s", 1), ("ms", 1e-3)):
        if seconds >= size:
            return f"{seconds / size:.2f} {unit}"
    return f"{seconds * 1e6:.1f} us"


def format_rate(per_second: float, unit: str) -> str:
    prefix, size = ("G", 1e9) if per_second >= 1e9 else ("M", 1e6)
    return f"{per_second / size:.1f} {prefix}{unit}/s"
