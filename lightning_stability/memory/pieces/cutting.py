"""The rows of a batch that is to be run in pieces."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NoReturn

from lightning.pytorch import Trainer
from torch import Tensor

from lightning_stability.incidents.bad_samples import BadSample
from lightning_stability.replay.samples import Draw
from lightning_stability.replay.subsets import Subsets
from lightning_stability.tensors.rows import CannotCut, Cutter
from lightning_stability.tensors.tree import Tree, deep_copy


class CannotSplit(Exception):
    """Its text is the reason, to follow "since"."""


class _Refusing(Cutter):
    def cut(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise CannotCut


class Rows:
    """Cut as salvage cuts them. With no ``cutter``, they are collated anew from their samples.

    Attributes:
        size: The batch's elements.
    """

    def __init__(
        self, trainer: Trainer, cutter: Cutter | None, data: Any, draw: Draw | None, size: float, loader: int = 0
    ) -> None:
        self._trainer, self._data, self._draw, self.size, self._loader = trainer, data, draw, size, loader
        try:
            self._subsets = Subsets(trainer, cutter or _Refusing(), data, draw, loader)
        except CannotCut:
            why = "it is not certain what belongs to each row" if cutter else "the step has written to it"
            raise CannotSplit(f"{why}, and its samples cannot be collated anew") from None
        self.count = self._subsets.count
        self._own = set(map(id, Tree(data).tensors))

    def of(self, rows: Sequence[int]) -> Any:
        """A step may write to it. So it shares nothing with the batch, as a list's entries would."""
        piece = self._subsets.of(rows)
        return piece if self._own.isdisjoint(map(id, Tree(piece).tensors)) else deep_copy(piece, Tensor.clone)

    def size_of(self, rows: int) -> float:
        return self.size * rows / self.count

    def samples(self, rows: Sequence[int], split: str, cause: str) -> list[BadSample]:
        return self._subsets.samples(rows, split, cause)

    def unpadded(self) -> "Rows | None":
        """The same collated anew, if that makes rows smaller: each is padded to the longest, which may be too long."""
        return self._unpadded

    @cached_property
    def _unpadded(self) -> "Rows | None":
        if self._subsets.collated:
            return None
        try:
            anew = Rows(self._trainer, None, self._data, self._draw, self.size, self._loader)
            smaller = any(_elements(anew.of([row])) < _elements(self.of([row])) for row in range(self.count))
        except Exception:  # `CannotSplit`, or a failure in the user's `collate_fn`
            return None
        return anew if smaller else None


def _elements(data: Any) -> int:
    return sum(map(Tensor.numel, Tree(data).tensors))
