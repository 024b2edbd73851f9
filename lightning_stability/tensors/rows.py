"""Cutting the tensors and lists of a batch down to some of its rows."""

import copy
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
from lightning_stability.tensors.tree import children, is_container, map_leaves, own_attributes, rebuilt, table_of
from lightning_stability.tensors.values import as_floating, is_floating

_SETTINGS = (bool, str, bytes, type(None), Enum, PurePath, torch.dtype, torch.device, slice)
_DEEPEST = 8
_FEWEST_POSITIONS = 5  # fewer labels often look like positions by chance


class CannotCut(Exception):
    """There is no way to make a smaller batch. The text is the reason, to follow "since"."""

    def __init__(self, reason: str = "it is not certain what belongs to each row") -> None:
        super().__init__(reason)


def cut_stacked(batch: Any, count: int, rows: Sequence[int]) -> Any:
    """Exact for what torch's default collate function makes: it stacks all but strings, which it leaves in a list."""
    if isinstance(batch, Tensor) and batch.layout is torch.strided and batch.shape[:1] == (count,):
        return batch[list(rows)]
    if type(batch) in (list, tuple) and len(batch) == count and all(isinstance(item, str | bytes) for item in batch):
        return type(batch)(batch[row] for row in rows)
    if not is_container(type(batch)):
        raise CannotCut
    return _with_parts(batch, {key: cut_stacked(item, count, rows) for key, _, item in children(batch, "")})


class TrialCut:
    """Takes whatever has the batch's length to be its rows. That proves nothing, so its parts must be measured.

    It refuses what may point to rows by their position, since a wrong index can make a device unusable.

    Attributes:
        shares: A number or tensor stays whole, which may have been made from the rows, as a count of tokens is.
    """

    def __init__(self, batch: Any, count: int) -> None:
        self._batch, self._count = batch, count
        self._per_sample = set(sample_lists(batch, count))
        self._widths: set[int] = set()  # the second dimensions of all that is cut; 0 for what has none
        self._columns: list[int] | None = None
        self._varies = self.shares = False
        self([0])

    def __call__(self, rows: Sequence[int]) -> Any:
        return self._cut(self._batch, "batch", 0, rows)

    def with_shuffled_columns(self) -> "TrialCut | None":
        """The same cut with the second dimension in another order, if that could as well be the samples'."""
        if len(self._widths) > 1 or not self._varies:
            return None
        [width], other = self._widths, copy.copy(self)
        other._columns = [*range(1, width, 2), *range(0, width, 2)]
        return other

    def _cut(self, value: Any, path: str, depth: int, rows: Sequence[int]) -> Any:
        kind, count = type(value), self._count
        if isinstance(value, _SETTINGS):
            return value
        if isinstance(value, Tensor | np.ndarray | int | float | np.number):
            return self._cut_array(value, rows)
        if depth > _DEEPEST or not is_container(kind) or kind is PackedSequence:
            raise CannotCut
        if isinstance(value, list | tuple) and not is_namedtuple(value):
            if path in self._per_sample or (depth and len(value) == count and not _are_stacked(value, count)):
                self._widths.add(0)
                return (list if isinstance(value, list) else tuple)(with_own_tensors(value[row]) for row in rows)
            if depth and value and all(type(item) is int for item in value):  # as offsets are
                raise CannotCut
        parts = {key: self._cut(item, inner, depth + 1, rows) for key, inner, item in children(value, path)}
        other = _with_parts(value, parts)
        for name, held in list((own_attributes(other) or {}).items()) if table_of(other) is not None else ():
            if type(held) is list and len(held) == count:  # as a `BatchEncoding` has its encodings
                vars(other)[name] = [held[row] for row in rows]
        return other

    def _cut_array(self, value: Any, rows: Sequence[int]) -> Any:
        if isinstance(value, Tensor) and (value.layout is not torch.strided or value.is_nested):
            raise CannotCut
        shape, count = np.shape(value) if not isinstance(value, Tensor) else tuple(value.shape), self._count
        integers = bool(shape) and _holds_integers(value)
        if shape[:1] == (count,):
            if integers and len(shape) == 1 and count >= _FEWEST_POSITIONS and _are_positions(value.tolist()):
                raise CannotCut
            self._widths.add(shape[1] if len(shape) > 1 else 0)
            self._varies = self._varies or (len(shape) > 1 and bool((value != value[:, :1]).any()))
            return value[list(rows)] if self._columns is None else value[list(rows)][:, self._columns]
        if integers or count in shape:
            raise CannotCut
        self.shares = True
        return with_own_tensors(value)


def with_own_tensors(value: Any) -> Any:
    """A copy that a step or a collate function may write to, and take apart."""
    return map_leaves(value, lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else leaf)


def _with_parts(container: Any, parts: dict[Any, Any]) -> Any:
    if (other := rebuilt(container, parts)) is container and parts:
        raise CannotCut
    return other


def _holds_integers(array: Any) -> bool:
    if isinstance(array, Tensor):
        return not is_floating(array) and array.dtype is not torch.bool
    return array.dtype.kind in "iuO"


def _are_positions(values: list[Any]) -> bool:
    """An order of the rows, or the offsets at which they begin."""
    if any(type(value) is not int for value in values):
        return False
    return sorted(values) == list(range(len(values))) or (values[0] == 0 and values == sorted(set(values)))


def _are_stacked(items: Sequence[Any], count: int) -> bool:
    return all(isinstance(item, Tensor | np.ndarray) and item.shape[:1] == (count,) for item in items)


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


def rows_in(fields: dict[str, tuple[int, ...]]) -> list[int]:
    return sorted({row for rows in fields.values() for row in rows})
