"""The ``HangWatchdog`` callback."""

from collections.abc import Callable
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightning_stability.callbacks.base import GuardCallback, handlers_of, only_watching
from lightning_stability.compat.fetching import starting_workers
from lightning_stability.engine.channels import Channels
from lightning_stability.engine.fit import GuardedFit
from lightning_stability.engine.guard import Guard
from lightning_stability.engine.services import Services, Settings
from lightning_stability.hangs.drift import Drift
from lightning_stability.hangs.ending import Ending, Saved
from lightning_stability.hangs.pace import Pace
from lightning_stability.hangs.uneven import EvenEpochs, EvenValidation, even_lengths
from lightning_stability.hangs.watch import Watch, look_every
from lightning_stability.hangs.workers import Workers
from lightning_stability.incidents.incident import Incident
from lightning_stability.state.handover import NothingSaved
from lightning_stability.util import options
from lightning_stability.util.quoting import quote


class HangWatchdog(GuardCallback):
    """Says why a fit hangs, ends a deadlock, ends an uneven epoch on all ranks, and names replicas that drift apart.

    Limits:

    - A deadlock is proved from torch's flight recorder, and saves no checkpoint. Where the recorder is off or missing,
      or a process group has several back ends, it is reported as a stall.
    - A call that holds the interpreter's lock keeps its own process from answering. Other ranks then report it.
    - A step that some rank has too few batches for is undone as a skipped one is: hooks still run for it,
      ``global_step`` counts it, and the module's plain attributes keep what it wrote. Under manual optimization,
      a stream that is cut ends with one more such step, in which ``trainer.is_last_batch`` is true.
    - Uneven data is not evened out for a step that takes a ``dataloader_iter``, in ``trainer.validate`` or ``test``,
      or under DDP for a validation loader that gives some rank fewer than two batches.
    - ``on_incident`` is called on the watchdog's thread for a stall or a deadlock.

    Example::

        trainer = Trainer(callbacks=[HangWatchdog(stop_after=900)])

    Args:
        stall_after: The least seconds without progress that are reported. A phase also gets ten times its longest so
            far, and fifteen times this the first time round.
        stop_after: End the run once a stall has lasted this many seconds, with a checkpoint from a snapshot of
            ``NaNRollback``. That needs a model and optimizer that are not sharded, and a log directory that all ranks
            see. A process that cannot be interrupted exits with status 1. By default a stall is only reported.
        on_incident: Called with each ``Incident``.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If an argument is out of range.
    """

    _also_of_a_fit = ("_watch", "_validation", "_workers", "_trainable")
    _watch: Watch | None = None
    _validation: EvenValidation | None = None

    def __init__(
        self,
        *,
        stall_after: float = 60.0,
        stop_after: float | None = None,
        on_incident: Callable[[Incident], object] | None = None,
    ) -> None:
        super().__init__(on_incident)
        self._stall_after = options.number("stall_after", stall_after)
        self._stop_after = None if stop_after is None else options.number("stop_after", stop_after)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage == "fit":  # ahead of `configure_optimizers`, which may have the loaders made
            self._workers = Workers(2 * look_every(self._stall_after))
            self._patches[trainer].enter_context(starting_workers(trainer, self._workers.start))
            if not only_watching(trainer):
                self._patches[trainer].enter_context(even_lengths(trainer))

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Start watching now, since the first loading and the sanity check come ahead of the guarded fit."""
        super().on_fit_start(trainer, pl_module)
        patches, watching = self._patches[trainer], only_watching(trainer)
        channels = Channels.of(trainer, handlers_of(trainer), watching=watching, earlier=self.summary)
        ranks, reporter, hotline = channels
        patches.enter_context(hotline.connected(reporter.identity.token))
        ending = Ending(trainer, channels, None if watching else self._stop_after)
        self._watch = Watch(trainer, Pace(self._stall_after), self._workers, ending)
        self._validation = EvenValidation(trainer, channels) if ranks.several and not watching else None
        self._trainable = {id(parameter) for parameter in pl_module.parameters() if parameter.requires_grad}
        patches.callback(self.__dict__.update, _watch=None, _validation=None)
        ending.allow_interrupts(patches)
        patches.enter_context(self._watch.running())

    def _configure(self, settings: Settings) -> None:
        if self._watch is not None:
            settings.channels = self._watch.ending.channels
            settings.skips_steps |= settings.channels.ranks.several  # one that some rank has no data for

    def _make_guard(self, services: Services) -> Guard:
        if self._watch is None:  # it was added after the fit had begun
            return Guard()
        self._watch.ending.rescue = partial(_rescue, services)
        return self._watch.pace

    def _join(self, fit: GuardedFit) -> None:
        super()._join(fit)
        if self._watch is None or not fit.services.ranks.several:
            return
        channels = self._watch.ending.channels
        if not channels.reporter.watching:
            fit.add(EvenEpochs(fit.trainer, channels, fit.stopper, fit.patches), None)
        if not fit.services.sharding.fsdp1:
            fit.add(Drift(fit.trainer, channels, self._trainable), None)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_validation_start(trainer, pl_module)
        if self._validation is not None and trainer.state.fn == "fit":
            self._validation.start()

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._watch is not None:
            self._watch.pace.ending.add("saving")

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if self._watch is not None and self._joined is None and isinstance(exception, Exception):
            self._watch.ending.replace(exception)
        super().on_exception(trainer, pl_module, exception)


def _rescue(services: Services, save: bool) -> Saved:
    """Save a checkpoint from a snapshot; or without ``save``, help the rank that does."""
    trainer = services.trainer
    if services.sharding.sharded or any(hasattr(each, "consolidate_state_dict") for each in trainer.optimizers):
        return None, "nothing, since the state is sharded. Resume from your last checkpoint."
    try:
        with services.ranks.solo():
            if (found := services.hooks.first("rescue", save)) is None:
                return None, "nothing, since only NaNRollback keeps snapshots."
            trainer.strategy.checkpoint_io.save_checkpoint(found[0], path := services.stopper.path("last_good.ckpt"))
    except Exception as failure:
        return None, f"nothing: {failure!r}." if isinstance(failure, NothingSaved) else f"nothing: {quote(failure)}."
    return path, f"{found[1]}; resume with ckpt_path={path!r}"
