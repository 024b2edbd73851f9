"""Sizes and times, from and to words."""

import math
import re

_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?)b|b)?\s*", re.IGNORECASE)


def parse_size(name: str, value: int | float | str) -> int:
    """Bytes from a number, or from text such as ``"8GiB"`` (powers of 1024) or ``"8 GB"`` (powers of 1000)."""
    forms = "such as '8GiB', '8 GB' or a number of bytes"
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        raise TypeError(f"`{name}` must be a size, {forms}, not {value!r}.")
    if isinstance(value, str):
        if (match := _SIZE.fullmatch(value)) is None:
            raise ValueError(f"`{name}` must be a size, {forms}, not {value!r}.")
        power = "kmgt".index(match[2].lower()) + 1 if match[2] else 0
        size = float(match[1]) * (1024 if match[3] else 1000) ** power
    else:
        size = value
    if not 2**20 <= size < math.inf:
        raise ValueError(f"`{name}` must be finite and at least 1 MiB, {forms}, not {value!r}.")
    return int(size)


def format_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if abs(size) < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1024
    return f"{size:,.2f} TiB"


def format_time(seconds: float) -> str:
    for unit, length in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {unit}"
    return f"{seconds:.0f} s"
