"""Passing hooks on: from a ``Stabilizer`` to its parts, and from the engine to the guards."""

from collections.abc import Iterable
from typing import TypeVar

T = TypeVar("T")


def listeners(objects: Iterable[T], hook: str, base: type) -> list[T]:
    """Those that have a method of their own for this hook. The others are never called, and cost nothing."""
    inherited = getattr(base, hook)
    return [each for each in objects if getattr(getattr(each, hook), "__func__", None) is not inherited]
