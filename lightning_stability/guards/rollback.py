"""``NaNRollback`` during a fit: what is skipped, what is rolled back, and when to give up."""

import copy
from collections import defaultdict
from dataclasses import asdict, dataclass
from typing import Any

from lightning_stability.diagnosis.batch import describe
from lightning_stability.diagnosis.blame import Blame
from lightning_stability.policies.budget import Budget
from lightning_stability.policies.divergence import (
    GROWTH_TO_FOLLOW_UP,
    Concern,
    LossTrend,
    block_length,
    growth_is_damage,
    largest_growth,
)
from lightning_stability.policies.escalation import RATE_CUT, Probation, choose_target
from lightning_stability.reporting.incident import compose
from lightning_stability.state.health import Health, Scan
from lightning_stability.state.snapshots import Snapshots
from lightning_stability.state.storage import Place, Storage
from lightning_stability.step.coordinator import GuardedStep
from lightning_stability.step.guard import Fault, Guard
from lightning_stability.step.measure import Reading
from lightning_stability.step.window import Window

_NEVER_TRAINED = 10  # a run that ends with this many skips and no update has failed, whatever its budget


@dataclass(frozen=True, kw_only=True)
class RollbackOptions:
    skip_exceptions: tuple[type[Exception], ...]
    max_skips: int
    max_rollbacks: int
    budget_window: int
    lower_lr: bool
    snapshot_every: int
    max_snapshots: int
    snapshot_storage: Place


