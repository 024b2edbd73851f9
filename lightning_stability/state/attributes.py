"""State that a module keeps in plain attributes, which running a batch again must not move."""

import operator
import random
import sys
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_stability.tensors.tree import own_attributes
from lightning_stability.tensors.values import differ
from lightning_stability.util.origin import is_users

LARGEST_TENSOR = 2**22  # elements
_CONTAINERS = (list, dict, set, deque)


class Attributes:
    """An object's own attributes, and what is in them: counters, hidden states, lists of outputs, random generators.

    Helper objects of the user's own classes are looked into as well, but not their helpers.
    """

    def __init__(self, owner: object) -> None:
        self._undos: list[Callable[[], object]] = []
        for holder in (owner, *_helpers(owner)):
            self._undos.append(partial(_refill, vars(holder), dict(vars(holder))))
            for value in vars(holder).values():
                self._note(value)

    def restore(self) -> None:
        for undo in self._undos:
            undo()

    def _note(self, value: object) -> None:
        if isinstance(value, _CONTAINERS):
            self._undos.append(partial(_refill, value, dict(value) if isinstance(value, dict) else list(value)))
        elif type(value) is Tensor and _may_be_written(value):
            self._undos.append(partial(_rewrite, value, value.clone()))
        elif isinstance(value, torch.Generator):
            self._undos.append(partial(value.set_state, value.get_state()))
        elif isinstance(value, np.random.Generator):
            self._undos.append(partial(setattr, value.bit_generator, "state", value.bit_generator.state))
        elif isinstance(value, np.random.RandomState):
            self._undos.append(partial(value.set_state, value.get_state()))
        elif type(value) is random.Random:
            self._undos.append(partial(value.setstate, value.getstate()))


def mark_attributes(module: nn.Module) -> Callable[[], None]:
    """Return a function that puts back the attributes of the module and all its parts."""
    marks = [Attributes(part) for part in module.modules()]

    def restore() -> None:
        for mark in marks:
            mark.restore()

    return restore


def holds_an_iterator(module: nn.Module) -> bool:
    """Whether the module may draw on something that cannot be put back, such as a second loader."""
    holders = (holder for part in module.modules() for holder in (part, *_helpers(part)))
    return any(isinstance(value, Iterator) for holder in holders for value in vars(holder).values())


def _helpers(owner: object) -> list[object]:
    def is_helper(value: object) -> bool:
        name = type(value).__module__
        path = getattr(sys.modules.get(name), "__file__", None)
        own_class = name == "__main__" or (path is not None and is_users(path))
        return own_class and own_attributes(value) is not None and not isinstance(value, nn.Module)

    return list(filter(is_helper, vars(owner).values()))


def _may_be_written(tensor: Tensor) -> bool:
    plain = tensor.layout is torch.strided and not (tensor.is_meta or tensor.is_nested or tensor.is_inference())
    return plain and not tensor.requires_grad and tensor.numel() <= LARGEST_TENSOR


def _rewrite(tensor: Tensor, saved: Tensor) -> None:
    # Only if need be: an expanded tensor cannot be written to.
    if tensor.shape == saved.shape and differ(tensor, saved):
        tensor.detach().copy_(saved)


def _refill(container: Any, saved: Any) -> None:
    if isinstance(container, dict):
        for key in container.keys() - saved.keys():
            del container[key]
        for key, value in saved.items():
            if key not in container or container[key] is not value:
                container[key] = value
    elif len(container) != len(saved) or not all(map(operator.is_, container, saved)):  # some take no writes
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(saved)
