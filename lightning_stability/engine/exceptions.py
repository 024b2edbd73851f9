"""What becomes of an exception in a batch: a guard takes it for a fault; or it ends the run, with notes."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import Any

from lightning_stability.compat.callbacks import wrap_batch_end_hooks
from lightning_stability.compat.graphs import versions_kept
from lightning_stability.compat.logs import SyncedLogs, logged_batch
from lightning_stability.compat.loop import batch_index
from lightning_stability.compat.precision import scaler_of
from lightning_stability.diagnosis.constraints import explain_broken_constraint
from lightning_stability.diagnosis.exceptions import could_be_numerical, nonfinite_local, release_frames
from lightning_stability.diagnosis.faults import Fault, Unexplained
from lightning_stability.engine.guard import Hooks
from lightning_stability.engine.step import Step
from lightning_stability.engine.undo import Undo
from lightning_stability.replay.batch import Batch
from lightning_stability.replay.runner import Runner
from lightning_stability.tensors.batches import describe, name_indices
from lightning_stability.tensors.norms import gradient_norm
from lightning_stability.util.quoting import add_note, quote
from lightning_stability.util.text import printable


class Exceptions:
    """Those of the step, and those of ``on_train_batch_end`` after a step that went wrong.

    Args:
        replays_to_tell: Some guard may replay a batch to tell a numerical error from a bug.
        hooks_may_communicate: The user's code names a collective.
    """

    def __init__(
        self,
        runner: Runner,
        undo: Undo,
        hooks: Hooks,
        patches: ExitStack,
        *,
        replays_to_tell: bool,
        hooks_may_communicate: bool,
    ) -> None:
        self._trainer, self._ranks, self._batches = runner.trainer, runner.ranks, runner.batches
        self._runner, self._undo, self._hooks = runner, undo, hooks
        self._replays_to_tell, self._hooks_may_communicate = replays_to_tell, hooks_may_communicate
        self._unexplained: list[tuple[Batch, Exception]] = []  # of this rank, until the ranks next agree
        self._is_a_bug = False  # a replay has shown that
        self._hook_patch = patches.enter_context(ExitStack())

    def undo_and_classify(self, step: Step, error: Exception) -> Fault | None:
        """The step's fault, if a guard takes for one this error, which has cut the batch short."""
        with _noting_our_failure(error):
            unscaled = scaler_of(self._trainer) is None
            step.gradients_nonfinite = unscaled and not math.isfinite(gradient_norm(*self._trainer.optimizers))
            self._undo.restore()
            if (fault := self._classify(step, error)) is not None:
                release_frames(error)
                return step.fault or fault
        return None

    def classify_on_this_rank(self, step: Step, batch: Batch, error: Exception, *, alone: bool) -> Fault | None:
        """For an error of the forward pass. The other ranks hear of its fault when they next agree.

        Unless this rank can replay the batch ``alone``, the fault may be ``Unexplained`` until then.
        """
        with _noting_our_failure(error), self._ranks.solo():
            with versions_kept(self._trainer.lightning_module.buffers()):  # the backward pass may yet use them
                self._undo.buffers.restore()
            fault = self._classify(step, error)
            needs_the_others = self._replays_to_tell and self._runner.possible and not alone
            if fault is None and needs_the_others and could_be_numerical(error):
                fault = Unexplained(quote(error), error=error)
                self._unexplained.append((batch, error))
            step.own_fault = step.own_fault or fault
            return fault
        return None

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
                current, self._batches.current = self._batches.current, batch
                try:
                    fault = self._classify(step, error)
                finally:
                    self._batches.current = current
                if fault is None:
                    self._is_a_bug = True
                    raise error
                step.own_fault = fault if isinstance(step.own_fault, Unexplained) else step.own_fault

    def _classify(self, step: Step, error: Exception) -> Fault | None:
        if step.raised_in is None:
            step.raised_in = batch_index(self._trainer)
        fault: Fault | None = self._hooks.first("classify_error", step, error)
        return fault

    def add_notes(self, step: Step, error: Exception, refusal: str | None) -> None:
        """To an error that ends the run. ``refusal`` says why several ranks could have survived none at that point."""
        with suppress(Exception):  # a note must never take the place of the error
            batch = self._batches.current
            contents = [] if batch is None else filter(None, [name_indices(batch.indices), describe(batch.data)])
            add_note(error, printable(f"Raised in {step.where()}: {'; '.join(contents)}".removesuffix(": ")))
            if self._ranks.several:
                why = f" No exception can be survived here, since {refusal}." if refusal and not self._is_a_bug else ""
                add_note(error, f"This is rank {self._ranks.rank}.{why}")
            if note := explain_broken_constraint(error, self._trainer.lightning_module):
                add_note(error, note)

    def show_hooks(self, data: object) -> None:
        """Give ``on_train_batch_end`` the batch that its outputs are of."""

        def with_data(hook: Any) -> None:
            with logged_batch(self._trainer, data):
                hook.func(*hook.args[:-2], data, hook.args[-1], **hook.keywords)

        wrap_batch_end_hooks(self._trainer, with_data, self._hook_patch)

    def hold_schedulers(self, step: Step) -> None:
        """Take back the steps that ``on_train_batch_end`` gives to the schedulers of optimizers that made no update."""

        def holding(hook: Callable[[], Any]) -> None:
            hook()
            self._undo.restore_schedulers(step.held)

        wrap_batch_end_hooks(self._trainer, holding, self._hook_patch)

    def undo_hooks(self, step: Step, *, has_outputs: bool) -> None:
        """``on_train_batch_end`` still runs for a batch that made no update, but what it records is undone too.

        Unless the step is undone already, the other ranks know of no fault yet, and run their hooks as usual.
        """
        agreed = step.undone
        before = None if agreed else self._undo.save_before_hooks()  # the step may do without this batch

        def undoing(hook: Callable[[], Any]) -> None:
            try:
                with SyncedLogs(self._trainer).held() if agreed else nullcontext():  # it may fail on one rank only
                    hook()
            except Exception as error:
                # A bug that hides behind any of these will raise on the next good batch.
                missing_outputs = not has_outputs and isinstance(error, KeyError)
                missing_gradients = isinstance(error, AttributeError | TypeError) and "NoneType" in str(error)
                if not (missing_outputs or missing_gradients or (could_be_numerical(error) and nonfinite_local(error))):
                    raise
                if not agreed and self._hooks_may_communicate:
                    add_note(error, "This rank's step raised, and the others may be waiting in this hook's collective.")
                    raise
            if before is not None:
                before.restore()
            elif self._undo.enabled:
                self._undo.restore_records()

        wrap_batch_end_hooks(self._trainer, undoing, self._hook_patch)


@contextmanager
def _noting_our_failure(error: Exception) -> Iterator[None]:
    """The device may be gone, and then the user's own error says more than ours. So ours is only a note on that."""
    try:
        yield
    except Exception as failure:
        add_note(error, printable(f"lightning_stability could not tell whether to skip this batch: {quote(failure)}"))
