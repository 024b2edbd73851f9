"""Where the state of a training run lives."""

import enum
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torchmetrics import Metric, MetricCollection

from lightning_stability.compat.callbacks import callbacks_of
from lightning_stability.compat.pytorch import (
    BUFFERS,
    MODULE_TABLES,
    PARAMETERS,
    fsdp1_shapes,
    local,
    takes_step_hooks,
    unsaved_buffers,
)
from lightning_stability.tensors.norms import parameters_of
from lightning_stability.tensors.subclasses import Inside, inner_tensors
from lightning_stability.tensors.tree import ATOMS, own_attributes
from lightning_stability.tensors.values import PLAIN

_LONGEST_SEARCHED = 64  # a longer list is data, not a place where someone keeps a metric or a model
_LONGEST_COPY = 5000  # tensors
_CONTAINERS = frozenset({dict, OrderedDict, list, tuple, set})


class Training(Protocol):
    """All that this package's state code knows of a run. A ``Trainer`` is one.

    It also has a list of ``callbacks``, for ``callbacks_of``. A ``Trainer`` hides that from the type checker.
    """

    @property
    def lightning_module(self) -> nn.Module: ...

    @property
    def optimizers(self) -> Sequence[Optimizer]: ...

    @property
    def lr_scheduler_configs(self) -> Sequence[Any]: ...


class Role(enum.Enum):
    PARAMETER = "parameter"
    BUFFER = "buffer"
    ATTRIBUTE = "attribute"
    AVERAGE = "average"  # part of a copy of the model that is kept elsewhere: EMA, SWA


@dataclass(eq=False, slots=True)
class Slot:
    """A named place that holds a tensor. Code may write into that tensor, or put another in its place."""

    name: str
    role: Role
    holder: Any
    key: str | int

    def get(self) -> Tensor | None:
        """The tensor that is there now, if it has values."""
        try:
            tensor = self.holder[self.key]
        except LookupError:
            return None
        usable = type(tensor) in PLAIN or (isinstance(tensor, Tensor) and not is_lazy(tensor))
        return tensor if usable and not tensor.is_meta else None

    def is_trained(self, tensor: Tensor) -> bool:
        """Whether the tensor that it holds gets gradients, itself or as a part of another."""
        return (self.holder.wrapper if type(self.holder) is Inside else tensor).requires_grad


def _opened(slots: Iterable[Slot]) -> list[Slot]:
    """With one for each inner tensor in place of that of a wrapper."""
    found = []
    for slot in slots:
        if (tensor := slot.get()) is None or (inner := inner_tensors(tensor)) is None:
            found.append(slot)
        else:
            found += (Slot(f"{slot.name}.{path}", slot.role, Inside(tensor), path) for path in inner)
    return found


def filled(slots: Iterable[Slot], *, floating: bool = False) -> list[tuple[Slot, Tensor]]:
    """The slots that hold a tensor, or a ``floating`` or complex one, each with that tensor."""
    held = [(slot, tensor) for slot in slots if (tensor := slot.get()) is not None]
    return [(slot, t) for slot, t in held if t.is_floating_point() or t.is_complex()] if floating else held


def buffer_slots(module: nn.Module) -> list[Slot]:
    return _opened(_module_slots(module, BUFFERS, Role.BUFFER))


def weight_slots(training: Training) -> list[Slot]:
    """Those that hold the parameters' values."""
    return _opened(parameter_slots(training))


def unreadable_state(training: Training) -> list[str]:
    """The names of the parameters and buffers whose values cannot be reached."""
    held = filled([*parameter_slots(training), *_module_slots(training.lightning_module, BUFFERS, Role.BUFFER)])
    return [slot.name for slot, tensor in held if inner_tensors(tensor) == {}]


