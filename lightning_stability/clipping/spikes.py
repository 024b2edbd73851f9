"""Noticing severe spikes of the gradient norm."""

import math
from collections import deque

from lightning_stability.clipping.history import ClippingMethod


class SpikeWatch(ClippingMethod):
    """Whatever the method: notices the first step of each severe spike, and counts the recent clipped steps."""

    _SEVERE = 30.0  # times the usual norm: far beyond what is merely clipped, so that an incident is rare
    _ABOVE_HIGHEST = 5  # times the highest usual norm: near a loss of zero, any hard batch is many times the usual
    _DECAY = 0.9995  # of that highest norm each step, so that the first steps do not set the bar for good
    _NORMS = 25  # steps whose median is the usual norm, so that it follows the run closely
    _FEWEST_NORMS = 3  # the fewest whose median one outlier cannot set
    _COUNTED = 100  # steps that the logged share of clipped ones is taken over

    def __init__(self) -> None:
        self.norms: deque[float] = deque(maxlen=self._NORMS)
        self.clipped: deque[bool] = deque(maxlen=self._COUNTED)
        self.highest_usual = 0.0
        self.in_spike = False

    def observe(self, norm: float, clipped: bool) -> float | None:
        """Take in a step. If it begins a severe spike, return the usual norm."""
        ordered = sorted(self.norms)
        usual = ordered[(len(ordered) - 1) // 2] if len(ordered) >= self._FEWEST_NORMS else math.inf
        self.highest_usual = max(self._DECAY * self.highest_usual, usual) if usual < math.inf else 0.0
        was_in_spike = self.in_spike
        self.in_spike = norm > max(self._SEVERE * usual, self._ABOVE_HIGHEST * self.highest_usual)
        self.clipped.append(clipped)
        if norm > 0:
            self.norms.append(norm)
        return usual if self.in_spike and not was_in_spike else None
