"""Measuring what each attribute holds, in bounded time. No property or other code of the user's is run."""

import gc
import sys
import time
import types
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from typing import Any, Literal

import numpy as np
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_stability.compat.pytorch import MODULE_TABLES, holds_hooks, tensor_hooks
from lightning_stability.memory.cause import Holding
from lightning_stability.memory.tensors import NODE_BYTES, TENSOR_BYTES, Block, Graphs, block_of, graph_of
from lightning_stability.tensors.tree import attributes
from lightning_stability.util.names import key_in_words

_MOST_OBJECTS = 60_000
_SAMPLE = 24  # items; a longer container is sampled
_NAMED = 1000  # but this many attributes, submodules or string keys are each looked at
_OBJECT_BYTES = 64  # a guess, since an object's own `__sizeof__` is the user's code
_LEAVES = (str, bytes, bytearray, int, float, complex, type(None))
_NOT_STATE = (type, types.ModuleType, types.CodeType, types.FrameType, types.GeneratorType)
_CONTAINERS = (dict, list, tuple, deque, set, frozenset)

_Child = tuple[str | None, object]  # how the path goes on, or None to count it as part of its parent


@dataclass(slots=True, eq=False)
class _Visit:
    value: object
    path: str
    parent: "_Visit | None"
    named: bool
    stands_for: float = 1.0  # this many of its parent's items
    item: "_Visit | None" = None  # the sampled item that it is part of
    shared: bool = False  # by several such items, so it does not grow with their number
    weight: float = 1.0
    role: Literal["metric", "hooks"] | None = None
    size: float = 0.0
    block: Block | None = None
    nodes: float | None = None  # of its graph, if it is a tensor


def measure(roots: Mapping[str, object], fences: tuple[type, ...], deadline: float) -> dict[str, Holding]:
    """What is held under ``roots``, breadth first, without entering instances of ``fences``."""
    walk = _Walk(fences, deadline)
    for path, root in roots.items():
        walk.add(id(root), _Visit(root, path, None, named=True))
    for done, visit in enumerate(walk.visits):
        if done >= _MOST_OBJECTS or time.thread_time() > deadline:
            break
        with suppress(Exception):  # another thread has changed it, or it is stranger than foreseen
            walk.enter(visit)
    return walk.totals()


