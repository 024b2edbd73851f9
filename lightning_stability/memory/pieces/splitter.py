"""Running a step on the pieces of a batch, smaller and smaller until they fit, and combining what they give."""

import copy
import gc
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_stability.compat.held_logs import LogCall, holding_logs, set_step_value, step_value
from lightning_stability.compat.patching import replaced
from lightning_stability.compat.pytorch import BATCH_NORMS, collectives_made
from lightning_stability.memory.pieces.cutting import CannotSplit, Rows
from lightning_stability.memory.pieces.divisors import Divisors
from lightning_stability.memory.pieces.gradients import Gradients
from lightning_stability.memory.pieces.laws import LOSS, Law, Pass, declared_laws, merge
from lightning_stability.memory.pieces.measuring import MOST_ROWS, Measured, measure, without_batch_effects
from lightning_stability.memory.pieces.shortage import Shortage, free_memory
from lightning_stability.memory.pieces.sizes import Sizes, divide
from lightning_stability.state.forward import SavedForward
from lightning_stability.state.saved import SavedState, save_random_streams

Step = Callable[[Any], Any]

_FIRST_MEASURED = 3  # split batches; then ever more rarely, since an untrained model may hide what a mean goes by
_TOLERANCE, _TOLERANCE_IN_16_BITS = 1e-3, 3e-2  # relative; kernels round differently at different batch sizes
_LEAST_KEPT = 0.5  # of the rows. If more do not fit, the fault is not in a few samples


@dataclass
class Combined:
    """What the pieces of a batch have given.

    Attributes:
        logs: The calls of ``self.log``, which are yet to be made.
        rows: They may have been collated anew.
        piece: The most rows in one.
        lost: The rows that fit in no piece.
    """

    output: Any
    logs: list[LogCall]
    rows: Rows
    piece: int
    pieces: int
    lost: list[int] = field(default_factory=list)

    @property
    def kept(self) -> list[int]:
        return [row for row in range(self.rows.count) if row not in self.lost]


class _Backward:
    """In place of ``Gradients``, where those of each piece are reduced at once and cannot be corrected later."""

    def __init__(self, backward: Callable[[Tensor], None] | None, correction: float = 1.0) -> None:
        self._backward, self.correction = backward, correction

    def add(self, loss: Tensor, weight: float) -> None:
        if self._backward is not None:
            self._backward(loss.to(torch.promote_types(loss.dtype, torch.float32)) * (weight * self.correction))

    def clear(self) -> None:
        torch.clear_autocast_cache()  # of casts of the weights that have no graph

    def correct(self, by: float) -> None:
        self.correction = by


