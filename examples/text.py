"""Reading the text files of a data set."""

import json
from pathlib import Path


def read_text(path: Path) -> str:
    """The text of a file in UTF-8, UTF-16 or UTF-32.

    Any other raises ``UnicodeDecodeError``: a few accented letters do not tell legacy code pages apart.
    """
    raw = path.read_bytes()
    return raw.decode(json.detect_encoding(raw))
