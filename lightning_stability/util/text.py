"""Putting lists, sizes and times into words, and showing users' text, such as file names, as text."""

import re
from collections.abc import Sequence

# Control characters but tab and line feed; Unicode's line breaks and changes of direction; the stray bytes of a name.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out what a terminal would obey, or could not encode. Doing so twice changes nothing more."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def one_line(text: str) -> str:
    """For a name or a title, in which a line break would pass for one of ours."""
    return printable(text).replace("\n", r"\n")


def first(items: Sequence[str], count: int, *, complete: bool = True) -> list[str]:
    """The first few, and a word on the rest. Unless ``complete``, there may be others that were never counted."""
    if len(items) > count:
        return [*items[:count], f"and {'' if complete else 'at least '}{len(items) - count} more"]
    return [*items, "and perhaps more"] if items and not complete else list(items)


def plural(noun: str) -> str:
    return re.sub("ry$", "rie", noun) + ("es" if noun.endswith("ch") else "s")


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun if number == 1 else plural(noun)}"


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
