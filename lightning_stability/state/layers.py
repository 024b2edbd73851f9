"""The plain attributes of a model's layers, which describe their weights and so must go back with them.

A layer is a submodule that has parameters or buffers. The LightningModule's own attributes are the user's records of
progress, and the settings of a part without weights, such as a dropout rate, are a schedule: both go on forward.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from itertools import chain, repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection

from lightning_stability.state.inventory import Role, Slot, own_slots
from lightning_stability.state.tensors import differ
from lightning_stability.step import seam

_NUMBERS: frozenset[type] = frozenset({bool, int, float, np.bool_, np.int32, np.int64, np.float32, np.float64})
_PLAIN: frozenset[type] = _NUMBERS | {str, type(None)}
_LARGEST_TENSOR = 2**22  # elements
_ABSENT = object()


def layers(root: nn.Module) -> list[tuple[str, nn.Module]]:
    """With their paths. The attributes of torch's own classes are settings, such as a BatchNorm's momentum."""

    def is_layer(module: nn.Module) -> bool:
        foreign = type(module).__module__.startswith("torch.")
        if module is root or foreign or isinstance(module, Metric | MetricCollection):
            return False
        return next(chain(nn.Module.parameters(module), nn.Module.buffers(module)), None) is not None

    return [(path, module) for path, module in root.named_modules() if is_layer(module)]


def _plain_values(layer: nn.Module, kinds: frozenset[type] = _PLAIN) -> dict[str, Any]:
    return {key: value for key, value in vars(layer).items() if type(value) in kinds and key not in seam.MODULE_MODES}


def _tensors(layer: nn.Module) -> dict[str, Tensor]:
    return {key: value for key, value in vars(layer).items() if isinstance(value, Tensor) and not value.requires_grad}


class LayerMark:
    """One layer's flags and numbers, for a snapshot.

    They may describe a cache, so where they go back, the layer's tensor attributes and rebuilt buffers do too.

    Attributes:
        slots: The tensor attributes, for the caller to copy.
    """

    def __init__(self, path: str, layer: nn.Module) -> None:
        self._layer = layer
        self._values = _plain_values(layer)
        self._names = set(vars(layer))
        self._buffers = [
            (slot, slot.holder[slot.key] is None) for slot in own_slots(path, layer, seam.BUFFERS, Role.BUFFER)
        ]
        tensors = _tensors(layer)
        self._too_large = {key: id(tensor) for key, tensor in tensors.items() if not _worth_copying(tensor)}
        copied = (key for key in tensors if key not in self._too_large)
        self.slots = [Slot(f"{path}.{key}", Role.ATTRIBUTE, vars(layer), key) for key in copied]

    def restore(self, put_back: Callable[[Slot], None]) -> None:
        """``put_back`` gives a slot the tensor that it had, whatever it holds now."""
        live = vars(self._layer)
        new = _plain_values(self._layer).keys() - self._names
        if not new and all(_same(live.get(key, _ABSENT), value) for key, value in self._values.items()):
            return
        if any(id(live.get(key)) != identity for key, identity in self._too_large.items()):
            return  # a cache that cannot go back, so nor must what describes it
        for key in new | (_tensors(self._layer).keys() - self._names):
            del live[key]
        # What has become a submodule or a parameter since is no longer here, and stays.
        live.update({key: value for key, value in self._values.items() if key in live or not hasattr(self._layer, key)})
        for slot in self.slots:
            put_back(slot)
        for slot, was_empty in self._buffers:
            if was_empty:
                slot.holder[slot.key] = None
            else:
                put_back(slot)


class LayerFlags:
    """For a skip: the flags and numbers of the layers whose buffers are taken back, at a cost that suits every step."""

    def __init__(self) -> None:
        self._layers: list[tuple[nn.Module, list[Slot], list[str]]] = []
        self._holders: list[dict[str, Any]] = []
        self._keys: list[str] = []
        self._values: list[Any] = []
        self.any = False

    def survey(self, root: nn.Module, slots: Sequence[Slot]) -> None:
        self._layers = []
        by_owner: dict[str, list[Slot]] = {}
        for slot in slots:
            by_owner.setdefault(slot.name.rpartition(".")[0], []).append(slot)
        for path, layer in layers(root) if slots else ():
            if path in by_owner and (keys := list(_plain_values(layer, _NUMBERS))):
                self._layers.append((layer, by_owner[path], keys))
        self._holders = [vars(layer) for layer, _, keys in self._layers for _ in keys]
        self._keys = [key for _, _, keys in self._layers for key in keys]
        self._values, self.any = [], bool(self._keys)

    def mark(self) -> None:
        self._values = list(map(dict.get, self._holders, self._keys, repeat(_ABSENT)))

    def restore(self, copies: Mapping[Slot, Tensor | None]) -> None:
        """Ahead of the buffers, which are about to go back to these ``copies``."""
        values = iter(self._values)
        for layer, slots, keys in self._layers:
            saved = {key: value for key, value in zip(keys, values, strict=False) if type(value) in _NUMBERS}
            if all(map(operator.is_, map(vars(layer).get, saved), saved.values())) or _tensors(layer):
                continue  # they may describe a tensor that stays
            pairs = [(slot.get(), copies.get(slot)) for slot in slots]
            whole = [
                (now, then) for now, then in pairs if now is not None and then is not None and now.shape == then.shape
            ]
            if len(whole) == sum(now is not None for now, _ in pairs) and any(differ(*pair) for pair in whole):
                vars(layer).update(saved)


def _same(now: object, then: object) -> bool:
    return now is then or (type(now) is type(then) and bool(now == then))


def _worth_copying(tensor: Tensor) -> bool:
    dense = type(tensor) is Tensor and tensor.layout is torch.strided and not (tensor.is_meta or tensor.is_nested)
    return dense and tensor.numel() <= _LARGEST_TENSOR
