"""Everything that must be taken back for a batch to be as if unseen."""

from collections.abc import Callable, Sequence

from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer
from torchmetrics import Metric, MetricCollection

from lightning_stability.compat.logs import LoggedValues
from lightning_stability.state.buffers import BufferUndo
from lightning_stability.state.inventory import find_metrics
from lightning_stability.state.layers import LayerWrites
from lightning_stability.state.metrics import MetricUndo
from lightning_stability.state.schedulers import SchedulerMark, mark_schedulers


class Records:
    """A mark in the logged values and the metrics."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._metrics: dict[int, MetricUndo] = {}
        self._logged = LoggedValues(trainer)

    def follow(self, metrics: Sequence[Metric | MetricCollection]) -> None:
        self._metrics = {id(m): self._metrics.get(id(m)) or MetricUndo(m) for m in metrics}

    def mark(self) -> None:
        self._logged = LoggedValues(self._trainer)
        for metric in self._metrics.values():
            metric.mark()

    def restore(self, *, mute: bool = True) -> None:
        self._logged.restore()
        if mute:
            self._logged.mute_step()
        for metric in self._metrics.values():
            metric.restore()

    def leave_out_nonfinite(self, when: Tensor) -> None:
        self._logged.leave_out_nonfinite(when)
        for metric in self._metrics.values():
            metric.leave_out_nonfinite(when)

    def carry_over(self, since: "Records") -> None:
        """What has been recorded ``since`` that later mark is to stay, whatever becomes of the rest."""
        self._logged.carry_over(since._logged)
        for key, metric in self._metrics.items():
            if since._metrics[key].moved():
                metric.mark()


class Undo:
    """Marks are set before a window, and can be gone back to any number of times.

    The model's part is its buffers and hand-stepped schedulers. ``later`` is for a second mark inside the window.
    """

    def __init__(self, trainer: Trainer, writes: LayerWrites | None = None) -> None:
        self._trainer = trainer
        self.buffers = BufferUndo(trainer.lightning_module, writes)
        self.records, self.later = Records(trainer), Records(trainer)
        self._schedulers: list[SchedulerMark] = []
        self._stepped_each_time: set[int] | None = None
        self._undone = False
        self._by_hand = not trainer.lightning_module.automatic_optimization

    def find_metrics(self) -> None:
        """Too slow for every step, and to be followed by new marks."""
        metrics = find_metrics(self._trainer)
        self.records.follow(metrics)
        self.later.follow(metrics)

    def mark_model(self) -> None:
        self.buffers.mark()
        if self._schedulers and not self._undone:
            moved = {id(mark.scheduler) for mark in self._schedulers if mark.moved()}
            known = self._stepped_each_time
            self._stepped_each_time = moved if known is None else moved & known
        if self._by_hand:
            self._schedulers, self._undone = mark_schedulers(self._trainer), False

    def pause(self) -> Callable[[], None]:
        """Others are about to run. Call the result afterwards, and no undo takes back what they have done."""
        self.later.mark()
        carry_buffers_over = self.buffers.pause()

        def resume() -> None:
            self.records.carry_over(self.later)
            carry_buffers_over()
            self._schedulers = mark_schedulers(self._trainer)

        return resume

    def restore_schedulers(self, optimizers: Sequence[Optimizer]) -> None:
        """Hold back those that count batches. One stepped now and then, as at an epoch's end, keeps its step."""
        self._undone = True
        for mark in self._schedulers:
            counts_batches = self._stepped_each_time is None or id(mark.scheduler) in self._stepped_each_time
            if counts_batches and mark.moved() and getattr(mark.scheduler, "optimizer", None) in optimizers:
                mark.restore()