class _Walk:
    def __init__(self, fences: tuple[type, ...], deadline: float) -> None:
        self.visits: list[_Visit] = []
        self._fences = _NOT_STATE + fences
        self._graphs = Graphs(deadline)
        self._seen: dict[object, _Visit] = {}
        self._holdings: dict[str, Holding] = {}

    def add(self, key: object, visit: _Visit) -> None:
        visit.item = visit if visit.stands_for != 1 else visit.parent and visit.parent.item
        if (first := self._seen.get(key)) is not None:
            first.shared = first.shared or (None not in (first.item, visit.item) and first.item is not visit.item)
        elif len(self.visits) < 2 * _MOST_OBJECTS and not issubclass(type(visit.value), self._fences):
            self._seen[key] = visit
            self.visits.append(visit)

    def enter(self, visit: _Visit) -> None:
        value, kind = visit.value, type(visit.value)
        if visit.block is not None:
            return
        length, sampled = 0, False
        children: list[_Child] = []
        if issubclass(kind, Tensor):
            length, children = self._enter_tensor(visit, value)  # type: ignore[arg-type]
        elif issubclass(kind, np.ndarray):
            array: Any = np.asarray(value)
            length, visit.size = array.size, np.ndarray.__sizeof__(value)
            children = [(None, value.base)]  # type: ignore[attr-defined]
        elif base := next((base for base in _LEAVES if issubclass(kind, base)), None):
            visit.size = base.__sizeof__(value)  # type: ignore[call-arg]
            length = int(visit.size) if base in (str, bytes, bytearray) else 0
        elif container := next((base for base in _CONTAINERS if issubclass(kind, base)), None):
            visit.size = container.__sizeof__(value)
            length, sampled = self._enter_container(visit, container, value)
            children = _attributes(value)
        else:
            visit.size = sys.getsizeof(value) if kind.__module__ == "_io" else _OBJECT_BYTES
            children = _attributes(value) or _referents(value)
            length = int(visit.size) if kind.__module__ == "_io" else len(children)
            visit.role = "metric" if issubclass(kind, Metric) else visit.role
        if visit.named:
            parent = None if visit.parent is None else visit.parent.path
            self._holdings[visit.path] = Holding(parent, kind.__name__, visit.role, length, sampled)
        for suffix, child in children:
            self._add_child(visit, suffix, child)

    def _enter_tensor(self, visit: _Visit, tensor: Tensor) -> tuple[int, list[_Child]]:
        visit.size, visit.nodes = TENSOR_BYTES, 0
        block, length = block_of(tensor), 0
        if block is not None:
            self._add_block(visit, block, 1.0)
            length = block.size
        if (head := graph_of(tensor)) is not None:
            walked, factor, blocks = self._graphs.measure(head)
            visit.nodes = max(1.0, walked * factor)
            visit.size += visit.nodes * NODE_BYTES
            length += int(visit.nodes)
            for saved in blocks:
                self._add_block(visit, saved, factor)
        return length, [(f".{name}", table) for name, table in tensor_hooks(tensor).items()]

    def _enter_container(self, visit: _Visit, base: Any, value: Any) -> tuple[int, bool]:
        length = base.__len__(value)
        keyed = base is dict and length <= _NAMED and all(type(key) is str for key in dict.keys(value))
        if visit.named and visit.role != "hooks" and (keyed or length <= _SAMPLE):
            items = dict.items(value) if base is dict else enumerate(base.__iter__(value))
            for position, (key, item) in enumerate(list(items)):
                self._add_child(visit, None if base in (set, frozenset) else _subscript(key, position), item)
            return length, False
        if base in (list, tuple):
            count = min(length, _SAMPLE)
            sample = [base.__getitem__(value, length - 1 - index * length // count) for index in range(count)]
        elif base is dict:
            sample = list(islice(reversed(dict.items(value)), _SAMPLE))
        else:
            sample = list(islice(deque.__reversed__(value) if base is deque else base.__iter__(value), _SAMPLE))
        for item in sample:
            for part in item if base is dict else (item,):
                self._add_child(visit, None, part, length / len(sample))
        return length, length > 0

    def _add_child(self, parent: _Visit, suffix: str | None, value: object, stands_for: float = 1.0) -> None:
        named = parent.named and suffix is not None
        path = parent.path + suffix if named and suffix else parent.path
        role = "hooks" if suffix and holds_hooks(suffix.removeprefix(".")) else parent.role
        if value is not None and not (role == "hooks" and not named and type(value) is int):
            self.add(id(value), _Visit(value, path, parent, named, stands_for, role=role))

    def _add_block(self, parent: _Visit, block: Block, stands_for: float) -> None:
        self.add(block, _Visit(block, parent.path, parent, False, stands_for, block=block))

    def totals(self) -> dict[str, Holding]:
        holdings = self._holdings
        for visit in self.visits:
            if visit.parent is not None:
                visit.weight = 0.0 if visit.shared else visit.parent.weight * visit.stands_for
            if (holding := holdings.get(visit.path)) is None:
                continue
            if visit.block is not None and not visit.block.on_host:
                holding.device += visit.weight * visit.block.size
                continue
            size = visit.weight * (visit.size if visit.block is None else visit.block.size)
            holding.host += size
            if visit.block is not None or visit.nodes is not None:
                holding.host_tensors += size
            if visit.nodes is not None:
                holding.tensors += visit.weight
                holding.graphs += visit.weight * bool(visit.nodes)
        for holding in reversed(holdings.values()):
            if holding.parent is not None and (parent := holdings.get(holding.parent)) is not None:
                for name in ("host", "host_tensors", "device", "tensors", "graphs"):
                    setattr(parent, name, getattr(parent, name) + getattr(holding, name))
        return holdings


def _attributes(value: object) -> list[_Child]:
    kind: type = type(value)
    if kind is types.FunctionType:
        return []
    c_fields = _c_fields(kind)
    stored = {name: item for name, item in islice(attributes(value).items(), _NAMED) if name not in c_fields}
    if issubclass(kind, nn.Module):
        for table in MODULE_TABLES:
            stored.update(islice(stored.pop(table, {}).items(), _NAMED))
    return [(f"[{name}]" if name.isdigit() else f".{name}", item) for name, item in stored.items()]


@lru_cache(maxsize=256)
def _c_fields(kind: type) -> set[str]:
    """They pass for slots, but show only a part of what an object written in C holds."""
    members = (vars(base).items() for base in kind.__mro__ if "__slots__" not in vars(base))
    return {name for items in members for name, member in items if type(member) is types.MemberDescriptorType}


def _referents(value: object) -> list[_Child]:
    """What a function, a ``partial`` or an object written in C holds."""
    if type(value) is types.FunctionType:
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        closed: list[_Child] = [(f".<{name}>", held) for name, cell in cells for held in gc.get_referents(cell)]
        return [*closed, (None, value.__defaults__), (None, value.__kwdefaults__)]
    return [(None, referent) for referent in gc.get_referents(value)[:_SAMPLE]]


def _subscript(key: object, position: int) -> str | None:
    return f"[{key_in_words(key, position)}]".replace("'", '"') if type(key) is str or type(key) is int else None
