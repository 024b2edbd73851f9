"""Cutting a batch down to some of its rows, where it is certain what belongs to a row."""

import copy
import dataclasses
import math
from collections.abc import Sequence
from enum import Enum
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from lightning_utilities.core.apply_func import is_namedtuple
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from lightning_stability.tensors.batches import leaves, nonfinite_rows, sample_lists
from lightning_stability.tensors.tree import children, is_container, own_attributes, refilled, table_of
from lightning_stability.tensors.values import as_floating, is_floating

_SHARED = (int, float, complex, str, bytes, type(None), np.generic, Enum, PurePath, torch.dtype, torch.device, slice)
_DEEPEST = 8


class CannotCut(Exception):
    """Some part of the batch may refer to rows by their position, or hold them where they cannot be seen."""


class Cutter:
    """Remembers the shape of each field that it takes to be shared: one that varies is made of the rows after all."""

    def __init__(self) -> None:
        self._shared: dict[str, tuple[int, ...] | None] = {}

    def cut(self, batch: Any, count: int, rows: Sequence[int]) -> Any:
        """Of the batch's ``count`` rows, those given, in containers of its own classes. Shared fields stay whole."""
        per_sample = set(sample_lists(batch, count))

        def cut(value: Any, path: str, depth: int) -> Any:
            kind = type(value)
            if isinstance(value, Tensor | np.ndarray):
                return self._cut_array(value, path, count, rows)
            if isinstance(value, _SHARED):
                return value
            if depth > _DEEPEST or not is_container(kind) or kind is PackedSequence:
                raise CannotCut
            named = isinstance(value, tuple) and is_namedtuple(value)
            if isinstance(value, list | tuple) and not (named or kind in (list, tuple)):
                raise CannotCut
            if isinstance(value, list | tuple) and not named:
                if path in per_sample and count > 1 and _are_stacked(value, count) and _have_one_shape(value):
                    raise CannotCut  # two views of two samples look like two samples of two channels
                if path in per_sample or (depth and len(value) == count and not _are_stacked(value, count)):
                    return kind(value[row] for row in rows)
                if depth and value and all(type(item) is int for item in value):  # as offsets are
                    raise CannotCut
            parts = {key: cut(item, inner, depth + 1) for key, inner, item in children(value, path)}
            return _like(value, parts, count, rows)

        return cut(batch, "batch", 0)

    def _cut_array(self, value: Any, path: str, count: int, rows: Sequence[int]) -> Any:
        if isinstance(value, Tensor) and (value.layout is not torch.strided or value.is_nested):
            raise CannotCut
        shape = tuple(value.shape)
        if shape[:1] == (count,):
            return value[list(rows)]
        integer = not is_floating(value) if isinstance(value, Tensor) else value.dtype.kind in "iuO"
        if shape and ((integer and value.dtype is not torch.bool) or count in shape):
            raise CannotCut
        if self._shared.setdefault(path, shape) != shape:
            self._shared[path] = None
            raise CannotCut
        return value


def _are_stacked(items: Sequence[Any], count: int) -> bool:
    return all(isinstance(item, Tensor | np.ndarray) and item.shape[:1] == (count,) for item in items)


def _have_one_shape(items: Sequence[Any]) -> bool:
    return len({item.shape for item in items}) == 1


def _like(value: Any, parts: dict[Any, Any], count: int, rows: Sequence[int]) -> Any:
    kind = type(value)
    if isinstance(value, list | tuple):
        return kind(parts.values()) if kind in (list, tuple) else tuple.__new__(kind, parts.values())
    if table_of(value) is not None:
        if (other := refilled(value, parts)) is value:
            raise CannotCut
        for name, held in list((own_attributes(other) or {}).items()):  # as a `BatchEncoding` has its encodings
            if type(held) is list and len(held) == count:
                vars(other)[name] = [held[row] for row in rows]
        return other
    if not dataclasses.is_dataclass(value):
        raise CannotCut
    other = copy.copy(value)
    for name, part in parts.items():
        object.__setattr__(other, name, part)
    return other


def nonfinite_fields(batch: object, count: int | None, *, masks_too: bool = False) -> dict[str, tuple[int, ...]]:
    """By field, the rows that hold non-finite values, if it is clear which those are.

    A list's entries count as one field, ``batch[0][i]``. Unless ``masks_too``, -inf is passed over.
    """
    found: dict[str, tuple[int, ...]] = {}
    lists = list(sample_lists(batch, count))
    for path, leaf in leaves(batch):
        if (values := as_floating(leaf)) is None:
            continue
        values = values if masks_too or values.is_complex() else values.masked_fill(values == -math.inf, 0)
        if values.isfinite().all():
            continue
        name, rows = path, nonfinite_rows(values, count)
        if prefix := next((prefix for prefix in lists if path.startswith(f"{prefix}[")), None):
            row, _, rest = path[len(prefix) + 1 :].partition("]")
            name, rows = f"{prefix}[i]{rest}", (int(row),)
        found[name] = (*found.get(name, ()), *rows)
    return found
