"""``MemoryGrowthMonitor`` during a fit: when to sample, what to report, and what to do near the limit."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import Any, Literal

from lightning_stability.compat.logs import logs_this_step
from lightning_stability.compat.loop import accumulating, end_fit
from lightning_stability.engine.engine import GuardedStep
from lightning_stability.engine.guard import Fault, Guard
from lightning_stability.engine.step import Window
from lightning_stability.incidents.incident import compose
from lightning_stability.incidents.sinks import say
from lightning_stability.memory.cause import Census, Pool
from lightning_stability.memory.device import Device
from lightning_stability.memory.inputs import Inputs
from lightning_stability.memory.monitor import Finding, Monitor, peak_findings, shared_memory_finding
from lightning_stability.memory.out_of_memory import OutOfMemory
from lightning_stability.memory.pools import Pools
from lightning_stability.memory.search import state_bytes, take_census
from lightning_stability.util.limits import shared_memory

_MOST_FAILURES = 10  # a reading may well fail for a moment when memory is short


@dataclass(frozen=True, kw_only=True)
class MemoryOptions:
    host_limit: int | None
    device_limit: int | None
    near_limit: Literal["alert", "checkpoint", "stop"]
    max_oom_skips: int


class MemoryGuard(Guard):
    """Time here is ``_clock``, which counts the windows of this fit: the memory of an earlier process is gone."""

    order = 1

    def __init__(self, step: GuardedStep, options: MemoryOptions) -> None:
        self._step = step
        self._trainer = step.trainer
        self._options = options
        self._pools = Pools(Device.of(step.trainer.strategy.root_device), options.host_limit, options.device_limit)
        self._inputs = Inputs()
        self._training = Monitor(self._search, self._checkpoint_bytes)
        self._validation: Monitor | None = None
        self._clock = self._sample_due = self._validated = self._validation_due = self._failures = 0
        self._boundary: Literal["epoch", "validation"] | None = None
        self._near: Finding | None = None  # waits for a point from which Lightning can resume
        self._told_of_shared_memory = False
        self._out_of_memory = OutOfMemory(step, self._pools, options.max_oom_skips)
        self._restore = ExitStack()
        step.ranks.subscribers["near_limit"] = self._hear_of_limit

    def start(self, state: dict[str, Any] | None) -> None:
        if state is not None:
            self._out_of_memory.load_state_dict(state)

    def state_dict(self) -> dict[str, Any]:
        return self._out_of_memory.state_dict(self._clock)

    def close(self) -> None:
        self._restore.close()

    # Sampling.

    def batch_started(self, batch: object) -> None:
        try:  # noqa: SIM105 (`suppress` costs more than the call)
            self._inputs.note(batch)
        except Exception:  # a batch without a size only goes without the alert about peaks
            pass

    def before_window(self) -> None:
        self._out_of_memory.evidence = None
        if self._boundary is not None:
            self._training.boundary(epoch=self._boundary == "epoch")
        if self._clock >= self._sample_due or self._boundary is not None or self._trainer.is_last_batch:
            self._observe(self._training, self._clock, math.inf)
            self._sample_due, self._boundary = self._clock + self._training.stride, None
        self._clock += 1

    def epoch_ended(self) -> None:
        self._boundary = "epoch"
        self._act_if_near()

    def validation_batch_ended(self) -> None:
        """What validation keeps shows in the floor after it. Until then, all that matters is whether it can finish."""
        if self._validation is None:
            self._validation = Monitor(self._search, self._checkpoint_bytes, "validation batch")
            self._validated = self._validation_due = 0
        self._validated += 1
        if self._validated >= self._validation_due:
            left = sum(self._trainer.num_val_batches) - self._validated
            self._observe(self._validation, self._validated, left if math.isfinite(left) else 1000)
            self._validation_due = self._validated + self._validation.stride
            if self._near is not None and self._near.details["in_validation"]:
                self._act_if_near()

    def validation_ended(self) -> None:
        self._validation, self._boundary = None, self._boundary or "validation"

    def _observe(self, monitor: Monitor, clock: int, horizon: float) -> None:
        if self._failures >= _MOST_FAILURES:
            return
        try:
            own = sum(guard.host_bytes() for guard in self._step.guards)
            samples = self._pools.sample(own, self._inputs.take_largest())
            for finding in (
                *monitor.observe(clock, samples, horizon),
                *peak_findings(self._clock, self._pools.peaks, samples),
                *self._check_shared_memory(),
            ):
                self._tell(finding, in_validation=monitor is self._validation)
            self._failures = 0
        except Exception as error:
            self._failures += 1
            if self._failures == _MOST_FAILURES:
                message = compose("stopped watching memory, which cannot be read. Training goes on.", cause=repr(error))
                self._step.reporter.report_own("memory_unreadable", "alert", message, {})

    def _check_shared_memory(self) -> Iterator[Finding]:
        matters = self._pools.workers.count and not self._told_of_shared_memory
        if matters and (finding := shared_memory_finding(shared_memory())):
            self._told_of_shared_memory = True
            yield finding

    def _search(self, pool: Pool) -> Census:
        if pool in ("host", "device"):
            with suppress(Exception):  # the alert then says that the cause is unknown
                return take_census(self._trainer, self._inputs.shapes, on_host=pool == "host")
        return Census()

    def _checkpoint_bytes(self) -> int:
        with suppress(Exception):
            return 2 * state_bytes(self._trainer)  # Lightning builds the whole file in memory
        return 0

    # Growth.

    def _tell(self, finding: Finding, *, in_validation: bool) -> None:
        finding.details["in_validation"] = in_validation
        if in_validation and self._step.ranks.several:  # the ranks next agree at a training step, which may never come
            say(f"[stability] On rank {self._step.ranks.rank}, {compose(finding.headline, **finding.lines)}")
        if finding.kind == "memory_near_limit" and self._options.near_limit != "alert":
            self._step.ranks.post("near_limit", finding)
            return
        note = None
        if finding.kind == "memory_near_limit":
            note = 'the limit is near. With near_limit="checkpoint" or "stop", a checkpoint would be saved now.'
        elif finding.kind == "memory_growth" and self._trainer.current_epoch == 0 and not in_validation:
            note = "this is the first epoch. If that memory is emptied or reused in the next, it need only fit once."
        message = compose(finding.headline, **finding.lines, note=note)
        self._step.reporter.report_own(finding.kind, "alert", message, finding.details)

    def _hear_of_limit(self, rank: int, finding: Finding) -> None:
        """Saving takes all ranks. With several, they hear of it at a training step, so it is never in validation."""
        if self._step.ranks.several:
            finding = replace(finding, headline=f"on rank {rank}, {finding.headline}")
            finding.details.update(rank=rank, in_validation=False)
        self._near = finding

    def batch_ended(self) -> None:
        if self._near is not None and not accumulating(self._trainer):
            self._act_if_near()

    def _act_if_near(self) -> None:
        finding, self._near = self._near, None
        if finding is None:
            return
        step, stop = self._step, self._options.near_limit == "stop"
        if stop and finding.details["in_validation"]:  # only an exception ends a validation loop
            why = f"Validation cannot finish: {finding.headline}"
            step.stopper.request(finding.kind, why, finding.lines["try_"], cause=finding.lines["cause"])
            step.stopper.raise_if_requested()
        path, saved = step.stopper.save("near_limit.ckpt", "the present state")
        stop = stop and path is not None  # without a checkpoint, going on loses no more than stopping
        message = compose(f"{'stopped training: ' if stop else ''}{finding.headline}", **finding.lines, saved=saved)
        action = "stop" if stop else "checkpoint" if path else "alert"
        incident = step.reporter.report(finding.kind, action, message, {**finding.details, "checkpoint": path})
        if stop:
            end_fit(self._trainer, self._restore)
        if stop and step.ranks.rank == 0:
            say(f"[stability] {incident.message}")  # the console leaves a stop to its StabilityError, and there is none

    def accepted(self, window: Window) -> None:
        self._out_of_memory.trained = True
        if logs_this_step(self._trainer) and not self._failures:
            figures = self._pools.figures()
            self._step.reporter.log_metrics({f"memory/{name}_mib": size / 2**20 for name, size in figures.items()})

    def figures(self) -> dict[str, float]:
        return self._pools.in_use

    # Out-of-memory batches.

    def excuse(self, error: Exception) -> Fault | None:
        return self._out_of_memory.excuse(error)

    def rejected(self, window: Window, fault: Fault) -> bool:
        if fault.kind != "out_of_memory":
            return False
        return self._out_of_memory.answer(window, fault, self._clock, self._training.known_cause())

    def finish(self) -> None:
        self._out_of_memory.finish()
