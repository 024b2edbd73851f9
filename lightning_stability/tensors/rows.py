"""Cutting a batch down to some of its rows, where it is certain what belongs to a row.

Numbers, strings, and floating or boolean tensors without the batch's size are taken to be shared, and stay whole. These
prevent a cut: integers without the batch's size or that look like positions, a number that equals the batch's size, a
tensor with that size in a later dimension, a sparse tensor, and an object of an unknown class.
"""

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
from lightning_stability.tensors.tree import children, is_container, own_attributes, rebuilt, survey, table_of
from lightning_stability.tensors.values import as_floating, differ, is_floating

_SHARED = (int, float, complex, str, bytes, type(None), np.generic, Enum, PurePath, torch.dtype, torch.device, slice)
_DEEPEST = 8
_FEWEST_POSITIONS = 5  # fewer labels often look like positions by chance


class CannotCut(Exception):
    """Some part of the batch may refer to rows by their position, or hold them where they cannot be seen."""


class Cutter:
    """Remembers the shape of each field that it takes to be shared: one that varies is made of the rows after all.

    Attributes:
        collate_fn: That of the batches, once it has been tried against a cut; and whether the two ``agree``.
    """

    def __init__(self) -> None:
        self._shared: dict[str, tuple[int, ...] | None] = {}
        self._labels: set[str] = set()  # integer fields that have been seen not to hold positions
        self.collate_fn: object = None
        self.agree: bool | None = None

    def cut(self, batch: Any, count: int, rows: Sequence[int]) -> Any:
        """Of the batch's ``count`` rows, those given, in containers of its own classes. Shared fields stay whole."""
        if self.agree is False:
            raise CannotCut
        per_sample = set(sample_lists(batch, count))

        def cut(value: Any, path: str, depth: int) -> Any:
            kind = type(value)
            if _is_number(value) and value == count:  # as `n=len(x)` is
                raise CannotCut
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
            if (other := rebuilt(value, parts)) is value and parts:
                raise CannotCut
            if other is not value and table_of(other) is not None:
                _cut_attributes(other, count, rows)
            return other

        return cut(batch, "batch", 0)

    def _cut_array(self, value: Any, path: str, count: int, rows: Sequence[int]) -> Any:
        if isinstance(value, Tensor) and (value.layout is not torch.strided or value.is_nested):
            raise CannotCut
        shape = tuple(value.shape)
        integer = not is_floating(value) if isinstance(value, Tensor) else value.dtype.kind in "iuO"
        if integer and shape == (count,) and count >= _FEWEST_POSITIONS and not (self.agree or path in self._labels):
            if _are_positions(value.tolist()):
                raise CannotCut
            self._labels.add(path)
        if shape[:1] == (count,):
            return value[list(rows)]
        if shape and ((integer and value.dtype is not torch.bool) or count in shape):
            raise CannotCut
        if self._shared.setdefault(path, shape) != shape:
            self._shared[path] = None
            raise CannotCut
        return value


def _is_number(value: Any) -> bool:
    if isinstance(value, Tensor | np.ndarray):
        return not value.ndim
    return isinstance(value, int | float | np.number) and not isinstance(value, bool)


def _are_positions(values: list[Any]) -> bool:
    """An order of the rows, or the offsets at which they begin."""
    if any(type(value) is not int for value in values):
        return False
    return sorted(values) == list(range(len(values))) or (values[0] == 0 and values == sorted(set(values)))


def tell_the_same(cut: object, collated: object, count: int, kept: int) -> bool:
    """Whether two batches of ``kept`` of ``count`` rows agree in all that could count rows or point to them."""
    wanted = lambda kind: issubclass(kind, int | float | np.number | np.ndarray | Tensor)  # noqa: E731
    ours, theirs = (dict(survey(batch, "batch", wanted).found) for batch in (cut, collated))
    for path in ours.keys() & theirs.keys():
        one, other = torch.as_tensor(ours[path]), torch.as_tensor(theirs[path])
        if one.shape != other.shape:  # padding may differ; a matrix over pairs of rows may not
            if (count, kept) in zip(one.shape, other.shape, strict=False):
                return False
        elif not (one.ndim and is_floating(one)) and (one.ndim < 2 or (other < count).all()) and differ(one, other):
            return False
    return True


def _are_stacked(items: Sequence[Any], count: int) -> bool:
    return all(isinstance(item, Tensor | np.ndarray) and item.shape[:1] == (count,) for item in items)


def _have_one_shape(items: Sequence[Any]) -> bool:
    return len({item.shape for item in items}) == 1


def _cut_attributes(mapping: object, count: int, rows: Sequence[int]) -> None:
    """Lists that it has beside its items, as a ``BatchEncoding`` has its encodings."""
    for name, held in list((own_attributes(mapping) or {}).items()):
        if type(held) is list and len(held) == count:
            vars(mapping)[name] = [held[row] for row in rows]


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
