"""What becomes of an exception in a batch: a guard takes it for a fault; or it ends the run, with notes."""

import math
from collections.abc import Callable
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import replace
from typing import Any, cast

from lightning_stability.compat.callbacks import wrap_batch_end_hooks
from lightning_stability.compat.graphs import versions_kept
from lightning_stability.compat.logs import SyncedLogs, logged_batch
from lightning_stability.compat.loop import batch_index
from lightning_stability.compat.patching import replaced
from lightning_stability.compat.precision import scaler_of
from lightning_stability.diagnosis.constraints import explain_broken_constraint
from lightning_stability.diagnosis.exceptions import could_be_numerical, nonfinite_local, release_frames
from lightning_stability.diagnosis.faults import Fault, Unexplained
from lightning_stability.engine.services import Services
from lightning_stability.engine.step import Step
from lightning_stability.replay.batch import Batch
from lightning_stability.tensors.batches import describe, name_indices
from lightning_stability.tensors.norms import gradient_norm
from lightning_stability.util.quoting import add_note, quote
from lightning_stability.util.text import printable


class Exceptions:
    def __init__(self, services: Services, patches: ExitStack) -> None:
        self._trainer, self._ranks, self._hooks = services.trainer, services.ranks, services.hooks
        self._undo, self._batches, self._shield = services.undo, services.batches, services.shield
        self._mode, self._runner = services.mode, services.runner
        self._replays_to_tell = services.bad_batches is not None
        self._unexplained: list[tuple[Batch, Exception]] = []  # of this rank, until the ranks next agree
        self._is_a_bug = False
        self._hook_patch = patches.enter_context(ExitStack())

    def survives(self, step: Step, error: Exception) -> bool:
        """For one that has cut the batch short. With several ranks that is too late, and none is survived."""
        step.fault = None if self._ranks.several else self._undo_and_classify(step, error)
        if step.fault is None:
            with suppress(Exception):  # a note must never take the place of the error
                self._add_notes(step, error)
        return step.fault is not None

    def survives_on_this_rank(self, error: Exception) -> Fault | None:
        """For one that ``ForwardShield`` has caught. The other ranks hear of it when they next agree."""
        step = self._undo.step
        assert step is not None
        try:
            with self._ranks.solo():
                with versions_kept(self._trainer.lightning_module.buffers()):  # the backward pass may yet use them
                    self._undo.buffers.restore()
                fault = self._classify(step, error)
        except Exception:
            return None
        needs_the_others = self._replays_to_tell and self._runner.possible and not self._shield.self_contained
        if fault is None and needs_the_others and could_be_numerical(error) and self._batches.current is not None:
            fault = Unexplained(quote(error), error=error)
            self._unexplained.append((self._batches.current, error))
        step.own_fault = step.own_fault or fault
        return fault

    def agree(self, step: Step) -> Fault | None:
        """On all ranks together, when one has raised: the fault of the first such rank."""
        self.raise_bugs(step)
        own = step.own_fault
        first = self._ranks.first(own and replace(own, error=None))
        return None if first is None else replace(first[1], rank=first[0], error=own.error if own else None)

    def raise_bugs(self, step: Step) -> None:
        """On all ranks together: replay for the exceptions that only a replay can tell from a bug."""
        unexplained, self._unexplained = self._unexplained, []
        with self._runner.alone() if self._ranks.any(bool(unexplained)) else nullcontext():
            for batch, error in unexplained:
                with replaced(self._batches, "current", batch):
                    fault = self._classify(step, error)
                if fault is None:
                    self._is_a_bug = True
                    raise error
                step.own_fault = fault if isinstance(step.own_fault, Unexplained) else step.own_fault

    def is_blank(self, *, declined: bool) -> bool:
        """Whether the batch in hand counts for nothing. One that the module ``declined`` may, if a guard says so."""
        batch, step = self._batches.current, self._undo.step
        if batch is None or step is None:
            return False
        batch.blank = batch.blank or bool(declined and self._hooks.first("declined", batch))
        if batch.blank:
            step.blank.add(batch.index)
        return batch.blank

    def show_hooks(self, data: object) -> None:
        """``on_train_batch_end`` gets the batch that its outputs are of."""

        def with_data(hook: Any) -> None:
            with logged_batch(self._trainer, data):
                hook.func(*hook.args[:-2], data, hook.args[-1], **hook.keywords)

        wrap_batch_end_hooks(self._trainer, with_data, self._hook_patch)

    def guard_batch_end_hooks(self, step: Step, *, has_outputs: bool) -> None:
        """``on_train_batch_end`` still runs for a batch that made no update, but what it records is undone too.

        Unless the step is undone already, the other ranks know of no fault yet, and run their hooks as usual.
        """
        agreed, held = step.undone, step.held
        before = None if agreed or has_outputs else self._undo.save_before_hooks()  # the step may do without this batch

        def hold_schedulers(hook: Callable[[], Any]) -> None:
            hook()
            self._undo.restore_schedulers(held)

        def shield(hook: Callable[[], Any]) -> None:
            try:
                with SyncedLogs(self._trainer).held() if agreed else nullcontext():  # it may fail on one rank only
                    hook()
            except Exception as error:
                # A bug that hides behind any of these will raise on the next good batch.
                missing_outputs = not has_outputs and isinstance(error, KeyError)
                missing_gradients = isinstance(error, AttributeError | TypeError) and "NoneType" in str(error)
                if not (missing_outputs or missing_gradients or (could_be_numerical(error) and nonfinite_local(error))):
                    raise
                if not agreed and self._shield.code_has_collectives:
                    add_note(error, "This rank's step raised, and the others may be waiting in this hook's collective.")
                    raise
            if agreed and self._undo.enabled:
                self._undo.restore_records()
            elif before is not None:
                before.restore()

        if agreed or not has_outputs:
            wrap_batch_end_hooks(self._trainer, shield, self._hook_patch)
        elif self._mode.manual:
            wrap_batch_end_hooks(self._trainer, hold_schedulers, self._hook_patch)

    def _undo_and_classify(self, step: Step, error: Exception) -> Fault | None:
        try:
            unscaled = scaler_of(self._trainer) is None
            step.gradients_nonfinite = unscaled and not math.isfinite(gradient_norm(*self._trainer.optimizers))
            self._undo.restore()
            fault = self._classify(step, error)
        except Exception:  # the device may be gone; the user's own error says more than ours would
            return None
        if fault is not None:
            release_frames(error)
        return fault and (step.fault or fault)

    def _classify(self, step: Step, error: Exception) -> Fault | None:
        if step.raised_in is None:
            step.raised_in = batch_index(self._trainer)
        return cast("Fault | None", self._hooks.first("classify_error", step, error))

    def _add_notes(self, step: Step, error: Exception) -> None:
        batch = self._batches.current
        contents = [] if batch is None else [name_indices(batch.indices), describe(batch.data)]
        add_note(error, printable(f"Raised in {step.where()}: {'; '.join(filter(None, contents))}".removesuffix(": ")))
        if self._ranks.several:
            add_note(error, self._shield.explain(by_choice=self._is_a_bug))
        if note := explain_broken_constraint(error, self._trainer.lightning_module):
            add_note(error, note)
