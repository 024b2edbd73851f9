"""Running ``training_step`` in pieces, for the gradients that the whole batch would have given.

A split batch waits for the device in each piece. In the middle of an accumulation window, it needs room for one more
set of gradients.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from lightning_stability.compat.held_logs import make_logs
from lightning_stability.compat.loop import zero_gradients_early
from lightning_stability.compat.precision import scaler_of
from lightning_stability.incidents.reporter import Reporter
from lightning_stability.memory.pieces.cutting import Rows
from lightning_stability.memory.pieces.reports import Reports
from lightning_stability.memory.pieces.splitter import Combined, Splitter
from lightning_stability.replay.batch import Batch
from lightning_stability.replay.parts.attempts import training_step_of
from lightning_stability.replay.parts.gradients import Gradients
from lightning_stability.replay.runner import Runner
from lightning_stability.state.forward import Savepoint
from lightning_stability.state.writes import Write
from lightning_stability.tensors.rows import CannotCut


class TrainingPieces:
    """Each rank splits its own batches, and the others notice nothing.

    Attributes:
        ddp: The module's wrapper, if it has that one.
    """

    def __init__(self, runner: Runner, reporter: Reporter, reports: Reports) -> None:
        trainer = self._trainer = runner.trainer
        self._runner, self._reporter, self._reports = runner, reporter, reports
        self.sizes, self._source = reports.sizes("train"), runner.batches.source
        self._splitter = Splitter(trainer, self.sizes, Savepoint(trainer, runner.frozen), reports.shortage)
        self.ddp: Any = model if isinstance(model := trainer.strategy.model, DistributedDataParallel) else None

    def rows(self, batch: Batch, size: float, *, intact: bool = True) -> Rows:
        """A batch that the step has written to is no longer ``intact``."""
        if not (self._runner.possible and self._runner.self_contained() and batch.replayable):
            raise CannotCut("training_step cannot be run twice on a batch in this fit")
        return Rows(self._source, batch.fresh_arguments()["batch"], batch.draw, size, intact=intact)

    def gradients(self, *, past_ddp: bool) -> Gradients:
        scale = 1.0 if (scaler := scaler_of(self._trainer)) is None else scaler.get_scale()
        return Gradients(self._trainer, scale / self._trainer.accumulate_grad_batches, past_ddp=past_ddp)

    def forward(
        self, batch: Batch, rows: Rows, pieces: int, error: Exception | None, check: Callable[[Combined], None]
    ) -> Any:
        """In place of ``training_step``. ``error`` is that of the whole batch, if it was tried."""
        zero_gradients_early(self._trainer)
        gradients = self.gradients(past_ddp=getattr(self.ddp, "static_graph", False))  # which counts every hook
        done = self.gather(batch, rows, pieces, error, check, gradients)
        if done.lost:
            kept = [row for row in range(rows.count) if row not in done.lost]
            self._runner.batches.current = batch.with_data(
                rows.subsets.of(kept), batch.draw and batch.draw.of_rows(kept)
            )
        return _with_stand_in(done.output, gradients)

    def gather(
        self,
        batch: Batch,
        rows: Rows,
        pieces: int,
        error: Exception | None,
        check: Callable[[Combined], None],
        gradients: Gradients,
    ) -> Combined:
        """Run the pieces for their ``gradients``, and make their writes and logs, unless ``check`` raises."""

        def check_all(done: Combined) -> None:
            refuse_lawless_state(done)
            check(done)

        others = tuple(value for name, value in batch.tree.build().items() if name != "batch")
        with gradients.gathering():
            done = self._splitter.run(training_step_of(self._trainer, others), rows, pieces, check_all, gradients)
        make_logs(self._trainer, done.logs)
        with self._reporter.surviving("report a split batch"):
            where = f"batch {batch.index} of epoch {self._trainer.current_epoch}"
            self._reports.split("train", where, batch.data, rows, done, error)
        return done

    def splits(self, batch: Batch) -> bool:
        """Whether a replay of it is made in pieces. That gets no second try, so whatever is not known to fit is."""
        return self.sizes.short_of_room and (sum(batch.sizes) or 1) > self.sizes.fits

    def replay(self, batch: Batch, factor: float, whole: Callable[..., Any], data: Any, /, *others: Any) -> Any:
        """In place of ``whole``, which is ``training_step``, with a loss that will be multiplied by ``factor``."""
        gradients = Gradients(self._trainer, factor, past_ddp=self.ddp is not None)
        try:
            rows = Rows(self._source, data, batch.draw, sum(batch.sizes) or 1)
            self._splitter.give_up_an_unproven_cut(rows, gradients)
        except CannotCut:
            return whole(data, *others)
        with gradients.gathering():
            done = self._splitter.run_once(training_step_of(self._trainer, others), rows, gradients)
        make_logs(self._trainer, done.logs)
        return _with_stand_in(done.output, gradients)


def refuse_lawless_state(done: Combined) -> None:
    """A tensor that is written in place may be what the model learns from, as a queue of negatives is."""
    for write in done.unproven:
        if write.kind in ("tensor", "buffer"):
            raise CannotCut(f"what the step writes to {write.name} could not be shown to add up")


def refuse_traces(done: Combined, was_undone: Callable[[Write], bool]) -> None:
    """The whole batch may have written anywhere that its pieces do, before it ran out of memory."""
    for write in done.writes:
        if not was_undone(write):
            raise CannotCut(f"the step writes to {write.name}, which had not been saved")


def _with_stand_in(output: Any, gradients: Gradients) -> Any:
    loss = output.get("loss") if isinstance(output, dict) else None
    return output | {"loss": gradients.stand_in(loss)} if isinstance(loss, Tensor) else output
