"""State that a module keeps in plain attributes, which running a batch again must not move."""

import operator
import random
import sys
from argparse import Namespace
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import is_dataclass
from functools import lru_cache, partial
from numbers import Real
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from lightning_stability.compat.pytorch import (
    PARAMETERS,
    is_swapped_by_fsdp,
    own_parameters,
    stands_for_parameters,
    version_of,
)
from lightning_stability.state.writes import SMALL, Write, copy_of, put_tail, put_values
from lightning_stability.tensors.subclasses import inner_tensors
from lightning_stability.tensors.tree import ATOMS, own_attributes
from lightning_stability.tensors.values import differ, without_subclass
from lightning_stability.util.origin import is_users_module

_MOST_BYTES = 2**28  # of one tensor or array; a larger one is a data set, and a copy might not fit
_DEEPEST, _MOST_NESTED = 4, 64  # levels of containers and helpers, and items in a container; more are data
_LONGEST_TABLE = 4096  # entries, as one for each class or weight; only those that look like state are followed
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_CONTAINERS = (list, dict, set, deque)
_MISSING = object()


class _Held(NamedTuple):
    """A ``value`` that can change in place. ``name`` is that of the attribute through which it was reached."""

    place: tuple[object, ...]
    name: str
    value: Any
    in_a_table: bool = False


class SavedAttributes:
    """Their own attributes, and what is in them: counters, hidden states, lists of outputs, random generators.

    Args:
        large: Whether to copy even the large tensors and arrays that show no sign of ever being written to.
        others: More owners. These may hold whole datasets, so only attributes with one of the ``names`` are followed.
    """

    def __init__(
        self, owners: Iterable[object], *, large: bool = True, others: Iterable[object] = (), names: Container[str] = ()
    ) -> None:
        self._saved: list[tuple[_Held, Any]] = []
        self._generators: list[Callable[[], object]] = []
        owners = list(owners)
        parameters = [each for owner in owners for each in own_parameters(owner) if _keeps_attributes(each)]
        aliased = {each.data_ptr() for each in map(without_subclass, parameters) if is_dense(each)}
        self._tables = [(table, table.copy()) for owner in owners for table in _torchs_tables(vars(owner))]
        for held in _reachable([*owners, *parameters], others, names):
            if isinstance(value := held.value, _CONTAINERS):
                self._saved.append((held, dict(value) if isinstance(value, dict) else list(value)))
            elif type(value) is Tensor and _is_dense(value) and value.data_ptr() in aliased:
                continue  # a second name for quantised weights, which are too large to copy
            elif _is_dense(value) and value.nbytes <= _MOST_BYTES and (large or _is_likely_state(value)):
                self._saved.append((held, copy_of(value) if isinstance(value, Tensor) else value.copy()))
            elif (rewind := _rewinding(value)) is not None:
                self._generators.append(rewind)

    def restore(self) -> None:
        for rewind in self._generators:
            rewind()
        for table, copy in self._tables:
            if table or copy:
                _refill(table, copy)
        for held, copy in self._saved:
            if isinstance(held.value, _CONTAINERS):
                _refill(held.value, copy)
            elif _has_changed(held.value, copy):  # only if need be: an expanded tensor cannot be written to
                _put_array(held.value, copy)

    def let_go(self) -> None:
        """From now on it restores only random generators, and torch's tables of layers, buffers and hooks."""
        self._saved = []

    def holds(self, value: object) -> bool:
        return any(held.value is value for held, _ in self._saved)

    def writes(self) -> Iterator[Write]:
        """Since it was saved. Drawing from a random generator is none."""
        for held, copy in self._saved:
            yield from _writes_to(held, copy)


def _writes_to(held: _Held, copy: Any) -> Iterator[Write]:
    place, name, value, _ = held
    if not isinstance(value, _CONTAINERS):
        if _has_changed(value, copy):
            put, after = partial(_put_array, value), copy_of(value) if isinstance(value, Tensor) else value.copy()
            yield Write(place, name, "tensor", value, copy, after, put, partial(put, copy))
        return
    undo = partial(_refill, value, copy)
    if isinstance(value, set):
        if added := value.difference(copy):
            yield Write(place, name, "list", value, None, added, value.update, undo)
    elif isinstance(value, dict) or len(value) == len(copy):
        earlier = copy if isinstance(copy, dict) else dict(enumerate(copy))
        for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
            if earlier.get(key, _MISSING) is not item and not stands_for_parameters(value, key, item):
                put = partial(operator.setitem, value, key)
                label = name if len(place) > 1 else f"{name}.{key}"
                counts = isinstance(value, Counter | defaultdict) and isinstance(item, Real | Tensor)
                before = earlier.get(key, 0 if counts else None)
                yield Write((*place, key), label, "attribute", value, before, item, put, undo)
    else:
        start = len(copy) if len(value) > len(copy) and all(map(operator.is_, value, copy)) else 0
        yield Write(place, name, "list", value, None, list(value)[start:], partial(put_tail, value, start), undo)


