"""Pieces where a pass needs all ranks, as under FSDP. The step is undone, and all run it again in equally many.

No row is left out, and a batch that fits only in pieces is not replayed for a cause or a trial.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from lightning_stability.compat.held_logs import make_logs
from lightning_stability.engine.guard import Guard, RanAgain
from lightning_stability.engine.step import Step
from lightning_stability.engine.undo import Undo
from lightning_stability.incidents.reporter import Reporter
from lightning_stability.memory.out_of_memory import OutOfMemory
from lightning_stability.memory.pieces.cutting import Rows
from lightning_stability.memory.pieces.reports import Reports
from lightning_stability.memory.pieces.sizes import Sizes
from lightning_stability.memory.pieces.splitter import Combined, Splitter
from lightning_stability.memory.pieces.training import refuse_lawless_state
from lightning_stability.replay.batch import Batch
from lightning_stability.replay.parts.attempts import as_mapping
from lightning_stability.replay.rerun import Rerun
from lightning_stability.replay.runner import Runner
from lightning_stability.state.attributes import SavedAttributes
from lightning_stability.state.forward import SavedShallow, Savepoint
from lightning_stability.tensors.devices import is_out_of_memory
from lightning_stability.tensors.rows import CannotCut

_RETRY_FEWER = 16  # steps that are split before half as many pieces are tried; a try that fails costs part of a pass


class PiecesTogether(Guard):
    """Each batch is still tried whole first: no rank can tell the others in time that its own is too large."""

    order = -2
    _before_step: SavedShallow

    def __init__(self, runner: Runner, undo: Undo, reporter: Reporter, reports: Reports) -> None:
        self._runner, self._ranks, self._batches, self._trainer = runner, runner.ranks, runner.batches, runner.trainer
        self._undo, self._reporter, self._reports = undo, reporter, reports
        saved = Savepoint(runner.trainer, runner.frozen)
        self._splitter = Splitter(runner.trainer, Sizes(), saved, reports.shortage, together=True)
        self._pieces, self._steps = 2, 0

    def before_step(self, step: Step) -> None:
        self._before_step = SavedShallow(self._trainer.lightning_module)

    def run_again(self, step: Step) -> RanAgain | None:
        fault, ranks, batches = step.fault, self._ranks, self._batches.known
        if not isinstance(fault, OutOfMemory) or not self._runner.possible or not self._runner.needs_lockstep():
            return None
        self._batches.keep_large_ones()
        if not ranks.all((rows := self._rows(batches)) is not None) or rows is None:
            return None
        fewest = list(map(min, zip(*ranks.gather([each.count for each in rows]), strict=True)))
        cut = {batch.index: (each, least) for batch, each, least in zip(batches, rows, fewest, strict=True)}
        self._steps += 1
        pieces = max(2, self._pieces // 2) if self._steps % _RETRY_FEWER == 0 else self._pieces
        with self._undo.running_again(), ExitStack() as stack:
            if len(batches) > 1:  # hooks have run between them, and do not run again
                stack.callback(SavedAttributes([self._trainer.lightning_module]).restore)
            self._before_step.restore()
            made = self._fitting(batches, cut, pieces) if max(fewest) > 1 else None
        if made is None:
            return None
        rerun, in_pieces = made
        if fault.rank == ranks.rank and (index := step.raised_in) is not None:
            with self._reporter.surviving("report a split batch"):
                where, data = f"batch {index} of epoch {self._trainer.current_epoch}", in_pieces.data[index]
                self._reports.split("train", where, data, cut[index][0], in_pieces.done[index], fault.error)
        return RanAgain(rerun, batches)

    def _rows(self, batches: list[Batch]) -> list[Rows] | None:
        def rows_of(batch: Batch) -> Rows:
            data, size = batch.fresh_arguments()["batch"], sum(batch.sizes) or 1
            rows = Rows(self._batches.source, data, batch.draw, size, intact=batch.intact)
            if not rows.subsets.proven:  # no rank's gradients are its own, so they cannot be measured
                rows.collate_anew("it is not certain what belongs to each row")
            return rows

        try:
            return None if self._batches.forgotten else list(map(rows_of, batches))
        except Exception as error:
            if not (isinstance(error, CannotCut) or is_out_of_memory(error)):
                raise
            return None

    def _fitting(
        self, batches: list[Batch], cut: dict[int, tuple[Rows, int]], pieces: int
    ) -> "tuple[Rerun, _InPieces] | None":
        """Twice as many each time, until they fit on all ranks."""
        runner, accumulate = self._runner, self._trainer.accumulate_grad_batches
        while True:
            in_pieces = _InPieces(runner, self._splitter, cut, pieces, measuring=self._steps.bit_count() == 1)
            if (rerun := runner.run_for_update(batches, accumulate, lockstep=True, in_pieces=in_pieces)) is not None:
                self._pieces = pieces
                return rerun, in_pieces
            if not runner.ran_out_of_memory or pieces >= max(least for _, least in cut.values()):
                return None
            pieces *= 2


class _InPieces:
    """For one rerun of a step. ``cut`` has the rows of each batch, and the fewest that it has on any rank.

    How the step's values combine is worth ``measuring`` at first, and then ever more rarely.
    """

    def __init__(
        self, runner: Runner, splitter: Splitter, cut: dict[int, tuple[Rows, int]], pieces: int, *, measuring: bool
    ) -> None:
        self._measuring = measuring
        self._runner, self._splitter, self._cut, self._pieces = runner, splitter, cut, pieces
        self.data: dict[int, object] = {}
        self.done: dict[int, Combined] = {}

    def splits(self, batch: Batch) -> bool:
        return True

    def call(self, batch: Batch, factor: float, whole: Callable[..., Any], /, *args: Any) -> Any:
        """Each piece has had its backward pass by the end, so the loss that is returned leads nowhere."""
        trainer, (rows, fewest) = self._runner.trainer, self._cut[batch.index]

        def step(data: Any) -> Any:
            return as_mapping(whole(data, *args[1:]))

        def backward(loss: Tensor) -> None:
            with torch.autocast(trainer.strategy.root_device.type, enabled=False):
                trainer.strategy.backward(loss / trainer.accumulate_grad_batches, trainer.optimizers[0])

        done = self._splitter.run_together(
            step, rows, min(self._pieces, fewest), fewest, backward, measuring=self._measuring
        )
        refuse_lawless_state(done)
        self.data[batch.index], self.done[batch.index] = args[0], done
        make_logs(trainer, done.logs)
        loss = done.output.get("loss") if isinstance(done.output, dict) else None
        return done.output | {"loss": loss.detach().requires_grad_()} if isinstance(loss, Tensor) else done.output
