"""Running a step on the pieces of a batch, smaller and smaller until they fit, and combining what they give."""

import copy
import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torchmetrics import Metric

from lightning_stability.compat.held_logs import LogCall, set_step_value
from lightning_stability.diagnosis.exceptions import could_be_about_sizes
from lightning_stability.memory.pieces.cutting import Rows
from lightning_stability.memory.pieces.shortage import Shortage, free_memory
from lightning_stability.memory.pieces.sizes import Sizes, divide
from lightning_stability.replay.parts.attempts import Attempts, Step
from lightning_stability.replay.parts.gradients import Gradients
from lightning_stability.replay.parts.judging import Measured
from lightning_stability.replay.parts.laws import GRADIENT, LOSS, Law, Laws, Pass, Path, declared_laws, merge
from lightning_stability.replay.parts.measuring import MOST_ROWS, measure, measure_what_fits
from lightning_stability.replay.parts.writes import commit_writes
from lightning_stability.state.forward import Savepoint
from lightning_stability.state.saved import save_random_streams
from lightning_stability.state.writes import Write
from lightning_stability.tensors.rows import CannotCut
from lightning_stability.util.quoting import in_words

_FIRST_MEASURED = 3  # split batches; then ever more rarely, since an untrained model may hide what a mean goes by
_LEAST_KEPT = 0.5  # of the rows. If more do not fit, the fault is not in a few samples


