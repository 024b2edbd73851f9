"""``NaNRollback`` during a fit: what is skipped, what is rolled back, and when to give up."""

import math
from dataclasses import dataclass, replace
from typing import Any

from lightning_stability.compat.loop import batch_index
from lightning_stability.distributed.ranks import Ranks
from lightning_stability.engine.bad_batches import BadBatches, raised
from lightning_stability.engine.engine import GuardedStep
from lightning_stability.engine.guard import Fault, Guard
from lightning_stability.engine.skips import Skips, default_max_skips
from lightning_stability.engine.step import Window
from lightning_stability.incidents.incident import Detail, compose
from lightning_stability.rollback.blame import Blame
from lightning_stability.rollback.divergence import SUSPICIOUS_GROWTH, TELLING_GROWTH
from lightning_stability.rollback.escalation import Probation, RatePlan, Trouble
from lightning_stability.rollback.history import GoodState
from lightning_stability.rollback.patience import Patience
from lightning_stability.rollback.quiet_divergence import Finding, QuietDivergence
from lightning_stability.rollback.recovery import RateKeeper
from lightning_stability.rollback.trials import RateTrials
from lightning_stability.state.health import Health, Scan
from lightning_stability.state.host_checkpoint import HostCheckpoint, Scalars
from lightning_stability.state.snapshots import Snapshots
from lightning_stability.state.storage import Place, Storage
from lightning_stability.tensors.norms import Reading
from lightning_stability.util.budget import Budget
from lightning_stability.util.text import first

_ADVICE = {
    Trouble.DIVERGENCE: "the learning rate is probably too high. Configure a lower one, or a longer warm-up.",
    Trouble.ACCIDENT: "if it happens again, look for extreme batches, and for code that writes to that tensor.",
}
_AFTER_A_DRIFT = "mend the cause that the skips name. Pass a learned value that must stay positive through softplus."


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
    save_batches: bool


