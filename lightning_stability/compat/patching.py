"""The one way in which another library's objects are changed."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

_ABSENT = object()


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Set an attribute on one instance for a while, and leave no trace of it."""
    previous = vars(owner).get(name, _ABSENT)
    vars(owner)[name] = value
    try:
        yield
    finally:
        if previous is _ABSENT:
            vars(owner).pop(name, None)
        else:
            vars(owner)[name] = previous


class _Override(partial[Any]):
    original: Callable[..., Any]

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (self.original,)


def overridden(owner: object, name: str, function: Callable[..., Any]) -> AbstractContextManager[None]:
    """Replace a method likewise. A copy or a pickle of the owner has the original.

    A Trainer is pickled in the middle of a fit whenever a loader spawns workers for a method of a data module.
    """
    override = _Override(function)
    override.original = getattr(owner, name)
    return replaced(owner, name, override)
