"""The ``MemoryGrowthMonitor`` callback."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

from lightning.pytorch import LightningModule, Trainer

from lightning_stability.callbacks.base import GuardCallback
from lightning_stability.engine.services import Services, Settings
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

    def _configure(self, settings: Settings) -> None:
        settings.skips_steps = True

    def _make_guard(self, services: Services) -> MemoryGuard:
        own_bytes = partial(services.hooks.each, "host_bytes")
        outlets = services.ranks, services.reporter, services.stopper
        return MemoryGuard(services.trainer, *outlets, own_bytes, services.figures, self._options)

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if self._joined is not None and not self._serves_another(trainer):
            self._joined[0].hooks.each("after_validation_batch")
