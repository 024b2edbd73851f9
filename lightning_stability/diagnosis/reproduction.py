"""Saving what it takes to see a fault again.

A file holds ``format``, ``batch``, ``batch_idx``, ``dataset_indices``, ``global_step``, ``precision``, ``rng_state``,
``device_rng_state`` and ``state_dict``.

In format 2, ``batch`` and ``state_dict`` are ``None``, and ``shapes`` lists those of the batch's tensors, without their
keys, which may be a sample's words.
``dataset_indices`` is ``None`` where they are unknown, or may be the samples themselves.

Format 1 has the data. Its ``state_dict`` is the whole model if that fits; else the trainable parameters and as many
buffers as fit, as for LoRA; else, or for a sharded model, ``None``. In the batch, tensors are on the CPU, arrays
become tensors, a named tuple becomes a tuple, and objects that cannot be opened become their ``repr``.
"""

import io
import posixpath
from typing import Any

import fsspec
import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn

from lightning_stability.diagnosis.faults import FaultFile
from lightning_stability.incidents.lines import unused
from lightning_stability.incidents.reporter import Reporter
from lightning_stability.replay.batch import Batch
from lightning_stability.tensors.batches import shapes
from lightning_stability.tensors.tree import ATOMS, as_container, contents, is_container
from lightning_stability.tensors.values import plain_tensor, stored_values
from lightning_stability.util.names import is_index

MAX_BYTES = 256 * 2**20
"""For the whole folder. When it is full, nothing more is saved: the first occurrences are the telling ones."""

_WITH_DATA, _WITHOUT_DATA = 1, 2  # the formats
_ENTRY_BYTES = 512  # what the file spends on a tensor, beyond its values and its name
_MOST_OBJECTS = 100_000  # other than numbers and strings. A batch with more refers to its data set


class _TooLarge(Exception):
    pass


def save_fault(
    trainer: Trainer, reporter: Reporter, batch: Batch, *, with_data: bool, with_weights: bool
) -> FaultFile | None:
    """If there is no file, say why, and go on."""
    with reporter.surviving("save a bad batch"):  # a full disk, or a batch that cannot be saved
        if path := _write(trainer, batch, reporter.directory, with_data, with_data and with_weights):
            return FaultFile(path, with_data, has_indices=_indices(batch) is not None)
        reporter.mention(
            "faults are at their cap",
            f"A bad batch was not saved: it would take {reporter.directory}/faults past its cap of "
            f"{MAX_BYTES // 2**20} MiB. Delete files there to make room.",
        )
    return None


def _write(trainer: Trainer, batch: Batch, directory: str, with_data: bool, with_weights: bool) -> str | None:
    """Write one file if it fits, with those weights that fit too, and return its path. No file is replaced."""
    folder = posixpath.join(directory, "faults")
    filesystem, bare = fsspec.url_to_fs(folder)
    room = MAX_BYTES - (filesystem.du(bare) if filesystem.exists(bare) else 0)
    if (record := _record(trainer, batch, room, with_data, with_weights)) is None:
        return None
    rank = f"-rank{trainer.global_rank}" if trainer.world_size > 1 else ""
    path = unused(posixpath.join(folder, f"step{batch.global_step}-batch{batch.index}{rank}.pt"))
    target = posixpath.join(bare, posixpath.basename(path))
    filesystem.makedirs(bare, exist_ok=True)
    kept = False
    try:
        with filesystem.open(target, "wb") as file:
            torch.save(record, file)
        kept = filesystem.du(bare) <= MAX_BYTES  # another rank may have written meanwhile
    finally:
        if not kept:
            filesystem.rm(target)
    return path if kept else None


