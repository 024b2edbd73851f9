"""Reading the text files of a data set."""

from pathlib import Path

import chardet

# No legacy code pages: a few accented letters do not tell them apart, and a wrong guess would pass in silence.
_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")


def read_text(path: Path) -> str:
    """The text of a file in UTF-8, UTF-16 or UTF-32. Any other raises ``UnicodeDecodeError``."""
    raw = path.read_bytes()
    return raw.decode(chardet.detect(raw, include_encodings=_UNICODE, no_match_encoding=None)["encoding"] or "utf-8")
