"""Watching memory during a fit: when to sample, what to report, and what to do near the limit."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Literal

from lightning.pytorch import Trainer

from lightning_stability.compat.loop import accumulating, end_fit
from lightning_stability.distributed.ranks import Ranks
from lightning_stability.engine.guard import Guard, Stop
from lightning_stability.engine.step import Step
from lightning_stability.engine.stopping import Stopper
from lightning_stability.incidents.incident import compose
from lightning_stability.incidents.reporter import Reporter
from lightning_stability.incidents.sinks import say
from lightning_stability.memory.alerts import Alert, peak_alerts, shared_memory_alert
from lightning_stability.memory.cause import Census, Pool
from lightning_stability.memory.monitor import Monitor
from lightning_stability.memory.pools import Pools
from lightning_stability.memory.search import take_census
from lightning_stability.memory.tensors import state_bytes
from lightning_stability.replay.batch import Batch
from lightning_stability.util.quoting import quote

_MOST_FAILURES = 10  # a reading may well fail for a moment when memory is short
_MOST_SHAPES = 512  # more than any kernel cache is taken to hold
_ENDLESS_VALIDATION = 1000  # batches that are taken to be left of one that has no length


class MemoryGuard(Guard):
    """Time here is ``_clock``, which counts the steps of this fit: the memory of an earlier process is gone.

    Args:
        own_bytes: Tells how much host memory each guard holds on purpose.
        figures: Gets the latest readings, for the trace.
        patches: Is closed when the fit ends.
    """

    order = 3

    def __init__(
        self,
        trainer: Trainer,
        ranks: Ranks,
        reporter: Reporter,
        stopper: Stopper,
        own_bytes: Callable[[], list[int]],
        figures: dict[str, float],
        patches: ExitStack,
        pools: Pools,
        near_limit: Literal["alert", "checkpoint", "stop"],
    ) -> None:
        self._trainer, self._ranks, self._reporter, self._stopper = trainer, ranks, reporter, stopper
        self._own_bytes, self._figures, self._patches = own_bytes, figures, patches
        self._pools, self._near_limit = pools, near_limit
        self.training = Monitor(self._search, self._checkpoint_bytes)
        self._validation: Monitor | None = None
        self._clock = self._sample_due = self._validated = self._validation_due = self._failures = 0
        self._shapes: set[int] = set()  # of the batches so far
        self._largest = 0  # the elements of the largest since the last sample
        self._boundary: Literal["epoch", "validation"] | None = None
        self._near: Alert | None = None  # waits for a point from which Lightning can resume
        self._told_of_shared_memory = False
        ranks.subscribers["near_limit"] = self._hear_of_limit

    # Sampling.

    def before_batch(self, batch: Batch) -> None:
        self._largest = max(self._largest, sum(batch.sizes))
        if len(self._shapes) < _MOST_SHAPES:
            self._shapes.add(hash(batch.sizes))

    def before_step(self, step: Step) -> None:
        if self._boundary is not None:
            self.training.boundary(epoch=self._boundary == "epoch")
        if self._clock >= self._sample_due or self._boundary is not None or self._trainer.is_last_batch:
            self._observe(self.training, self._clock, math.inf)
            self._sample_due, self._boundary = self._clock + self.training.stride, None
        self._clock += 1

    def accepted(self, step: Step) -> None:
        if step.logged and not self._failures:
            figures = self._pools.figures
            self._reporter.log_metrics({f"memory/{name}_mib": size / 2**20 for name, size in figures.items()})

    def after_epoch(self) -> None:
        self._boundary = "epoch"
        self._act_if_near()

    def after_validation_batch(self) -> None:
        """What validation keeps shows in the floor after it. Until then, all that matters is whether it can finish."""
        if self._validation is None:
            self._validation = Monitor(self._search, self._checkpoint_bytes, "validation batch")
            self._validated = self._validation_due = 0
        self._validated += 1
        if self._validated >= self._validation_due:
            left = sum(self._trainer.num_val_batches) - self._validated
            self._observe(self._validation, self._validated, left if math.isfinite(left) else _ENDLESS_VALIDATION)
            self._validation_due = self._validated + self._validation.stride
            if self._near is not None and self._near.details["in_validation"]:
                self._act_if_near()

    def after_validation(self) -> None:
        self._validation, self._boundary = None, self._boundary or "validation"

    def _observe(self, monitor: Monitor, clock: int, horizon: float) -> None:
        if self._failures >= _MOST_FAILURES:
            return
        pools = self._pools
        try:
            samples = pools.sample(sum(self._own_bytes()), self._largest)
            self._largest = 0
            for name in ("host", "workers", "device_allocated"):
                self._figures[f"{name}_bytes"] = pools.figures.get(name, math.nan)
            alerts = [*monitor.observe(clock, samples, horizon), *peak_alerts(self._clock, pools.peaks, samples)]
            if "workers" in samples and not self._told_of_shared_memory and (low := shared_memory_alert()):
                self._told_of_shared_memory = True
                alerts.append(low)
            for alert in alerts:
                self._tell(alert, in_validation=monitor is self._validation)
            self._failures = 0
        except Exception as error:
            self._failures += 1
            if self._failures == _MOST_FAILURES:
                headline = "stopped watching memory, which cannot be read. Training goes on."
                self._reporter.report_own("memory_unreadable", "alert", compose(headline, cause=quote(error)), {})

    def _search(self, pool: Pool) -> Census:
        named = pool in ("host", "device")  # what fills the others is held by no attribute
        return take_census(self._trainer, len(self._shapes), on_host=pool == "host") if named else Census()

    def _checkpoint_bytes(self) -> int:
        """Return the host memory that saving takes. Lightning builds the whole file in memory, beside the state."""
        return 2 * state_bytes(self._trainer.lightning_module, self._trainer.optimizers)

    # Reporting, and acting near the limit.

    def _tell(self, alert: Alert, *, in_validation: bool) -> None:
        alert.details["in_validation"] = in_validation
        if in_validation and self._ranks.several:  # the ranks next agree at a training step, which may never come
            say(f"[stability] On rank {self._ranks.rank}, {compose(alert.headline, **alert.lines)}")
        if alert.kind == "memory_near_limit" and self._near_limit != "alert":
            self._ranks.post("near_limit", alert)
            return
        note = None
        if alert.kind == "memory_near_limit":
            note = 'the limit is near. With near_limit="checkpoint" or "stop", a checkpoint would be saved now.'
        elif alert.kind == "memory_growth" and self._trainer.current_epoch == 0 and not in_validation:
            note = "this is the first epoch. If that memory is emptied or reused in the next, it need only fit once."
        self._reporter.report_own(alert.kind, "alert", compose(alert.headline, **alert.lines, note=note), alert.details)

    def _hear_of_limit(self, rank: int, alert: Alert) -> None:
        """Saving takes all ranks. With several, they hear of it at a training step, so it is never in validation."""
        if self._ranks.several:
            alert = replace(alert, headline=f"on rank {rank}, {alert.headline}")
            alert.details.update(rank=rank, in_validation=False)
        self._near = alert

    def after_batch(self) -> None:
        if self._near is not None and not accumulating(self._trainer):
            self._act_if_near()

    def _act_if_near(self) -> None:
        alert, self._near = self._near, None
        if alert is None:
            return
        stop = self._near_limit == "stop"
        if stop and alert.details["in_validation"]:  # only an exception ends a validation loop
            why = f"Validation cannot finish: {alert.headline}"
            self._stopper.request(Stop(alert.kind, why, alert.lines["try_"], alert.lines["cause"]))
            self._stopper.raise_if_requested()
        path, saved = self._stopper.save("near_limit.ckpt", "the present state")
        stop = stop and path is not None  # without a checkpoint, going on loses no more than stopping
        message = compose(f"{'stopped training: ' if stop else ''}{alert.headline}", **alert.lines, saved=saved)
        action = "stop" if stop else "checkpoint" if path else "alert"
        incident = self._reporter.report(alert.kind, action, message, {**alert.details, "checkpoint": path})
        if stop:
            end_fit(self._trainer, self._patches)
        if stop and self._ranks.rank == 0:
            say(f"[stability] {incident.message}")  # the console leaves a stop to its StabilityError, and there is none
