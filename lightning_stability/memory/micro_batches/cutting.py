"""The rows of a batch that is to be run in micro-batches."""

from functools import cached_property
from typing import Self

from lightning_stability.replay.attempt import StepFunction, training_step_of
from lightning_stability.replay.batch import Batch
from lightning_stability.replay.runner import Runner
from lightning_stability.replay.subsets import Source, Subsets
from lightning_stability.tensors.rows import CannotCut


class Rows:
    """A cut is preferred, since it keeps the batch's padding and augmentations, and reads no file.

    Args:
        step: Runs one micro-batch.

    Attributes:
        size: The batch's elements.
        subsets: The way in which its micro-batches are made.
    """

    def __init__(self, source: Source, step: StepFunction, batch: Batch) -> None:
        self._source, self.step, self.size = source, step, batch.elements
        self._data, self._draw = batch.fresh_arguments()["batch"], batch.draw
        if not batch.intact:
            self.collate_anew("the step has written to it")
        elif (cut := source.cut(self._data, self._draw)) is None:
            self.collate_anew("it is not certain what belongs to each row")
        else:
            self.subsets = cut

    @classmethod
    def of(cls, runner: Runner, batch: Batch) -> Self:
        return cls(runner.batches.source, training_step_of(runner.trainer, batch), batch)

    @property
    def count(self) -> int:
        return self.subsets.count

    def size_of(self, rows: int) -> float:
        return self.size * rows / self.count

    def collate_anew(self, why: str) -> None:
        """``why`` it cannot be cut."""
        if self.anew is None:
            raise CannotCut(f"{why}, and its samples cannot be collated anew")
        self.subsets = self.anew

    def may_shrink(self) -> bool:
        """Whether they have yet to be collated anew, and can be. A cut's are padded to the longest of the batch."""
        return not self.subsets.collated and self.anew is not None

    @cached_property
    def anew(self) -> Subsets | None:
        """The way to collate its samples again, if there is one."""
        return self._source.collated(self._data, self._draw)
