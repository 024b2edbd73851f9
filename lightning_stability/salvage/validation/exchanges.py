"""Seeing whether the user's validation hooks make collectives, however deep in helpers those are."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from lightning_stability.compat.callbacks import has_hook
from lightning_stability.compat.evaluation import syncing_methods_of
from lightning_stability.compat.pytorch import collectives_made
from lightning_stability.compat.steps import around

Method = tuple[object, str]


class Exchanges:
    """Those of ``self.log``, torchmetrics and DDP are excused, since they cope with batches of unequal size.

    Attributes:
        seen: The hooks have made one, or their code names one.
    """

    def __init__(self, *, several: bool, named: bool) -> None:
        self._several, self.seen = several, named
        self._excused = 0

    def watch(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self._several:
            return function(*args, **kwargs)
        before = collectives_made() - self._excused
        result = function(*args, **kwargs)
        self.seen |= collectives_made() - self._excused > before
        return result

    def excuse(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        before = collectives_made() - self._excused
        try:
            return function(*args, **kwargs)
        finally:
            self._excused = collectives_made() - before  # and not twice, where one such call is inside another

    def watch_hooks(self, call: Callable[[], Any], metrics: Sequence[object], only: Sequence[Method] = ()) -> None:
        """Watch all that ``call`` does, or ``only`` some of the hooks that it calls."""
        with self.following(only, syncing_methods_of(metrics)):
            (call if only else partial(self.watch, call))()

    @contextmanager
    def following(self, watched: Iterable[Method], excused: Iterable[Method] = ()) -> Iterator[None]:
        watched, excused = (
            [each for each in methods if self._several and has_hook(*each)] for methods in (watched, excused)
        )
        with around(watched, self.watch), around(excused, self.excuse):
            yield
