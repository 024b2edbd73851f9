"""Telling a batch that is corrupt from one that holds a rare signal, which its gradient norm cannot."""

import math

from lightning_stability.distributed.ranks import Ranks
from lightning_stability.replay.batch import StepBatches
from lightning_stability.tensors.norms import host_norms
from lightning_stability.tensors.values import PLAIN

_OUT_OF_RANGE = 100.0  # times an ordinary input: unscaled pixels have 255, and unscaled audio 32,768


class InputRange:
    """A rare class or a large target comes with an ordinary input. That is taken to be a batch's largest tensor.

    Only a step with a huge norm is measured, and the ordinary one that follows it.

    Attributes:
        ordinary: The highest root mean square of an ordinary step's input.
        due: The next ordinary step is to be measured.
    """

    def __init__(self, batches: StepBatches, ranks: Ranks) -> None:
        self._batches, self._ranks = batches, ranks
        self.ordinary: float | None = None
        self.due = False

    def is_corrupt(self, *, huge: bool) -> bool:
        """On all ranks together, for a step that is ``huge`` or ``due``. The first has nothing to compare with."""
        size, self.due = max(self._ranks.gather(self._size())), huge
        if not huge:
            self.ordinary = max(size, self.ordinary or 0.0)
        return huge and (self.ordinary is None or size > _OUT_OF_RANGE * self.ordinary > 0)

    def _size(self) -> float:
        """Of several tensors that are as large, the least: one may be a dense target."""
        sizes = [0.0]
        for batch in self._batches.known:
            most = max(batch.sizes, default=0)
            largest = [tensor for tensor, size in zip(batch.tree.tensors, batch.sizes, strict=True) if size == most]
            if most and all(type(tensor) in PLAIN and tensor.is_floating_point() for tensor in largest):
                sizes.append(min(host_norms(largest)) / math.sqrt(most))
        return max(filter(math.isfinite, sizes))
