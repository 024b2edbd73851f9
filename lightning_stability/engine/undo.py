"""Making a window as if unseen: the marks set before it, and going back to them."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_stability.compat.callbacks import wrap_batch_end_hooks
from lightning_stability.compat.logs import SyncedLogs
from lightning_stability.diagnosis.exceptions import could_be_numerical, nonfinite_local
from lightning_stability.engine.step import Window
from lightning_stability.state.frozen import FrozenWeights
from lightning_stability.state.layers import LayerWrites
from lightning_stability.state.learning_rates import RateScale
from lightning_stability.state.undo import Undo
from lightning_stability.tensors.norms import parameters_of

_SURVEY_EVERY = 100  # windows


class TakeBack:
    """Spends nothing until it is ``enabled``, by a guard that may veto a step."""

    def __init__(self, trainer: Trainer, rates: RateScale, patches: ExitStack, *, sharded: bool) -> None:
        self._trainer = trainer
        self._rates = rates
        self.layer_writes = LayerWrites(sharded=sharded)
        self._undo = Undo(trainer, self.layer_writes)
        self._hook_patch = patches.enter_context(ExitStack())
        self.buffers = self._undo.buffers
        self.frozen = FrozenWeights(trainer, enabled=not sharded)  # shards come and go within a step
        self._survey_due = False
        self.synced_logs = SyncedLogs(trainer)
        self.enabled = False
        self.marked = False
        self.cleans_means = False  # set by a guard that may accept a window in spite of a non-finite loss
        self._before_batch = self._undo.records
        self._resume: Callable[[], None] | None = None

    def mark_records(self, next_window: int | None, *, new_epoch: bool) -> None:
        """Ahead of the batch's first hook. ``next_window`` is the number of the window it opens, if it opens one."""
        if not self.enabled:
            return
        if self.marked:
            self._end_pause()
            if self.cleans_means:
                self._before_batch = self._undo.later
                self._before_batch.mark()
            return
        if next_window is not None and (new_epoch or next_window == 2 or next_window % _SURVEY_EVERY == 0):
            self._undo.find_metrics()
            self._survey_due = True
        self._before_batch = self._undo.records
        self._before_batch.mark()

    def mark_model(self) -> None:
        if self.enabled and not self.marked:
            if self._survey_due:
                self._survey_due = False
                self.frozen.survey()
                self.layer_writes.survey(self._trainer.lightning_module)
                self.buffers.survey(self.frozen.to_undo_steps())
            self._undo.mark_model()
            self.marked = True
        if self.layer_writes.any:
            self.layer_writes.before_step()

    def after_watched_batch(self) -> None:
        if self.frozen.after_step():
            self._survey_due = True

    def note_broken(self, names: set[str]) -> None:
        """These tensors had to be rolled back. From now on, any that is a frozen parameter is taken back instead."""
        self.frozen.note_broken(names)
        self._survey_due = True

    def for_a_replay(self) -> Undo:
        """Marks of its own, yet to be set."""
        undo = Undo(self._trainer)
        undo.find_metrics()
        undo.buffers.survey(self.frozen.to_undo_a_replay())
        return undo

    def spoiled_buffers(self) -> dict[str, Tensor]:
        return self.buffers.spoiled() if self.marked else {}

    def unmark(self) -> None:
        """What has happened so far is to stay. The next batch sets new marks."""
        self.marked, self._resume = False, None
        self.buffers.release()

    def pause(self) -> None:
        """What happens until the window's next batch is to stay, even if the window is then taken back."""
        self._end_pause()
        self._resume = self._undo.pause() if self.marked else None

    def _end_pause(self) -> bool:
        resume, self._resume = self._resume, None
        if resume is not None:
            resume()
        return resume is not None

    def clean_means(self, loss: Tensor) -> None:
        """If the last batch's ``loss`` is not finite, keep any such value that it recorded out of the epoch's."""
        self._before_batch.leave_out_nonfinite(~loss.isfinite())

    def discard(self, window: Window) -> None:
        """Take back all that the window has done so far."""
        window.discarded = True
        self.synced_logs.waiting.clear()
        while window.undos:
            window.undos.pop().restore()
            window.undone += 1
        for parameter in parameters_of(*self._trainer.optimizers):
            parameter.grad = None
        if window.restore_scaler is not None:
            window.restore_scaler()
        if self.marked:
            paused = self._end_pause()
            self.buffers.restore()
            self._restore_records()
            if paused:
                self.pause()

    def hold_schedulers(self, window: Window) -> None:
        """Keep step schedulers from counting the window, for the optimizers that overflowed and made no update."""
        updated = {reading.optimizer for reading in window.readings if reading.finite}
        window.held = [self._trainer.optimizers[r.optimizer] for r in window.overflows if r.optimizer not in updated]
        self._restore_schedulers(window.held)

    def hold_schedulers_in_hooks(self, window: Window) -> None:
        """A module that optimizes by hand may step its schedulers in ``on_train_batch_end``."""

        def around(hook: Callable[[], Any]) -> None:
            hook()
            self._restore_schedulers(window.held)

        wrap_batch_end_hooks(self._trainer, around, self._hook_patch)

    def shield_hooks(self, *, has_outputs: bool, agreed: bool, may_communicate: bool) -> None:
        """``on_train_batch_end`` still runs for a bad batch, but what it records is taken back too.

        Unless the ranks have ``agreed``, the others know of no fault yet, and run their hooks as usual.
        """

        def around(hook: Callable[[], Any]) -> None:
            try:
                with SyncedLogs(self._trainer).held() if agreed else nullcontext():  # it may fail on one rank only
                    hook()
            except Exception as error:
                # A bug that hides behind any of these will raise on the next good batch.
                missing_outputs = not has_outputs and isinstance(error, KeyError)
                missing_gradients = isinstance(error, AttributeError | TypeError) and "NoneType" in str(error)
                if not (missing_outputs or missing_gradients or (could_be_numerical(error) and nonfinite_local(error))):
                    raise
                if not agreed and may_communicate:
                    error.add_note("This rank's step raised, and the others may be waiting in this hook's collective.")
                    raise
            if agreed and self.enabled:
                self._restore_records()

        wrap_batch_end_hooks(self._trainer, around, self._hook_patch)

    def _restore_records(self) -> None:
        self._undo.records.restore()
        self._restore_schedulers(self._trainer.optimizers)

    def _restore_schedulers(self, optimizers: Sequence[Optimizer]) -> None:
        with self._rates.lifted():
            self._undo.restore_schedulers(optimizers)
