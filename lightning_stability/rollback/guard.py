"""``NaNRollback`` during a fit: when to have the ``Examiner`` gather evidence, for ``Recovery`` to act on."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lightning_stability.diagnosis.faults import Fault, NonFiniteBuffer
from lightning_stability.engine.bad_batches import BadBatches
from lightning_stability.engine.guard import Guard, Stop, Verdict
from lightning_stability.engine.step import Step
from lightning_stability.engine.undo import Undo
from lightning_stability.incidents.reporter import Reporter
from lightning_stability.replay.runner import Runner
from lightning_stability.rollback.checkpoints import Checkpoints
from lightning_stability.rollback.collapse import CollapseWatch
from lightning_stability.rollback.evidence import Examiner
from lightning_stability.rollback.history import History
from lightning_stability.rollback.keeping import SnapshotKeeper
from lightning_stability.rollback.messages import Messages
from lightning_stability.rollback.patience import Patience
from lightning_stability.rollback.recovery import Phase, Recovery
from lightning_stability.rollback.resumed_loss import ResumedLoss
from lightning_stability.rollback.resuming import Resuming
from lightning_stability.rollback.rules import Evidence
from lightning_stability.rollback.trials import Trials
from lightning_stability.state.handover import NothingSaved
from lightning_stability.state.health import Health, Scan
from lightning_stability.state.host_checkpoint import HostCheckpoint, Scalars
from lightning_stability.state.saved import Saved, SavedState
from lightning_stability.state.storage import Place
from lightning_stability.state.stored_rates import StoredRates
from lightning_stability.util.budget import Budget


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
        keeper = self._keeper = SnapshotKeeper(
            runner, reporter, undo.layer_writes, options.snapshot_storage, options.snapshot_dir, options.max_snapshots
        )
        self._snapshots, self._stored_rates = keeper.snapshots, stored_rates
        patience = self._patience = Patience(trainer, runner.ranks, options.max_rollbacks)
        history = self._history = History(
            runner, keeper, lambda: (SavedState(save_guards()), patience.save()), options.snapshot_every
        )
        watch = self._watch = CollapseWatch(trainer, runner.ranks, health, history, figures)
        trials = self._trials = Trials(runner, health, history, watch)
        examiner = self._examiner = Examiner(runner.ranks, bad_batches, history, watch, trials)
        sweep = None if options.lower_lr else reporter.identity.sweep
        messages = self._messages = Messages(reporter, lrs, sweep)
        checkpoints = self._checkpoints = Checkpoints(trainer, lambda: history.clock)
        budget = Budget(options.max_rollbacks, options.budget_window)
        parts = runner, undo, health, history, watch, trials, examiner, patience, messages, checkpoints
        lower_lr = sweep is None and options.lower_lr is not False
        recovery = self._recovery = Recovery(*parts, budget, lower_lr=lower_lr, in_a_sweep=sweep is not None)
        self._resuming = Resuming(runner, health, history, watch, recovery, messages, checkpoints, keeper.token)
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
        new_concern = self._history.observe(step.gradient_stats)
        if self._history.streak and self._history.has_only_climbed:  # the first is the cheaper to ask
            self._examiner.follow_climb(step.gradient_stats)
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
        evidence = self._find_damage(scan, fault)
        evidence = evidence or self._examiner.of_fault(scan, fault, self._bad_in_a_row, interrupted=step.interrupted)
        return self._act(evidence, scan)

    def abandoned(self) -> None:
        self._watch.stop_probe()

    def damage(self, scan: Scan) -> str | None:
        return self._history.runaway(scan)

    def settle(self) -> Verdict | None:
        scan = self._resuming.scan = self._health.scan()
        verdict = self._act(self._find_damage(scan), scan)
        self._patience.put_back()
        if self._scalars is not None:  # callbacks are about to note a score
            self._scalars_due = 0
        return verdict

    def device_lost(self, save: bool) -> tuple[dict[str, Any], str] | None:
        self._snapshots.keep_for_ever()
        return self._from_host_memory(self._scalars) if save else None

    def rescue(self, save: bool) -> tuple[dict[str, Any], str] | None:
        if self._trainer.strategy.root_device.type != "cpu":
            return self._from_host_memory(self._scalars) if save else None
        if save:
            return self._from_host_memory(Scalars(self._trainer))
        self._keeper.parts.stand_by()  # as it does all along on any other device
        return None

    def _from_host_memory(self, scalars: Scalars | None) -> tuple[dict[str, Any], str]:
        if scalars is None or (snapshot := self._history.last_good()) is None:
            good = self._checkpoints.newest_good(self._history.good_until())
            raise NothingSaved("there is no snapshot" + (f". The newest good checkpoint is {good}" if good else ""))
        parts, loss_scale = self._keeper.parts.collect(snapshot), self._bad_batches.working_loss_scale
        with self._stored_rates.folded(scalars.on_host):
            checkpoint = HostCheckpoint(self._trainer, snapshot, parts, scalars, loss_scale)
        without = f", without {' and '.join(checkpoint.lost)}" if checkpoint.lost else ""
        return checkpoint.content, f"the state of step {snapshot.global_step}, from host memory{without}"

    def host_bytes(self) -> int:
        return self._snapshots.host_bytes + self._trials.host_bytes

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
        self._keeper.close()

    def _compare_with_the_checkpoint(self, resumed: ResumedLoss, step: Step) -> None:
        if resumed.observe((stats.optimizer, stats.loss) for stats in step.gradient_stats):
            self._resumed_loss = None
            if (rise := resumed.rise()) is not None:
                self._watch.new_data_at = self._history.clock
                self._messages.higher_after_resume(*rise)

    def _check(self) -> Verdict | None:
        """Scan the state, since a loss is high or it is time to."""
        history, watch = self._history, self._watch
        block_ends = history.block_left <= 0
        vitals = watch.measure_block() if block_ends or history.updates == 1 else None
        sharing = self._snapshots.replicas if history.snapshot_due else None
        scan = self._health.scan(optimizers=history.check_due, sharing=sharing) if vitals is None else vitals.scan
        verdict = self._act(self._find_damage(scan) or self._examiner.of_high_loss(scan), scan)
        if verdict is not None or not history.check_due:
            return verdict
        if vitals is not None:
            watch.review(vitals)
        if block_ends and (verdict := self._recovery.end_block(scan)) is not None:
            return verdict
        if self._recovery.phase is Phase.TRAINING and (collapse := watch.collapsed_embeddings()) is not None:
            self._messages.stopped_learning(collapse, given_back=False)
        history.move_on(scan, well=watch.well)
        return None

    def _act(self, evidence: Evidence | None, scan: Scan) -> Verdict | None:
        if evidence is None or (verdict := self._recovery.act(evidence, scan)) is None:
            return None
        self._bad_in_a_row, self._resuming.scan = 0, None
        self._resumed_loss = None  # the weights were to blame for the losses since the resume
        return verdict

    def _find_damage(self, scan: Scan, fault: Fault | None = None) -> Evidence | None:
        harmless = fault is None or isinstance(fault, NonFiniteBuffer)  # the loss shows no sign of it
        beyond_help = self._restored_buffers if self._snapshots.kept else scan.bystanders
        if harmless and scan.broken and scan.broken.keys() <= beyond_help:
            # A rollback did not help or cannot, and the model does not mind: a statistic such as an accuracy of 0/0.
            again = " again" * bool(self._snapshots.kept)
            what = f"{scan.describe()}{again}, while the loss is finite. From now on that is taken as intended."
            self._reporter.report("nonfinite_buffer", "alert", what, {})
            self._health.intended.tolerate(scan.broken)
            scan.broken.clear()
        if (evidence := self._examiner.of_damage(scan, fault)) is not None:
            self._restored_buffers |= scan.bystanders
            self._undo.note_broken(set(scan.broken))
        return evidence
