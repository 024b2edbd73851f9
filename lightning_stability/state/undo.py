"""Everything that must be taken back for a batch to be as if unseen."""

from collections.abc import Sequence

from lightning.pytorch import Trainer
from torch.optim import Optimizer

from lightning_stability.state.buffers import BufferUndo
from lightning_stability.state.inventory import find_metrics
from lightning_stability.state.metrics import MetricUndo
from lightning_stability.state.schedulers import SchedulerMark, mark_schedulers
from lightning_stability.step import seam


class Undo:
    """Marks are set before a batch, and can be gone back to any number of times.

    The records are logged values and metrics. The model's part is its buffers and hand-stepped schedulers.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self.buffers = BufferUndo(trainer.lightning_module)
        self._metrics: dict[int, MetricUndo] = {}
        self._logged = seam.LoggedValues(trainer)
        self._schedulers: list[SchedulerMark] = []
        self._stepped_each_time: set[int] | None = None
        self._undone = False
        self._by_hand = not trainer.lightning_module.automatic_optimization

    def survey(self) -> None:
        """Find the buffers and metrics anew. Too slow for every step, and to be followed by new marks."""
        self.buffers.survey()
        self._metrics = {id(m): self._metrics.get(id(m)) or MetricUndo(m) for m in find_metrics(self._trainer)}

    def mark_records(self) -> None:
        self._logged = seam.LoggedValues(self._trainer)
        for metric in self._metrics.values():
            metric.mark()

    def mark_model(self) -> None:
        self.buffers.mark()
        if self._schedulers and not self._undone:
            moved = {id(mark.scheduler) for mark in self._schedulers if mark.moved()}
            known = self._stepped_each_time
            self._stepped_each_time = moved if known is None else moved & known
        if self._by_hand:
            self._schedulers, self._undone = mark_schedulers(self._trainer), False

    def restore_records(self, *, mute: bool = True) -> None:
        self._logged.restore()
        if mute:
            self._logged.mute_step()
        for metric in self._metrics.values():
            metric.restore()

    def restore_schedulers(self, optimizers: Sequence[Optimizer]) -> None:
        """Hold back those that count batches. One stepped now and then, as at an epoch's end, keeps its step."""
        self._undone = True
        for mark in self._schedulers:
            counts_batches = self._stepped_each_time is None or id(mark.scheduler) in self._stepped_each_time
            if counts_batches and mark.moved() and getattr(mark.scheduler, "optimizer", None) in optimizers:
                mark.restore()
