"""Checking arguments at construction."""

import builtins
import math
import os
import pkgutil
import re
from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")

_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?)b|b)?\s*", re.IGNORECASE)


def count(name: str, value: int, minimum: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"`{name}` must be an integer, not {value!r}.")
    if value < minimum:
        raise ValueError(f"`{name}` must be at least {minimum}, not {value}.")
    return value


def flag(name: str, value: bool) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"`{name}` must be True or False, not {value!r}.")
    return value


def handler(value: Callable[[T], object] | None) -> Callable[[T], object] | None:
    if value is not None and not callable(value):
        raise TypeError(f"`on_incident` must be a function that takes an Incident, not {value!r}.")
    return value


def choice(name: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ValueError(f"`{name}` must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def folder(name: str, value: str | os.PathLike[str] | None) -> str | None:
    if value is None:
        return None
    if not isinstance(value, str | os.PathLike) or not isinstance(path := os.fspath(value), str):
        raise TypeError(f"`{name}` must be the path of a folder, not {value!r}.")
    if not path or "://" in path.removeprefix("file://"):
        raise ValueError(f"`{name}` must be a local or mounted folder, not {value!r}.")
    return os.path.expanduser(path)


def exception_types(name: str, values: Sequence[str | type[Exception]]) -> tuple[type[Exception], ...]:
    """Accept classes, and for configs their names: ``"AssertionError"`` or ``"package.module.Error"``."""
    if isinstance(values, str) or not isinstance(values, Sequence):
        raise TypeError(f"`{name}` must be a list of exception types, such as [AssertionError], not {values!r}.")
    types = []
    for value in values:
        found: object = value
        if isinstance(value, str):
            try:
                found = pkgutil.resolve_name(value) if "." in value else getattr(builtins, value)
            except (AttributeError, ImportError, ValueError) as error:
                raise ValueError(f"`{name}` names {value!r}, which cannot be found. Give its import path.") from error
        if not (isinstance(found, type) and issubclass(found, Exception)):
            raise TypeError(f"`{name}` must hold subclasses of Exception, not {value!r}.")
        types.append(found)
    return tuple(types)


def number(name: str, value: float, *, above: float = 0.0, up_to: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"`{name}` must be a number, not {value!r}.")
    if not (above < value <= up_to and math.isfinite(value)):
        upper = "finite" if up_to == math.inf else f"at most {up_to:g}"
        raise ValueError(f"`{name}` must be above {above:g} and {upper}, not {value}.")
    return float(value)


def size(name: str, value: int | float | str) -> int:
    """Return bytes from a number, or from text such as ``"8GiB"`` (powers of 1024) or ``"8 GB"`` (powers of 1000)."""
    forms = "such as '8GiB', '8 GB' or a number of bytes"
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        raise TypeError(f"`{name}` must be a size, {forms}, not {value!r}.")
    amount = math.nan if isinstance(value, str) else value
    if isinstance(value, str) and (match := _SIZE.fullmatch(value)):
        power = "kmgt".index(match[2].lower()) + 1 if match[2] else 0
        amount = float(match[1]) * (1024 if match[3] else 1000) ** power
    if not 2**20 <= amount < math.inf:
        raise ValueError(f"`{name}` must be a finite size of at least 1 MiB, {forms}, not {value!r}.")
    return int(amount)


def names(name: str, values: Sequence[str]) -> tuple[str, ...]:
    if isinstance(values, str) or not isinstance(values, Sequence) or not all(isinstance(v, str) for v in values):
        raise TypeError(f"`{name}` must be a list of names, not {values!r}.")
    return tuple(values)