def parameter_slots(training: Training) -> list[Slot]:
    """Each parameter once, with those that only an optimizer knows of."""
    unique: dict[int, Slot] = {}
    for slot in _module_slots(training.lightning_module, PARAMETERS, Role.PARAMETER):
        unique.setdefault(id(slot.holder[slot.key]), slot)
    for i, optimizer in enumerate(training.optimizers):
        for j, group in enumerate(optimizer.param_groups):
            for k, parameter in enumerate(group["params"]):
                if id(parameter) not in unique:
                    name = f"optimizers[{i}].param_groups[{j}][{k}]"
                    unique[id(parameter)] = Slot(name, Role.PARAMETER, group["params"], k)
    unique.pop(id(None), None)
    return list(unique.values())


class ParameterNames:
    """Names parameters as the user would, those added during the fit too."""

    def __init__(self, training: Training) -> None:
        self._training = training
        self._names: dict[Tensor, str] = {}

    def of(self, parameter: Tensor) -> str:
        if parameter not in self._names:
            self._names = {slot.holder[slot.key]: slot.name for slot in parameter_slots(self._training)}
        return self._names.setdefault(parameter, f"parameter #{len(self._names)}")


def average_slots(training: Training, *, callbacks: bool = True) -> list[tuple[Slot, Tensor | None]]:
    """The tensors of model copies that callbacks or the module keep, with the tensor that each follows if known.

    A copy is recognised by its shapes, in a module, a list or a dict, so that home-made EMA callbacks are found too.
    """
    held = _attributes(training, callbacks=callbacks)
    candidates = [pair for path, value in held if (pair := _candidate_slots(path, value))[0]]
    if not candidates:
        return []
    module = training.lightning_module
    seen = {_address(tensor) for tensor in (*module.parameters(), *module.buffers())}
    layouts = _layouts(module)
    found: list[tuple[Slot, Tensor | None]] = []
    for slots, buffers in candidates:
        shapes = tuple(None if (t := slot.get()) is None or t.is_nested else t.shape for slot in slots)
        if (originals := layouts.get(shapes)) is None:
            continue
        for slot, original in zip_longest(slots + buffers, originals):
            tensor = slot.get()
            if tensor is not None and _address(tensor) not in seen:
                seen.add(_address(tensor))
                found += ((each, original if each is slot else None) for each in _opened([slot]))
    return found


def find_metrics(training: Training) -> list[Metric | MetricCollection]:
    """Every torchmetrics object of the module and the callbacks, registered as a submodule or not."""
    roots = [training.lightning_module, *(value for _, value in _attributes(training) if isinstance(value, nn.Module))]
    found = {id(m): m for root in roots for m in nn.Module.modules(root) if isinstance(m, Metric | MetricCollection)}
    return list(found.values())


def with_inner(optimizer: Optimizer) -> list[Optimizer]:
    """An optimizer and those it wraps, as SAM and Lookahead do."""
    inner = [value for value in vars(optimizer).values() if isinstance(value, Optimizer) and value is not optimizer]
    return [optimizer, *inner]


def with_base(optimizer: Optimizer) -> list[Optimizer]:
    """An optimizer and any that makes its updates for it, which SAM's ``second_step`` reaches past its own ``step``."""
    hookable = filter(takes_step_hooks, with_inner(optimizer))
    return [inner for inner in hookable if inner.param_groups is optimizer.param_groups]


def private_optimizers(training: Training) -> list[Optimizer]:
    """The optimizers that the module or a callback keeps from Lightning, and that train a part of the module."""
    held = [value for _, value in _attributes(training) if isinstance(value, Optimizer) and hasattr(value, "state")]
    known = {id(inner.state) for outer in training.optimizers for inner in with_inner(outer)} if held else set()
    others = {id(optimizer.state): optimizer for optimizer in held if id(optimizer.state) not in known}
    own = set(map(id, training.lightning_module.parameters())) if others else set()
    return [optimizer for optimizer in others.values() if not own.isdisjoint(map(id, parameters_of(optimizer)))]


def all_optimizers(training: Training) -> list[Optimizer]:
    return [*training.optimizers, *private_optimizers(training)]


def _module_slots(root: nn.Module, table: str, role: Role, prefix: str = "") -> list[Slot]:
    return [
        Slot(f"{path}.{key}" if path else key, role, holder, key)
        for path, module in root.named_modules(prefix=prefix)
        for holder in [getattr(module, table)]
        for key in holder.keys()  # noqa: SIM118 (a scripted module's table cannot be iterated)
    ]


