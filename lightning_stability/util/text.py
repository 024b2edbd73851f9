"""Showing users' text, such as file names and error messages, as text."""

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
