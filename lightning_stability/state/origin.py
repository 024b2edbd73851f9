"""Telling the user's own code from installed libraries, and from ours."""

import os
import sysconfig

OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


def is_users(path: str) -> bool:
    return not path.startswith((OURS, *_LIBRARIES))
