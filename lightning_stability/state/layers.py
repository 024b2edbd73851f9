"""The plain attributes that a step writes to a model's layers. They describe its weights, and must go back with them.

A layer is a submodule that has parameters or buffers. The LightningModule's own attributes are the user's records of
progress, and what a hook sets between steps is a schedule: both go on forward.

So do torch's own classes' attributes. A layer's stay as they are if it has replaced a tensor attribute that is too
large to copy, or any in a sharded model.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import chain, compress, repeat
from typing import Any

import numpy as np
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection

from lightning_stability.compat.pytorch import BUFFERS, MODULE_MODES
from lightning_stability.state.attributes import is_dense
from lightning_stability.state.inventory import Role, Slot
from lightning_stability.tensors.values import differ

_LARGEST_COPIED = 2**22  # elements of an attribute, for every step; a larger one is data

_NUMBERS: frozenset[type] = frozenset({bool, int, float, np.bool_, np.int32, np.int64, np.float32, np.float64})
_PLAIN: frozenset[type] = _NUMBERS | {str, type(None)}
_OF_TORCH = {"torch", "builtins", "typing", "abc", "collections"}
_ABSENT = object()


def layers(root: nn.Module) -> list[tuple[str, nn.Module]]:
    """With their paths. The attributes of torch's own classes are settings, such as a BatchNorm's momentum."""

    def is_layer(module: nn.Module) -> bool:
        packages = {cls.__module__.partition(".")[0] for cls in type(module).__mro__}
        if module is root or packages <= _OF_TORCH or isinstance(module, Metric | MetricCollection):
            return False
        return next(chain(nn.Module.parameters(module), nn.Module.buffers(module)), None) is not None

    return [(path, module) for path, module in root.named_modules() if is_layer(module)]


def _plain_values(layer: nn.Module, kinds: frozenset[type] = _PLAIN) -> dict[str, Any]:
    return {key: value for key, value in vars(layer).items() if type(value) in kinds and key not in MODULE_MODES}


def _tensors(layer: nn.Module) -> dict[str, Tensor]:
    return {key: value for key, value in vars(layer).items() if isinstance(value, Tensor) and not value.requires_grad}


class LayerWrites:
    """Learns which attributes steps write to. It compares identities around each batch, with no loop in Python.

    Attributes:
        sharded: The wrappers of such a model keep views of freed memory in attributes, which must not be read.
    """

    def __init__(self, *, sharded: bool = False) -> None:
        self.sharded = sharded
        self._written: defaultdict[int, set[str]] = defaultdict(set)  # by the identity of a layer's `__dict__`
        self._layers: list[nn.Module] = []
        self._tables: list[dict[str, Any]] = []
        self._names: list[set[str]] = []
        self._holders: list[dict[str, Any]] = []
        self._keys: list[str] = []
        self._before: list[int] | None = None
        self.any = False

    def of(self, layer: nn.Module) -> set[str]:
        """The names so far; the set grows."""
        return self._written[id(vars(layer))]

    def survey(self, root: nn.Module) -> None:
        self._layers = [layer for _, layer in layers(root)]
        self.any = bool(self._layers)
        self._list_attributes()

    def before_step(self) -> None:
        if list(map(len, self._tables)) != list(map(len, self._names)):
            self._list_attributes()
        self._before = self._identities()

    def after_step(self) -> None:
        before, self._before = self._before, None
        if before is None:
            return
        now = self._identities()
        if now == before and list(map(len, self._tables)) == list(map(len, self._names)):
            return
        for holder, key in compress(zip(self._holders, self._keys, strict=True), map(operator.ne, now, before)):
            self._written[id(holder)].add(key)
        for table, names in zip(self._tables, self._names, strict=True):
            self._written[id(table)] |= table.keys() - names
        self._list_attributes()

    def _identities(self) -> list[int]:
        return list(map(id, map(dict.get, self._holders, self._keys)))

    def _list_attributes(self) -> None:
        self._tables = list(map(vars, self._layers))
        self._names = list(map(set, self._tables))
        unknown = [
            (vars(layer), key)
            for layer in self._layers
            for key in (*_plain_values(layer), *_tensors(layer))
            if key not in self.of(layer)
        ]
        self._holders, self._keys = [holder for holder, _ in unknown], [key for _, key in unknown]


class SavedLayer:
    """One layer's flags and numbers, for a snapshot.

    They may describe a cache, so where they go back, the layer's tensor attributes and rebuilt buffers do too.

    Attributes:
        slots: The tensor attributes, for the caller to copy.
    """

    def __init__(self, path: str, layer: nn.Module, writes: LayerWrites) -> None:
        self._path, self._layer, self._written = path, layer, writes.of(layer)
        self._values = _plain_values(layer)
        self._names = set(vars(layer))
        self._buffers = getattr(layer, BUFFERS)
        self._was_empty = {key: buffer is None for key, buffer in self._buffers.items()}
        tensors = _tensors(layer)
        copied = [key for key, tensor in tensors.items() if not writes.sharded and _is_worth_copying(tensor)]
        self._not_copied = {key: id(tensor) for key, tensor in tensors.items() if key not in copied}
        self.slots = [Slot(f"{path}.{key}", Role.ATTRIBUTE, vars(layer), key) for key in copied]

    def restore(self, put_back: Callable[[str], None]) -> list[str]:
        """Return the names of the attributes that go back. ``put_back`` restores the tensor that had some name."""
        layer, live, written = self._layer, vars(self._layer), self._written
        new = written & (_plain_values(layer).keys() - self._names)
        # What has become a submodule or a parameter since is no longer here, and stays.
        here = (key for key in written & self._values.keys() if key in live or not hasattr(layer, key))
        changed = {key: self._values[key] for key in here if not _same(live.get(key, _ABSENT), self._values[key])}
        replaced = any(key in written and id(live.get(key)) != was for key, was in self._not_copied.items())
        if replaced or not (new or changed):  # a cache that cannot go back must keep what describes it
            return []
        for key in new | (written & (_tensors(layer).keys() - self._names)):
            del live[key]
        live.update(changed)
        for key, was_empty in self._was_empty.items():
            if was_empty:
                self._buffers[key] = None
        for key in (*written, *self._was_empty):
            put_back(f"{self._path}.{key}")
        return [f"{self._path}.{key}" for key in sorted(new | changed.keys())]


class SavedFlags:
    """For a skip: the flags and numbers of the layers whose buffers are restored, at a cost that suits every step."""

    def __init__(self, writes: LayerWrites) -> None:
        self._writes = writes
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
        for path, layer in layers(root) if slots and self._writes.any else ():
            if path in by_owner and (keys := list(_plain_values(layer, _NUMBERS))):
                self._layers.append((layer, by_owner[path], keys))
        self._holders = [vars(layer) for layer, _, keys in self._layers for _ in keys]
        self._keys = [key for _, _, keys in self._layers for key in keys]
        self._values, self.any = [], bool(self._keys)

    def save(self) -> None:
        self._values = list(map(dict.get, self._holders, self._keys, repeat(_ABSENT)))

    def restore(self, copies: Mapping[Slot, Tensor | None]) -> None:
        """Ahead of the buffers, which are about to go back to these ``copies``."""
        self._writes.after_step()  # which may have raised, and not be over
        values = iter(self._values)
        for layer, slots, keys in self._layers:
            written, then = self._writes.of(layer), zip(keys, values, strict=False)
            saved = {key: value for key, value in then if key in written and type(value) in _NUMBERS}
            if not saved or not written.isdisjoint(_tensors(layer)):
                continue  # they may describe a tensor that stays
            pairs = [(slot.get(), copies.get(slot)) for slot in slots]
            whole = [
                (now, then) for now, then in pairs if now is not None and then is not None and now.shape == then.shape
            ]
            if len(whole) == sum(now is not None for now, _ in pairs) and any(differ(*pair) for pair in whole):
                vars(layer).update(saved)


def _same(now: object, then: object) -> bool:
    return now is then or (type(now) is type(then) and bool(now == then))


def _is_worth_copying(tensor: Tensor) -> bool:
    return is_dense(tensor) and tensor.numel() <= _LARGEST_COPIED
