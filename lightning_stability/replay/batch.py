"""A batch, kept so that it can be run again."""

import copy
import math
from collections import OrderedDict, UserDict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_stability.compat.loop import batch_index
from lightning_stability.replay.samples import Draw
from lightning_stability.tensors.tree import ATOMS, attributes, deep_copy, survey
from lightning_stability.tensors.values import plain_tensor

_LEAVES = frozenset({Tensor, int, float, str})
_DEEPEST, _WIDEST = 3, 64  # beyond these, containers are data, which no step takes apart


class TorchRandomState:
    """torch's random streams on the host and on one device. Cheap enough to take for every batch."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.host = torch.get_rng_state()
        self.on_device = None if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)

    def restore(self) -> None:
        torch.set_rng_state(self.host)
        if self.on_device is None:
            return
        backend = torch.get_device_module(self._device)
        if not torch.equal(backend.get_rng_state(self._device), self.on_device):  # setting it reseeds cuDNN's dropout
            backend.set_rng_state(self.on_device, self._device)


class Batch:
    """What it takes to run a batch again: the arguments of ``training_step``, and the state that it began in."""

    def __init__(self, trainer: Trainer, arguments: Mapping[str, Any], draw: Draw | None) -> None:
        self.index = batch_index(trainer)
        self.draw = draw
        self.replayable = "batch" in arguments  # a step that takes `dataloader_iter` would draw new data
        self.arguments = _own_containers(dict(arguments))
        self.host_bytes = 0
        self._devices: dict[int, torch.device] | None = None  # of a parked batch: where each tensor came from
        self.global_step = trainer.global_step
        self.random_state = TorchRandomState(trainer.strategy.root_device)

    @property
    def data(self) -> object:
        return self.arguments.get("batch")

    @property
    def indices(self) -> object:
        """In the dataset, if known."""
        return None if self.draw is None else self.draw.indices()

    def size(self) -> float:
        """The bytes that keeping it would hold on to; endless if it has parts that cannot be sized."""
        parts = survey(self.data, "batch", lambda kind: kind not in ATOMS)
        if not parts.complete:
            return math.inf
        return self.random_state.host.nbytes + sum(_bytes(part) for _, part in parts.found)

    def parked(self) -> "Batch":
        """A copy that takes no memory on the accelerator, and that no step can write to."""
        other = copy.copy(self)
        other.arguments, other._devices = {}, (devices := {})

        def to_host(tensor: Tensor) -> Tensor:
            moved = tensor.to("cpu", copy=True)
            devices[id(moved)] = tensor.device
            other.host_bytes += tensor.numel() * tensor.element_size()
            return moved

        try:
            other.arguments = deep_copy(self.arguments, to_host) if self.replayable else {}
        except Exception:  # it holds something that cannot be copied, or memory is short
            other.replayable = False
        return other

    def fresh_arguments(self) -> dict[str, Any]:
        if (devices := self._devices) is None:
            return dict(_rebuilt(self.arguments))
        return dict(_rebuilt(deep_copy(self.arguments, lambda tensor: tensor.to(devices[id(tensor)], copy=True))))


def _bytes(part: Any) -> float:
    if issubclass(type(part), np.ndarray | np.generic):
        return np.asarray(part).nbytes
    tensor = plain_tensor(part)
    return tensor.nbytes if tensor is not None and tensor.layout is torch.strided else math.inf


class _Contents(dict[Any, Any]):
    """What a mapping of another class held. Making a new one of that class runs its code, and is left to a replay."""

    __slots__ = ("original",)
    original: Any


def _own_containers(value: Any, depth: int = _DEEPEST) -> Any:
    """The same tensors in new containers, since a step may take its batch apart: ``batch.pop("labels")``."""
    kind = type(value)
    if kind is list or kind is tuple:
        flat = depth == 1 or len(value) > _WIDEST or _LEAVES.issuperset(map(type, value))
        return kind(value if flat else [_own_containers(item, depth - 1) for item in value])
    if kind is dict:
        other = value.copy()
    elif (stored := _stored(value)) is not None:
        other = _Contents(_base(stored).items(stored))
        other.original = value
    else:
        return value
    for key, item in other.items() if depth > 1 and len(other) <= _WIDEST else ():
        if type(item) not in _LEAVES:
            other[key] = _own_containers(item, depth - 1)
    return other


def _rebuilt(value: Any, depth: int = _DEEPEST) -> Any:
    """New containers of the batch's own classes, from what ``_own_containers`` has kept."""
    kind = type(value)
    if not depth or kind not in (list, tuple, dict, _Contents):
        return value
    inner = depth - 1 if len(value) <= _WIDEST else 0
    if kind in (list, tuple):
        return kind([_rebuilt(item, inner) for item in value])
    contents = {key: _rebuilt(item, inner) for key, item in value.items()}
    if kind is dict:
        return contents
    try:
        other = copy.copy(value.original)
    except Exception:  # it is read-only, so the step cannot take it apart either
        return value.original
    if (stored := _stored(other)) is not None and stored is not _stored(value.original):
        _base(stored).clear(stored)
        for key, item in contents.items():
            _base(stored).__setitem__(stored, key, item)
    return other


def _stored(value: Any) -> Any:
    """The dict in which a mapping keeps its items, if it is known."""
    if UserDict in type(value).__mro__:
        value = attributes(value).get("data")
    return value if issubclass(type(value), dict) else None


def _base(stored: dict[Any, Any]) -> Any:
    """The class whose methods reach the items as they are stored."""
    return OrderedDict if issubclass(type(stored), OrderedDict) else dict
