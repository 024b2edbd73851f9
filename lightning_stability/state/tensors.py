"""Putting saved values back, in place wherever possible, since others may hold the same tensors."""

import copy
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_stability.step.sharding import local

T = TypeVar("T")


def overwrite(target: object, saved: Tensor) -> bool:
    """Copy ``saved`` into ``target``, and return whether that could be done."""
    if not isinstance(target, Tensor):
        return False
    target, saved = local(target), local(saved)
    if target.shape != saved.shape or target.layout != saved.layout:
        return False
    try:
        with torch.no_grad():
            target.copy_(saved)
    except RuntimeError:  # an expanded or inference tensor takes no writes
        return False
    return True


def differ(tensor: Tensor, saved: Tensor) -> bool:
    """Whether it no longer holds what was saved. NaN equals NaN."""
    if (tensor.shape, tensor.dtype, tensor.device) != (saved.shape, saved.dtype, saved.device):
        return True
    return bool(((tensor != saved) & ((tensor == tensor) | (saved == saved))).any())


def map_leaves(value: Any, function: Callable[[Any], Any]) -> Any:
    """Rebuild nested dicts, lists and tuples with ``function`` applied to everything else."""
    if isinstance(value, dict):
        copy = value.copy()
        for key, item in value.items():
            copy[key] = map_leaves(item, function)
        return copy
    if type(value) in (list, tuple):
        return type(value)(map_leaves(item, function) for item in value)
    return function(value)


def deep_copy(value: T, copy_tensor: Callable[[Tensor], Tensor]) -> T:
    """``copy.deepcopy``, with tensors copied by that function, wherever they are, and taken out of any graph."""

    class Copying(TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if func is not Tensor.__deepcopy__:
                return func(*args, **(kwargs or {}))
            with torch.no_grad():
                return copy_tensor(args[0]).requires_grad_(args[0].requires_grad)

    with Copying():
        return copy.deepcopy(value)