def _address(tensor: Tensor) -> int:
    try:
        return local(tensor).data_ptr() or id(tensor)
    except (RuntimeError, ValueError):  # sparse, lazy
        return id(tensor)


def _layouts(module: nn.Module) -> dict[tuple[Any, ...], list[Tensor]]:
    """The tensor sequences that a copy may mirror, by their shapes: of the module, or of one of its children."""
    layouts: dict[tuple[Any, ...], list[Tensor]] = {}
    for part in (module, *module.children()):
        parameters: list[Tensor] = list(part.parameters())
        saved: list[Tensor] = []  # as in `state_dict()`, which is not called because it may run hooks
        for _, owner in part.named_modules(remove_duplicate=False):
            transient = unsaved_buffers(owner)
            saved += owner.parameters(recurse=False)
            saved += (buffer for key, buffer in owner.named_buffers(recurse=False) if key not in transient)
        trainable = [parameter for parameter in parameters if parameter.requires_grad]
        floating = [tensor for tensor in saved if tensor.is_floating_point()]
        for tensors in (parameters, trainable, saved, floating):
            if tensors and not any(is_lazy(tensor) or tensor.is_nested for tensor in tensors):
                layouts.setdefault(tuple(tensor.shape for tensor in tensors), tensors)
    return layouts


def _candidate_slots(path: str, value: object) -> tuple[list[Slot], list[Slot]]:
    """The slots by which ``value`` would be recognised as a copy, and any more that belong to it."""
    if isinstance(value, nn.Module):
        parameters = _module_slots(value, PARAMETERS, Role.AVERAGE, path)
        unique = {id(tensor): slot for slot in parameters if (tensor := slot.get()) is not None}
        return list(unique.values()), _module_slots(value, BUFFERS, Role.AVERAGE, path)
    if isinstance(value, dict | list) and 0 < len(value) <= _LONGEST_COPY:
        keys = value.keys() if isinstance(value, dict) else range(len(value))
        if isinstance(value[next(iter(keys))], Tensor):
            return [Slot(f"{path}[{key!r}]", Role.AVERAGE, value, key) for key in keys], []
    return [], []


def _attributes(training: Training, *, callbacks: bool = True) -> Iterator[tuple[str, object]]:
    """The attributes of the module and the callbacks, and one level into containers and helper objects."""
    for index, owner in enumerate([training.lightning_module, *(callbacks_of(training) if callbacks else ())]):
        if type(owner).__module__.startswith("lightning_stability."):
            continue
        for name, value in vars(owner).items():
            if name in MODULE_TABLES or value is training or value is training.lightning_module:
                continue
            if type(value) in ATOMS or (type(value) in _CONTAINERS and not value):  # as most of a module's are
                continue
            path = f"{type(owner).__name__}#{index}.{name}"
            yield path, value
            if isinstance(value, dict | list | tuple) and len(value) > _LONGEST_SEARCHED:
                continue
            if isinstance(value, dict):
                yield from ((f"{path}[{key!r}]", item) for key, item in value.items() if isinstance(item, nn.Module))
            elif isinstance(value, list | tuple):
                yield from ((f"{path}[{key}]", item) for key, item in enumerate(value) if isinstance(item, nn.Module))
            elif not isinstance(value, Optimizer) and (held := own_attributes(value)):
                yield from ((f"{path}.{key}", item) for key, item in held.items() if not str(key).startswith("_"))


def parameter_shapes(training: Training, wrapped: nn.Module) -> dict[str, list[torch.Size]]:
    """By name, each floating parameter's whole shape; or its members', if FSDP1 has flattened it in ``wrapped``."""
    flattened = {key: shapes for unit in wrapped.modules() for key, shapes in fsdp1_shapes(unit).items()}
    held = filled(weight_slots(training), floating=True)
    return {slot.name: flattened.get(tensor) or [tensor.shape] for slot, tensor in held}
