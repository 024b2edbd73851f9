"""``MemoryGrowthMonitor`` during a fit: when to sample, what to report, and what to do near the limit."""

import math
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import Any, Literal

from lightning.pytorch import Trainer

from lightning_stability.compat.loop import accumulating, end_fit
from lightning_stability.diagnosis.faults import Fault
from lightning_stability.distributed.ranks import Ranks
from lightning_stability.engine.guard import Guard, Stop, Verdict
from lightning_stability.engine.step import Step
from lightning_stability.engine.stopping import Stopper
from lightning_stability.incidents.incident import compose
from lightning_stability.incidents.reporter import Reporter
from lightning_stability.incidents.sinks import say
from lightning_stability.memory.cause import Census, Pool
from lightning_stability.memory.device import Device
from lightning_stability.memory.monitor import Finding, Monitor, peak_findings, shared_memory_finding
from lightning_stability.memory.out_of_memory import OutOfMemory, OutOfMemorySkips
from lightning_stability.memory.pools import Pools
from lightning_stability.memory.search import state_bytes, take_census
from lightning_stability.replay.batch import Batch
from lightning_stability.tensors.devices import is_out_of_memory
from lightning_stability.util.limits import shared_memory
from lightning_stability.util.quoting import quote

_MOST_FAILURES = 10  # a reading may well fail for a moment when memory is short
_MOST_SHAPES = 512  # more than any kernel cache is taken to hold
_ENDLESS_VALIDATION = 1000  # batches that are taken to be left of one that has no length


@dataclass(frozen=True, kw_only=True)
class MemoryOptions:
    host_limit: int | None
    device_limit: int | None
    near_limit: Literal["alert", "checkpoint", "stop"]
    max_oom_skips: int


