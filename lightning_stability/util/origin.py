"""Telling the user's own code from installed libraries, and from ours."""

import os
import sysconfig
from types import FrameType

OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
# Libraries may also be the system's, or be installed with `pip --user`.
_INSTALLED = tuple(f"{os.sep}{name}{os.sep}" for name in ("site-packages", "dist-packages"))
_LIGHTNING = ("lightning", "pytorch_lightning")
_LOOP = (*_LIGHTNING, "lightning_stability")


def is_users(path: str) -> bool:
    return not (path.startswith((OURS, *_LIBRARIES)) or any(folder in path for folder in _INSTALLED))


def is_of_the_loop(definition: object) -> bool:
    """Whether a class or a function is Lightning's or ours."""
    return str(getattr(definition, "__module__", "")).partition(".")[0] in _LOOP


def in_lightning(frame: FrameType) -> bool:
    return _package(frame) in _LIGHTNING


def in_loop(frame: FrameType) -> bool:
    """Whether it runs Lightning's code or ours, which calls the step and computes none of it."""
    return _package(frame) in _LOOP


def in_framework(frame: FrameType) -> bool:
    """Whether it runs code that every model passes through, whose lines say nothing about this one."""
    return _package(frame) in (*_LOOP, "torch", "contextlib")


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]
