"""Telling the user's own code from installed libraries, and from ours."""

import os
import sysconfig
from collections.abc import Mapping
from types import FrameType
from typing import Any

OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
# Libraries may also be the system's, or be installed with `pip --user`.
_INSTALLED = tuple(f"{os.sep}{name}{os.sep}" for name in ("site-packages", "dist-packages"))
_LIGHTNING = ("lightning", "pytorch_lightning")
_LOOP = (*_LIGHTNING, "lightning_stability")
FRAMEWORKS = ("torch", "torchmetrics", "lightning", "pytorch_lightning")


def is_users(path: str) -> bool:
    return not (path.startswith((OURS, *_LIBRARIES)) or any(folder in path for folder in _INSTALLED))


def is_users_module(variables: Mapping[str, Any]) -> bool:
    """Whether those are the globals of a script, a notebook, or another file of the user's."""
    name, path = str(variables.get("__name__")), variables.get("__file__")
    if name.partition(".")[0] in FRAMEWORKS:  # even if it runs from its source
        return False
    return name == "__main__" or (isinstance(path, str) and is_users(path))


def is_of_the_loop(definition: object) -> bool:
    """Whether a class or a function is Lightning's or ours."""
    return str(getattr(definition, "__module__", "")).partition(".")[0] in _LOOP


def in_lightning(frame: FrameType) -> bool:
    return package_of(frame) in _LIGHTNING


def in_loop(frame: FrameType) -> bool:
    """Whether it runs Lightning's code or ours, which calls the step and computes none of it."""
    return package_of(frame) in _LOOP


def in_framework(frame: FrameType) -> bool:
    """Whether it runs code that every model passes through, whose lines say nothing about this one."""
    return package_of(frame) in (*_LOOP, "torch", "contextlib")


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]