class MemoryGuard(Guard):
    """Time here is ``_clock``, which counts the steps of this fit: the memory of an earlier process is gone.

    Args:
        own_bytes: Tells how much host memory each guard holds on purpose.
        figures: Gets the latest readings, for the trace.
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
        options: MemoryOptions,
    ) -> None:
        self._trainer, self._ranks, self._reporter, self._stopper = trainer, ranks, reporter, stopper
        self._own_bytes, self._figures, self._options = own_bytes, figures, options
        self._pools = Pools(Device.of(ranks.device), options.host_limit, options.device_limit)
        self._training = Monitor(self._search, self._checkpoint_bytes)
        self._validation: Monitor | None = None
        self._clock = self._sample_due = self._validated = self._validation_due = self._failures = 0
        self._shapes: set[int] = set()  # of the batches so far
        self._largest = 0  # the elements of the largest since the last sample
        self._batch: Callable[[], Batch | None] = lambda: None  # the latest, which it does not keep alive
        self._boundary: Literal["epoch", "validation"] | None = None
        self._near: Finding | None = None  # waits for a point from which Lightning can resume
        self._told_of_shared_memory = False
        self.skips = OutOfMemorySkips(ranks, self._pools, options.max_oom_skips)
        self._restore = ExitStack()
        ranks.subscribers["near_limit"] = self._hear_of_limit

    def start(self, state: dict[str, Any] | None) -> None:
        if state is not None:
            self.skips.load_state_dict(state)

    def state_dict(self) -> dict[str, Any]:
        return self.skips.state_dict(self._clock)

    def close(self) -> None:
        self._restore.close()

    # Sampling.

    def before_batch(self, batch: Batch) -> None:
        self._batch, self._largest = weakref.ref(batch), max(self._largest, sum(batch.sizes))
        if len(self._shapes) < _MOST_SHAPES:
            self._shapes.add(hash(batch.sizes))

    def before_step(self, step: Step) -> None:
        if self._boundary is not None:
            self._training.boundary(epoch=self._boundary == "epoch")
        if self._clock >= self._sample_due or self._boundary is not None or self._trainer.is_last_batch:
            self._observe(self._training, self._clock, math.inf)
            self._sample_due, self._boundary = self._clock + self._training.stride, None
        self._clock += 1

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
        try:
            samples = self._pools.sample(sum(self._own_bytes()), self._largest)
            self._largest = 0
            self._figures.pop("workers_bytes", None)  # the only pool that comes and goes
            self._figures |= self._pools.in_use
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
                headline = "stopped watching memory, which cannot be read. Training goes on."
                self._reporter.report_own("memory_unreadable", "alert", compose(headline, cause=quote(error)), {})

    def _check_shared_memory(self) -> list[Finding]:
        matters = self._pools.workers.count and not self._told_of_shared_memory
        finding = shared_memory_finding(shared_memory()) if matters else None
        self._told_of_shared_memory |= finding is not None
        return [finding] if finding else []

    def _search(self, pool: Pool) -> Census:
        if pool in ("host", "device"):
            with suppress(Exception):  # the alert then says that the cause is unknown
                return take_census(self._trainer, len(self._shapes), on_host=pool == "host")
        return Census()

    def _checkpoint_bytes(self) -> int:
        with suppress(Exception):
            return 2 * state_bytes(self._trainer)  # Lightning builds the whole file in memory
        return 0

    # Growth.

    def _tell(self, finding: Finding, *, in_validation: bool) -> None:
        finding.details["in_validation"] = in_validation
        if in_validation and self._ranks.several:  # the ranks next agree at a training step, which may never come
            say(f"[stability] On rank {self._ranks.rank}, {compose(finding.headline, **finding.lines)}")
        if finding.kind == "memory_near_limit" and self._options.near_limit != "alert":
            self._ranks.post("near_limit", finding)
            return
        note = None
        if finding.kind == "memory_near_limit":
            note = 'the limit is near. With near_limit="checkpoint" or "stop", a checkpoint would be saved now.'
        elif finding.kind == "memory_growth" and self._trainer.current_epoch == 0 and not in_validation:
            note = "this is the first epoch. If that memory is emptied or reused in the next, it need only fit once."
        message = compose(finding.headline, **finding.lines, note=note)
        self._reporter.report_own(finding.kind, "alert", message, finding.details)

    def _hear_of_limit(self, rank: int, finding: Finding) -> None:
        """Saving takes all ranks. With several, they hear of it at a training step, so it is never in validation."""
        if self._ranks.several:
            finding = replace(finding, headline=f"on rank {rank}, {finding.headline}")
            finding.details.update(rank=rank, in_validation=False)
        self._near = finding

    def after_batch(self) -> None:
        if self._near is not None and not accumulating(self._trainer):
            self._act_if_near()

    def _act_if_near(self) -> None:
        finding, self._near = self._near, None
        if finding is None:
            return
        stop = self._options.near_limit == "stop"
        if stop and finding.details["in_validation"]:  # only an exception ends a validation loop
            why = f"Validation cannot finish: {finding.headline}"
            self._stopper.request(Stop(finding.kind, why, finding.lines["try_"], finding.lines["cause"]))
            self._stopper.raise_if_requested()
        path, saved = self._stopper.save("near_limit.ckpt", "the present state")
        stop = stop and path is not None  # without a checkpoint, going on loses no more than stopping
        message = compose(f"{'stopped training: ' if stop else ''}{finding.headline}", **finding.lines, saved=saved)
        action = "stop" if stop else "checkpoint" if path else "alert"
        incident = self._reporter.report(finding.kind, action, message, {**finding.details, "checkpoint": path})
        if stop:
            end_fit(self._trainer, self._restore)
        if stop and self._ranks.rank == 0:
            say(f"[stability] {incident.message}")  # the console leaves a stop to its StabilityError, and there is none

    def accepted(self, step: Step) -> Stop | None:
        self.skips.trained = True
        if step.logged and not self._failures:
            figures = self._pools.figures()
            self._reporter.log_metrics({f"memory/{name}_mib": size / 2**20 for name, size in figures.items()})
        return self.skips.spend(self._clock) if self.skips.lost_rows else None

    # Out-of-memory batches.

    def classify_error(self, step: Step, error: Exception) -> Fault | None:
        return self.skips.fault(step, self._batch(), error) if is_out_of_memory(error) else None

    def on_fault(self, step: Step, fault: Fault) -> Verdict | None:
        if not isinstance(fault, OutOfMemory):
            return None
        return self.skips.verdict(step, fault, self._training.known_cause())

    def skipped(self, step: Step, fault: Fault) -> Stop | None:
        return self.skips.spend(self._clock, fault.error) if isinstance(fault, OutOfMemory) else None

    def finish(self) -> Stop | None:
        return self.skips.finish()
