"""Sends each incident to the file, the console, the loggers and the user's handlers."""

import posixpath
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress

from lightning.pytorch import Trainer

from lightning_stability.reporting.incident import Detail, Incident
from lightning_stability.reporting.sinks import Console, IncidentFile, say
from lightning_stability.step import seam


class Reporter:
    """Reports for all guards of one Trainer. No failure in here ends a run."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        # Read once: `log_dir` is a collective when there are several ranks.
        self.directory = posixpath.join(str(trainer.log_dir or trainer.default_root_dir), "stability")
        self.handlers: list[Callable[[Incident], object]] = []
        self.counts: dict[str, int] = {}  # by action
        self._file = IncidentFile(self.directory)
        self._console = Console(self._file.path)
        self._failed: set[str] = set()
        self._pinned_step: int | None = None

    @property
    def step(self) -> int:
        return self._trainer.global_step if self._pinned_step is None else self._pinned_step

    @contextmanager
    def at_this_step(self) -> Iterator[None]:
        """Date the incidents of a batch by the ``global_step`` that it began with."""
        self._pinned_step = self._trainer.global_step
        try:
            yield
        finally:
            self._pinned_step = None

    def report(
        self, kind: str, action: str, message: str, details: Mapping[str, Detail], *, step: int | None = None
    ) -> Incident:
        step = self.step if step is None else step
        incident = Incident(
            step=step,
            epoch=self._trainer.current_epoch,
            kind=kind,
            action=action,
            message=f"step {step}: {message}",
            time=time.time(),
            details=details,
        )
        with self._surviving("print to the console"):
            self._console.write(incident)
        with self._surviving(f"write {self._file.path}"):
            self._file.write(incident)
        self.counts[action] = self.counts.get(action, 0) + 1
        self.log_metrics({f"{action}s": self.counts[action]})
        for handler in self.handlers:
            with self._surviving("run the on_incident handler"):
                handler(incident)
        return incident

    def log_metrics(self, metrics: Mapping[str, float]) -> None:
        """Log under ``stability/``, straight to the loggers, so that the module's logged values stay as they are."""
        named = {f"stability/{name}": float(value) for name, value in metrics.items()}
        for logger in self._trainer.loggers:
            with self._surviving(f"log to {type(logger).__name__}"):
                logger.log_metrics(dict(named), step=seam.logger_step(self._trainer))

    @contextmanager
    def _surviving(self, task: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if task not in self._failed:
                self._failed.add(task)
                with suppress(Exception):
                    say(f"[stability] Could not {task}: {error!r}. Training goes on; this is said only once.")
