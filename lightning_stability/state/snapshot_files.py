"""A snapshot as files that another process can restore: one for each rank, of plain values and tensors by name.

What a checkpoint does not carry into a new process, such as a layer's plain attributes, is not in them either.
"""

import os
import posixpath
from collections.abc import Container, Iterable, Mapping
from contextlib import suppress
from typing import Any

import fsspec
import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_stability.compat.pytorch import local
from lightning_stability.state.blocks import on_its_own
from lightning_stability.state.disk import local_folder, require_room
from lightning_stability.state.inventory import Role, average_slots, buffer_slots, filled, parameter_slots
from lightning_stability.state.optimizers import SavedOptimizer
from lightning_stability.state.saved import Copy
from lightning_stability.state.snapshots import Snapshot, Snapshots, all_optimizers
from lightning_stability.tensors.values import differ, is_ordinary, overwrite

_FORMAT = 1
_PLAIN = (bool, int, float, str, type(None))
_NAMED = "\0"  # ahead of a name, stands for that copy or parameter
_AS_IT_IS = "\0"  # for an object that a file cannot hold; a snapshot in memory has no copy of it either
_ROOM = 3  # times the snapshot of all ranks must be free: a checkpoint, which matters more, is about to be written


def save_tensors(content: object, url: str) -> None:
    """A reader, or a kill, finds the whole file or none."""
    filesystem, path = fsspec.url_to_fs(url)
    filesystem.makedirs(posixpath.dirname(path), exist_ok=True)
    draft = path if local_folder(url) is None else f"{path}.part"  # an object store sees to that itself
    try:
        with filesystem.open(draft, "wb") as file:
            torch.save(content, file)
        if draft != path:
            os.replace(draft, path)
    except BaseException:
        with suppress(OSError):
            filesystem.rm(draft)
        raise


def load_tensors(url: str) -> Any:
    if (path := local_folder(url)) is not None:
        return torch.load(path, map_location="cpu", mmap=True, weights_only=True)
    with fsspec.open(url, "rb") as file:
        return torch.load(file, map_location="cpu", weights_only=True)


def kept_here(copies: Iterable[Copy]) -> dict[str, Tensor]:
    return {copy.name: on_its_own(copy.tensor) for copy in copies if not copy.tensor.is_meta}


def file_of(stem: str, rank: int | str) -> str:
    return f"{stem}-rank{rank}.pt"


def write_snapshot(
    trainer: Trainer, snapshots: Snapshots, snapshot: Snapshot, notes: object, stem: str, without: Container[str]
) -> None:
    """This rank's file, ``without`` the weights so named. ``notes`` are plain values to go with it. No collective."""
    replicas, names = snapshots.replicas, {id(tensor): slot.name for slot, tensor in filled(parameter_slots(trainer))}
    weights = [saved for saved in snapshot.weights.everything() if saved.slot.role is not Role.ATTRIBUTE]
    copies = [*(saved for saved in weights if saved.name not in without), *snapshot.moments]
    if (folder := local_folder(posixpath.dirname(stem))) is not None:
        whole = [copy for copy in (*weights, *snapshot.moments) if is_ordinary(copy.tensor)]
        size = sum(copy.tensor.nbytes * (replicas.ranks.size if copy.owner is None else 1) for copy in whole)
        require_room(folder, _ROOM * size)
    optimizers = [
        {
            "class": type(saved.optimizer).__name__,
            "states": [_encoded(state, names) for _, state in saved.states],
            "groups": [_encoded(entries, names) for _, entries in saved.groups],
        }
        for saved in snapshot.optimizers
    ]
    content = {
        "format": _FORMAT,
        "ranks": replicas.ranks.size,
        "sharded": replicas.sharded or any(hasattr(each, "consolidate_state_dict") for each in trainer.optimizers),
        "clock": snapshot.clock,
        "global_step": snapshot.global_step,
        "tensors": kept_here(copies),
        "owners": {copy.name: copy.owner for copy in copies if copy.owner is not None},
        "on_host": [copy.name for copy in snapshot.moments if copy.device.type == "cpu"],
        "optimizers": optimizers,
        "swa_counts": snapshot.swa_counts,
        "notes": notes,
    }
    save_tensors(content, file_of(stem, replicas.ranks.rank))


