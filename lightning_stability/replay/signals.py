"""Keeping checkpoints away from the weights of a replay, a trial, or a rollback that is half done.

A signal handler runs wherever the main thread is, and Lightning's own, for SLURM, saves a checkpoint.
"""

import signal
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from types import FrameType
from typing import Any

from lightning.pytorch import Trainer

from lightning_stability.compat.steps import around_checkpoints

_PATIENCE_SECONDS = 10.0  # a job that is told to save has a minute or two, and needs most of that for the saving
_PROMPT = ("SIGCHLD", "SIGPROF", "SIGVTALRM")  # of loader workers and of profilers, whose handlers save nothing


class HeldSignals:
    """Holds from when the state is first tampered with, until the guards are done with it."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._handlers: dict[int, Any] = {}
        self._waiting: dict[object, Callable[[], object]] = {}
        self._first_came: float | None = None
        self.holding = False

    @property
    def overdue(self) -> bool:
        """Whether a signal has waited so long that any work which can be dropped should be."""
        return self._first_came is not None and time.monotonic() - self._first_came > _PATIENCE_SECONDS

    def hold(self) -> None:
        if self.holding:
            return
        self.holding = True
        if threading.current_thread() is not threading.main_thread():
            return  # no other may set a handler
        for number in signal.valid_signals() - {getattr(signal, name, None) for name in _PROMPT}:
            handler = signal.getsignal(number)
            if callable(handler) and handler is not signal.default_int_handler:  # which raises, and unwinds a trial
                self._handlers[number] = handler
                signal.signal(number, self._note)

    def checkpoints_deferred(self) -> AbstractContextManager[None]:
        """For a step that saves one itself, or another thread."""

        def later(save: Callable[..., None], filepath: Any, *args: Any, **kwargs: Any) -> None:
            self._waiting[str(filepath)] = partial(save, filepath, *args, **kwargs)

        return around_checkpoints(self._trainer, later)

    def release(self) -> None:
        """Run what has waited."""
        while self._handlers:
            number, handler = self._handlers.popitem()
            if signal.getsignal(number) == self._note:
                signal.signal(number, handler)
        waiting, self._waiting, self._first_came, self.holding = self._waiting, {}, None, False
        with ExitStack() as stack:  # all of them, even if one raises
            for call in reversed(waiting.values()):
                stack.callback(call)

    def _note(self, number: int, frame: FrameType | None) -> None:
        self._first_came = self._first_came or time.monotonic()
        self._waiting[number] = partial(signal.raise_signal, number)
