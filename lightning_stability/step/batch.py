"""A batch, kept so that it can be run again."""

import copy
from collections import UserDict
from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_stability.state.tensors import deep_copy
from lightning_stability.step import seam
from lightning_stability.step.samples import Draw

_LEAVES = frozenset({Tensor, int, float, str})


class TorchRandomState:
    """torch's random streams on the host and on one device. Cheap enough to take for every batch."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.host = torch.get_rng_state()
        self.on_device = None if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)

    def restore(self) -> None:
        torch.set_rng_state(self.host)
        if self.on_device is not None:
            torch.get_device_module(self._device).set_rng_state(self.on_device, self._device)


class Batch:
    """What it takes to run a batch again: the arguments of ``training_step``, and the state that it began in."""

    def __init__(self, trainer: Trainer, arguments: Mapping[str, Any], draw: Draw | None) -> None:
        self.index = seam.batch_index(trainer)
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
            return dict(_own_containers(self.arguments))
        return dict(deep_copy(self.arguments, lambda tensor: tensor.to(devices[id(tensor)], copy=True)))


def _own_containers(value: Any, depth: int = 3) -> Any:
    """The same tensors in new containers, since a step may take its batch apart: ``batch.pop("labels")``."""
    kind = type(value)
    if kind is list or kind is tuple:
        flat = depth == 1 or len(value) > 64 or _LEAVES.issuperset(map(type, value))
        return kind(value if flat else [_own_containers(item, depth - 1) for item in value])
    if kind is not dict and not isinstance(value, (dict, UserDict)):
        return value
    try:
        other = value.copy() if kind is dict else copy.copy(value)
        for key, item in value.items() if depth > 1 else ():
            if type(item) not in _LEAVES:
                other[key] = _own_containers(item, depth - 1)
    except Exception:  # it is read-only, so the step cannot take it apart either
        return value
    return other
