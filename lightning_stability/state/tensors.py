"""Putting saved values back, in place wherever possible, since others may hold the same tensors."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_stability.step.sharding import local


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
