"""Notes each step's numbers for the trace."""

import math
import numbers
import time
from array import array
from typing import Any

import numpy as np
from torch import Tensor

from lightning_stability.engine.engine import GuardedStep
from lightning_stability.engine.guard import Guard
from lightning_stability.engine.step import Window
from lightning_stability.incidents.trace import SERIES, TraceFile
from lightning_stability.tensors.norms import Reading

_COLUMNS = 1 + len(SERIES)
_MOST_WAITING = 2048 * _COLUMNS
_FLUSH_SECONDS = 30.0


class TraceGuard(Guard):
    """For the first rank alone. It judges nothing, and reads only numbers that are on the host already."""

    order = 1  # before a rollback, so that the trace has the step that led to it
    vetoes = False

    def __init__(self, step: GuardedStep) -> None:
        self._step = step
        self._file = TraceFile(step.reporter.directory)
        self._waiting = array("d")
        self._rate = math.nan
        self._due = 0.0  # the first step is written at once, so that the report can find a live run
        self._incidents = 0

    def before_window(self) -> None:
        if self._step.reporter.published != self._incidents:
            self._flush()

    def adjust(self, reading: Reading) -> None:
        """Only now do the groups hold the rate that the update is made with."""
        window = self._step.window
        if window is None or window.readings:
            return
        try:
            self._rate = _on_host(self._step.trainer.optimizers[reading.optimizer].param_groups[0]["lr"])
        except Exception:  # no optimizer, or one that has no rate
            self._rate = math.nan

    def accepted(self, window: Window) -> None:
        if not window.readings:
            return
        try:
            self._note(window.readings[0])
        except Exception as error:
            self._step.reporter.mention_failure("trace a step", error)
        if len(self._waiting) >= _MOST_WAITING or time.monotonic() >= self._due:
            self._flush()

    def settle(self) -> None:
        """Validation may take long, and hold back what the last steps have shown."""
        self.before_window()

    def close(self) -> None:
        self._flush()

    def _note(self, reading: Reading) -> None:
        figures: dict[str, float] = {}
        for guard in self._step.guards:
            figures.update(guard.figures())
        nan = math.nan
        self._waiting.fromlist(  # all of the row or none, in the order of SERIES
            [
                self._step.reporter.step,
                nan if reading.loss is None else reading.loss,
                reading.norm if reading.parameters else nan,
                figures.get("grad_threshold", nan),
                self._rate,
                reading.loss_scale or nan,
                figures.get("host_bytes", nan),
                figures.get("workers_bytes", nan),
                figures.get("device_allocated_bytes", nan),
            ]
        )

    def _flush(self) -> None:
        waiting, self._waiting = self._waiting, array("d")  # what cannot be written is dropped, and does not pile up
        self._due, self._incidents = time.monotonic() + _FLUSH_SECONDS, self._step.reporter.published
        if waiting:
            with self._step.reporter.surviving(f"write {self._file.path}"):
                self._file.write(np.frombuffer(waiting).reshape(-1, _COLUMNS))


def _on_host(rate: Any) -> float:
    """NaN for a rate on the device: reading it would make the host wait."""
    if type(rate) is float:
        return rate
    readable = isinstance(rate, numbers.Real) or (isinstance(rate, Tensor) and rate.is_cpu)
    return float(rate.detach() if isinstance(rate, Tensor) else rate) if readable else math.nan
