"""Telling weights that have drifted from weights that follow a moving target, while a loss climbs.

Earlier weights have the lower loss either way. But if they are really better, each gradient says so: it asks for the
grown weights to shrink. A value function's gradient asks for more growth, or for either by turns.
"""

from collections.abc import Sequence

import torch

from lightning_stability.compat.pytorch import local
from lightning_stability.distributed.ranks import Ranks
from lightning_stability.tensors.norms import read
from lightning_stability.tensors.reading import Reading

_STEPS = 24  # in a row; momentum alone carries a value past its target for several


class Pull:
    """After a step that says no, it rests as long, so a run whose loss is high by design pays little."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._in_a_row = self._next = 0

    def is_steady(self, now: int) -> bool:
        """Whether every step up to ``now`` has pulled the weights back."""
        return self._in_a_row >= _STEPS and now == self._next - 1

    def observe(self, readings: Sequence[Reading], now: int) -> None:
        """On all ranks together, after the update."""
        if now < self._next:
            return
        with torch.no_grad():
            pairs = [(local(p), local(p.grad)) for each in readings for p in each.parameters if p.grad is not None]
            dense = [(weight, gradient) for weight, gradient in pairs if gradient.layout is torch.strided]
            products = [(weight.conj() * gradient).real.sum(dtype=torch.float32) for weight, gradient in dense]
        back = self._ranks.sum([sum(read(products))])[0] > 0
        self._in_a_row = (1 + self._in_a_row * (now == self._next)) * back
        self._next = now + (1 if back else _STEPS)
