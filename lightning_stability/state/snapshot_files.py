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
from torch import Tensor

from lightning_stability.compat.pytorch import local
from lightning_stability.distributed.ranks import Ranks
from lightning_stability.state import inventory
from lightning_stability.state.blocks import on_its_own
from lightning_stability.state.disk import local_folder, require_room
from lightning_stability.state.inventory import Role, Training, filled, parameter_slots, weight_slots
from lightning_stability.state.optimizers import restore_dict
from lightning_stability.state.saved import Copy, WrapperCopy
from lightning_stability.state.snapshots import Snapshot, set_swa_counts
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
    """By name, those of which this rank has the values, ready to be saved."""
    return {copy.name: on_its_own(copy.tensor) for copy in copies if not copy.tensor.is_meta}


def file_of(stem: str, rank: int) -> str:
    return f"{stem}-rank{rank}.pt"


def write_snapshot(training: Training, snapshot: Snapshot, notes: object, stem: str, without: Container[str]) -> None:
    """This rank's file, ``without`` the weights so named. ``notes`` are plain values to go with it. No collective."""
    replicas, names = snapshot.weights.replicas, {id(t): slot.name for slot, t in filled(parameter_slots(training))}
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
        "sharded": replicas.sharded or any(hasattr(each, "consolidate_state_dict") for each in training.optimizers),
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


def read_snapshot(stem: str, ranks: Ranks) -> dict[str, Any]:
    """This rank's file, with the tensors that others have kept. Raises if any is missing or damaged. No collective."""
    first = load_tensors(file_of(stem, 0))
    if first["format"] != _FORMAT:
        raise ValueError(f"it is in format {first['format']!r}, and this release reads format {_FORMAT}")
    if first["sharded"] and first["ranks"] != ranks.size:
        raise ValueError(f"its state is sharded over {first['ranks']} ranks, and this run has {ranks.size}")
    rank, owners = ranks.rank % first["ranks"], first["owners"]
    files = {0: first} | {each: load_tensors(file_of(stem, each)) for each in {rank, *owners.values()} - {0}}
    files[rank]["tensors"] |= {name: files[owner]["tensors"][name] for name, owner in owners.items()}
    return dict(files[rank])


def load_snapshot(training: Training, content: Mapping[str, Any], device: torch.device) -> None:
    """Write what was read into the run. What the files lack stays as it is. Raises if they are of another model."""
    tensors, slots = content["tensors"], weight_slots(training)
    parameters = {slot.name: tensor for slot, tensor in filled(parameter_slots(training))}
    if not any(slot.name in tensors for slot in slots):
        raise ValueError("it has none of this model's parameters")
    for slot, live in filled(slots):
        if slot.name in tensors and local(live).shape != tensors[slot.name].shape:
            raise ValueError(f"its {slot.name} has another shape than this model's")
    averages = [slot for slot, _ in inventory.average_slots(training)]
    for slot, live in filled([*slots, *inventory.buffer_slots(training.lightning_module), *averages]):
        # A needless write to a frozen tensor would cost the snapshots another copy of it.
        values = tensors.get(slot.name)
        if values is not None and (live.requires_grad or not is_ordinary(live) or differ(live.cpu(), values)):
            overwrite(live, values)
    host, on_host = torch.device("cpu"), set(content["on_host"])
    copies = {name: Copy(tensor, host if name in on_host else device) for name, tensor in tensors.items()}
    stored = iter(content["optimizers"])
    for optimizer in inventory.all_optimizers(training):
        if (saved := next(stored, None)) is None or saved["class"] != type(optimizer).__name__:
            optimizer.state.clear()  # it took over since
            continue
        for inner, state in zip(inventory.with_inner(optimizer), saved["states"], strict=False):
            restore_dict(inner.state, _decoded(state, inner.state, parameters, copies), drop_new=True)
        for group, entries in zip(optimizer.param_groups, saved["groups"], strict=False):
            restore_dict(group, _decoded(entries, group, parameters, copies), drop_new=False)
    set_swa_counts(training, content["swa_counts"])


def _decoded(value: Any, live: Any, parameters: Mapping[str, Tensor], copies: Mapping[str, Copy]) -> Any:
    """The reverse of ``_encoded``. What a file cannot hold is taken from the same place in ``live``."""
    if isinstance(value, dict):
        live, decoded = live if isinstance(live, dict) else {}, {}
        for stored_key, item in value.items():
            key = parameters.get(stored_key[1:]) if _is_named(stored_key) else stored_key
            if key is not None and (item != _AS_IT_IS or key in live):
                decoded[key] = live[key] if item == _AS_IT_IS else _decoded(item, live.get(key), parameters, copies)
        return decoded
    if isinstance(value, list | tuple):
        return type(value)(_decoded(item, None, parameters, copies) for item in value)
    return copies[value[1:]] if _is_named(value) else value


def _is_named(value: object) -> bool:
    return isinstance(value, str) and value.startswith(_NAMED)


def _encoded(value: Any, names: Mapping[int, str]) -> Any:
    """An optimizer's state in plain values, with names for its copies and for the parameters that are its keys."""
    if isinstance(value, Copy):
        return _NAMED + value.name
    if isinstance(value, WrapperCopy):
        return _encoded(value.parts, names)
    if isinstance(value, dict):
        keys = {key: _NAMED + names[id(key)] if id(key) in names else key for key in value}
        return {keys[key]: _encoded(item, names) for key, item in value.items() if type(keys[key]) in _PLAIN}
    if type(value) in (list, tuple):
        items = [_encoded(item, names) for item in value]
        return _AS_IT_IS if _AS_IT_IS in items else type(value)(items)
    value = value.item() if isinstance(value, np.generic) else value
    return value if type(value) in _PLAIN else _AS_IT_IS
