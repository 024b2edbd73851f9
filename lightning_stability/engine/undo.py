"""Making a step as if unseen: what is saved before it, and going back to that."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext

from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import LBFGS, Optimizer

from lightning_stability.compat.batch_hooks import has_batch_hooks
from lightning_stability.compat.logs import SyncedLogs
from lightning_stability.compat.loop import batch_index
from lightning_stability.compat.optimization import Optimization
from lightning_stability.engine.step import Step
from lightning_stability.state.attributes import SavedAttributes
from lightning_stability.state.buffers import SavedBuffers
from lightning_stability.state.frozen import FrozenWeights
from lightning_stability.state.inventory import find_metrics
from lightning_stability.state.layers import LayerWrites
from lightning_stability.state.optimizers import SavedScheduler, save_for_update
from lightning_stability.state.records import SavedRecords
from lightning_stability.state.saved import Saved
from lightning_stability.state.savepoint import Attributes
from lightning_stability.tensors.norms import parameters_of

_SURVEY_EVERY = 100  # steps between searches for new metrics, buffers and layers, which are too slow for every step


class Undo:
    """Spends nothing unless it is ``enabled``, by a guard that may skip a step.

    Attributes:
        step: The one in progress.
        saved: The state before it is.
        takes_batches_back: Some guard may undo one batch of a step, and leave the earlier ones.
        scaler: The GradScaler before the step's first overflow.
        updates: The optimizers before those of its updates that may yet turn out to belong to a bad batch.
    """

    def __init__(self, trainer: Trainer, mode: Optimization, *, sharded: bool, enabled: bool) -> None:
        self._trainer, self._mode, self.enabled = trainer, mode, enabled
        self.layer_writes = LayerWrites(sharded=sharded)
        self.buffers = SavedBuffers(trainer.lightning_module, self.layer_writes)
        self.frozen = FrozenWeights(trainer, mode, enabled=not sharded)  # shards come and go in a step
        self.synced_logs = SyncedLogs(trainer)
        self._records, self._later = SavedRecords(trainer), SavedRecords(trainer)  # before the step, and inside it
        self._before_batch = self._records
        self._later_buffers, self._batch_buffers = SavedBuffers(trainer.lightning_module), self.buffers
        self.takes_batches_back = False
        self._schedulers: list[SavedScheduler] = []
        self._count_batches: set[int] | None = None  # the schedulers that every step so far has stepped
        self._schedulers_restored = self._survey_due = self.saved = False
        self._resume_buffers: Callable[[], None] | None = None
        self._validated = False  # between two batches of this step
        self._most_updates = len(trainer.optimizers)
        self.reentrant = {id(optimizer) for optimizer in trainer.optimizers if _needs_closure(optimizer)}
        self.step: Step | None = None
        self.scaler: Saved | None = None
        self.updates: list[Saved] = []

    def save_records(self, steps: int, *, new_epoch: bool) -> None:
        """Ahead of a batch's first hook, after that many steps."""
        if self.saved:
            self._end_pause()
            self._before_batch = self._later
        else:
            if self.step is None and (new_epoch or steps == 2 or steps % _SURVEY_EVERY == 0):
                self._survey_due, metrics = True, find_metrics(self._trainer)
                self._records.follow(metrics)
                self._later.follow(metrics)
            self._before_batch = self._records
        self._before_batch.save()

    def save_model(self) -> None:
        """Ahead of each batch: its buffers, and the schedulers that it steps itself."""
        if not self.saved:
            if self._survey_due:
                self._survey_due = False
                self.frozen.survey()
                self.layer_writes.survey(self._trainer.lightning_module)
                self.buffers.survey(self.frozen.to_undo_steps())
            self.buffers.save()
            if self._mode.manual and self._mode.own_schedulers:
                self._learn_and_save_schedulers()
            self.saved, self._batch_buffers = True, self.buffers
        elif self.takes_batches_back and self.buffers.slots:
            self._batch_buffers, self._later_buffers.slots = self._later_buffers, self.buffers.slots
            self._later_buffers.save()
        if self.layer_writes.any:
            self.layer_writes.before_step()

    def note_writes(self) -> None:
        """After a batch: learn which attributes and frozen parameters it has written to."""
        self.layer_writes.after_step()
        if self.frozen.watching and self.frozen.after_step():
            self._survey_due = True

    def note_broken(self, names: set[str]) -> None:
        """These tensors had to be rolled back. From now on, any that is a frozen parameter is undone instead."""
        self.frozen.note_broken(names)
        self._survey_due = True

    def save_update(self, optimizer: Optimizer, step: Step) -> bool:
        """Copy the optimizer only if a fault can follow this update in the same step. Return whether it is copied."""
        self._most_updates = max(self._most_updates, step.updates)
        needed = step.updates < self._most_updates or id(optimizer) in self.reentrant
        if needed := needed and self.enabled and step.fault is None and not step.undone:
            self.updates.append(save_for_update(optimizer))
        return needed

    def release(self) -> None:
        """What has happened so far is to stay. The next batch saves afresh."""
        self.saved, self._resume_buffers, self._validated = False, None, False
        self.buffers.release()
        if self._batch_buffers is not self.buffers:
            self._batch_buffers.release()

    def pause(self) -> None:
        """What happens until the step's next batch is to stay, even if the step is then undone."""
        self._end_pause()
        if self.saved:
            self._later.save()
            self._resume_buffers, self._validated = self.buffers.pause(), True

    def clean_means(self, loss: Tensor) -> None:
        """If the last batch's ``loss`` is not finite, keep any such value that it recorded out of the epoch's."""
        self._before_batch.leave_out_nonfinite(~loss.isfinite())

    def restore(self) -> None:
        """Undo all that the step in progress, if there is one, has done so far."""
        if (step := self.step) is None:
            return
        step.undone = True
        step.updates_undone += len(self.updates)
        self.synced_logs.waiting.clear()
        while self.updates:
            self.updates.pop().restore()
        for parameter in parameters_of(*self._trainer.optimizers):
            parameter.grad = None
        if self.scaler is not None:
            self.scaler.restore()
        if self.saved:
            paused = self._end_pause()
            self.buffers.restore()
            self.restore_records()
            if paused:
                self.pause()

    @contextmanager
    def running_again(self, attributes: Attributes | None, ran_nothing: Callable[[], bool] = bool) -> Iterator[None]:
        """Undo the step. If it is then run again, its hooks will not be, so what only they have written comes back.

        If this rank then ``ran_nothing``, what they wrote cannot be told from the step's, and all stays undone.

        Args:
            attributes: The module's, from before the step.
        """
        self._end_pause()
        self._later.save()
        self.restore()
        with nullcontext() if attributes is None else self._writing_again(attributes, ran_nothing):
            yield
        if ran_nothing():
            self._later.logs.restore_hooks_values()
        else:
            self._later.restore_hooks_records(self._records)

    @contextmanager
    def _writing_again(self, saved: Attributes, ran_nothing: Callable[[], bool]) -> Iterator[None]:
        """Hooks between accumulated batches may have used up what the step wrote to the module, which then stays."""
        accumulated = self.step is not None and self.step.first_batch < batch_index(self._trainer)
        hooks_have_run = accumulated and (self._validated or has_batch_hooks(self._trainer))
        stays = [self._trainer.lightning_module] if hooks_have_run else []
        earlier, as_now = list(saved.writes()), SavedAttributes(stays, large=False)
        saved.restore()
        try:
            yield
        finally:
            if stays or not ran_nothing():
                # By attribute, since a table that the step fills has entries for the rows that were left out.
                again = {write.place[:2] for write in saved.writes()}
                for write in earlier:
                    if write.place[:2] not in again:
                        write.put(write.after)
            as_now.restore()

    @contextmanager
    def batch_taken_back(self) -> Iterator[None]:
        """Undo only the forward pass of the batch in hand. What its hooks have recorded comes back afterwards."""
        now = SavedRecords(self._trainer)
        now.follow(find_metrics(self._trainer))
        now.save()
        self._before_batch.restore()
        self._batch_buffers.restore()
        yield
        now.restore_hooks_records(self._before_batch)

    def save_before_hooks(self) -> Saved:
        self._before_batch = self._later
        self._later.save()
        return self._later

    def restore_records(self) -> None:
        self._records.restore()
        self._records.logs.mute_step()
        self.restore_schedulers(self._trainer.optimizers)

    def restore_schedulers(self, optimizers: Sequence[Optimizer]) -> None:
        """Hold back those that count batches. One stepped now and then, as at an epoch's end, keeps its step."""
        self._schedulers_restored = True
        for saved in self._schedulers:
            counts_batches = self._count_batches is None or id(saved.scheduler) in self._count_batches
            if counts_batches and saved.moved() and getattr(saved.scheduler, "optimizer", None) in optimizers:
                saved.restore()

    def _learn_and_save_schedulers(self) -> None:
        if self._schedulers and not self._schedulers_restored:
            moved = {id(saved.scheduler) for saved in self._schedulers if saved.moved()}
            self._count_batches = moved if self._count_batches is None else moved & self._count_batches
        self._schedulers_restored = False
        self._save_schedulers()

    def _save_schedulers(self) -> None:
        self._schedulers = [SavedScheduler(config.scheduler) for config in self._mode.own_schedulers]

    def _end_pause(self) -> bool:
        resume_buffers, self._resume_buffers = self._resume_buffers, None
        if resume_buffers is not None:
            self._records.carry_over(self._later)
            resume_buffers()
            self._save_schedulers()
        return resume_buffers is not None


def _needs_closure(optimizer: Optimizer) -> bool:
    """Optimizers that insist on a closure call it again after they have moved the weights, as LBFGS and SAM do."""
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return isinstance(optimizer, LBFGS) or (closure is not None and closure.default is inspect.Parameter.empty)
