"""Looking inside a batch, or any other nest of containers."""

import dataclasses
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import TypeGuard

import numpy as np
import torch
from torch import Tensor

from lightning_stability.state.health import is_floating
from lightning_stability.step.measure import stored_values

_MOST_LEAVES = 2000
_DEEPEST = 6


def leaves(value: object, path: str = "batch") -> Iterator[tuple[str, object]]:
    """The things inside ``value`` with their paths, up to a bound."""
    return islice(_walk(value, path, _DEEPEST), _MOST_LEAVES)


def as_floating(value: object) -> Tensor | None:
    """The values of a floating tensor or array; ``None`` for anything else."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "fc":
        return torch.from_numpy(np.array(value, dtype=np.complex128 if value.dtype.kind == "c" else np.float64))
    if _regular(value) and is_floating(value) and value.dtype.itemsize > 1:
        return stored_values(value.detach())
    return None


def nonfinite_input(batch: object) -> str | None:
    """The path of the first tensor in the batch that holds NaN or infinity."""
    for path, leaf in leaves(batch):
        values = as_floating(leaf)
        if values is not None and not values.isfinite().all():
            return path
    return None


def describe(batch: object) -> str:
    """What a person needs to find the batch again: its strings, which are often file names, and its shapes."""
    found = list(leaves(batch))
    strings = [f"{path}={leaf[-80:]!r}" for path, leaf in found if isinstance(leaf, str)]
    shapes = [f"{path}: {tuple(leaf.shape)}" for path, leaf in found if _regular(leaf)]
    return ", ".join([*_first(strings, 32), *_first(shapes, 6)]) or type(batch).__name__


def _regular(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and not value.is_meta and not value.is_nested


def _first(items: list[str], count: int) -> list[str]:
    return items if len(items) <= count else [*items[:count], f"and {len(items) - count} more"]


def _walk(value: object, path: str, depth: int) -> Iterator[tuple[str, object]]:
    children: Iterator[tuple[str, object]]
    if isinstance(value, Mapping):
        children = ((f"{path}[{key!r}]", item) for key, item in value.items())
    elif isinstance(value, list | tuple):
        children = ((f"{path}[{index}]", item) for index, item in enumerate(value))
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        children = ((f"{path}.{field.name}", getattr(value, field.name, None)) for field in dataclasses.fields(value))
    else:
        yield path, value
        return
    if depth:
        for child_path, child in children:
            yield from _walk(child, child_path, depth - 1)
