"""Saving and restoring an optimizer's state.

``load_state_dict`` will not do: it aliases the tensors that it is given, and takes the schedule back with it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_stability.state.inventory import with_inner
from lightning_stability.tensors.norms import parameters_of
from lightning_stability.tensors.tree import map_leaves
from lightning_stability.tensors.values import overwrite

# What schedulers and users set. Other entries of a group may be state: Prodigy and schedule-free optimizers do that.
_SETTINGS = frozenset(
    {"params", "name", "eps", "weight_decay", "betas", "momentum", "base_momentum", "max_momentum"}
    | {"lr", "initial_lr", "max_lr", "min_lr", "swa_lr"}
)


@dataclass(slots=True)
class _Stored:
    index: int
    device: torch.device


class OptimizerState:
    """The structure of an optimizer's state. Its tensors are appended to ``tensors``, for the caller to copy."""

    def __init__(self, optimizer: Optimizer, tensors: list[Tensor]) -> None:
        def set_aside(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf
            tensors.append(leaf)
            return _Stored(len(tensors) - 1, leaf.device)

        self.optimizer = optimizer
        self._states = [(inner, map_leaves(dict(inner.state), set_aside)) for inner in with_inner(optimizer)]
        self._groups = [
            (group, map_leaves({key: value for key, value in group.items() if key not in _SETTINGS}, set_aside))
            for group in optimizer.param_groups
        ]

    def states(self, copies: Sequence[Tensor]) -> list[tuple[Optimizer, dict[Any, Any]]]:
        """The state of the optimizer and of any inside it, made of those very copies."""

        def found(leaf: Any) -> Any:
            return copies[leaf.index] if isinstance(leaf, _Stored) else leaf

        return [(optimizer, map_leaves(state, found)) for optimizer, state in self._states]

    def restore(self, copies: Sequence[Tensor]) -> None:
        """Put the state back from the copies of those tensors, and drop any that was created since."""
        for optimizer, state in self._states:
            _restore_dict(optimizer.state, state, copies, drop_new=True)
        for group, entries in self._groups:
            _restore_dict(group, entries, copies, drop_new=False)


class StepUndo:
    """An optimizer's parameters and state just before a step, on their own device."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._parameters = [parameter for parameter in parameters_of(optimizer) if parameter.requires_grad]
        tensors = list(self._parameters)
        self._state = OptimizerState(optimizer, tensors)
        self._copies = [tensor.detach().clone() for tensor in tensors]

    def restore(self) -> None:
        for parameter, copy in zip(self._parameters, self._copies, strict=False):
            overwrite(parameter, copy)
        self._state.restore(self._copies)


def _restore_dict(live: dict[Any, Any], saved: dict[Any, Any], copies: Sequence[Tensor], *, drop_new: bool) -> None:
    def revive(leaf: Any) -> Any:
        return copies[leaf.index].to(leaf.device, copy=True) if isinstance(leaf, _Stored) else leaf

    if drop_new:
        for key in [key for key in live if key not in saved]:
            del live[key]
    for key, value in saved.items():
        current = live.get(key)
        if isinstance(value, dict) and isinstance(current, dict):
            _restore_dict(current, value, copies, drop_new=True)
        elif not (isinstance(value, _Stored) and overwrite(current, copies[value.index])):
            live[key] = map_leaves(value, revive)