class StoredSnapshot:
    """Opens the files, and raises if they are missing, damaged, or of another model. No collective."""

    def __init__(self, trainer: Trainer, stem: str) -> None:
        self._trainer = trainer
        first = load_tensors(file_of(stem, 0))
        if first["format"] != _FORMAT:
            raise ValueError(f"it is in format {first['format']!r}, and this release reads format {_FORMAT}")
        if first["sharded"] and first["ranks"] != trainer.world_size:
            raise ValueError(f"its state is sharded over {first['ranks']} ranks, and this run has {trainer.world_size}")
        rank, owners = trainer.global_rank % first["ranks"], first["owners"]
        files = {0: first} | {each: load_tensors(file_of(stem, each)) for each in {rank, *owners.values()} - {0}}
        own = self._own = files[rank]
        self._tensors = own["tensors"] | {name: files[owner]["tensors"][name] for name, owner in owners.items()}
        self.notes = own["notes"]
        for slot, live in filled(parameter_slots(trainer)):
            if slot.name in self._tensors and local(live).shape != self._tensors[slot.name].shape:
                raise ValueError(f"its {slot.name} has another shape than this model's")
        if not any(slot.name in self._tensors for slot in parameter_slots(trainer)):
            raise ValueError("it has none of this model's parameters")

    @property
    def clock(self) -> int:
        return int(self._own["clock"])

    def label(self, snapshot: Snapshot) -> None:
        """Give a snapshot of what ``restore`` has left the rest of what this one knows."""
        snapshot.global_step, snapshot.swa_counts = self._own["global_step"], self._own["swa_counts"]

    def restore(self) -> None:
        """Weights, buffers, averages and optimizer state. What the files do not have stays as it is."""
        trainer = self._trainer
        averages = [slot for slot, _ in average_slots(trainer)]
        parameters = parameter_slots(trainer)
        for slot, live in filled([*parameters, *buffer_slots(trainer.lightning_module), *averages]):
            if (values := self._tensors.get(slot.name)) is None:
                continue
            # A needless write to a frozen tensor would cost the snapshots another copy of it.
            if live.requires_grad or not is_ordinary(live) or differ(live.cpu(), values):
                overwrite(live, values)
        named = {slot.name: tensor for slot, tensor in filled(parameters)}
        stored = iter(self._own["optimizers"])
        for optimizer in all_optimizers(trainer):
            content, saved = next(stored, None), SavedOptimizer(optimizer, [])
            if content is None or content["class"] != type(optimizer).__name__:
                optimizer.state.clear()  # it took over since
                continue
            states, groups = (zip(getattr(saved, key), content[key], strict=False) for key in ("states", "groups"))
            saved.states = [(inner, self._decoded(state, inner.state, named)) for (inner, _), state in states]
            saved.groups = [(group, self._decoded(entries, group, named)) for (group, _), entries in groups]
            saved.restore()

    def _decoded(self, value: Any, live: Any, named: Mapping[str, Tensor]) -> Any:
        if isinstance(value, dict):
            live, decoded = live if isinstance(live, dict) else {}, {}
            for stored_key, item in value.items():
                key = named.get(stored_key[1:]) if _is_named(stored_key) else stored_key
                if key is not None and (item != _AS_IT_IS or key in live):
                    decoded[key] = live[key] if item == _AS_IT_IS else self._decoded(item, live.get(key), named)
            return decoded
        if isinstance(value, list | tuple):
            return type(value)(self._decoded(item, None, named) for item in value)
        if not _is_named(value):
            return value
        on_host = value[1:] in self._own["on_host"]
        return Copy(self._tensors[value[1:]], torch.device("cpu") if on_host else self._trainer.strategy.root_device)


def _is_named(value: object) -> bool:
    return isinstance(value, str) and value.startswith(_NAMED)


def _encoded(value: Any, names: Mapping[int, str]) -> Any:
    if isinstance(value, Copy):
        return _NAMED + value.name
    if isinstance(value, dict):
        keys = {key: _NAMED + names[id(key)] if id(key) in names else key for key in value}
        return {keys[key]: _encoded(item, names) for key, item in value.items() if type(keys[key]) in _PLAIN}
    if type(value) in (list, tuple):
        items = [_encoded(item, names) for item in value]
        return _AS_IT_IS if _AS_IT_IS in items else type(value)(items)
    value = value.item() if isinstance(value, np.generic) else value
    return value if type(value) in _PLAIN else _AS_IT_IS
