"""Steps of several batches in which some loss is not finite, while the gradients are.

That is what a mean over nothing gives, as when all labels of a batch are ignored. The other batches make a good update.
"""

import math
from collections import defaultdict

from lightning_stability.engine.engine import GuardedStep
from lightning_stability.engine.step import LostLoss, Window
from lightning_stability.tensors.norms import Reading, gradients_of, host_norms, parameters_of, read

# An infinite loss may be the square of a huge error, whose finite gradients would wreck the weights.
_MOST_GROWTH_BESIDE_INFINITY = 10.0


class LostLosses:
    """Decides alike on all ranks."""

    def __init__(self, step: GuardedStep) -> None:
        self._step = step
        self._last_norms: dict[int, float] = {}  # by optimizer
        self.seen = False

    def learn(self, window: Window) -> None:
        """From a window whose updates were made."""
        for reading in window.readings:
            self._last_norms[reading.optimizer] = reading.norm
        self.seen |= bool(window.lost)

    def leave_out(self, window: Window, reading: Reading, *, may_overflow: bool) -> bool:
        """Give the reading the loss of the other batches, unless there are none or the gradients are affected.

        If the gradients ``may_overflow`` for the loss scale's sake, whether they are affected is left open.
        """
        losses = self._by_batch(window)
        lost = [LostLoss(rank, batch, loss) for (rank, batch), loss in losses.items() if not math.isfinite(loss)]
        others = list(filter(math.isfinite, losses.values()))
        more_to_come = self._step.batch is None
        if not lost or not (others or more_to_come):
            return False
        norm = reading.norm if reading.parameters else self._norm_so_far()
        if not (math.isfinite(norm) or may_overflow):
            return False
        if any(math.isinf(entry.loss) for entry in lost) and not more_to_come:
            usual = self._last_norms.get(reading.optimizer, 0.0)
            if not norm <= _MOST_GROWTH_BESIDE_INFINITY * usual:
                return False
        window.lost = lost
        reading.loss = sum(others) / len(others) * len({batch for _, batch in losses}) if others else None
        return True

    def _by_batch(self, window: Window) -> dict[tuple[int, int], float]:
        """By rank and batch, the losses behind the present gradients."""
        parts = window.losses[window.measured :]
        own: defaultdict[int, float] = defaultdict(float)
        for (batch, _), loss in zip(parts, read([loss for _, loss in parts]), strict=True):
            own[batch] += loss
        everyone = self._step.ranks.gather(own)
        return {(rank, batch): loss for rank, losses in enumerate(everyone) for batch, loss in losses.items()}

    def _norm_so_far(self) -> float:
        gradients, _ = gradients_of(parameters_of(*self._step.trainer.optimizers))
        return sum(self._step.ranks.gather(sum(host_norms(gradients))))