def _record(trainer: Trainer, batch: Batch, room: int, with_data: bool, with_weights: bool) -> dict[str, Any] | None:
    data, plain = as_container(batch.data), _PlainCopier(room)
    try:
        record = {
            "format": _WITH_DATA if with_data else _WITHOUT_DATA,
            "batch": plain.copy(data) if with_data else None,
            "batch_idx": batch.index,
            "dataset_indices": plain.copy(batch.indices if with_data else _indices(batch)),
            "global_step": batch.global_step,
            "precision": str(trainer.precision),
            "rng_state": batch.random_state.host,
            "device_rng_state": batch.random_state.on_device,
            "state_dict": None,
            **({} if with_data else {"shapes": [shape for _, shape in shapes(data).found]}),
        }
    except _TooLarge:
        return None
    torch.save(record, counter := _Counter())
    if counter.written > room:
        return None
    if with_weights and (weights := _weights_that_fit(trainer.lightning_module, room - counter.written)):
        record["state_dict"] = {name: tensor.to("cpu", copy=True) for name, tensor in weights.items()}
    return record


def _indices(batch: Batch) -> object:
    indices = batch.indices
    return indices if all(map(is_index, indices if isinstance(indices, list) else [indices])) else None


def _weights_that_fit(module: nn.Module, room: int) -> dict[str, Tensor]:
    """All; or else the trainable parameters and as many buffers as fit, since frozen ones can be loaded as before."""
    named = [*module.named_parameters(), *module.named_buffers()]
    tensors = {name: plain for name, tensor in named if (plain := plain_tensor(tensor)) is not None}
    sizes = {name: _size(tensor) + _ENTRY_BYTES + len(name) for name, tensor in tensors.items()}
    if sum(sizes.values()) <= room:
        return tensors
    chosen = [name for name, parameter in module.named_parameters() if parameter.requires_grad and name in sizes]
    room -= sum(sizes[name] for name in chosen)
    if room < 0:
        return {}
    for name in sorted((name for name, _ in module.named_buffers() if name in sizes), key=sizes.__getitem__):
        room -= sizes[name]
        if room >= 0:
            chosen.append(name)
    return {name: tensors[name] for name in chosen}


def _size(tensor: Tensor) -> int:
    """A sparse one also stores where its values are."""
    if tensor.layout is torch.strided or tensor.is_mkldnn:
        return tensor.numel() * tensor.element_size()
    return stored_values(tensor).numel() * (tensor.element_size() + 8 * tensor.ndim)


class _Counter(io.BytesIO):
    """A file that keeps only its length."""

    written = 0

    def write(self, data: Any) -> int:
        size = memoryview(data).nbytes
        self.written += size
        return size


class _PlainCopier:
    """Makes what ``torch.load(weights_only=True)`` accepts, and gives up as soon as that cannot fit in ``room``."""

    def __init__(self, room: int) -> None:
        self._room = room
        self._copies: dict[int, tuple[object, Any]] = {}  # the original is held so that its id is not used again

    def copy(self, value: Any) -> Any:
        if type(value) in ATOMS:
            return value
        if id(value) not in self._copies:
            self._copies[id(value)] = value, self._convert(value)
        return self._copies[id(value)][1]

    def _convert(self, value: Any) -> Any:
        kind = type(value)
        if (tensor := plain_tensor(value)) is not None:
            self._spend(_size(tensor))
            return tensor.to("cpu", copy=True)  # or the whole data set might go with a view of it
        if issubclass(kind, np.ndarray):
            self._spend(value.nbytes)
            return torch.tensor(np.array(value)) if value.dtype.kind in "biufc" else self.copy(value.tolist())
        if issubclass(kind, bytes):
            self._spend(8 * len(value))
            return list(value)
        if is_container(kind):
            return self._convert_container(value)
        scalar = value.item() if issubclass(kind, np.generic) else value
        return scalar if type(scalar) in ATOMS else repr(scalar)

    def _convert_container(self, value: object) -> Any:
        inside = contents(value)
        self._spend(8 * inside.size)
        items = map(self.copy, inside.items())
        if issubclass(type(value), tuple):
            return tuple(items)
        other: Any = [] if issubclass(type(value), list) else {}
        self._copies[id(value)] = value, other  # before it is filled, since it may hold itself
        if isinstance(other, list):
            other.extend(items)
        else:
            other.update(zip(map(self.copy, inside.keys), items, strict=True))
        return other

    def _spend(self, size: int) -> None:
        self._room -= size
        if self._room < 0 or len(self._copies) > _MOST_OBJECTS:
            raise _TooLarge
