"""A checkpoint made of host memory alone, for when the device answers no more."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from lightning_stability.compat.callbacks import callbacks_of
from lightning_stability.compat.checkpoints import dump_what_is_left
from lightning_stability.state.blocks import on_its_own
from lightning_stability.state.handover import NothingSaved
from lightning_stability.state.inventory import Training
from lightning_stability.state.saved import Copy, WrapperCopy
from lightning_stability.state.snapshots import Snapshot
from lightning_stability.state.weights import SavedTensor
from lightning_stability.tensors.norms import read
from lightning_stability.tensors.subclasses import Inside
from lightning_stability.tensors.tree import map_leaves, own_attributes

_LONGEST = 256  # a longer container is data


class Scalars:
    """The numbers that callbacks, schedulers and parameter groups keep on the device, such as the best scores."""

    def __init__(self, training: Training) -> None:
        found = {id(tensor): tensor for tensor in _scalars(training)}
        wide = [x.detach().reshape(()).to(torch.promote_types(x.dtype, torch.float32)) for x in found.values()]
        self._known = {key: (tensor, value) for (key, tensor), value in zip(found.items(), read(wide), strict=True)}

    def on_host(self, tensor: Tensor) -> Tensor | None:
        """The value that it had, if it is one of them."""
        known = self._known.get(id(tensor))
        return None if known is None else torch.full(tensor.shape, known[1], dtype=tensor.dtype, device="cpu")


def _scalars(training: Training) -> Iterator[Tensor]:
    owners = [*callbacks_of(training), *(config.scheduler for config in training.lr_scheduler_configs)]
    groups = [group for optimizer in training.optimizers for group in optimizer.param_groups]
    for holder in (*filter(None, map(own_attributes, owners)), *groups):
        for key, value in holder.items():
            items = value.values() if type(value) is dict else value if type(value) in (list, tuple) else [value]
            if len(items) <= _LONGEST and key != "params":
                scalars = (item for item in items if type(item) is Tensor and item.numel() == 1)
                yield from (each for each in scalars if not (each.is_cpu or each.is_meta or each.is_complex()))


class HostCheckpoint:
    """Lightning's own checkpoint, with a snapshot's weights and optimizer state. The loops go on, as after a rollback.

    Attributes:
        content: What is to be saved.
        lost: Words for the parts that only the device had.
    """

    def __init__(
        self, training: Training, snapshot: Snapshot, parts: Mapping[str, Tensor], scalars: Scalars, loss_scale: float
    ) -> None:
        """``parts`` are the tensors that other ranks have kept, by name."""

        def values(leaf: Any) -> Any:
            if isinstance(leaf, WrapperCopy) or (isinstance(leaf, SavedTensor) and type(leaf.slot.holder) is Inside):
                raise NothingSaved("quantised tensors cannot be rebuilt on the host. Resume from your last checkpoint")
            if not isinstance(leaf, Copy):
                return leaf
            return on_its_own(parts[leaf.name] if leaf.tensor.is_meta else leaf.tensor)

        pairs = ((saved.slot.get(), values(saved)) for saved in reversed(snapshot.weights.everything()))
        self._copies = {_identity(live): copy for live, copy in pairs if live is not None and live.shape == copy.shape}
        self._scalars = scalars
        states = [(each, map_leaves(state, values)) for saved in snapshot.optimizers for each, state in saved.states]
        self.content, self.lost = dump_what_is_left(training.lightning_module, states, loss_scale, self._is_known)
        # A scheduler keeps the values that it was built with, where its state has none.
        self.content["lr_schedulers"] = [
            {key: value for key, value in state.items() if self._is_known(value)}
            for state in self.content["lr_schedulers"]
        ]
        for key, value in self.content.items():
            self.content[key], missed = self._on_host(value)
            if missed:
                self.lost.append(f"{missed} of the tensors in {key!r}, which are zeros")

    def _is_known(self, value: Any) -> bool:
        return not self._on_host(value)[1]

    def _on_host(self, value: Any) -> tuple[Any, int]:
        """The value with its tensors on the host, and how many of them are zeros, since only the device had them."""
        missed = []

        def move(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf
            for found in (self._copies.get(_identity(leaf)), leaf if leaf.is_cpu else self._scalars.on_host(leaf)):
                if found is not None:
                    return found
            missed.append(leaf)
            return torch.zeros(leaf.shape, dtype=leaf.dtype, device="cpu")

        moved = map_leaves(value, move)
        if isinstance(value, dict) and (attributes := own_attributes(value)):  # a state dict's versions
            vars(moved).update(attributes)
        return moved, len(missed)


def _identity(tensor: Tensor) -> object:
    """The same for a tensor and its alias in a state dict."""
    dense = tensor.layout is torch.strided
    return (tensor.device, tensor.data_ptr(), tensor.shape, tensor.dtype) if dense else id(tensor)
