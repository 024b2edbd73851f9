"""What one call of a step has written, in a form that can be compared with another call's and be written again."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from lightning_stability.tensors.values import overwrite

SMALL = 2**16
"""Elements of a tensor that is cheap to copy and to compare."""

_KEPT_ON_THE_DEVICE = 2**10  # elements. A larger copy goes to the host, since the device may be short of room


@dataclass
class Write:
    """One place that has changed.

    Attributes:
        place: The same for this place in every batch.
        name: The attribute's, for messages.
        kind: An ``attribute`` was assigned or a list extended, a ``tensor`` was changed in place, and so on.
        holder: The table, list or tensor that has changed.
        before: With ``after``, the place's values. For a list they are ``None`` and the items that were added.
        put: Gives the place another value in place of ``after``.
        undo: Gives it the one from ``before``.
    """

    place: tuple[object, ...]
    name: str
    kind: Literal["attribute", "list", "tensor", "buffer", "metric"]
    holder: object
    before: Any
    after: Any
    put: Callable[[Any], object]
    undo: Callable[[], object]


def copy_of(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu" if tensor.numel() > _KEPT_ON_THE_DEVICE else tensor.device, copy=True)


def put_values(tensor: Tensor, values: Tensor) -> None:
    with torch.inference_mode(tensor.is_inference()):
        if tensor.shape == values.shape:
            overwrite(tensor, values)
        else:
            tensor.data = values.to(tensor.device, copy=True)


def put_tail(items: Any, start: int, tail: list[Any]) -> None:
    """In a list or a deque."""
    while len(items) > start:
        items.pop()
    items.extend(tail)