def _reachable(owners: Iterable[object], others: Iterable[object] = (), names: Container[str] = ()) -> Iterator[_Held]:
    """Each owner's table of attributes, and what that leads to through small containers and helper objects."""
    everyone = enumerate([*(owners := list(owners)), *others])
    waiting = deque(_Held((number,), type(owner).__name__, vars(owner)) for number, owner in everyone)
    seen = set[int]()
    while waiting:
        place, name, value, in_a_table = waiting.popleft()
        kind: type = type(value)
        table = own_attributes(value) if _is_helper(kind) else None
        if id(value := value if table is None else table) in seen:
            continue
        seen.add(id(value))
        yield _Held(place, name, value)
        if cast(int, place[0]) >= len(owners) and (len(place) == 1 or table is not None):
            named = (key for key in list(value) if key in names and len(place) <= _DEEPEST)
            waiting += (_Held((*place, key), f"{name}.{key}", value[key]) for key in named)
        elif len(place) == 1:
            own = (key for key in list(value) if key not in _OF_EVERY_MODULE and type(value[key]) not in ATOMS)
            waiting += (_Held((*place, key), f"{name}.{key}", value[key]) for key in own)
        elif isinstance(value, dict | list | tuple) and len(value) <= _LONGEST_TABLE and len(place) <= _DEEPEST:
            in_a_table |= table is None and len(value) > _MOST_NESTED
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                if type(item) not in ATOMS and (not in_a_table or _is_a_tally(item, value)):
                    waiting.append(_Held((*place, key), name, item, in_a_table))


def _is_a_tally(item: Any, table: object) -> bool:
    """As opposed to data or a stored output, which is a tensor that is never written to, or a record in a list."""
    if isinstance(item, Tensor):
        return version_of(item) > 0
    if isinstance(item, dict):
        return isinstance(table, dict)
    return isinstance(item, _CONTAINERS) or _is_helper(cast(type, type(item)))


def _torchs_tables(attributes: dict[str, Any]) -> list[Any]:
    """A module's own, such as those of its hooks. They are not looked into, and most are empty."""
    swapped = any(map(is_swapped_by_fsdp, attributes.get(PARAMETERS, {}).values()))
    tables = map(attributes.get, _OF_EVERY_MODULE - {PARAMETERS} if swapped else _OF_EVERY_MODULE)
    return [table for table in tables if isinstance(table, _CONTAINERS)]


def _keeps_attributes(parameter: Tensor) -> bool:
    """As bitsandbytes' do, whose scales move to the layer in its first forward pass."""
    return not type(parameter).__module__.startswith("torch.") and inner_tensors(parameter) is None


def is_users_class(kind: type) -> bool:
    return is_users_module(own_attributes(sys.modules.get(str(vars(kind).get("__module__")))) or {})


@lru_cache(maxsize=1024)
def _is_helper(kind: type) -> bool:
    """The user's own classes, plain records, schedulers, and what can be ``reset``, as many libraries' meters can."""
    is_a_trainer = hasattr(kind, "fit")
    if is_a_trainer or issubclass(kind, (nn.Module, Tensor, type, ModuleType, *_CONTAINERS)):
        return False
    if is_users_class(kind):
        return True
    is_a_record = kind in (SimpleNamespace, Namespace) or is_dataclass(kind)
    return is_a_record or issubclass(kind, LRScheduler) or callable(getattr(kind, "reset", None))


def uncopied_tensors(module: nn.Module) -> list[tuple[str, Tensor]]:
    """Those that are too large to be saved, each after the name of its attribute."""
    tensors = (held for held in _reachable(module.modules()) if isinstance(held.value, Tensor))
    return [(held.name, held.value) for held in tensors if _is_dense(held.value) and held.value.nbytes > _MOST_BYTES]


def _rewinding(value: object) -> Callable[[], object] | None:
    if isinstance(value, torch.Generator | np.random.RandomState):
        return partial(value.set_state, value.get_state())  # type: ignore[arg-type]
    if isinstance(value, np.random.Generator):
        return partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    return partial(value.setstate, value.getstate()) if type(value) is random.Random else None


def is_dense(tensor: Tensor) -> bool:
    """Whether it is a plain tensor whose values can be copied."""
    regular = type(tensor) is Tensor and tensor.layout is torch.strided and not (tensor.is_meta or tensor.is_nested)
    return regular and not tensor.is_quantized and tensor.untyped_storage().nbytes() > 0


def _is_dense(value: object) -> bool:
    if type(value) is np.ndarray:
        return value.flags.writeable and not value.dtype.hasobject
    return isinstance(value, Tensor) and is_dense(value) and not value.requires_grad


def _is_likely_state(value: Any) -> bool:
    return value.nbytes <= SMALL * value.itemsize or (isinstance(value, Tensor) and version_of(value) > 0)


def _has_changed(value: Any, copy: Any) -> bool:
    if value.shape != copy.shape:
        return False
    return differ(value.to(copy.device), copy) if isinstance(value, Tensor) else value.tobytes() != copy.tobytes()


def _put_array(target: Any, values: Any) -> None:
    if isinstance(target, Tensor):
        put_values(target, values)
    else:
        np.copyto(target, values, casting="unsafe")


def _refill(container: Any, saved: Any) -> None:
    if isinstance(container, dict):
        for key in container.keys() - saved.keys():
            del container[key]
        for key, value in saved.items():
            if key not in container or container[key] is not value:
                container[key] = value
    elif len(container) != len(saved) or not all(map(operator.is_, container, saved)):  # some take no writes
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(saved)