class Splitter:
    """For the batches of one loader.

    Args:
        together: All ranks make its passes, which may therefore communicate.

    Attributes:
        measured: How the step's values combine.
        guessed: The loss's law could not be measured, and is in doubt.
    """

    def __init__(
        self, trainer: Trainer, sizes: Sizes, saved: SavedForward, shortage: Shortage, *, together: bool = False
    ) -> None:
        self._apart = trainer.world_size > 1 and not together
        self._trainer, self.sizes, self._saved, self._shortage = trainer, sizes, saved, shortage
        self.measured = Measured()
        self._batches, self._measure_at = 0, 1
        self.guessed = self._eager = False  # pieces leave compiled code only if it hides a divisor

    def run(
        self,
        step: Step,
        rows: Rows,
        pieces: int,
        gradients: Gradients | None = None,
        *,
        keep: bool = True,
        check: Callable[[Combined], None] = lambda combined: None,
    ) -> Combined:
        """If this raises, as ``check`` may, or is not to ``keep`` it, the step leaves no trace."""
        sizes, before, saved = self.sizes, copy.copy(self.sizes), self._saved.save_all()
        kept, collected, self._batches = list(range(rows.count)), False, self._batches + 1
        try:
            if self._batches >= self._measure_at:
                self._measure_at = self._batches + 1 if self._batches < _FIRST_MEASURED else 2 * self._batches
                self._measure(step, rows, -(-rows.count // pieces), saved)
            while True:
                parts, unfit = divide(kept, pieces), list[list[int]]()
                if (combined := self._attempt(step, rows, parts, gradients, unfit)) is not None:
                    combined.lost = [row for row in range(rows.count) if row not in kept]
                    sizes.piece_fitted(rows.size_of(combined.piece), combined.piece)
                    check(combined)
                    saved = SavedState() if keep else saved
                    return combined
                saved.restore()
                if not unfit:
                    continue
                if (failed := len(unfit[-1])) > 1:
                    sizes.piece_failed(rows.size_of(failed), failed)
                    pieces = max(pieces + 1, sizes.pieces(rows.size_of(len(kept)), len(kept)))
                    continue
                if (unpadded := rows.unpadded()) is not None:
                    rows = unpadded
                    continue
                if not collected:  # before any row is given up
                    gc.collect()
                    collected = True
                    continue
                kept = [row for row in kept if [row] not in unfit]
                if len(kept) < _LEAST_KEPT * rows.count:
                    raise CannotSplit("most of its rows do not fit even alone")
                vars(sizes).update(vars(before))  # those rows were why larger pieces failed
                pieces = sizes.pieces(rows.size_of(len(kept)), len(kept))
        finally:
            saved.restore()

    def run_once(self, step: Step, rows: Rows, gradients: Gradients) -> Combined:
        """For a replay, which learns nothing and has its own way back."""
        parts = divide(list(range(rows.count)), self.sizes.pieces(rows.size, rows.count))
        combined = self._attempt(step, rows, parts, gradients, None)
        assert combined is not None
        return combined

    def run_together(
        self, step: Step, rows: Rows, pieces: int, fewest: int, backward: Callable[[Tensor], None], *, measuring: bool
    ) -> Combined:
        """With the same passes on all ranks, whose batches have the ``fewest`` rows or more. It catches nothing.

        A first round without a graph finds out what the loss is divided by in all.
        """
        module, parts, dry = self._trainer.lightning_module, divide(list(range(rows.count)), pieces), _Backward(None)
        saved = SavedState([self._saved.save_all(), save_random_streams(self._trainer.strategy.root_device)])
        self._eager = True  # no rank can start again by itself
        with torch.no_grad():
            if measuring and (count := min(-(-fewest // pieces), MOST_ROWS)) > 1:
                with without_batch_effects(module):
                    measure(partial(self._pass, step, rows), fewest, count, self.measured, self._tolerance)
                saved.restore()
            self._attempt(step, rows, parts, dry, None)
        saved.restore()
        combined = self._attempt(step, rows, parts, _Backward(backward, dry.correction), None)
        assert combined is not None
        return combined

    @property
    def _tolerance(self) -> float:
        return _TOLERANCE if str(self._trainer.precision).startswith(("32", "64")) else _TOLERANCE_IN_16_BITS

    def _attempt(
        self,
        step: Step,
        rows: Rows,
        parts: list[list[int]],
        gradients: Gradients | _Backward | None,
        unfit: list[list[int]] | None,
    ) -> Combined | None:
        """After a single row that fails it goes on, only to find the others. With none, it is just to be made again."""
        passes, weights = list[Pass](), _Weights(self.measured.laws.get(LOSS), sum(map(len, parts)))
        if gradients is not None:
            gradients.clear()
        for part in parts:
            run = None
            try:
                run = self._pass(step, rows, part)
                if unfit is not None and not self._eager and self.measured.uneven_sites() - run.reductions.keys():
                    self._eager = True
                    return None
                if gradients is not None and (loss := _loss_of(run)) is not None:
                    gradients.add(loss, weights.add(run, loss))
                loss = None
                run.drop_graphs()
                passes.append(run)
                continue
            except Exception as error:
                if unfit is None or not self._shortage.is_behind(error):
                    raise
                loss = None
                free_memory(error, self._trainer.lightning_module, [] if run is None else [_loss_of(run)])
            unfit.append(part)
            if len(part) > 1 or len(unfit) > (1 - _LEAST_KEPT) * rows.count or rows.unpadded() is not None:
                break
        if unfit:
            return None
        if gradients is not None:
            gradients.correct(weights.correction)
        self.measured.inexact |= {LOSS} if weights.trained else set()
        self.guessed |= weights.guessed
        per_epoch = {("logs", key) for run in passes for key, call in run.logs.items() if _is_for_the_epoch(call)}
        self.measured.inexact -= per_epoch
        laws = declared_laws(passes) | self.measured.laws | ({} if weights.law is None else {LOSS: weights.law})
        values = merge(laws, [(run, run.values) for run in passes])
        logs = _logs_of(passes, values, None if (ran := sum(map(len, parts))) == rows.count else ran)
        return Combined(values["output"], logs, rows, len(parts[0]), len(parts))

    def _pass(self, step: Step, rows: Rows, part: list[int]) -> Pass:
        data, several = rows.of(part), self._apart
        collectives = collectives_made() if several else 0
        with ExitStack() as stack:
            if len(part) == 1:
                _let_single_values_through(self._trainer.lightning_module, stack)
            if self._eager:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            held = stack.enter_context(holding_logs(self._trainer))
            with (divisors := Divisors()):
                output = step(data)
        if several and collectives_made() > collectives:
            raise CannotSplit("the step communicates with the other ranks")
        numbers = defaultdict[str, Iterator[int]](itertools.count)
        logs = {(call.name, next(numbers[call.name])): call for call in held}
        shown = {key: step_value(c.value) if isinstance(c.value, Metric) else c.value for key, c in logs.items()}
        batch_sizes = {key: call.options["batch_size"] for key, call in logs.items()}
        return Pass(len(part), {"output": output, "logs": shown, "batch_sizes": batch_sizes}, logs, divisors.found)

    def _measure(self, step: Step, rows: Rows, piece: int, saved: SavedState) -> None:
        """Without a graph if the step allows it. Where it cannot be done, each law is guessed."""
        module, count = self._trainer.lightning_module, min(max(2, piece), MOST_ROWS)
        streams, modes = save_random_streams(self._trainer.strategy.root_device), [torch.no_grad, nullcontext]
        while count > 1 and modes:
            try:
                with without_batch_effects(module), modes[0]():
                    measure(partial(self._pass, step, rows), rows.count, count, self.measured, self._tolerance)
                return
            except CannotSplit:
                raise
            except Exception as error:
                count, modes = (-(-count // 2), modes) if self._shortage.is_behind(error) else (count, modes[1:])
                free_memory(error, module)
            finally:
                torch.clear_autocast_cache()  # or the pieces would use casts of the weights that have no graph
                SavedState([saved, streams]).restore()


class _Weights:
    """Those of the pieces' losses. What a mean divides by in all is known only at the end, and is estimated first."""

    def __init__(self, law: Law | None, rows: int) -> None:
        self.law, self._rows = law, rows
        self._estimate = self._total = 0.0
        self.trained = self.guessed = False

    def add(self, run: Pass, loss: Tensor) -> float:
        self.guessed |= self.law is None and not run.is_plain_to_see(loss)
        law = self.law = self.law or run.guess(loss)
        if law.kind != "mean":
            return 1.0
        weight = run.weight(law, loss)
        self._estimate = self._estimate or self._rows * max(law.per_row, weight / run.rows) or 1.0
        self._total += weight
        self.trained |= law.site in run.reductions and run.reductions[law.site].trained
        return weight / self._estimate

    @property
    def correction(self) -> float:
        return self._estimate / self._total if self._total else 1.0


def _is_for_the_epoch(call: LogCall) -> bool:
    """A metric's value for one batch is then never shown."""
    return isinstance(call.value, Metric) and not call.options["on_step"]


def _loss_of(run: Pass) -> Tensor | None:
    loss = output.get("loss") if isinstance(output := run.values["output"], dict) else None
    return loss if isinstance(loss, Tensor) else None


def _logs_of(passes: list[Pass], values: dict[str, Any], rows: int | None) -> list[LogCall]:
    """``rows`` is the size of a batch that has lost some."""
    calls = []
    for key, call in {key: call for run in passes for key, call in run.logs.items()}.items():
        size = values["batch_sizes"][key]
        options = call.options | {"batch_size": rows if size is None else round(float(size))}
        if isinstance(value := call.value, Metric):
            set_step_value(value, values["logs"][key])
        calls.append(call._replace(value=value if isinstance(value, Metric) else values["logs"][key], options=options))
    return calls


def _let_single_values_through(module: nn.Module, stack: ExitStack) -> None:
    """BatchNorm refuses to train on one value for each channel. It uses its running statistics for that."""

    def check(norm: nn.Module, inputs: tuple[Any, ...]) -> None:
        if inputs and inputs[0].numel() == norm.num_features:
            stack.enter_context(replaced(norm, "training", False))

    for part in module.modules():
        if isinstance(part, BATCH_NORMS) and part.training:
            stack.enter_context(part.register_forward_pre_hook(check))
