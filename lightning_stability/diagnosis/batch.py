"""Looking inside a batch, or any other nest of containers."""

import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, TypeGuard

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
    return isinstance(value, Tensor) and not (value.is_meta or value.is_nested or value.is_mkldnn)


def _first(items: list[str], count: int) -> list[str]:
    return items if len(items) <= count else [*items[:count], f"and {len(items) - count} more"]


def _walk(value: object, path: str, depth: int) -> Iterator[tuple[str, object]]:
    if not isinstance(value, Mapping | list | tuple) and not _is_record(value):
        yield path, value
    elif depth:
        for child_path, child in _children(value, path):
            yield from _walk(child, child_path, depth - 1)


def _children(value: Any, path: str) -> Iterator[tuple[str, object]]:
    if isinstance(value, Mapping):
        yield from ((f"{path}[{key!r}]", item) for key, item in value.items())
    elif isinstance(value, list | tuple):
        yield from ((f"{path}[{index}]", item) for index, item in enumerate(value))
    elif _is_record(value):
        yield from ((f"{path}.{field.name}", getattr(value, field.name, None)) for field in dataclasses.fields(value))


def _is_record(value: object) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def row_count(batch: object, indices: object) -> int | None:
    """How many samples the batch holds: as many as its first part has, if that agrees with how many were drawn."""
    part = batch if isinstance(batch, Tensor) else next((leaf for _, leaf in _children(batch, "")), None)
    while isinstance(part, Mapping) and part:
        part = next(iter(part.values()))
    count = _length(part)
    if not isinstance(indices, list):
        return count
    return len(indices) if len(indices) in (count, _length(batch) if isinstance(batch, list) else None) else None


def sample_lists(value: object, count: int | None, path: str = "batch") -> Iterator[str]:
    """The paths of the lists that have one entry for each sample, as detection batches do."""
    items = value if isinstance(value, list | tuple) and len(value) == count else ()
    stacked = path == "batch" and all(_length(item) == count for item in items)  # `(x, y)` for two samples
    if len(set(map(type, items))) == 1 and not stacked:
        yield path
        return
    for child_path, child in islice(_children(value, path), 64):
        yield from sample_lists(child, count, child_path)


def _length(value: object) -> int | None:
    return len(value) if isinstance(value, list | tuple) or (_regular(value) and value.ndim) else None


def nonfinite_rows(values: Tensor, count: int | None) -> tuple[int, ...]:
    """The rows with a non-finite value, if it is clear which dimension counts the samples."""
    matches = [dimension for dimension, size in enumerate(values.shape) if size == count]
    if not matches or (matches[0] and len(matches) > 1) or values.layout is not torch.strided:
        return ()
    flags = (~values.isfinite()).movedim(matches[0], 0).reshape(count or 0, -1).any(1)
    return tuple(flags.nonzero().flatten().tolist())


def row_labels(batch: object, rows: Sequence[int]) -> list[str]:
    """The strings that belong to these rows, which are often file names."""
    wanted = [re.compile(rf"^batch.+?\[{row}\](\[\D[^]]*\]|\.\w+)*$") for row in rows]
    strings = ((path, leaf) for path, leaf in leaves(batch) if isinstance(leaf, str))
    return _first([f"{path}={leaf[-80:]!r}" for path, leaf in strings if any(w.match(path) for w in wanted)], 8)


def name_indices(indices: object) -> str:
    if not isinstance(indices, list):
        return "" if indices is None else f"dataset item {indices}"
    return f"dataset {'index' if len(indices) == 1 else 'indices'} {', '.join(_first([str(i) for i in indices], 32))}"
