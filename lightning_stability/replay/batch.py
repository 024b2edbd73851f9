"""A batch, kept so that it can be run again."""

import copy
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_stability.compat.loop import batch_index
from lightning_stability.replay.samples import Draw
from lightning_stability.tensors.tree import ATOMS, Tree, deep_copy, survey
from lightning_stability.tensors.values import plain_tensor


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
        self.tree = Tree(dict(arguments))
        self.host_bytes = 0
        self._devices: dict[int, torch.device] | None = None  # of a parked batch: where each tensor came from
        self.global_step = trainer.global_step
        self.random_state = TorchRandomState(trainer.strategy.root_device)

    @property
    def data(self) -> object:
        return self.tree.build().get("batch")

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
        other.tree, other._devices = Tree({}), (devices := {})

        def to_host(tensor: Tensor) -> Tensor:
            moved = tensor.to("cpu", copy=True)
            devices[id(moved)] = tensor.device
            other.host_bytes += tensor.numel() * tensor.element_size()
            return moved

        try:
            other.tree = deep_copy(self.tree, to_host) if self.replayable else other.tree
        except Exception:  # it holds something that cannot be copied, or memory is short
            other.replayable = False
        return other

    def fresh_arguments(self) -> dict[str, Any]:
        tree, devices = self.tree, self._devices
        if devices is not None:
            tree = deep_copy(tree, lambda tensor: tensor.to(devices[id(tensor)], copy=True))
        return dict(tree.build(own_classes=True))


def _bytes(part: Any) -> float:
    if issubclass(type(part), np.ndarray | np.generic):
        return np.asarray(part).nbytes
    tensor = plain_tensor(part)
    return tensor.nbytes if tensor is not None and tensor.layout is torch.strided else math.inf
