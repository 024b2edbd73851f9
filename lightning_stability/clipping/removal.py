"""Noticing that clipping has for long been removing most of the gradient."""

from collections import deque

from lightning_stability.clipping.history import ClippingMethod


class RemovalWatch(ClippingMethod):
    """Sums the norms before and after clipping, over blocks of steps."""

    _BLOCK = 50  # steps
    _BLOCKS = 16  # that are kept: enough for five to hold a batch of a class that comes once in 100
    _HEAVY_BLOCKS = 5  # must each have lost most of their gradient, since one large spike can outweigh all the others

    def __init__(self) -> None:
        self.blocks_before: deque[float] = deque(maxlen=self._BLOCKS)
        self.blocks_after: deque[float] = deque(maxlen=self._BLOCKS)
        self.steps = 0
        self.before = self.after = 0.0

    def observe(self, norm: float, clipped_norm: float) -> tuple[float, int] | None:
        """Take in a step. If most has for long been removed, return that share, and of how many steps."""
        self.steps, self.before, self.after = self.steps + 1, self.before + norm, self.after + clipped_norm
        if self.steps < self._BLOCK:
            return None
        self.blocks_before.append(self.before)
        self.blocks_after.append(self.after)
        self.steps, self.before, self.after = 0, 0.0, 0.0
        before, after = sum(self.blocks_before), sum(self.blocks_after)
        if after >= before / 2:
            return None
        heavy = sum(kept < whole / 2 for whole, kept in zip(self.blocks_before, self.blocks_after, strict=True))
        return (1 - after / before, len(self.blocks_before) * self._BLOCK) if heavy >= self._HEAVY_BLOCKS else None
