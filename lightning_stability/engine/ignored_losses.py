"""Steps of several batches in which some loss is not finite, while the gradients are.

That is what a mean over nothing gives, as when all labels of a batch are ignored. The other batches make a good update.

The non-finite values that such a batch logs, or gives to a metric's tensor states, are left out of the epoch's. A
metric that keeps a list keeps them all.
"""

import math
from collections import defaultdict

from lightning_stability.distributed.ranks import Ranks
from lightning_stability.engine.step import IgnoredLoss, Step
from lightning_stability.tensors.norms import gradient_norm, read
from lightning_stability.tensors.reading import Reading

# An infinite loss may be the square of a huge error, whose finite gradients would wreck the weights.
_MOST_GROWTH_BESIDE_INFINITY = 10.0


def ignore_losses(
    step: Step, reading: Reading, ranks: Ranks, last_norm: float, *, more_to_come: bool, may_overflow: bool
) -> bool:
    """Give the reading the loss of the other batches, unless there are none or the gradients are affected.

    If the gradients ``may_overflow`` for the loss scale's sake, whether they are affected is left open.
    """
    parts, own = step.losses[step.measured :], defaultdict[int, float](float)
    for (batch, _), loss in zip(parts, read([loss for _, loss in parts]), strict=True):
        own[batch] += loss
    losses = [
        IgnoredLoss(rank, *entry) for rank, by_batch in enumerate(ranks.gather(own)) for entry in by_batch.items()
    ]
    ignored = [entry for entry in losses if not math.isfinite(entry.loss)]
    others = [entry.loss for entry in losses if math.isfinite(entry.loss)]
    if not ignored or not (others or more_to_come):
        return False
    norm = reading.norm if reading.parameters else sum(ranks.gather(gradient_norm(*step.trainer.optimizers)))
    if not (math.isfinite(norm) or may_overflow):
        return False
    infinite = any(math.isinf(entry.loss) for entry in ignored)
    if infinite and not more_to_come and not norm <= _MOST_GROWTH_BESIDE_INFINITY * last_norm:
        return False
    step.ignored = ignored
    reading.replace_loss(sum(others) / len(others) * len({entry.batch for entry in losses}) if others else None)
    return True