class RollbackGuard(Guard):
    """Time here is ``_clock``, which counts windows. ``global_step`` will not do: it counts each optimizer."""

    order = 2

    def __init__(self, step: GuardedStep, options: RollbackOptions, health: Health) -> None:
        self._step = step
        self._trainer = step.trainer
        self._options = options
        self._health = health
        storage = Storage(options.snapshot_storage, step.reporter.directory)
        self._snapshots = Snapshots(step.trainer, storage, options.max_snapshots)
        self._blame = Blame(step, self._snapshots)
        self._skips = Budget(options.max_skips, options.budget_window)
        self._rollbacks = Budget(options.max_rollbacks, options.budget_window)
        self._probation = Probation()
        self._trends: defaultdict[int, LossTrend] = defaultdict(LossTrend)  # by optimizer
        self._reference = Scan()  # the weights when the losses were last calm
        self._clock = 0
        self._updates = 0
        self._bad_in_a_row = 0
        self._first_window = True
        self._last_good = 0  # the state at this time went on to make a good step
        self._calm_until = 0  # no loss had begun to climb by this time
        self._block_began = 0
        self._block_left = block_length(0)
        self._snapshot_left = options.snapshot_every
        self._snapshot_failed = False

    def start(self, state: dict[str, Any] | None) -> None:
        if state is not None:
            self._clock, self._updates = state["clock"], state["updates"]
            self._skips.recent, self._rollbacks.recent = state["skips"], state["rollbacks"]
            self._probation = Probation(**state["probation"])
            self._trends.update({index: LossTrend(**trend) for index, trend in state["trends"].items()})
            self._block_left = state["block_left"]
        source = self._trainer.ckpt_path
        scan = self._health.scan(self._trainer, resumed=source is not None)
        if scan.broken:
            origin = "The model is" if source is None else f"The checkpoint {source} is"
            why = f"{origin} broken before training begins: {scan.describe()}."
            advice = "start from an earlier checkpoint, or from weights that are finite."
            self._step.stopper.request("nonfinite_state", why, advice, save=False)
        else:
            self._begin_from(scan)

    def state_dict(self) -> dict[str, Any]:
        return {
            "clock": self._clock,
            "updates": self._updates,
            "skips": list(self._skips.recent),
            "rollbacks": list(self._rollbacks.recent),
            "probation": asdict(self._probation),
            "trends": {index: asdict(trend) for index, trend in self._trends.items()},
            "block_left": self._block_left,
        }

    def before_window(self) -> None:
        if self._first_window:  # later hooks may have initialised weights, and more guards may have joined
            self._first_window = False
            scan = self._health.scan(self._trainer)
            if not scan.broken and repr(scan.norms) != repr(self._reference.norms):
                self._begin_from(scan)
            elif self._ready:
                self._snapshots.kept[-1].extras = self._extras()

    def judge(self, reading: Reading) -> Fault | None:
        if not reading.loss_finite:
            return Fault("nonfinite_loss", f"The loss was {reading.loss}.")
        if not reading.buffers_finite and (broken := self._health.broken_buffer(self._step.undo.buffers.slots)):
            return Fault("nonfinite_buffer", f"The loss was finite, but after the forward pass {broken}.")
        if not reading.finite and not self._blame.loss_scale(reading):
            return Fault("nonfinite_gradient", "The loss was finite, but its gradients were not.")
        return None

    def excuse(self, error: Exception) -> Fault | None:
        raised = f"The step raised {type(error).__name__}: {str(error).strip()[:300].rstrip('.')}."
        if isinstance(error, self._options.skip_exceptions):
            return Fault("listed_exception", f"{raised} That type is listed in skip_exceptions.", error)
        evidence = self._blame.nonfinite_values(error, self._damage)
        return None if evidence is None else Fault("numerical_exception", f"{raised} At the time, {evidence}.", error)

    def accepted(self, window: Window) -> None:
        self._last_good = self._clock
        self._clock += 1
        self._updates += 1
        self._bad_in_a_row = 0
        self._block_left -= 1
        self._snapshot_left -= 1
        losses = [(reading.optimizer, reading.loss) for reading in window.readings if reading.loss is not None]
        concern = max((self._trends[index].observe(loss) for index, loss in losses), default=Concern.NONE)
        review = self._block_left <= 0 or (self._snapshot_left <= 0 and not self._concern()) or self._updates == 1
        self._blame.learn(window, inspect_inputs=review)
        if not review and not concern:
            return
        scan = self._health.scan(self._trainer, optimizers=review)
        if self._roll_back_if_damaged(scan):
            return
        growth, name = self._growth(scan)
        if growth >= GROWTH_TO_FOLLOW_UP[self._concern()] and self._weights_to_blame(scan, growth):
            index, loss = max(losses, key=lambda pair: self._trends[pair[0]].streak, default=(0, float("nan")))
            climb = f"The loss rose from about {self._trends[index].level:.3g} to {loss:.3g}"
            self._roll_back("divergence", f"{climb}, and {name} grew {growth:.3g}x.", scan)
        elif review:
            self._review(scan)

    def rejected(self, window: Window, fault: Fault) -> bool:
        self._clock += 1
        self._bad_in_a_row += 1
        scan = self._health.scan(self._trainer)
        growth, name = self._growth(scan)
        cause = self._blame.nonfinite_input()
        # A long run of bad batches may be the weights' doing even if they look normal: a variance gone negative.
        long_run = self._bad_in_a_row >= 8 and self._bad_in_a_row.bit_count() == 1
        grown = growth >= GROWTH_TO_FOLLOW_UP[Concern.SUSTAINED if self._concern() else Concern.SPIKE]
        if self._roll_back_if_damaged(scan, f"{fault.what} "):
            pass
        elif window.unfinished:
            self._roll_back("interrupted_update", f"{fault.what} The optimizer had begun its update.", scan)
        elif cause is None and (grown or long_run) and self._weights_to_blame(scan, growth):
            change = f"{name} grew {growth:.3g}x." if grown else "Earlier weights handle the same batch well."
            self._roll_back("divergence", f"{fault.what} {change}", scan)
        else:
            self._skip(window, fault, cause)
        return True

    def settle(self) -> None:
        self._roll_back_if_damaged(self._health.scan(self._trainer))

    def finish(self) -> None:
        if not self._updates and self._bad_in_a_row >= _NEVER_TRAINED:
            why = f"All {self._bad_in_a_row} steps were skipped, so nothing was learned."
            self._step.stopper.request("skip_budget", why, "fix the cause that the incidents name.", save=False)

    def close(self) -> None:
        self._snapshots.close()

    # Evidence.

    def _concern(self) -> Concern:
        return max((trend.concern for trend in self._trends.values()), default=Concern.NONE)

    def _growth(self, scan: Scan) -> tuple[float, str]:
        return largest_growth(self._reference.sizes, scan.sizes)

    def _damage(self, scan: Scan | None = None) -> str | None:
        """What is plainly wrong with the state, whatever the loss says."""
        scan = scan or self._health.scan(self._trainer)
        if scan.broken:
            return scan.describe()
        growth, name = self._growth(scan)
        damaged = growth_is_damage(growth, self._updates, self._trends.values())
        return f"the parameter {name} had grown {growth:.3g}x" if damaged else None

    def _weights_to_blame(self, scan: Scan, growth: float) -> bool:
        earlier = self._snapshots.kept[choose_target(self._snapshots.clocks, self._calm_until)] if self._ready else None
        scales = {index: trend.scale for index, trend in self._trends.items()}
        verdict = None if earlier is None else self._blame.weights(scan, earlier, scales)
        return growth >= GROWTH_TO_FOLLOW_UP[Concern.SPIKE] if verdict is None else verdict

    @property
    def _ready(self) -> bool:
        return bool(self._snapshots.kept)

    # Keeping good state.

    def _begin_from(self, scan: Scan) -> None:
        self._reference = scan
        self._last_good = self._calm_until = self._block_began = self._clock
        self._take_snapshot(scan)

    def _review(self, scan: Scan) -> None:
        if self._updates == 1 and scan.norms.keys() - self._reference.norms.keys():
            self._snapshots.kept.clear()  # lazy layers had no values before the first batch
            self._begin_from(scan)
        if self._block_left <= 0:
            if all([trend.close_block() for trend in self._trends.values()]):  # noqa: C419 (each must be closed)
                # A climb may begin late in a block and not yet move its median, so only its start is known to be calm.
                self._reference, self._calm_until = scan, self._block_began
            self._block_began, self._block_left = self._clock, block_length(self._updates)
        if self._snapshot_left <= 0 and not self._concern():
            self._take_snapshot(scan)

    def _extras(self) -> tuple[object, dict[Guard, dict[str, Any]]]:
        others = {guard: guard.state_dict() for guard in self._step.guards if guard is not self}
        return copy.deepcopy(self._trends), others

    def _take_snapshot(self, scan: Scan) -> None:
        self._snapshot_left = self._options.snapshot_every
        try:
            self._snapshots.take(self._clock, scan, self._extras(), self._calm_until)
            self._snapshot_failed = False
        except (OSError, RuntimeError, MemoryError) as error:
            if not self._snapshot_failed:
                effect = "would go further back" if self._ready else "is not possible"
                message = compose(
                    f"could not take a snapshot. Until one succeeds, a rollback {effect}.",
                    cause=repr(error),
                    try_="free some memory or disk space, or lower max_snapshots.",
                )
                self._step.reporter.report("snapshot_failed", "alert", message, {})
            self._snapshot_failed = True

    # Acting.

    def _skip(self, window: Window, fault: Fault, cause: str | None) -> None:
        step = self._step
        batch = None if step.batch is None else describe(step.batch.data)
        kept = " An update made earlier in the batch was finite, and stands." if window.updates_kept else ""
        message = compose(f"skipped {step.where()}. {fault.what}{kept}", cause=cause, batch=batch)
        step.reporter.report(fault.kind, "skip", message, {"first_batch": window.first_batch})
        if not self._skips.spend(self._clock):
            self._give_up(
                "skip_budget",
                f"More than {self._skips.limit} of the last {self._skips.window} steps were skipped.",
                "check the data from this point on, and the loss for a log, root or division that can meet zero. "
                "If this much bad data is expected, raise max_skips.",
                " ".join(filter(None, [fault.what, cause])),
                fault.error,
            )

    def _roll_back_if_damaged(self, scan: Scan, symptom: str = "") -> bool:
        damage = self._damage(scan)
        if damage is not None:
            kind = "nonfinite_state" if scan.broken else "divergence"
            self._roll_back(kind, f"{symptom}{damage[0].upper()}{damage[1:]}.", scan)
        return damage is not None

    def _roll_back(self, kind: str, what: str, scan: Scan) -> None:
        step, snapshots = self._step, self._snapshots
        if not self._ready:
            why = f"{what} There is no snapshot to go back to."
            step.stopper.request(kind, why, "make room for snapshots, and resume from a checkpoint.", save=False)
            return
        diverged = kind == "divergence" or bool(self._concern())
        returned = self._probation.covers(self._clock)
        good_until = self._calm_until if diverged else self._last_good
        with step.rewinding():
            snapshot = snapshots.rewind(choose_target(snapshots.clocks, good_until, further_back=returned), scan)
        self._probation.record(self._clock, diverged=diverged, steps_lost=self._clock - snapshot.clock)
        trends, others = snapshot.extras
        for guard, state in others.items():
            guard.rewind(state)
        self._trends, self._reference = copy.deepcopy(trends), snapshot.scan
        self._last_good = self._calm_until = snapshot.clock
        self._block_began, self._block_left = self._clock, block_length(0)
        self._snapshot_left, self._bad_in_a_row = self._options.snapshot_every, 0
        within_budget = self._rollbacks.spend(self._clock) and self._probation.returns < self._rollbacks.limit
        remaining = self._health.scan(self._trainer)
        if remaining.broken:
            why = f"{what} After a rollback, {remaining.describe()}: it is newer than any snapshot."
            step.stopper.request(kind, why, "check how that tensor is initialised.", save=False)
            snapshots.kept.clear()
        elif not within_budget:
            self._give_up(
                "rollback_budget",
                f"The state broke again after {self._rollbacks.limit} rollbacks, and is back at step "
                f"{snapshot.global_step}.",
                "lower the learning rate, add warm-up or gradient clipping, and check any code that writes to weights.",
                what,
            )
        else:
            self._report_rollback(kind, what, snapshot.global_step, lower=returned and self._options.lower_lr)

    def _report_rollback(self, kind: str, what: str, restored_step: int, *, lower: bool) -> None:
        rates, advice = self._step.rates, None
        if lower:
            rates.rescale(rates.scale * RATE_CUT)
            what += f" The trouble has returned, so the learning rate is now {rates.scale:.3g}x the scheduled one."
            advice = "configure a lower learning rate, or a longer warm-up, next time."
        message = compose(f"rolled back to step {restored_step}. {what}", try_=advice)
        self._step.reporter.report(kind, "rollback", message, {"restored_step": restored_step, "lr_scale": rates.scale})
        self._step.reporter.log_metrics({"lr_scale": rates.scale})

    def _give_up(self, kind: str, why: str, advice: str, cause: str, error: Exception | None = None) -> None:
        # The checkpoint starts with whole budgets, or a resumed run would stop at its first fault.
        self._skips.recent, self._rollbacks.recent, self._probation = [], [], Probation()
        self._step.stopper.request(kind, why, advice, cause=cause, error=error)
