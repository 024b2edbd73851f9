"""``NaNRollback`` during a fit: telling when the state, and not the batch, is at fault. ``Recovery`` acts on that."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lightning_stability.compat.sweeps import sweep_of
from lightning_stability.diagnosis.faults import Fault, NonFiniteBuffer, NonFiniteGradient
from lightning_stability.engine.bad_batches import BadBatches
from lightning_stability.engine.guard import Guard, Stop, Verdict
from lightning_stability.engine.step import Step
from lightning_stability.engine.undo import Undo
from lightning_stability.incidents.reporter import Reporter
from lightning_stability.replay.runner import Runner
from lightning_stability.rollback.blame import Blame
from lightning_stability.rollback.checkpoints import Checkpoints
from lightning_stability.rollback.collapse import CollapseWatch
from lightning_stability.rollback.divergence import SUSPICIOUS_GROWTH, TELLING_GROWTH, is_reckless
from lightning_stability.rollback.escalation import Breakdown, Trouble
from lightning_stability.rollback.history import History
from lightning_stability.rollback.keeping import Keeping
from lightning_stability.rollback.messages import Messages
from lightning_stability.rollback.patience import Patience
from lightning_stability.rollback.pull import Pull
from lightning_stability.rollback.recovery import Phase, Recovery
from lightning_stability.rollback.resumed_loss import ResumedLoss
from lightning_stability.rollback.resuming import Resuming
from lightning_stability.state.health import Also, Health, Scan
from lightning_stability.state.host_checkpoint import HostCheckpoint, Scalars
from lightning_stability.state.parts import NothingSaved
from lightning_stability.state.saved import Saved, SavedState
from lightning_stability.state.storage import Place
from lightning_stability.state.stored_rates import StoredRates
from lightning_stability.util.budget import Budget

_LONG_RUN = 8  # bad batches in a row, and each doubling of that, are worth a replay on earlier weights
_AFTER_A_DRIFT = "fix the cause that the skips name. Pass a learned value that must stay positive through softplus."


@dataclass(frozen=True, kw_only=True)
class RollbackOptions:
    max_rollbacks: int
    budget_window: int
    lower_lr: bool | None
    snapshot_every: int
    max_snapshots: int
    snapshot_storage: Place
    snapshot_dir: str | None


class RollbackGuard(Guard):
    """``save_guards`` gives the other guards' state that goes back with a snapshot. ``figures`` go to the trace."""

    order = 5

    def __init__(
        self,
        runner: Runner,
        reporter: Reporter,
        undo: Undo,
        health: Health,
        bad_batches: BadBatches,
        stored_rates: StoredRates,
        save_guards: Callable[[], list[Saved]],
        options: RollbackOptions,
        figures: dict[str, float],
    ) -> None:
        trainer, lrs = self._trainer, self._lrs = runner.trainer, runner.lrs
        self._reporter, self._undo, self._health, self._bad_batches = reporter, undo, health, bad_batches
        keeping = self._keeping = Keeping(
            runner, reporter, undo.layer_writes, options.snapshot_storage, options.snapshot_dir, options.max_snapshots
        )
        self._snapshots, self._stored_rates = keeping.snapshots, stored_rates
        patience = self._patience = Patience(trainer, runner.ranks, options.max_rollbacks)
        history = self._history = History(
            runner, keeping, lambda: (SavedState(save_guards()), patience.save()), options.snapshot_every
        )
        budget = Budget(options.max_rollbacks, options.budget_window)
        watch = self._watch = CollapseWatch(trainer, runner.ranks, history, figures)
        self._sweep = None if options.lower_lr else runner.ranks.first_text(sweep_of(trainer))
        lower_lr = self._sweep is None and options.lower_lr is not False
        messages = self._messages = Messages(reporter, lrs, self._sweep)
        checkpoints = self._checkpoints = Checkpoints(trainer, lambda: history.clock)
        recovery = self._recovery = Recovery(
            runner, undo, health, history, watch, patience, messages, budget, checkpoints, lower_lr=lower_lr
        )
        self._resuming = Resuming(runner, health, history, watch, recovery, messages, checkpoints, keeping.token)
        self._pull = Pull(runner.ranks)
        self._resumed_loss: ResumedLoss | None = None
        self._skips = bad_batches.skips
        self._skips.clock = lambda: history.clock
        self._bad_in_a_row = 0
        self._first_step, self._finished = True, False
        self._restored_buffers: set[str] = set()
        self._scalars: Scalars | None = None  # in case the device is lost
        self._scalars_every = options.snapshot_every
        self._scalars_due = math.inf if runner.ranks.device.type == "cpu" or not options.max_snapshots else 0

    def start(self, state: dict[str, Any] | None) -> Stop | None:
        self._lrs.as_configured()
        doubt = None if state is None else state.get("doubt")
        if state is not None:
            self._history.load_state_dict(state["history"])
            self._recovery.load_state_dict(state)
            self._resumed_loss = None if doubt and doubt["why"] else ResumedLoss(self._history.trends)
            if "collapse" in state:
                self._watch.load_state_dict(state["collapse"])
            self._skips.budget.recent, self._skips.trained = state["skips"], self._history.updates > 0
        self._resuming.inherit(doubt, [] if state is None else state.get("checkpoints", []))
        source = self._trainer.ckpt_path
        if not (scan := self._health.scan(resumed=source is not None)).broken:
            self._history.begin_from(scan)
            return None
        origin = "The model is" if source is None else f"The checkpoint {source} is"
        advice = "start from an earlier checkpoint, or from weights that are finite."
        return Stop(
            "nonfinite_state", f"{origin} broken before training begins: {scan.describe()}.", advice, save=False
        )

    def state_dict(self) -> dict[str, Any]:
        skips = list(self._skips.budget.recent)
        parts = {"history": self._history.state_dict(), "collapse": self._watch.state_dict()}
        on_disk = {"checkpoints": self._checkpoints.state_dict(), "doubt": self._resuming.note()}
        return {"skips": skips, **parts, **on_disk, **self._recovery.state_dict()}

    def before_step(self, step: Step) -> None:
        if self._patience.awaiting_a_check or self._patience.paused_at:
            self._patience.put_back()
        if self._history.block_left == 1:
            self._watch.before_last_step()
        if self._first_step:  # later hooks may have set up weights or optimizers, and more guards may have joined
            self._first_step = False
            if not (scan := self._health.scan()).broken:
                self._history.begin_from(scan)
                self._resuming.take_up()
        elif step.first_batch == 0:
            self._snapshots.admit_new_parameters()
        if self._snapshots.storage.unwritten:
            self._snapshots.move_to_disk()
        if self._history.clock >= self._scalars_due:
            self._scalars_due = self._history.clock + self._scalars_every
            self._scalars = Scalars(self._trainer)

    def accepted(self, step: Step) -> Verdict | None:
        self._bad_in_a_row = 0
        new_concern = self._history.observe(step.readings)
        if self._history.has_only_climbed:
            self._pull.observe(step.readings, self._history.clock)
        if self._resumed_loss is not None:
            self._compare_with_the_checkpoint(self._resumed_loss, step)
        verdict = self._check() if new_concern or self._history.check_due else None
        if verdict is None and (self._lrs.altered or self._recovery.phase is not Phase.TRAINING):
            return self._recovery.accepted(step)
        return verdict

    def on_fault(self, step: Step, fault: Fault) -> Verdict | None:
        self._watch.stop_probe()
        self._history.clock += 1
        self._bad_in_a_row += 1
        scan = self._health.scan()
        return self._roll_back(self._damaged(scan, fault) or self._behind(step, fault, scan), scan)

    def damage(self, scan: Scan) -> str | None:
        return self._history.runaway(scan)

    def settle(self) -> Verdict | None:
        scan = self._resuming.scan = self._health.scan()
        verdict = self._roll_back(self._damaged(scan), scan)
        self._patience.put_back()
        if self._scalars is not None:  # callbacks are about to note a score
            self._scalars_due = 0
        return verdict

    def device_lost(self, save: bool) -> tuple[dict[str, Any], str] | None:
        self._snapshots.keep_for_ever()
        if not save:
            return None
        if self._scalars is None or (snapshot := self._history.last_good()) is None:
            good = self._checkpoints.newest_good(self._history.good_until())
            raise NothingSaved("there is no snapshot" + (f". The newest good checkpoint is {good}" if good else ""))
        parts, loss_scale = self._keeping.parts.collect(snapshot), self._bad_batches.working_loss_scale
        with self._stored_rates.folded(self._scalars.on_host):
            checkpoint = HostCheckpoint(self._trainer, snapshot, parts, self._scalars, loss_scale)
        without = f", without {' and '.join(checkpoint.lost)}" if checkpoint.lost else ""
        return checkpoint.content, f"the state of step {snapshot.global_step}, from host memory{without}"

    def host_bytes(self) -> int:
        return self._snapshots.host_bytes + self._recovery.trials.host_bytes

    def finish(self) -> None:
        self._patience.put_back()
        if self._lrs.paused:
            self._messages.ended_paused()
        self._finished = True

    def close(self) -> None:
        self._watch.stop_probe()
        self._patience.close()
        if self._trainer.fast_dev_run:  # type: ignore[attr-defined]
            self._resuming.scan = None  # it saves no checkpoint, so nothing is to name a snapshot
        else:
            with self._reporter.surviving("leave a snapshot for a last checkpoint"):
                self._resuming.before_the_end(self._reporter.directory, interrupted=not self._finished)
        self._checkpoints.close()
        self._keeping.close()

    def _compare_with_the_checkpoint(self, resumed: ResumedLoss, step: Step) -> None:
        if resumed.observe((reading.optimizer, reading.loss) for reading in step.readings):
            self._resumed_loss = None
            if (rise := resumed.rise()) is not None:
                self._watch.new_data_at = self._history.clock
                self._messages.higher_after_resume(*rise)

    def _roll_back(self, why: Breakdown | None, scan: Scan) -> Verdict | None:
        if why is None:
            return None
        # A sweep is to see what its learning rate gives, so a divergence runs its course while the state is finite.
        swept = self._sweep is not None and why.trouble is Trouble.DIVERGENCE
        if swept and not (scan.broken or self._history.growth(scan).alone):
            self._recovery.blame_the_lr(why.kind, why.what)
            self._recovery.trials.give_up()
            return None
        self._bad_in_a_row, self._resuming.scan = 0, None
        self._resumed_loss = None  # the weights were to blame for the losses since the resume
        return self._recovery.roll_back(why, scan)

    def _check(self) -> Verdict | None:
        """Scan the state, since a loss is high or it is time to."""
        history, watch = self._history, self._watch
        vitals_due = history.block_left <= 0 or history.updates == 1
        also = watch.measurements() if vitals_due else Also()
        scan = self._health.scan(optimizers=history.check_due, also=also)
        verdict = self._roll_back(self._damaged(scan) or self._diverged(scan), scan)
        if verdict is not None or not history.check_due:
            return verdict
        if vitals_due:
            watch.review(scan)
        if (verdict := self._recovery.suspect(scan)) is None:
            history.move_on(scan, well=watch.well)
        return verdict

    def _diverged(self, scan: Scan) -> Breakdown | None:
        """How the weights are behind a loss that is high, if they are."""
        history = self._history
        if not history.concerned or (history.has_only_climbed and not self._pull.is_steady(history.clock)):
            return None
        if (growth := history.growth(scan)).factor < SUSPICIOUS_GROWTH or (trouble := self._trouble(scan)) is None:
            return None
        if growth.factor < TELLING_GROWTH and self._may_pass(trouble):
            return None
        return Breakdown("divergence", f"{history.describe_climb()}, and {growth}.", trouble)

    def _may_pass(self, trouble: Trouble) -> bool:
        """Whether a high loss may well go by itself. At a rate that has worked, one step is too few to tell."""
        history = self._history
        if trouble is Trouble.ACCIDENT:  # one outlier that did no harm says little of the next
            return history.rise_is_precedented(2)
        return history.rise_is_precedented(1) or (history.streak == 1 and history.lr_is_proven())

    def _damaged(self, scan: Scan, fault: Fault | None = None) -> Breakdown | None:
        """What is plainly wrong with the state, whatever the loss says."""
        harmless = fault is None or isinstance(fault, NonFiniteBuffer)  # the loss shows no sign of it
        beyond_help = self._restored_buffers if self._snapshots.kept else scan.bystanders
        if harmless and scan.broken and scan.broken.keys() <= beyond_help:
            # A rollback did not help or cannot, and the model does not mind: a statistic such as an accuracy of 0/0.
            again = " again" * bool(self._snapshots.kept)
            what = f"{scan.describe()}{again}, while the loss is finite. From now on that is taken as intended."
            self._reporter.report("nonfinite_buffer", "alert", what, {})
            self._health.design.tolerate(scan.broken)
            scan.broken.clear()
        if (damage := scan.describe() if scan.broken else self._history.runaway(scan)) is None:
            return None
        self._restored_buffers |= scan.bystanders
        self._undo.note_broken(set(scan.broken))
        symptom = "" if fault is None else fault.describe()
        what = symptom if damage in symptom else f"{symptom} {damage[0].upper()}{damage[1:]}.".lstrip()
        trouble = Trouble.ACCIDENT if scan.broken and not self._history.concerned else Trouble.DIVERGENCE
        return Breakdown("nonfinite_state" if scan.broken else "divergence", what, trouble)

    def _behind(self, step: Step, fault: Fault, scan: Scan) -> Breakdown | None:
        """How a state that is not plainly damaged is behind the fault, if it is."""
        if step.interrupted:
            what = f"{fault.describe()} The optimizer had begun its update."
            return Breakdown("interrupted_update", what, Trouble.ACCIDENT)
        growth, concerned = self._history.growth(scan), self._history.concerned
        grown = growth.factor >= (SUSPICIOUS_GROWTH if concerned else TELLING_GROWTH)
        # A long run of bad batches may be the weights' doing even if they look normal: a variance gone negative.
        # Not while the loss is finite and calm: a run that has learned its way to a root of zero would do so again.
        long_run = self._bad_in_a_row >= _LONG_RUN and self._bad_in_a_row.bit_count() == 1
        long_run &= concerned or not isinstance(fault, NonFiniteGradient)
        if not (grown or long_run) or not fault.numerical or self._bad_batches.nonfinite_input():
            return None
        grown |= long_run and self._began_recklessly(growth.factor)
        change = f"{growth}." if grown else "Earlier weights handle the same batch well."
        advice = None if grown else self._skips.last_remedy or _AFTER_A_DRIFT
        trouble = self._trouble(scan, long_run=long_run)
        return None if trouble is None else Breakdown("divergence", f"{fault.describe()} {change}", trouble, advice)

    def _trouble(self, scan: Scan, *, long_run: bool = False) -> Trouble | None:
        """What to roll back for, if a replay puts the blame on the weights; or, without one, a telling growth."""
        blame = self._history.blame(scan)
        unproven = self._history.growth(scan, beyond_ordinary=True).factor if Blame.UNKNOWN in blame else 0.0
        if Blame.WEIGHTS in blame or unproven >= TELLING_GROWTH:
            return Trouble.ACCIDENT if Blame.OUTLIER in blame else Trouble.DIVERGENCE
        # Going back then loses only a few updates, so it is the test where no replay can be made.
        return self._recovery.on_a_guess() if long_run and self._began_recklessly(unproven) else None

    def _began_recklessly(self, growth: float) -> bool:
        """Whether a few updates account for that growth of a weight, with no gain to show for it."""
        age, trends = self._history.age, self._history.trends.values()
        gained = age > 1 and any(trend.has_fallen for trend in trends)  # no loss has yet shown what the last update did
        return growth >= SUSPICIOUS_GROWTH and is_reckless(age, growth) and not gained
