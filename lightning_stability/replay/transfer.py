"""Running the user's transfer hooks once more, for a part of a batch that has already been through them.

They start from the state that the whole batch left, so what depends on a counter of theirs is one batch ahead.
"""

from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_stability.state.savepoint import Savepoint
from lightning_stability.tensors.tree import survey
from lightning_stability.tensors.values import differ, is_ordinary


def transferring_again(trainer: Trainer, make: Callable[[], Any]) -> Any:
    """Return the batch that ``make`` gives, and put the hooks' counters, statistics and generators back.

    What they set aside for the step, such as mixup's weights, stays. It is told by coming out the same a second time.
    """
    before = Savepoint(trainer).save()
    try:
        batch = make()
        assigned = [write for write in before.attributes.writes() if write.kind == "attribute"]
        before.restore()
        for write in assigned:
            write.put(write.after)
        if assigned:
            make()
        again = {write.place: write.after for write in before.attributes.writes()}
    finally:
        before.restore()
    for write in assigned:
        if _are_alike(write.after, again.get(write.place)):
            write.put(write.after)
    return batch


def _are_alike(one: object, other: object) -> bool:
    ours, theirs = _numbers_in(one), _numbers_in(other)
    return len(ours) == len(theirs) and not any(map(differ, ours, theirs))


def _numbers_in(value: object) -> list[Tensor]:
    found = survey(value, "", lambda kind: issubclass(kind, Tensor | Real)).found
    tensors = (each if isinstance(each, Tensor) else torch.from_numpy(np.array(float(each))) for _, each in found)
    return list(filter(is_ordinary, tensors))
