"""The rows of a batch that is to be run in micro-batches."""

from functools import cached_property
from typing import Any, Self

from torch import Tensor

from lightning_stability.replay.batch import Batch
from lightning_stability.replay.samples import Draw
from lightning_stability.replay.subsets import Source, Subsets
from lightning_stability.tensors.rows import CannotCut
from lightning_stability.tensors.tree import Tree


class Rows:
    """A cut is preferred, since it keeps the batch's padding and augmentations, and reads no file.

    Args:
        intact: The step has not written to the batch.

    Attributes:
        size: The batch's elements.
        subsets: The way in which its micro-batches are made.
    """

    def __init__(self, source: Source, data: Any, draw: Draw | None, size: float, *, intact: bool = True) -> None:
        self._source, self._data, self._draw, self.size = source, data, draw, size
        why = "it is not certain what belongs to each row" if intact else "the step has written to it"
        if (cut := source.cut(data, draw) if intact else None) is None:
            self.collate_anew(why)
        else:
            self.subsets = cut

    @classmethod
    def of(cls, source: Source, batch: Batch) -> Self:
        return cls(source, batch.fresh_arguments()["batch"], batch.draw, batch.elements, intact=batch.intact)

    @property
    def count(self) -> int:
        return self.subsets.count

    @property
    def can_be_collated(self) -> bool:
        return self._collated is not None

    def size_of(self, rows: int) -> float:
        return self.size * rows / self.count

    def collate_anew(self, why: str) -> None:
        """``why`` it cannot be cut."""
        if self._collated is None:
            raise CannotCut(f"{why}, and its samples cannot be collated anew")
        self.subsets = self._collated

    def has_padding(self) -> bool:
        """Whether collating anew makes rows smaller: each is padded to the longest, which may be too long."""
        if self.subsets.collated or (anew := self._collated) is None or anew.count != self.count:
            return False
        return any(_elements(anew.of([row])) < _elements(self.subsets.of([row])) for row in range(self.count))

    @cached_property
    def _collated(self) -> Subsets | None:
        return self._source.collated(self._data, self._draw)


def _elements(data: Any) -> int:
    return sum(map(Tensor.numel, Tree(data).tensors))
