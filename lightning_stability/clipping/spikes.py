"""Noticing severe spikes of the gradient norm."""

import math
from collections import deque

from lightning_stability.clipping.history import ClippingMethod
from lightning_stability.util.quantiles import Recent


class SpikeWatch(ClippingMethod):
    """Whatever the method: notices the first step of each severe spike, and counts the recent clipped steps."""

    SEVERE = 30.0

    def __init__(self) -> None:
        self.norms = Recent((), 25)
        self.clipped: deque[bool] = deque(maxlen=100)
        self.highest_usual = 0.0
        self.in_spike = False

    def observe(self, norm: float, clipped: bool) -> float | None:
        """Take in a step. If it begins a severe spike, return the usual norm."""
        ordered = self.norms.ordered
        usual = ordered[(len(ordered) - 1) // 2] if len(ordered) >= 3 else math.inf
        # Once a loss is near zero, any hard batch is many times the usual norm, yet no larger than earlier ones were.
        self.highest_usual = max(0.9995 * self.highest_usual, usual) if usual < math.inf else 0.0
        was_in_spike, self.in_spike = self.in_spike, norm > max(self.SEVERE * usual, 5 * self.highest_usual)
        self.clipped.append(clipped)
        if norm > 0:
            self.norms.append(norm)
        return usual if self.in_spike and not was_in_spike else None
