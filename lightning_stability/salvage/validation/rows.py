"""The rows of a validation batch that arrived with non-finite values, and the batch without some of them."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_stability.compat.loop import to_device
from lightning_stability.replay.subsets import Subsets, whole_batch
from lightning_stability.salvage.validation.batch import ValidationBatch, repeated, rows_in
from lightning_stability.tensors.rows import Cutter, nonfinite_fields
from lightning_stability.tensors.tree import Tree, as_container, deep_copy
from lightning_stability.tensors.values import is_ordinary, nonfinite_in


class SuspectRows:
    """Made before the step, which may write to its batch or take it apart.

    Args:
        arrived: The batch on the host; ``given`` is what the step gets.
        keep_size: Fill gaps with repeats of the other rows.
    """

    def __init__(
        self, trainer: Trainer, cutter: Cutter, batch: ValidationBatch, arrived: Any, given: Any, *, keep_size: bool
    ) -> None:
        self._trainer, self._cutter, self._batch, self._arrived = trainer, cutter, batch, arrived
        self._keep_size, self._on_host = keep_size, False
        try:
            self.given = deep_copy(given, torch.clone)
        except Exception:  # it holds something that cannot be copied
            self.given = Tree(given).build(own_classes=True)

    @cached_property
    def _found(self) -> tuple[Subsets | None, list[int]]:
        batch = self._batch
        with suppress(Exception):  # `CannotCut`, or a failure in the user's `collate_fn`
            subsets = Subsets(self._trainer, self._cutter, self.given, batch.draw, batch.loader)
            if subsets.collated:
                return subsets, [row for row in range(subsets.count) if _fields(subsets.of([row]), None)]
            rows = rows_in(_fields(self.given, subsets.count))
            if batch.rows and set(batch.rows) < set(rows):  # a transfer hook has spread them
                subsets = Subsets(self._trainer, self._cutter, self._arrived, batch.draw, batch.loader)
                rows, self._on_host = batch.rows, not subsets.collated
            return subsets, rows
        return None, []

    @property
    def suspects(self) -> list[int]:
        """None, if the batch cannot be cut."""
        return self._found[1]

    def others(self, rows: Sequence[int]) -> list[int]:
        subsets = self._found[0]
        return [row for row in range(subsets.count) if row not in rows] if subsets and rows else []

    def only(self, rows: Sequence[int]) -> Any:
        subsets = self._found[0]
        assert subsets is not None
        data = subsets.of(repeated(rows, subsets.count) if self._keep_size else rows)
        return to_device(self._trainer, data, self._batch.loader) if self._on_host else data

    def mended(self) -> Any:
        return mended(self.given)

    def leave_out(self, rows: Sequence[int]) -> None:
        subsets, batch = self._found[0], self._batch
        assert subsets is not None
        batch.padded |= self._keep_size
        batch.leave_out(rows, subsets.samples(rows, batch.split, batch.cause_in(rows)), whole=not self.others(rows))

    def leave_out_all(self) -> None:
        batch = self._batch
        samples = batch.suspects or whole_batch(self._arrived, batch.draw, batch.split, batch.cause)
        batch.leave_out(batch.rows, samples, whole=True)


def mended(data: Any) -> Any:
    """A stand-in with numbers from 0 to 1 for the non-finite values. Zeros would upset a log or a variance."""
    generator = torch.Generator().manual_seed(0)

    def mend(tensor: Tensor) -> Tensor:
        if not (is_ordinary(tensor.as_subclass(Tensor)) and nonfinite_in(tensor)):
            return tensor.clone()
        noise = torch.rand(tensor.shape, generator=generator, device="cpu").to(tensor.device, tensor.dtype)
        return torch.where(tensor.isfinite(), tensor, noise)

    return deep_copy(data, mend)


def _fields(data: object, count: int | None) -> dict[str, tuple[int, ...]]:
    return nonfinite_fields(as_container(data), count, masks_too=True)
