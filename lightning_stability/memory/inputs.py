"""The sizes of a run's batches, at a cost that suits every step."""

from typing import Any

from torch import Tensor

from lightning_stability.compat.pytorch import without_subclass_code
from lightning_stability.tensors.tree import Tree

_MOST_SHAPES = 512


class Inputs:
    """Counts different shapes, up to a bound, and keeps the size of the largest batch since it was last asked."""

    def __init__(self) -> None:
        self._shapes: set[int] = set()
        self._largest = self._in_hand = 0

    @property
    def shapes(self) -> int:
        return len(self._shapes)

    def note(self, batch: Any) -> None:
        with without_subclass_code():
            sizes = list(map(Tensor.numel, Tree(batch).tensors))
        self._largest, self._in_hand = max(self._largest, self._in_hand), sum(sizes)
        if len(self._shapes) < _MOST_SHAPES:
            self._shapes.add(hash(tuple(sizes)))

    def take_largest(self) -> int:
        """The batch last noted is about to run, so it is left for the next time."""
        largest, self._largest = self._largest, 0
        return largest
