"""The ``MemoryGrowthMonitor`` callback."""

from collections.abc import Callable
from typing import Any, Literal

from lightning.pytorch import LightningModule, Trainer

from lightning_stability.callbacks.base import GuardCallback
from lightning_stability.engine.engine import GuardedStep
from lightning_stability.incidents.incident import Incident
from lightning_stability.memory.guard import MemoryGuard, MemoryOptions
from lightning_stability.util import options
from lightning_stability.util.sizes import parse_size


class MemoryGrowthMonitor(GuardCallback):
    """Reports growing memory early, by name and with the time left, and survives a rare out-of-memory batch.

    At the Trainer's ``log_every_n_steps`` it logs, under ``stability/memory/``: ``host_mib``, ``host_peak_mib``,
    ``host_room_mib`` and ``workers_mib``, and on an accelerator ``device_allocated_mib``, ``device_reserved_mib``,
    ``device_peak_mib`` and ``device_room_mib``.

    Example::

        trainer = Trainer(callbacks=[MemoryGrowthMonitor(near_limit="stop")])

    Args:
        host_limit: A limit on this process and its DataLoader workers together, such as ``"8GiB"``, ``"8 GB"`` or a
            number of bytes. The container's and the machine's limits apply as well.
        device_limit: Likewise for the accelerator.
        near_limit: What to do when growing memory nears its limit: only alert, save a checkpoint too, or save one and
            end the fit.
        max_oom_skips: Stop when more than this many of the last 100 steps have run out of memory.
        on_incident: Called with each ``Incident``.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If an argument is out of range.
    """

    def __init__(
        self,
        *,
        host_limit: int | float | str | None = None,
        device_limit: int | float | str | None = None,
        near_limit: Literal["alert", "checkpoint", "stop"] = "alert",
        max_oom_skips: int = 5,
        on_incident: Callable[[Incident], object] | None = None,
    ) -> None:
        super().__init__(on_incident)
        options.choice("near_limit", near_limit, ("alert", "checkpoint", "stop"))
        self._options = MemoryOptions(
            host_limit=None if host_limit is None else parse_size("host_limit", host_limit),
            device_limit=None if device_limit is None else parse_size("device_limit", device_limit),
            near_limit=near_limit,
            max_oom_skips=options.count("max_oom_skips", max_oom_skips, 0),
        )

    def _make_guard(self, step: GuardedStep) -> MemoryGuard:
        return MemoryGuard(step, self._options)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        super().on_train_batch_start(trainer, pl_module, batch, batch_idx)
        if isinstance(self._guard, MemoryGuard):
            self._guard.batch_started(batch)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        super().on_train_batch_end(trainer, pl_module, outputs, batch, batch_idx)
        if isinstance(self._guard, MemoryGuard):
            self._guard.batch_ended()

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        super().on_validation_batch_end(trainer, pl_module, outputs, batch, batch_idx, dataloader_idx)
        if isinstance(self._guard, MemoryGuard) and not self._serves_another(trainer):
            self._guard.validation_batch_ended()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_validation_end(trainer, pl_module)
        if isinstance(self._guard, MemoryGuard) and not self._serves_another(trainer):
            self._guard.validation_ended()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_epoch_end(trainer, pl_module)
        if isinstance(self._guard, MemoryGuard):
            self._guard.epoch_ended()
