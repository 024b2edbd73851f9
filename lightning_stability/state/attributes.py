"""State that a module keeps in plain attributes, which running a batch again must not move."""

import operator
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_stability.state.saved import OnRestore, SavedState
from lightning_stability.tensors.tree import own_attributes
from lightning_stability.tensors.values import differ
from lightning_stability.util.origin import is_users

_LARGEST_TENSOR = 2**22  # elements; a larger attribute is data
_DEEPEST, _MOST_NESTED = 3, 64  # levels of containers, and items in one; more are data
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_CONTAINERS = (list, dict, set, deque)


def save_attributes(owners: Iterable[object]) -> SavedState:
    """Their own attributes, and what is in them: counters, hidden states, lists of outputs, random generators.

    Helper objects of the user's own classes are looked into as well, but not their helpers.
    """
    tables = [vars(holder) for owner in owners for holder in (owner, *_helpers(owner))]
    own = (value for table in tables for name, value in table.items() if name not in _OF_EVERY_MODULE)
    nested = [inner for value in own for inner in _inside(value, _DEEPEST)]
    undos = map(_undo_for, [*(value for table in tables for value in (table, *table.values())), *nested])
    return SavedState(map(OnRestore, filter(None, undos)))


def _inside(value: object, depth: int) -> Iterator[object]:
    """What a small container holds, such as a list for each loader. Tensors in a list are outputs, and stay as made."""
    if depth and isinstance(value, dict | list | tuple) and len(value) <= _MOST_NESTED:
        for item in value.values() if isinstance(value, dict) else value:
            if isinstance(value, dict) or isinstance(item, _CONTAINERS):
                yield item
            yield from _inside(item, depth - 1)


def _undo_for(value: object) -> Callable[[], object] | None:
    if isinstance(value, _CONTAINERS):
        return partial(_refill, value, dict(value) if isinstance(value, dict) else list(value))
    if isinstance(value, Tensor) and is_worth_copying(value) and not (value.is_inference() or value.requires_grad):
        return partial(_rewrite, value, value.clone())
    if type(value) is np.ndarray and value.size <= _LARGEST_TENSOR and value.flags.writeable:
        return partial(_rewrite_array, value, value.copy())
    if isinstance(value, torch.Generator | np.random.RandomState):
        return partial(value.set_state, value.get_state())  # type: ignore[arg-type]
    if isinstance(value, np.random.Generator):
        return partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    return partial(value.setstate, value.getstate()) if type(value) is random.Random else None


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


def is_worth_copying(tensor: Tensor) -> bool:
    dense = type(tensor) is Tensor and tensor.layout is torch.strided and not (tensor.is_meta or tensor.is_nested)
    return dense and tensor.numel() <= _LARGEST_TENSOR and tensor.untyped_storage().nbytes() > 0


def _rewrite(tensor: Tensor, saved: Tensor) -> None:
    # Only if need be: an expanded tensor cannot be written to.
    if tensor.shape == saved.shape and differ(tensor, saved):
        tensor.detach().copy_(saved)


def _rewrite_array(array: Any, saved: Any) -> None:
    if array.shape == saved.shape:
        np.copyto(array, saved)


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
