"""Saving what it takes to see a fault again."""

import dataclasses
import posixpath
from collections.abc import Mapping
from typing import Any

import fsspec
import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_stability.diagnosis.batch import leaves
from lightning_stability.reporting.lines import unused
from lightning_stability.step.batch import Batch

MAX_BYTES = 256 * 2**20
"""For the whole folder. When it is full, nothing more is saved: the first occurrences are the telling ones."""

_FORMAT = 1
_ALLOWANCE = 2**16  # for all but the tensors


def save_fault(trainer: Trainer, batch: Batch, directory: str, *, with_weights: bool) -> str | None:
    """Write one file if it fits, with the weights if they fit too, and return its path. No file is replaced."""
    folder = posixpath.join(directory, "faults")
    filesystem, bare = fsspec.url_to_fs(folder)
    room = MAX_BYTES - (filesystem.du(bare) if filesystem.exists(bare) else 0) - _ALLOWANCE
    data = _plain(batch.data)
    if isinstance(data, str) and hasattr(batch.data, "__dict__"):
        data = _plain(vars(batch.data))
    room -= sum(_size(leaf) for _, leaf in leaves(data))
    if room < 0:
        return None
    module = trainer.lightning_module
    weights = dict([*module.named_parameters(), *module.named_buffers()]) if with_weights else {}
    record = {
        "format": _FORMAT,
        "batch": data,
        "batch_idx": batch.index,
        "dataset_indices": _plain(batch.indices),
        "global_step": batch.global_step,
        "precision": str(trainer.precision),
        "rng_state": batch.random_state.host,
        "device_rng_state": batch.random_state.on_device,
        "state_dict": _plain(weights) if weights and sum(map(_size, weights.values())) <= room else None,
    }
    rank = f"-rank{trainer.global_rank}" if trainer.world_size > 1 else ""
    path = unused(posixpath.join(folder, f"step{batch.global_step}-batch{batch.index}{rank}.pt"))
    name = posixpath.basename(path)
    filesystem.makedirs(bare, exist_ok=True)
    try:
        with filesystem.open(posixpath.join(bare, name), "wb") as file:
            torch.save(record, file)
    except BaseException:
        filesystem.rm(posixpath.join(bare, name))
        raise
    return path


def _size(value: object) -> int:
    if isinstance(value, Tensor):
        return value.numel() * value.element_size() + 512
    return len(value) if isinstance(value, str) else 8


def _plain(value: Any) -> Any:
    """What ``torch.load(weights_only=True)`` accepts. A view is copied, or the whole data set might go with it."""
    if isinstance(value, Tensor):
        plain = value.detach() if value.is_sparse else value.detach().as_subclass(Tensor)
        return plain.to("cpu", copy=True)
    if isinstance(value, np.ndarray | np.generic):
        numeric = isinstance(value, np.ndarray) and value.dtype.kind in "biufc"
        return torch.tensor(value.copy()) if numeric else _plain(value.tolist())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: _plain(getattr(value, field.name, None)) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, bytes):
        return list(value)
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_plain, value))
    return value if type(value) in (type(None), bool, int, float, str) else repr(value)
