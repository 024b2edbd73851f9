"""Running ``training_step`` in pieces, for the gradients that the whole batch would have given.

A split batch waits for the device in each piece. In the middle of an accumulation window, it needs room for one more
set of gradients.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from lightning_stability.compat.held_logs import make_logs
from lightning_stability.compat.loop import as_training_step, zero_gradients_early
from lightning_stability.compat.precision import scaler_of
from lightning_stability.incidents.reporter import Reporter
from lightning_stability.memory.pieces.cutting import CannotSplit, Rows
from lightning_stability.memory.pieces.gradients import Gradients
from lightning_stability.memory.pieces.reports import Reports
from lightning_stability.memory.pieces.splitter import Combined, Splitter
from lightning_stability.replay.batch import Batch
from lightning_stability.replay.runner import Runner
from lightning_stability.state.forward import SavedForward
from lightning_stability.state.saved import save_random_streams
from lightning_stability.tensors.rows import Cutter


class TrainingPieces:
    """Each rank splits its own batches, and the others notice nothing.

    Attributes:
        ddp: The module's wrapper, if it has that one.
    """

    def __init__(self, runner: Runner, reporter: Reporter, reports: Reports) -> None:
        trainer = self._trainer = runner.trainer
        self._runner, self._reporter, self._reports = runner, reporter, reports
        self.sizes, self._cutter = reports.sizes("train"), Cutter()
        saved = SavedForward(trainer, runner.frozen.to_undo_steps)
        self._splitter = Splitter(trainer, self.sizes, saved, reports.shortage)
        self.ddp: Any = model if isinstance(model := trainer.strategy.model, DistributedDataParallel) else None

    def rows(self, batch: Batch, size: float, *, intact: bool = True) -> Rows:
        """A batch that the step has written to is no longer ``intact``."""
        if not (self._runner.possible and self._runner.self_contained() and batch.replayable):
            raise CannotSplit("training_step cannot be run twice on a batch in this fit")
        return Rows(self._trainer, self._cutter if intact else None, batch.fresh_arguments()["batch"], batch.draw, size)

    def gradients(self, *, past_ddp: bool) -> Gradients:
        scale = 1.0 if (scaler := scaler_of(self._trainer)) is None else scaler.get_scale()
        return Gradients(self._trainer, scale / self._trainer.accumulate_grad_batches, past_ddp=past_ddp)

    def forward(self, batch: Batch, rows: Rows, pieces: int, error: Exception | None) -> Any:
        """In place of ``training_step``. ``error`` is that of the whole batch, if it was tried."""
        zero_gradients_early(self._trainer)
        gradients = self.gradients(past_ddp=getattr(self.ddp, "static_graph", False))  # which counts every hook
        with gradients.gathering():
            done = self._splitter.run(self._step_of(batch), rows, pieces, gradients)
        make_logs(self._trainer, done.logs)
        self._report(batch, done, error)
        if done.lost:
            draw = batch.draw and batch.draw.of_rows(done.kept)
            self._runner.batches.current = batch.with_data(done.rows.of(done.kept), draw)
        return _with_stand_in(done.output, gradients)

    def gather(
        self, batch: Batch, rows: Rows, pieces: int, gradients: Gradients, error: Exception, check: Callable[[], None]
    ) -> None:
        """For a batch whose forward pass stands: only the ``gradients`` are left of this, unless ``check`` raises."""
        streams = save_random_streams(self._runner.ranks.device)
        try:
            batch.random_state.restore()
            with gradients.gathering(), gradients.counting_writes():
                done = self._splitter.run(self._step_of(batch), rows, pieces, gradients, keep=False)
        finally:
            streams.restore()
        check()
        self._report(batch, done, error)

    def splits(self, batch: Batch) -> bool:
        """Whether a replay of it is made in pieces. That gets no second try, so whatever is not known to fit is."""
        return self.sizes.short_of_room and (sum(batch.sizes) or 1) > self.sizes.fits

    def replay(self, batch: Batch, factor: float, whole: Callable[..., Any], data: Any, /, *others: Any) -> Any:
        """In place of ``whole``, which is ``training_step``, with a loss that will be multiplied by ``factor``."""
        try:
            size = sum(batch.sizes) or 1
            rows = Rows(self._trainer, self._cutter, data, batch.draw, size)
        except CannotSplit:
            return whole(data, *others)
        gradients = Gradients(self._trainer, factor, past_ddp=self.ddp is not None)
        with gradients.gathering():
            done = self._splitter.run_once(partial(self._step, others), rows, gradients)
        make_logs(self._trainer, done.logs)
        return _with_stand_in(done.output, gradients)

    def _step_of(self, batch: Batch) -> Callable[[Any], Any]:
        return partial(self._step, tuple(value for name, value in batch.tree.build().items() if name != "batch"))

    def _step(self, others: tuple[Any, ...], data: Any) -> Any:
        with as_training_step(self._trainer):
            return as_mapping(self._trainer.lightning_module.training_step(data, *others))

    def _report(self, batch: Batch, done: Combined, error: Exception | None) -> None:
        with self._reporter.surviving("report a split batch"):
            where = f"batch {batch.index} of epoch {self._trainer.current_epoch}"
            self._reports.split("train", where, batch.data, self._splitter, done, error)


def as_mapping(output: Any) -> Any:
    return {"loss": output} if isinstance(output, Tensor) else dict(output) if isinstance(output, Mapping) else output


def _with_stand_in(output: Any, gradients: Gradients) -> Any:
    loss = output.get("loss") if isinstance(output, dict) else None
    return output | {"loss": gradients.stand_in(loss)} if isinstance(loss, Tensor) else output