@dataclass
class Combined:
    """What the pieces of a batch have given.

    Attributes:
        logs: The calls of ``self.log``, which are yet to be made.
        piece: The most rows in one.
        laws: By which its values were combined.
        writes: What the step has written in any piece; and of those, the ``unproven`` ones, which may not add up.
        loss_guessed: How the loss reduces could not be measured, and is in doubt.
        lost: The rows that fit in no piece.
    """

    output: Any
    logs: list[LogCall]
    piece: int
    pieces: int
    laws: Laws
    writes: list[Write]
    unproven: list[Write]
    loss_guessed: bool
    lost: list[int] = field(default_factory=list)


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
        is_score: In validation, tells the logged values that must add up. Others are made NaN if they do not.
    """

    def __init__(
        self,
        trainer: Trainer,
        sizes: Sizes,
        savepoint: Savepoint,
        shortage: Shortage,
        *,
        together: bool = False,
        is_score: Callable[[str], bool] = bool,
    ) -> None:
        self._apart = trainer.world_size > 1 and not together
        self._trainer, self.sizes, self._savepoint, self._shortage = trainer, sizes, savepoint, shortage
        self._measured = {True: Measured(), False: Measured()}  # by whether the way to make pieces is proven
        self._is_score = is_score
        self._unmeasurable: set[Path] = set()
        self._batches, self._measure_at = 0, 1
        self._eager = together  # pieces leave compiled code if it hides a divisor, and no rank can start again alone

    def run(
        self, step: Step, rows: Rows, pieces: int, check: Callable[[Combined], None], gradients: Gradients | None = None
    ) -> Combined:
        """If this raises, as ``check`` may, the step leaves no trace."""
        self._savepoint.save()
        self._batches += 1
        try:
            due = self._batches >= self._measure_at
            failure = self._measure(step, rows, range(rows.count), pieces, gradients) if due else None
            if self.give_up_an_unproven_cut(rows, gradients, failure) and (due or not self._measured[True].known):
                self._measure(step, rows, range(rows.count), pieces, gradients)
            if due:
                self._measure_at = self._batches + 1 if self._batches < _FIRST_MEASURED else 2 * self._batches
            check(combined := self._fitting(step, rows, pieces, gradients))
        except BaseException:
            self._savepoint.restore()
            raise
        finally:
            self._savepoint.release()
        return combined

    def run_once(self, step: Step, rows: Rows, gradients: Gradients) -> Combined:
        """For a replay, which learns nothing and has its own way back."""
        self._savepoint.save()
        parts = divide(list(range(rows.count)), self.sizes.pieces(rows.size, rows.count))
        combined = self._attempt(step, rows, parts, gradients, None)
        self._savepoint.release()
        assert combined is not None
        return combined

    def run_together(
        self, step: Step, rows: Rows, pieces: int, fewest: int, backward: Callable[[Tensor], None], *, measuring: bool
    ) -> Combined:
        """With the same passes on all ranks, whose batches have the ``fewest`` rows or more. It catches nothing.

        A first round without a graph finds out what the loss is divided by in all.
        """
        parts, dry = divide(list(range(rows.count)), pieces), _Backward(None)
        streams = save_random_streams(self._trainer.strategy.root_device)
        self._savepoint.save()
        with torch.no_grad():
            if measuring and (size := min(-(-fewest // pieces), MOST_ROWS)) > 1:
                measure(self._attempts(step, rows), range(fewest), size, self._measured[True])
            self._attempt(step, rows, parts, dry, None)
        self._savepoint.restore()
        streams.restore()
        combined = self._attempt(step, rows, parts, _Backward(backward, dry.correction), None)
        self._savepoint.release()
        assert combined is not None
        return combined

    def give_up_an_unproven_cut(
        self, rows: Rows, gradients: Gradients | None, failure: Exception | None = None
    ) -> bool:
        """Return whether the rows are now collated anew. ``failure`` is what kept the cut from being measured."""
        if rows.subsets.proven or self._measured[False].prove_the_cut(
            training=gradients is not None, matters=self._is_score
        ):
            return False
        if failure is None:
            rows.collate_anew("its parts could not be shown to add up")
        elif self._shortage.is_behind(failure):
            rows.collate_anew("no two of its rows fit together, as they must to be measured")
        elif rows.can_be_collated or could_be_about_sizes(failure):
            rows.collate_anew(f"a piece raised {in_words(failure)}")
        else:
            raise failure  # a bug, or bad data, that the whole batch did not get as far as
        return True

    def _fitting(self, step: Step, rows: Rows, pieces: int, gradients: Gradients | None) -> Combined:
        sizes, before = self.sizes, copy.copy(self.sizes)
        kept, collected = list(range(rows.count)), False
        while True:
            unfit = list[list[int]]()
            combined = self._attempt(step, rows, divide(kept, pieces), gradients, unfit)
            if combined is not None and combined.laws.guessed <= self._unmeasurable:
                combined.lost = [row for row in range(rows.count) if row not in kept]
                sizes.piece_fitted(rows.size_of(combined.piece), combined.piece)
                return combined
            self._savepoint.restore()
            if combined is not None:  # the step has given or written something new
                self._unmeasurable |= combined.laws.guessed
                self._measure(step, rows, kept, pieces, gradients, every_row=True)
            elif not unfit:
                continue
            elif (failed := len(unfit[-1])) > 1:
                sizes.piece_failed(rows.size_of(failed), failed)
                pieces = max(pieces + 1, sizes.pieces(rows.size_of(len(kept)), len(kept)))
            elif rows.has_padding() or not rows.subsets.may_drop:
                rows.collate_anew("a row does not fit even alone")
            elif not collected:  # before any row is given up
                gc.collect()
                collected = True
            else:
                kept = [row for row in kept if [row] not in unfit]
                if len(kept) < _LEAST_KEPT * rows.count:
                    raise CannotCut("most of its rows do not fit even alone")
                vars(sizes).update(vars(before))  # those rows were why larger pieces failed
                if GRADIENT not in self._measured[True].known:  # and why the measurement did
                    self._measured[True], self._unmeasurable = Measured(), set()
                pieces = sizes.pieces(rows.size_of(len(kept)), len(kept))

    def _attempts(self, step: Step, rows: Rows) -> Attempts:
        return Attempts(self._trainer, step, rows.subsets, self._savepoint, self._apart, self._eager)

    def _attempt(
        self,
        step: Step,
        rows: Rows,
        parts: list[list[int]],
        gradients: Gradients | _Backward | None,
        unfit: list[list[int]] | None,
    ) -> Combined | None:
        """After a single row that fails it goes on, only to find the others. With none, it is just to be made again."""
        measured, attempts, passes = self._measured[rows.subsets.proven], self._attempts(step, rows), list[Pass]()
        weights = _Weights(measured.known.get(GRADIENT) or measured.known.get(LOSS), sum(map(len, parts)))
        losses: list[Tensor] = []  # that of the pass in hand

        def backward(run: Pass) -> None:
            if gradients is not None and run.loss is not None:
                losses.append(run.loss)
                gradients.add(run.loss, weights.add(run, run.loss))

        if gradients is not None:
            gradients.clear()
        for part in parts:
            try:
                passes.append(attempts.run(part, backward))
            except Exception as error:
                if unfit is None or not self._shortage.is_behind(error):
                    raise
                free_memory(error, self._trainer.lightning_module, losses)
                unfit.append(part)
                if len(part) > 1 or len(unfit) > (1 - _LEAST_KEPT) * rows.count or rows.has_padding():
                    break
            else:
                if unfit is not None and not self._eager and measured.uneven_sites() - passes[-1].reductions.keys():
                    self._eager = True
                    return None
            losses.clear()
        if unfit:
            return None
        if gradients is not None:
            gradients.correct(weights.correction)
        return _combined(passes, measured, weights, rows.count)

    def _measure(
        self,
        step: Step,
        rows: Rows,
        kept: Sequence[int],
        pieces: int,
        gradients: Gradients | None,
        *,
        every_row: bool = False,
    ) -> Exception | None:
        def is_shortage(error: Exception) -> bool:
            if no_room := self._shortage.is_behind(error):
                free_memory(error, self._trainer.lightning_module)
            return no_room

        known, piece = self._measured[rows.subsets.proven], -(-len(kept) // pieces)
        return measure_what_fits(
            self._attempts(step, rows), kept, piece, known, gradients, is_shortage, every_row=every_row
        )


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


def _combined(passes: list[Pass], measured: Measured, weights: _Weights, count: int) -> Combined:
    """It makes their writes."""
    known = declared_laws(passes) | measured.known | ({} if weights.law is None else {LOSS: weights.law})
    laws = Laws(known, dict(measured.misses))
    values = merge(laws, [(run, run.values) for run in passes])
    if measured.sites:  # a loss term that joins later has not been measured
        laws.guessed |= {("reductions", site) for run in passes for site in run.reductions.keys() - measured.sites}
    unproven, writes = commit_writes(passes, laws), [write for run in passes for write in run.writes]
    ran = sum(run.rows for run in passes)
    logs = _logs_of(passes, values, None if ran == count else ran)
    in_doubt = GRADIENT not in measured.known and (weights.guessed or weights.trained or _has_rival_weights(passes))
    return Combined(values["output"], logs, passes[0].rows, len(passes), laws, writes, unproven, in_doubt)


def _has_rival_weights(passes: list[Pass]) -> bool:
    """Whether the loss may go by a count other than its rows, which only the gradients could have told."""
    if all(run.loss is None or run.is_plain_to_see(run.loss) for run in passes):
        return False
    by_site = [
        [(run.reductions[site].divisor or 0, run.rows) for run in passes if site in run.reductions]
        for site in passes[0].reductions
    ]
    return any(len({count for count, _ in each}) > 1 < len({count / rows for count, rows in each}) for each in by_site)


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
