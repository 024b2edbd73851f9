"""The ``NaNRollback`` callback."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from lightning.pytorch import LightningModule, Trainer

from lightning_stability.callbacks.base import GuardCallback, has_part, only_watching, replays_allowed
from lightning_stability.callbacks.hang_watchdog import HangWatchdog
from lightning_stability.compat.checkpoints import ResumedEpoch
from lightning_stability.compat.startup import call_before_weights_load
from lightning_stability.compat.steps import around
from lightning_stability.distributed.ranks import Ranks
from lightning_stability.engine.bad_batches import BadBatchOptions
from lightning_stability.engine.fit import GuardedFit
from lightning_stability.engine.services import Services, Settings
from lightning_stability.engine.skips import BUDGET_WINDOW, default_max_skips
from lightning_stability.hangs.uneven import EvenEpochs, EvenValidation, even_lengths
from lightning_stability.incidents.incident import Incident
from lightning_stability.rollback.cut_short import load_or_explain
from lightning_stability.rollback.escalation import KNOWN_CALM_WITHIN
from lightning_stability.rollback.guard import RollbackGuard, RollbackOptions
from lightning_stability.salvage.earlier import EarlierList
from lightning_stability.salvage.guard import SalvageGuard
from lightning_stability.salvage.loading import Loaders
from lightning_stability.salvage.validation.guard import ValidationGuard
from lightning_stability.salvage.watching import LoadingWatch
from lightning_stability.state.health import Health, IntendedNonFinite
from lightning_stability.util import options


class NaNRollback(GuardCallback):
    """Skips bad batches, rolls back broken state, and stops a hopeless run with a checkpoint.

    With each incident it logs ``stability/skips``, ``stability/rollbacks`` or the like, and after a rollback
    ``stability/lr_scale``. docs/nan-loss.md says what a skip and a rollback restore.

    Limits of skips and rollbacks:

    - If every step of an epoch is skipped, its logged means do not exist, and a strict ``EarlyStopping`` raises.
    - An optimizer that ``configure_optimizers`` does not return, or that is stepped outside ``training_step``, is not
      guarded, so a bad batch that reaches it costs a rollback. That restores its state if it is an attribute of the
      module or of a callback. A bad batch also costs one with a SAM that is given an optional closure after a backward
      pass.
    - Under manual optimization, a fault after the batch's last update leaves that update in place.
    - Non-finite values that a buffer has from the start, and ``-inf`` in a mask, are taken as intended.
    - A large buffer or a frozen parameter is undone only once a step has been seen to write to it, which can take 100
      steps. Poisoning it sooner costs a rollback, as it always does for a frozen parameter of a sharded model.
    - A DDP communication hook with state of its own, such as PowerSGD, keeps what a bad batch did to it.

    Limits of a lowered learning rate:

    - Hooks, schedulers and ``LearningRateMonitor`` see the scheduled value. Only the optimizer's ``step``, and hooks
      on that, see the lowered one.
    - A run that resumes without our callbacks goes on at the lowered one only if its schedule is made from what the
      optimizer and torch's schedulers keep.
    - A parameter group that is added later shares a cut, unless its rate is already as low. After the fit, the
      optimizers hold the lowered rates.
    - A loss that rises as a model learns, as a policy's may, is left alone, and so is a slow decay.
    - Short trials favour high learning rates where a model is slow to start, so the choice can still be too high.
    - Data that is sorted by class can pass for a divergence, and a long stretch of bad data in the first 25 steps can
      lower the learning rate for good.

    Example::

        trainer = Trainer(callbacks=[NaNRollback()])

    Args:
        skip_exceptions: Exception types, or their names, that mean a bad batch. Those raised because of non-finite
            values are recognised without being listed.
        max_skips: Stop when more steps than this are skipped within ``budget_window`` steps. By default five eighths
            of the window: 250 of 400. If it is given, salvaged steps count too.
        max_rollbacks: Stop when more rollbacks than this are needed within ``budget_window`` steps, or for one trouble
            that keeps returning.
        budget_window: The number of recent steps that the two budgets apply to.
        lower_lr: Whether a learning rate that diverges may be replaced by one that is measured in short trials. By
            default it may, except in a hyperparameter sweep, such as Optuna's or W&B's.
        snapshot_every: Steps between snapshots.
        max_snapshots: How many snapshots are kept: at least 2, or 3 if they are under 50 steps apart. With 0, broken
            state stops the run, and a divergence that stays finite goes unnoticed.
        snapshot_storage: ``"host"`` memory, ``"disk"``, or ``"auto"``: host memory while it has room.
        snapshot_dir: The folder for snapshots that go to disk, best a fast local one. By default ``stability/`` in the
            log directory.
        replay: Whether ``training_step`` and ``validation_step`` may be run again on a batch, to find a cause or to
            try a learning rate. Turn it off if a step has effects outside the module. ``False`` here or on
            ``AMPOverflowGuard`` turns all replays off.
        save_batches: What to write under ``stability/faults`` for the first few bad batches. By default their indices,
            shapes and random state; with ``True``, the batches themselves and the weights; with ``False``, nothing.
        salvage: Whether to leave out only a step's bad samples, and make its update from the rest: ``"always"``
            or ``True``, ``"never"`` or ``False``, or ``"auto"`` for once a tenth of the steps have had one.
            ``"never"`` also lets errors in loading raise, and leaves nothing out of validation.
        bad_samples: The ``bad_samples.jsonl`` of an earlier run. If it has certain training samples, salvage is on from
            the first step, and each is passed over once it has failed again.
        on_incident: Called with each ``Incident``.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If an argument is out of range; or, as the fit begins, if ``bad_samples`` is no such list.
    """

    _validation: ValidationGuard | None = None
    _loaders: Loaders | None = None
    _even_validation: EvenValidation | None = None
    _also_of_a_fit = ("_validation", "_loaders", "_even_validation")

    def __init__(
        self,
        *,
        skip_exceptions: Sequence[str | type[Exception]] = (),
        max_skips: int | None = None,
        max_rollbacks: int = 8,
        budget_window: int = BUDGET_WINDOW,
        lower_lr: bool | None = None,
        snapshot_every: int = 50,
        max_snapshots: int = 3,
        snapshot_storage: Literal["auto", "host", "disk"] = "auto",
        snapshot_dir: str | Path | None = None,
        replay: bool = True,
        save_batches: bool | None = None,
        salvage: bool | Literal["auto", "always", "never"] = "auto",
        bad_samples: str | Path | None = None,
        on_incident: Callable[[Incident], object] | None = None,
    ) -> None:
        super().__init__(on_incident, replay=replay)
        options.count("budget_window", budget_window, 1)
        if not isinstance(salvage, bool) and salvage not in ("auto", "always", "never"):
            raise ValueError(f"`salvage` must be one of 'auto', 'always', 'never', True or False, not {salvage!r}.")
        self._salvage = None if salvage == "auto" else salvage in (True, "always")
        if not isinstance(bad_samples, str | os.PathLike | None):
            raise TypeError(f"`bad_samples` must be the path of an earlier run's list, not {bad_samples!r}.")
        if bad_samples is not None and self._salvage is False:
            raise ValueError("`bad_samples` leaves samples out, which `salvage='never'` forbids.")
        self._earlier = None if bad_samples is None else os.fspath(bad_samples)
        self._counts_salvage = max_skips is not None
        max_skips = default_max_skips(budget_window) if max_skips is None else max_skips
        options.choice("snapshot_storage", snapshot_storage, ("auto", "host", "disk"))
        self._bad_batches = BadBatchOptions(
            skip_exceptions=options.exception_types("skip_exceptions", skip_exceptions),
            max_skips=options.count("max_skips", max_skips, 0),
            budget_window=budget_window,
            save_batches=None if save_batches is None else options.flag("save_batches", save_batches),
        )
        self._options = RollbackOptions(
            max_rollbacks=options.count("max_rollbacks", max_rollbacks, 0),
            budget_window=budget_window,
            lower_lr=None if lower_lr is None else options.flag("lower_lr", lower_lr),
            snapshot_every=options.count("snapshot_every", snapshot_every, 1),
            max_snapshots=options.count("max_snapshots", max_snapshots, 0),
            snapshot_storage=snapshot_storage,
            snapshot_dir=options.folder("snapshot_dir", snapshot_dir),
        )
        if max_skips >= budget_window:
            raise ValueError(
                f"`max_skips` ({max_skips}) must be less than `budget_window` ({budget_window}), or a run that skips "
                "every step would never stop."
            )
        if max_snapshots == 1:
            raise ValueError(
                "`max_snapshots` must be 0 or at least 2, since a new snapshot is not yet known to be good."
            )
        if max_snapshots == 2 and snapshot_every < KNOWN_CALM_WITHIN:
            raise ValueError(
                f"`snapshot_every` must be at least {KNOWN_CALM_WITHIN} with `max_snapshots=2`, or the newer snapshot "
                "would be replaced before it is known to be good."
            )
        self._intended = IntendedNonFinite()

    # A checkpoint is broken if it holds non-finite values that neither the module nor the saved run held by design.

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if acts := not only_watching(trainer):
            self._patches[trainer].enter_context(around([(trainer.strategy, "load_checkpoint")], load_or_explain))
        if stage != "fit":
            return
        self._intended, patches, loaders = IntendedNonFinite(), self._patches[trainer], None
        resumed = ResumedEpoch(trainer, patches) if acts else None
        if resumed and self._salvage is not False:
            earlier = None if self._earlier is None else EarlierList(self._earlier)
            loaders = Loaders(trainer, self._bad_batches.skip_exceptions, earlier, resumed)
            patches.callback(loaders.close)
            if not has_part(trainer, HangWatchdog):
                patches.enter_context(even_lengths(trainer, loaders.may_cut_epochs))
        self._loaders = loaders
        patches.callback(setattr, self, "_loaders", None)
        self._validation = ValidationGuard(trainer, loaders, replay=acts and replays_allowed(trainer))
        patches.callback(self._validation.close)
        patches.callback(setattr, self, "_validation", None)
        if not trainer.strategy.restore_checkpoint_after_setup:
            call_before_weights_load(trainer, partial(self._intended.learn, pl_module), patches)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_fit_start(trainer, pl_module)
        if trainer.strategy.restore_checkpoint_after_setup:
            self._intended.learn(pl_module)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(trainer, pl_module, checkpoint)
        if trainer.state.fn == "fit":
            self._intended.learn(pl_module, trusted=False)  # any buffer that is new came with the checkpoint

    def _learn_intended(self, module: LightningModule) -> None:
        self._intended.learn(module)  # buffers made since, as in `on_fit_start`
        self._intended.load_state_dict(self._readable_state().get("by_design", {}))

    def on_sanity_check_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Ahead of validation code, which may fail on a broken checkpoint with a far less helpful error.
        if trainer.ckpt_path is not None:
            self._learn_intended(pl_module)
            scan = Health(trainer, Ranks(), self._intended).scan(resumed=True)  # a shard may be on one rank alone
            if trainer.strategy.reduce_boolean_decision(bool(scan.broken), all=False):
                self.on_train_start(trainer, pl_module)

    def _join(self, fit: GuardedFit) -> None:
        state, services = self._readable_state(), fit.services
        super()._join(fit)
        if self._validation is not None:
            self._validation.reporter = services.reporter
        self._stateful = {"by_design": self._intended.state_dict}
        if services.settings.watching:
            if self._salvage is not False:
                fit.add(LoadingWatch(services.reporter, self._bad_batches.skip_exceptions), None)
            return
        assert services.bad_batches is not None
        samples = SalvageGuard(
            services.runner,
            services.reporter,
            services.undo,
            services.bad_batches,
            services.shield.lets_ranks_differ,
            self._loaders,
            forced=self._salvage,
            spends_budget=self._counts_salvage,
        )
        fit.add(samples, state.get("samples"))
        self._stateful = {"by_design": self._intended.state_dict, "samples": samples.state_dict}
        if self._loaders is not None and services.ranks.several and not has_part(fit.trainer, HangWatchdog):
            self._even_out(fit, self._loaders)

    def _even_out(self, fit: GuardedFit, loaders: Loaders) -> None:
        """As ``HangWatchdog`` would, since a stream that loses records may end early on one rank."""
        trainer, channels = fit.trainer, fit.services.channels
        self._even_validation = EvenValidation(trainer, channels)
        fit.patches.callback(setattr, self, "_even_validation", None)
        if loaders.may_cut_epochs():
            fit.add(EvenEpochs(trainer, channels, fit.stopper, fit.patches), None)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_validation_start(trainer, pl_module)
        streams = self._loaders is not None and self._loaders.has_streams
        if self._even_validation is not None and streams and trainer.state.fn == "fit":
            self._even_validation.start()

    def _configure(self, settings: Settings) -> None:
        settings.skips_steps = settings.rolls_back = True
        settings.skips_bad_batches, settings.intended = self._bad_batches, self._intended

    def _make_guard(self, services: Services) -> RollbackGuard:
        assert services.bad_batches is not None
        self._learn_intended(services.trainer.lightning_module)
        needed = services.runner, services.reporter, services.undo, services.health, services.bad_batches
        save_guards = partial(services.hooks.each, "save")
        chosen = self._options
        if services.settings.watching:
            chosen = replace(chosen, lower_lr=False, max_snapshots=0)
        return RollbackGuard(*needed, services.stored_rates, save_guards, chosen, services.figures)
