"""Running a step on the micro-batches of a batch, smaller and smaller until they fit, and combining what they give."""

import copy
import gc
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from lightning_stability.diagnosis.exceptions import could_be_about_sizes
from lightning_stability.memory.micro_batches.cutting import Rows
from lightning_stability.memory.micro_batches.shortage import Shortage, free_memory
from lightning_stability.memory.micro_batches.sizes import Sizes, divide
from lightning_stability.replay.parts.combining import Combined, LossWeights, combine_parts
from lightning_stability.replay.parts.gradients import Gradients, widened
from lightning_stability.replay.parts.judging import Measured
from lightning_stability.replay.parts.measuring import MOST_ROWS, measure, measure_what_fits
from lightning_stability.replay.parts.reductions import GRADIENT, LOSS, Part, Path
from lightning_stability.replay.parts.running import PartRunner
from lightning_stability.replay.parts.tracking import WriteTracker
from lightning_stability.state.savepoint import Depth
from lightning_stability.tensors.rows import CannotCut
from lightning_stability.util.quoting import in_words

_FIRST_MEASURED = 3  # split batches; then ever more rarely, since an untrained model may hide what a mean goes by
_MOST_UNMEASURED = 200  # split batches in a row, since a term's weight may rise from zero at any time
_LEAST_KEPT = 0.5  # of the rows. If more do not fit, the fault is not in a few samples


Check = Callable[[Combined], None]
"""Raises ``CannotCut`` if what the micro-batches have given must not count."""


class _Backward:
    """In place of ``Gradients``, where those of each micro-batch are reduced at once and cannot be corrected later."""

    def __init__(self, backward: Callable[[Tensor], None] | None, correction: float = 1.0) -> None:
        self._backward, self.correction = backward, correction

    def add(self, loss: Tensor, weight: float) -> None:
        if self._backward is not None:
            self._backward(widened(loss) * (weight * self.correction))

    def clear(self) -> None:
        torch.clear_autocast_cache()  # of casts of the weights that have no graph


