"""Notes each step's numbers for the trace."""

from array import array
from collections.abc import Mapping
from itertools import repeat
from math import nan
from time import monotonic

import numpy as np
from lightning.pytorch import Trainer

from lightning_stability.diagnosis.faults import Fault
from lightning_stability.engine.guard import Guard
from lightning_stability.engine.step import Step
from lightning_stability.incidents.incident import Incident
from lightning_stability.incidents.reporter import Reporter
from lightning_stability.incidents.trace import SERIES, TraceFile
from lightning_stability.state.learning_rates import LearningRates, host_float
from lightning_stability.tensors.gradient_stats import GradientStats

_COLUMNS = 1 + len(SERIES)
_MOST_WAITING = 2048 * _COLUMNS
_FLUSH_SECONDS = 30.0  # what a killed run loses of its curves
_FIGURES = ("host_bytes", "workers_bytes", "device_allocated_bytes", "grad_share", "grad_zeros")


class TraceGuard(Guard):
    """For the first rank alone. It judges nothing, and reads only numbers that are on the host already."""

    order = 2  # after clipping; and before a rollback, so that the trace has the step that led to it

    def __init__(self, trainer: Trainer, reporter: Reporter, lrs: LearningRates, figures: Mapping[str, float]) -> None:
        self._strategy, self._reporter, self._lrs, self._figures = trainer.strategy, reporter, lrs, figures
        self._file = TraceFile(reporter.directory)
        self._waiting = array("d")
        self._due = 0.0  # the first step is written at once, so that the report can find a live run
        reporter.handlers.append(self._hurry)

    def adjust(self, stats: GradientStats) -> None:
        """Only now do the groups hold the learning rate that the update is scheduled with."""
        try:
            lr = self._strategy.optimizers[stats.optimizer].param_groups[0]["lr"]
        except LookupError:  # no optimizer, or one that has no learning rate
            return
        stats.lr = lr if type(lr) is float else host_float(lr)
        if self._lrs.altered:
            stats.lr *= 0.0 if self._lrs.paused else self._lrs.factor(f"{stats.optimizer}.0")

    def accepted(self, step: Step) -> None:
        for stats in step.gradient_stats[:1]:
            loss, norm = nan if stats.loss is None else stats.loss, stats.norm if stats.parameters else nan
            now = self._reporter.pinned_step or self._reporter.step
            row = [now, loss, norm, stats.threshold, stats.lr, stats.loss_scale or nan]
            self._waiting.fromlist([*row, *map(self._figures.get, _FIGURES, repeat(nan))])  # in the order of SERIES
        if len(self._waiting) >= _MOST_WAITING or monotonic() >= self._due:
            self._flush()

    def skipped(self, step: Step, fault: Fault) -> None:
        self.settle()

    def settle(self) -> None:
        """Validation, or a run of skips, may take long, and hold back what led up to an incident."""
        if not self._due:
            self._flush()

    def close(self) -> None:
        self._flush()

    def _flush(self) -> None:
        waiting, self._waiting = self._waiting, array("d")  # what cannot be written is dropped, and does not pile up
        if waiting:
            self._due = monotonic() + _FLUSH_SECONDS
            with self._reporter.surviving(f"write {self._file.path}"):
                self._file.write(np.frombuffer(waiting).reshape(-1, _COLUMNS))

    def _hurry(self, incident: Incident) -> None:
        self._due = 0.0