class RollbackGuard(Guard):
    order = 2
    restores_state = True

    def __init__(self, step: GuardedStep, options: RollbackOptions, health: Health) -> None:
        self._step = step
        self._trainer = step.trainer
        self._options = options
        self._health = health
        storage = Storage(options.snapshot_storage, step.reporter.directory)
        self._snapshots = Snapshots(step.trainer, storage, options.max_snapshots, step.take_back.layer_writes)
        self._good = GoodState(step, self._snapshots, options.snapshot_every)
        self._trials = RateTrials(step, health, self._good)
        self._patience = Patience(step, options.max_rollbacks)
        self._keeper = RateKeeper(step, self._good, self._trials, self._patience, allowed=options.lower_lr)
        self._quiet = QuietDivergence(step.rates, self._good, self._trials)
        chosen = options.max_skips != default_max_skips(options.budget_window)
        budget = Budget(options.max_skips, options.budget_window)
        self._skips = Skips(step.stopper, budget, lambda: self._good.clock, chosen=chosen)
        self.bad_batches = BadBatches(step, health, self._skips, save_batches=options.save_batches)
        self._rollbacks = Budget(options.max_rollbacks, options.budget_window)
        self._probation = Probation()
        self._bad_in_a_row = 0
        self._first_window = True
        self._mended_buffers: set[str] = set()
        self._scalars: Scalars | None = None
        self._scalars_due = 0 if step.ranks.device.type != "cpu" else math.inf

    def start(self, state: dict[str, Any] | None) -> None:
        if state is not None:
            self._skips.budget.recent, self._rollbacks.recent = state["skips"], state["rollbacks"]
            self._probation = Probation(**state["probation"])
            self._patience.load_state_dict(state.get("discounted_checks", ()))
            self._keeper.follow(RatePlan(**state["rate_plan"]))
            self._good.load_state_dict(state["history"])
            self._skips.trained = self._good.updates > 0
        source = self._trainer.ckpt_path
        scan = self._health.scan(self._trainer, resumed=source is not None)
        if scan.broken:
            origin = "The model is" if source is None else f"The checkpoint {source} is"
            why = f"{origin} broken before training begins: {scan.describe()}."
            advice = "start from an earlier checkpoint, or from weights that are finite."
            self._step.stopper.request("nonfinite_state", why, advice, save=False)
        else:
            self._good.begin_from(scan)

    def state_dict(self) -> dict[str, Any]:
        return {
            "skips": list(self._skips.budget.recent),
            "rollbacks": list(self._rollbacks.recent),
            "probation": vars(self._probation).copy(),
            "rate_plan": vars(self._keeper.plan).copy(),
            "history": self._good.state_dict(),
            "discounted_checks": self._patience.state_dict(),
        }

    def before_window(self) -> None:
        self._patience.put_back()
        if self._first_window:  # later hooks may have set up weights or optimizers, and more guards may have joined
            self._first_window = False
            if not (scan := self._health.scan(self._trainer)).broken:
                self._good.begin_from(scan)
        elif batch_index(self._trainer) == 0:
            self._snapshots.admit_new_parameters()
        if self._good.clock >= self._scalars_due:
            self._scalars_due = self._good.clock + self._options.snapshot_every
            with self._step.rates.lifted():
                self._scalars = Scalars(self._trainer)

    def judge(self, reading: Reading) -> Fault | None:
        return self.bad_batches.judge(reading)

    def excuse(self, error: Exception) -> Fault | None:
        if isinstance(error, self._options.skip_exceptions):
            return Fault("listed_exception", f"{raised(error)} That type is listed in skip_exceptions.", error)
        assert self._step.window is not None
        return self.bad_batches.excuse(error, self._step.window, lambda: self._damage(self._scan()))

    def examine(self, window: Window) -> Fault | None:
        return self.bad_batches.examine(window, always=False)

    def accepted(self, window: Window) -> None:
        good = self._good
        self._bad_in_a_row = 0
        self.bad_batches.accepted(window)
        new_concern = good.observe(window.readings)
        if (new_concern or good.review_due) and self._roll_back_if_diverging():
            return
        if not self._quiet.busy:
            self._keeper.accepted(window)
        elif finding := self._quiet.accepted(window):
            self._answer(finding)

    def _roll_back_if_diverging(self) -> bool:
        good, review = self._good, self._good.review_due
        scan = self._health.scan(self._trainer, optimizers=review)
        if self._roll_back_if_damaged(scan, harmless=True):
            return True
        growth, name = good.growth(scan)
        if good.concerned and growth >= SUSPICIOUS_GROWTH and (trouble := self._trouble(scan, growth)):
            self._roll_back("divergence", f"{good.describe_climb()}, and {name} grew {growth:.3g}x.", scan, trouble)
            return True
        returned = self._probation.after_divergence(good.clock)
        looking = review and not self._keeper.busy
        untested = self._quiet.review(scan, may_keep_rate=not returned) if looking else None
        if untested and untested.stalled and returned and self._keeper.allowed:
            self._roll_back("divergence", untested.what, scan, Trouble.DIVERGENCE)
            return True
        if review:
            good.review(scan)
        return False

    def _answer(self, finding: Finding) -> None:
        if self._keeper.allowed:
            self._roll_back("divergence", finding.what, self._scan(), Trouble.DIVERGENCE, finding)
            return
        self._good.release_target()
        self._trials.give_up()  # once is enough
        what = f"the learning rate is too high, and lower_lr=False leaves it so. {finding.what}"
        details = {"trial_steps": finding.trial_steps, **self._keeper.details(finding.scale)}
        self._step.reporter.report(
            "divergence", "alert", compose(what, try_=self._keeper.advice(finding.scale)), details
        )

    def repair(self, window: Window, fault: Fault) -> bool:
        self._good.clock += 1
        self._bad_in_a_row += 1
        scan = self._scan()
        if self._roll_back_if_damaged(scan, f"{fault.what} ", harmless=fault.kind == "nonfinite_buffer"):
            return True
        if window.unfinished:
            what = f"{fault.what} The optimizer had begun its update."
            self._roll_back("interrupted_update", what, scan, Trouble.ACCIDENT)
            return True
        growth, name = self._good.growth(scan)
        grown = growth >= (SUSPICIOUS_GROWTH if self._good.concerned else TELLING_GROWTH)
        # A long run of bad batches may be the weights' doing even if they look normal: a variance gone negative.
        # Not while the loss is finite and calm: a run that has learned its way to a root of zero would do so again.
        long_run = self._bad_in_a_row >= 8 and self._bad_in_a_row.bit_count() == 1
        long_run &= fault.kind != "nonfinite_gradient" or self._good.concerned
        if not (grown or long_run) or not fault.numerical or self.bad_batches.nonfinite_input():
            return False
        if trouble := self._trouble(scan, growth):
            change = f"{name} grew {growth:.3g}x." if grown else "Earlier weights handle the same batch well."
            advice = None if grown else self._skips.last_remedy or _AFTER_A_DRIFT
            self._roll_back("divergence", f"{fault.what} {change}", scan, trouble, advice=advice)
        return trouble is not None

    def rejected(self, window: Window, fault: Fault) -> bool:
        self.bad_batches.skip(window, fault)
        return True

    def skipped(self, fault: Fault) -> None:
        if fault.kind == "out_of_memory":  # the others are reported through `bad_batches`, which counts them
            self._skips.spend(fault, remedy="use smaller batches.")

    def settle(self) -> None:
        self._roll_back_if_damaged(self._scan(), harmless=True)
        self._patience.put_back()
        if self._scalars is not None:  # callbacks are about to note a score
            self._scalars_due = 0

    def device_lost(self, *, save: bool) -> tuple[dict[str, Any], str] | None:
        self._snapshots.keep_for_ever()
        if not save or self._scalars is None or (snapshot := self._good.last_good()) is None:
            return None
        self._step.rates.leave_device(self._scalars.on_host)
        checkpoint = HostCheckpoint(self._trainer, snapshot, self._scalars, self.bad_batches.working_loss_scale)
        without = f", without {' and '.join(checkpoint.lost)}" if checkpoint.lost else ""
        return checkpoint.content, f"the state of step {snapshot.global_step}, from host memory{without}"

    def host_bytes(self) -> int:
        return self._snapshots.host_bytes + self._trials.host_bytes

    def finish(self) -> None:
        self._patience.put_back()
        self._keeper.finish()
        self._skips.finish()

    def close(self) -> None:
        self._patience.close()
        self._snapshots.close()
        self._health.ranks = Ranks()

    def _scan(self) -> Scan:
        return self._health.scan(self._trainer)

    def _damage(self, scan: Scan) -> str | None:
        """What is plainly wrong with the state, whatever the loss says."""
        return scan.describe() if scan.broken else self._good.runaway(scan)

    def _trouble(self, scan: Scan, growth: float) -> Trouble | None:
        """What to roll back for, if a replay puts the blame on the weights."""
        blame = self._good.blame(scan)
        if Blame.WEIGHTS in blame or (Blame.UNKNOWN in blame and growth >= TELLING_GROWTH):
            return Trouble.ACCIDENT if Blame.OUTLIER in blame else Trouble.DIVERGENCE
        return None

    def _roll_back_if_damaged(self, scan: Scan, symptom: str = "", *, harmless: bool) -> bool:
        """``harmless`` means that the loss shows no sign of the damage, if there is any."""
        if harmless and scan.broken and scan.broken.keys() <= self._mended_buffers:
            # A rollback did not help, and the model does not mind: a statistic such as an accuracy of 0/0.
            what = f"{scan.describe()} again, while the loss is finite. From now on that is taken as intended."
            self._step.reporter.report("nonfinite_buffer", "alert", what, {})
            self._health.tolerate(scan.broken)
            scan.broken.clear()
        damage = self._damage(scan)
        if damage is not None:
            self._mended_buffers |= scan.bystanders
            self._step.take_back.note_broken(set(scan.broken))
            kind, trouble = ("nonfinite_state", Trouble.ACCIDENT) if scan.broken else ("divergence", Trouble.DIVERGENCE)
            what = symptom.strip() if damage in symptom else f"{symptom}{damage[0].upper()}{damage[1:]}."
            self._roll_back(kind, what, scan, Trouble.DIVERGENCE if self._good.concerned else trouble)
        return damage is not None

    def _roll_back(
        self,
        kind: str,
        what: str,
        scan: Scan,
        trouble: Trouble,
        finding: Finding | None = None,
        advice: str | None = None,
    ) -> None:
        step, now = self._step, self._good.clock
        if not self._snapshots.kept:
            why = f"{what} There is no snapshot to go back to."
            step.stopper.request(kind, why, "make room for snapshots, and resume from a checkpoint.", save=False)
            return
        before = self._good.describe_recent()
        in_a_bad_stretch = self._good.data_is_extreme and self._probation.covers(now, Trouble.ACCIDENT)
        if finding is None and (in_a_bad_stretch or (self._good.grew_alone(scan) and not scan.broken)):
            trouble = Trouble.ACCIDENT
        returned, proven = self._probation.covers(now, trouble), self._good.rate_is_proven()
        self._quiet.drop()
        self._trials.drop_batches()
        further_back = returned and finding is None
        snapshot = self._good.restore(scan, before_the_climb=kind == "divergence", further_back=further_back)
        forgotten = self._patience.rewind(snapshot.extras.patience)
        if finding is not None:  # its scale was measured on top of the cut
            finding = replace(finding, scale=finding.scale * min(step.ranks.gather(forgotten.cut)))
        self._probation.record(now, trouble, steps_lost=now - snapshot.clock)
        self._bad_in_a_row = 0
        within_budget = self._rollbacks.spend(now) and self._probation.returns < self._rollbacks.limit
        if (remaining := self._scan()).broken:
            why = f"{what} After a rollback, {remaining.describe()}: it is newer than any snapshot."
            step.stopper.request(kind, why, "check how that tensor is initialised.", save=False)
            self._snapshots.kept.clear()
        elif not within_budget:
            self._give_up(what, snapshot.global_step, advice, diverged=trouble is Trouble.DIVERGENCE)
        else:
            details: dict[str, Detail] = {"restored_step": snapshot.global_step}
            advice = advice or _ADVICE[trouble]
            if finding is None:
                change = self._keeper.after_rollback(trouble, returned=returned, proven=proven)
            else:
                self._keeper.adopt(finding.scale, returned=returned, proven=proven)
                details["trial_steps"], before = finding.trial_steps, None
                change = f"The learning rate is now {finding.scale:.3g}x the scheduled one."
                advice = self._keeper.advice(finding.scale)
            sentences = f"rolled back to step {snapshot.global_step}.", what, forgotten.describe(), change
            attributes = ", ".join(first(snapshot.attributes_restored, 4))
            headline = " ".join(filter(None, sentences))
            if step.rates.scale != 1 and not step.rates.idle:
                details |= self._keeper.details(step.rates.scale)
            details["lr_scale"] = step.rates.scale
            step.reporter.report(
                kind, "rollback", compose(headline, before=before, reset=attributes, try_=advice), details
            )
            step.reporter.log_metrics({"lr_scale": step.rates.scale})

    def _give_up(self, what: str, restored_step: int, remedy: str | None, *, diverged: bool) -> None:
        rates = self._step.rates
        advice = "check any code that writes to weights or optimizer state, and the data for extreme values"
        if rates.scale < 1e-2:
            advice += (
                f". Cutting the learning rate to {rates.scale:.2g}x did not help, and the checkpoint has it uncut."
            )
        elif diverged and remedy is None:
            advice += "; or lower the learning rate, or add warm-up or AdaptiveGradientClipping."
        else:
            advice += f"; or {remedy}" if remedy else "."
        # The checkpoint starts afresh, or a resumed run would barely learn, and stop at its first fault.
        rates.rescale(1.0)
        self._rollbacks.recent, self._probation = [], Probation()
        self._keeper.follow(RatePlan())
        why = f"The state broke again after {self._rollbacks.limit} rollbacks, and is back at step {restored_step}."
        self._step.stopper.request("rollback_budget", why, advice, cause=what)