class Splitter:
    """For the batches of one loader.

    Args:
        together: All ranks make its passes, which may therefore communicate.
        is_score: In validation, tells the logged values that must add up. Others are made NaN if they do not.
    """

    def __init__(
        self,
        savepoint: WriteTracker,
        sizes: Sizes,
        shortage: Shortage,
        *,
        together: bool = False,
        is_score: Callable[[str], bool] = bool,
    ) -> None:
        self._savepoint, self.sizes, self._shortage = savepoint, sizes, shortage
        self._together, self._is_score = together, is_score
        self._measured = {True: Measured(), False: Measured()}  # by whether the way to make micro-batches is proven
        self._unmeasurable: set[Path] = set()
        self._batches, self._measure_at = 0, 1

    def depth_for(self, size: float) -> Depth:
        """What to save ahead of a whole batch. Only one that may well fail is worth more than the cheapest copy."""
        return Depth.FULL if self.sizes.wary else Depth.LIKELY if size > self.sizes.fits else Depth.SHALLOW

    def run(self, rows: Rows, check: Check, gradients: Gradients | None, *, whole_failed: bool) -> Combined:
        """If this raises, the step leaves no trace. Now and then it refuses, so that a whole batch is tried again."""
        if whole_failed and rows.count > 1:
            self.sizes.whole_failed(rows.size)
        micro_batches = (self.sizes.micro_batches if whole_failed else self.sizes.plan)(rows.size, rows.count)
        if micro_batches < 2:
            raise CannotCut("it has only one row")
        self._batches += 1
        remeasure = partial(self._measure, rows, range(rows.count), micro_batches, gradients)
        with self._savepoint.saved():
            failure = remeasure() if (due := self._batches >= self._measure_at) else None
            collated = self.give_up_an_unproven_cut(rows, gradients, failure)
            if (collated and (due or not self._measured[True].known)) or self._is_a_new_way(rows):
                remeasure()
            if due:
                wait = 1 if self._batches < _FIRST_MEASURED else min(self._batches, _MOST_UNMEASURED)
                self._measure_at = self._batches + wait
            check(combined := self._fitting(rows, micro_batches, gradients))
        return combined

    def run_once(self, rows: Rows, gradients: Gradients) -> Combined:
        """For a replay, which learns no sizes and gets no second try."""
        parts = divide(list(range(rows.count)), self.sizes.micro_batches(rows.size, rows.count))
        with self._savepoint.saved():
            if self._is_a_new_way(rows):
                self._measure(rows, range(rows.count), len(parts), gradients)
            return self._combined(rows, *self._passes(rows, parts, gradients), gradients)

    def run_together(
        self, rows: Rows, micro_batches: int, fewest: int, backward: Callable[[Tensor], None], *, measuring: bool
    ) -> Combined:
        """With the same passes on all ranks, whose batches have the ``fewest`` rows or more. It catches nothing.

        A first round without a graph finds out what the loss is divided by in all.
        """
        parts = divide(list(range(rows.count)), micro_batches)
        with self._savepoint.saved():
            with torch.no_grad():
                if measuring and (size := min(-(-fewest // micro_batches), MOST_ROWS)) > 1:
                    measure(self._runner(rows), range(fewest), size, self._measured[True])
                _, weights = self._passes(rows, parts, _Backward(None))
            self._savepoint.restore()
            reduced = _Backward(backward, weights.correction)
            return self._combined(rows, *self._passes(rows, parts, reduced), None)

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
        elif rows.anew or could_be_about_sizes(failure):
            rows.collate_anew(f"a micro-batch raised {in_words(failure)}")
        else:
            raise failure  # a bug, or bad data, that the whole batch did not get as far as
        return True

    def _is_a_new_way(self, rows: Rows) -> bool:
        """Only cuts have been measured, and this batch cannot be cut, as when its size makes a dimension ambiguous."""
        return rows.subsets.proven and not self._measured[True].known and bool(self._measured[False].known)

    def _fitting(self, rows: Rows, micro_batches: int, gradients: Gradients | None) -> Combined:
        sizes, before = self.sizes, copy.copy(self.sizes)
        kept, failed_alone = list(range(rows.count)), list[list[int]]()
        while True:
            unfit = list[list[int]]()
            passes, weights = self._passes(rows, divide(kept, micro_batches), gradients, unfit)
            if not unfit:
                combined = self._combined(rows, passes, weights, gradients)
                if combined.reductions.guessed <= self._unmeasurable:
                    combined.lost = rows.subsets.other_than(kept)
                    sizes.micro_batch_fitted(rows.size_of(combined.micro_batch), combined.micro_batch)
                    return combined
                self._unmeasurable |= combined.reductions.guessed  # the step has given or written something new
                self._measure(rows, kept, micro_batches, gradients, every_row=True)
            elif (failed := len(unfit[-1])) > 1:
                sizes.micro_batch_failed(rows.size_of(failed), failed)
                micro_batches = max(micro_batches + 1, sizes.micro_batches(rows.size_of(len(kept)), len(kept)))
            elif any(part not in failed_alone for part in unfit):  # once may be chance, as on a fragmented heap
                gc.collect()
                failed_alone += unfit
            elif rows.may_shrink() or not rows.subsets.may_drop or rows.subsets.with_shuffled_columns is not None:
                rows.collate_anew("a row does not fit even alone")
                kept, failed_alone = list(range(rows.count)), []  # its samples need not be its rows
            else:
                kept = [row for row in kept if [row] not in unfit]
                if len(kept) < _LEAST_KEPT * rows.count:
                    raise CannotCut("most of its rows do not fit even alone")
                vars(sizes).update(vars(before))  # those rows were why larger micro-batches failed
                if GRADIENT not in self._measured[True].known:  # and why the measurement did
                    self._measured[True], self._unmeasurable = Measured(), set()
                micro_batches = sizes.micro_batches(rows.size_of(len(kept)), len(kept))
            self._savepoint.restore()

    def _runner(self, rows: Rows) -> PartRunner:
        return PartRunner(rows.step, rows.subsets, self._savepoint, self._together)

    def _passes(
        self,
        rows: Rows,
        parts: list[list[int]],
        gradients: Gradients | _Backward | None,
        unfit: list[list[int]] | None = None,
    ) -> tuple[list[Part], LossWeights]:
        """A part that runs out of memory is added to ``unfit``. After a single row it goes on, to find the others."""
        known, runner, passes = self._measured[rows.subsets.proven].known, self._runner(rows), list[Part]()
        weights = LossWeights(known.get(GRADIENT) or known.get(LOSS), sum(map(len, parts)))
        losses: list[Tensor] = []  # that of the pass in hand

        def backward(run: Part) -> None:
            if gradients is not None and run.loss is not None:
                losses.append(run.loss)
                gradients.add(run.loss, weights.add(run, run.loss))

        if gradients is not None:
            gradients.clear()
        for part in parts:
            try:
                passes.append(runner.run(part, backward))
            except Exception as error:
                if unfit is None or not self._is_shortage(error, losses):
                    raise
                unfit.append(part)
                if len(part) > 1 or len(unfit) > (1 - _LEAST_KEPT) * rows.count or rows.may_shrink():
                    break
            losses.clear()
        if self._savepoint.logits.misread and not (unfit or self._together):  # ranks together make two rounds anyway
            self._savepoint.restore()
            return self._passes(rows, parts, gradients, unfit)
        return passes, weights

    def _combined(self, rows: Rows, passes: list[Part], weights: LossWeights, gradients: Gradients | None) -> Combined:
        if gradients is not None:
            gradients.correction = weights.correction
        return combine_parts(passes, self._measured[rows.subsets.proven], weights, rows.count)

    def _is_shortage(self, error: Exception, losses: Sequence[Tensor] = ()) -> bool:
        """If it is, get the room back."""
        if no_room := self._shortage.is_behind(error):
            free_memory(error, self._savepoint.module, losses)
        return no_room

    def _measure(
        self,
        rows: Rows,
        kept: Sequence[int],
        micro_batches: int,
        gradients: Gradients | None,
        *,
        every_row: bool = False,
    ) -> Exception | None:
        """Rows that hold NaN may be missing labels, which a mean goes by. They may also spoil all that is measured."""
        runner, known, failure = self._runner(rows), self._measured[rows.subsets.proven], None
        size, finite = -(-len(kept) // micro_batches), sorted(set(kept).difference(rows.subsets.nonfinite_rows()))
        for chosen in [kept, finite] if 1 < len(finite) < len(kept) else [kept]:
            failure = measure_what_fits(runner, chosen, size, known, gradients, self._is_shortage, every_row=every_row)
        return failure
