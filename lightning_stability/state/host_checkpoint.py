"""A checkpoint made of host memory alone, for when the device answers no more."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_stability.compat.callbacks import callbacks_of
from lightning_stability.compat.loop import dump_checkpoint
from lightning_stability.compat.patching import replaced
from lightning_stability.compat.precision import scaler_on_host
from lightning_stability.state.blocks import on_its_own
from lightning_stability.state.saved import Copy
from lightning_stability.state.snapshots import Snapshot
from lightning_stability.tensors.norms import read
from lightning_stability.tensors.tree import map_leaves, own_attributes

_LONGEST = 256  # a longer container is data


class Scalars:
    """The numbers that callbacks, schedulers and parameter groups keep on the device, such as the best scores."""

    def __init__(self, trainer: Trainer) -> None:
        found = {id(tensor): tensor for tensor in _scalars(trainer)}
        wide = [x.detach().reshape(()).to(torch.promote_types(x.dtype, torch.float32)) for x in found.values()]
        self._known = {key: (tensor, value) for (key, tensor), value in zip(found.items(), read(wide), strict=True)}

    def on_host(self, tensor: Tensor) -> Tensor | None:
        known = self._known.get(id(tensor))
        return None if known is None else torch.full(tensor.shape, known[1], dtype=tensor.dtype, device="cpu")


def _scalars(trainer: Trainer) -> Iterator[Tensor]:
    owners = [*callbacks_of(trainer), *(config.scheduler for config in trainer.lr_scheduler_configs)]
    groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
    for holder in (*filter(None, map(own_attributes, owners)), *groups):
        for key, value in holder.items():
            items = value.values() if type(value) is dict else value if type(value) in (list, tuple) else [value]
            for item in items if len(items) <= _LONGEST and key != "params" else ():
                if (
                    type(item) is Tensor
                    and item.numel() == 1
                    and not (item.is_cpu or item.is_meta or item.is_complex())
                ):
                    yield item


class HostCheckpoint:
    """Lightning's own checkpoint, with a snapshot's weights and optimizer state. The loops go on, as after a rollback.

    Attributes:
        content: What is to be saved.
        lost: Words for the parts that only the device had.
    """

    def __init__(
        self, trainer: Trainer, snapshot: Snapshot, parts: Mapping[str, Tensor], scalars: Scalars, loss_scale: float
    ) -> None:
        """``parts`` are the tensors that other ranks have kept, by name."""

        def values(copy: Copy) -> Tensor:
            return on_its_own(parts[copy.name] if copy.tensor.is_meta else copy.tensor)

        pairs = ((saved.slot.get(), values(saved)) for saved in reversed(snapshot.weights.everything()))
        self._copies = {_identity(live): copy for live, copy in pairs if live is not None and live.shape == copy.shape}
        self._scalars = scalars
        self._missed = 0
        self.lost: list[str] = []
        module, callbacks = trainer.lightning_module, callbacks_of(trainer)
        with ExitStack() as stack:
            for optimizer, state in (pair for saved in snapshot.optimizers for pair in saved.states_as(values)):
                stack.enter_context(replaced(optimizer, "state", state))
            stack.enter_context(scaler_on_host(trainer, loss_scale))
            stack.enter_context(replaced(trainer, "callbacks", []))
            stack.enter_context(replaced(module, "on_save_checkpoint", lambda checkpoint: None))
            content = self.content = dump_checkpoint(trainer)
        for callback in callbacks:
            with self._piece(f"the state of {type(callback).__name__}"):
                if state := self._whole(callback.state_dict()):
                    content["callbacks"][callback.state_key] = state
        for callback in callbacks:
            with self._piece(f"what {type(callback).__name__} adds"):
                callback.on_save_checkpoint(trainer, module, content)
        with self._piece("what on_save_checkpoint adds"):
            module.on_save_checkpoint(content)
        # A scheduler keeps the values that it was built with, where its state has none.
        content["lr_schedulers"] = [self._known_entries(state) for state in content["lr_schedulers"]]
        for key, value in content.items():
            before = self._missed
            content[key] = self._on_host(value)
            if self._missed > before:
                self.lost.append(f"{self._missed - before} of the tensors in {key!r}, which are zeros")

    @contextmanager
    def _piece(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception:  # it has asked the device
            self.lost.append(name)

    def _whole(self, value: Any) -> Any:
        before, moved = self._missed, self._on_host(value)
        if self._missed > before:
            raise LookupError
        return moved

    def _known_entries(self, state: dict[str, Any]) -> dict[str, Any]:
        known = {}
        for key, value in state.items():
            with suppress(LookupError):
                known[key] = self._whole(value)
        return known

    def _on_host(self, value: Any) -> Any:
        moved = map_leaves(value, self._leaf_on_host)
        if isinstance(value, dict) and (attributes := own_attributes(value)):  # a state dict's versions
            vars(moved).update(attributes)
        return moved

    def _leaf_on_host(self, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        for found in (self._copies.get(_identity(leaf)), leaf if leaf.is_cpu else self._scalars.on_host(leaf)):
            if found is not None:
                return found
        self._missed += 1
        return torch.zeros(leaf.shape, dtype=leaf.dtype, device="cpu")


def _identity(tensor: Tensor) -> object:
    """The same for a tensor and its alias in a state dict."""
    dense = tensor.layout is torch.strided
    return (tensor.device, tensor.data_ptr(), tensor.shape, tensor.dtype) if dense else id(tensor)
