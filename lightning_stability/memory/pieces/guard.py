"""Catching a training batch as it runs out of memory, in its forward or its backward pass, or foreseeing that.

They do not help where most rows fail alone, where the module needs a fixed batch size, or for the first failed batch of
a module that writes to its batches, unless that can be collated anew. Nor do they after a backward pass if it is not
certain which gradients it wrote, as under reentrant checkpointing. A backward pass that fails under DDP's
``static_graph``, or with ``gradient_as_bucket_view`` and ``zero_grad(set_to_none=False)``, is not caught at all.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from lightning_stability.compat.graphs import Marks, mark_gradients, written_since
from lightning_stability.compat.patching import overridden
from lightning_stability.compat.pytorch import collectives_made
from lightning_stability.diagnosis.exceptions import could_be_about_sizes, release_frames
from lightning_stability.diagnosis.faults import Fault
from lightning_stability.engine.forward import ForwardShield
from lightning_stability.engine.guard import Guard
from lightning_stability.engine.step import Step
from lightning_stability.engine.undo import Undo
from lightning_stability.incidents.reporter import Reporter
from lightning_stability.memory.out_of_memory import OutOfMemorySkips
from lightning_stability.memory.pieces.cutting import Rows
from lightning_stability.memory.pieces.reports import Reports
from lightning_stability.memory.pieces.shortage import free_memory
from lightning_stability.memory.pieces.splitter import Combined
from lightning_stability.memory.pieces.training import TrainingPieces, refuse_traces
from lightning_stability.replay.batch import Batch
from lightning_stability.replay.runner import Runner
from lightning_stability.state.attributes import SavedAttributes
from lightning_stability.state.forward import SavedShallow, own_modules
from lightning_stability.state.saved import SavedState
from lightning_stability.state.writes import Write
from lightning_stability.tensors.norms import parameters_of
from lightning_stability.tensors.rows import CannotCut
from lightning_stability.util.quoting import in_words

_Original = Callable[..., Any]


class _PieceError(NamedTuple):
    error: Exception
    of_the_whole: Exception


class PiecesGuard(Guard):
    """Where pieces do not help, the batch's error goes on to be skipped as any other that is out of memory."""

    order = -2  # an error is put down to the pieces only if no other guard can explain it

    def __init__(
        self,
        runner: Runner,
        undo: Undo,
        shield: ForwardShield,
        reporter: Reporter,
        skips: OutOfMemorySkips,
        reports: Reports,
    ) -> None:
        trainer = self._trainer = runner.trainer
        self._batches, self._mode, self._several = runner.batches, runner.mode, runner.ranks.several
        self._undo, self._shield, self._skips, self._reports = undo, shield, skips, reports
        pieces = self._pieces = TrainingPieces(runner, reporter, reports)
        self._sizes, self._module = pieces.sizes, trainer.lightning_module
        # DDP waits for every parameter of the module, be it optimized or not.
        known = dict.fromkeys([*self._module.parameters(), *parameters_of(*trainer.optimizers)])
        self._groups = None if pieces.ddp is None else [{"params": list(known)}]
        self._whole: int | None = None  # the elements of a batch that is run whole, between its two passes
        self._before: SavedAttributes | SavedShallow | None = None  # the module's attributes ahead of that batch
        self._logs_before = 0
        self._copy: Batch | None = None
        self._copying = False  # the module writes to its batches, and they cannot be collated anew
        self._piece_error: _PieceError | None = None
        self._patches = ExitStack()
        strategy, precision = trainer.strategy, trainer.precision_plugin
        if not self._several:  # several ranks always have the shield
            forward = partial(self._forward, False, strategy.training_step)
            self._patches.enter_context(overridden(strategy, "training_step", forward))
        self._patches.enter_context(overridden(precision, "backward", partial(self._backward, precision.backward)))
        shield.call, runner.in_pieces, undo.takes_batches_back = partial(self._forward, True), self, True

    def close(self) -> None:
        self._patches.close()

    # The forward pass.

    def _forward(self, in_shield: bool, step: _Original, /, *args: Any, **kwargs: Any) -> Any:
        """The shield catches exceptions inside DDP's forward, so where there is one, this comes inside it."""
        batch, self._whole, self._before = self._batches.current, None, None
        if batch is None or self._mode.manual or (not in_shield and (batch.shielded or batch.blank)):
            return step(*args, **kwargs)
        whole, self._sizes.settled = sum(batch.sizes) or 1, self._skips.trained
        if whole > self._sizes.bound and (output := self._as_foreseen(batch, whole)) is not None:
            return output[0]
        self._copy = batch.parked() if self._copying else None
        # Only a batch that may well fail is worth more than the cheapest copy.
        if self._sizes.wary or whole > self._sizes.fits:
            self._before = SavedAttributes(own_modules(self._module), large=self._sizes.wary)
        else:
            self._before = SavedShallow(self._module)
        self._logs_before = len(self._undo.synced_logs.waiting)
        collectives = collectives_made() if self._several else 0
        try:
            result = step(*args, **kwargs)
        except Exception as error:
            if not self._reports.shortage.is_behind(error) or (self._several and collectives_made() > collectives):
                raise
            try:
                free_memory(error, self._module)
                rows, pieces = self._after_failure(batch, whole)
                with self._taken_back(batch) as check:
                    return self._pieces.forward(batch, rows, pieces, error, check)
            except Exception as failure:
                if self._is_its_own(failure, error):
                    raise
            raise
        self._whole = whole
        return result

    @contextmanager
    def _taken_back(self, batch: Batch) -> Iterator[Callable[[Combined], None]]:
        """Undo the whole batch's forward pass. Gives the check that its pieces write to nothing that was not undone."""
        before, self._before = self._before, None
        assert before is not None

        def was_undone(write: Write) -> bool:
            return write.kind in ("buffer", "metric") or before.holds(write.holder)

        del self._undo.synced_logs.waiting[self._logs_before :]
        with self._undo.batch_taken_back():
            SavedState([before, batch.random_state]).restore()
            yield partial(refuse_traces, was_undone=was_undone)

    def _as_foreseen(self, batch: Batch, size: int) -> tuple[Any] | None:
        """``None`` if the batch is to be tried whole after all. It may fit, or raise an error of its own."""
        with suppress(Exception):
            rows = self._pieces.rows(batch, size)
            if (pieces := self._sizes.plan(size, rows.count)) > 1:
                return (self._pieces.forward(batch, rows, pieces, None, lambda done: None),)
        batch.random_state.restore()
        return None

    def _after_failure(self, batch: Batch, size: int) -> tuple[Rows, int]:
        intact = self._copy is not None or batch.intact
        try:
            rows = self._pieces.rows(self._copy or batch, size, intact=intact)
        except CannotCut:
            self._copying |= not intact
            raise
        if rows.count < 2:
            self._reports.too_large(rows.subsets)
            raise CannotCut("it has only one row")
        self._sizes.whole_failed(size)
        return rows, self._sizes.pieces(size, rows.count)

    def _is_its_own(self, failure: Exception, error: Exception) -> bool:
        """Whether the pieces have failed for a reason of their own, which may be bad data, a bug, or being cut."""
        if isinstance(failure, CannotCut) or self._reports.shortage.is_behind(failure):
            self._skips.why_whole = str(failure) if isinstance(failure, CannotCut) else "no piece fits either"
            release_frames(failure)
            return False
        self._piece_error = _PieceError(failure, error)
        return True

    def classify_error(self, step: Step, error: Exception) -> Fault | None:
        known, self._piece_error = self._piece_error, None
        if known is None or known.error is not error or not could_be_about_sizes(error):
            return None
        self._skips.why_whole = f"a piece raised {in_words(error)}"
        return self._skips.fault(step, self._batches.current, known.of_the_whole)

    # The backward pass.

    def _backward(self, original: _Original, loss: Tensor, /, *args: Any, **kwargs: Any) -> None:
        whole, self._whole = self._whole, None
        if whole is None:
            original(loss, *args, **kwargs)
            return
        marks = mark_gradients(self._groups or args[1].param_groups)
        try:
            original(loss, *args, **kwargs)
        except Exception as error:
            if (
                not self._reports.shortage.is_behind(error)
                or (rest := self._rest_of(loss, marks, whole, error)) is None
            ):
                raise
            original(rest, *args, **kwargs)
        else:
            if self._sizes.wary or whole > self._sizes.fits:
                self._sizes.whole_fitted(whole)
        finally:
            self._before = None  # it holds on to what the step has since replaced

    def _rest_of(self, loss: Tensor, marks: Marks, whole: int, error: Exception) -> Tensor | None:
        """A loss that gives the gradients which the failed pass has not written. The pieces replace its forward pass.

        Autograd adds to a parameter's gradient at one stroke, so each has either all of this batch's part or none.
        """
        batch, step, ddp = self._batches.current, self._undo.step, self._pieces.ddp
        if batch is None or step is None or getattr(ddp, "static_graph", False) or not self._shield.self_contained:
            return None
        reached = free_memory(error, self._module, [loss])
        if ddp is None and not marks[0]:  # nothing is lost by starting afresh, and there is more room
            self._trainer.optimizers[0].zero_grad()
        gradients = self._pieces.gradients(past_ddp=ddp is not None and ddp.require_backward_grad_sync)
        if (written := written_since(marks, gradients.parameters)) is None:
            return None
        all_are_used = ddp is not None and not ddp.find_unused_parameters
        expected = set(gradients.parameters if all_are_used else reached) - written

        def check(check_writes: Callable[[Combined], None], done: Combined) -> None:
            check_writes(done)
            if gradients.repeated & written or (all_are_used and any(each.grad is None for each in expected)):
                raise CannotCut("it is not certain which gradients the failed pass had written")

        try:
            rows, pieces = self._after_failure(batch, whole)
            with self._taken_back(batch) as check_writes:
                self._pieces.gather(batch, rows, pieces, error, partial(check, check_writes), gradients)
        except Exception as failure:
            if self._is_its_own(failure, error):
                self._skips.why_whole, self._piece_error = f"a piece raised {in_words(failure)}", None
            if ddp is None:
                return None
            gradients.found.clear()  # the other ranks wait for this one's gradients, and then hear of the fault
            step.own_fault = step.own_fault or self._skips.fault(step, batch, error)
        pending = [each for each in gradients.parameters if each in expected or each in gradients.found]
        pending = [each for each in pending if each not in written]
        return gradients.stand_in(loss, pending) * gradients.factor if pending else None

    # Replays.

    def splits(self, batch: Batch) -> bool:
        return self._pieces.splits(batch)

    def call(self, batch: Batch, factor: float, step: _Original, /, *args: Any) -> Any:
        self._whole = None
        return self._pieces.replay(batch, factor, step, *args) if self.splits(batch) else step(*args)
