"""What a step can reach: attributes outside its module, and streams such as iterators and files, which have no undo.

No step is watched, as that would cost healthy ones, and a replay would show a draw only by making it. The search reads
the step's code, and follows each name in it to an attribute, a method, a closure's variable or a global. So what only
other hooks use is not found, and what the step uses only now and then is. It misses what a library keeps for itself,
and an attribute whose name is computed.
"""

import dis
import re
import sys
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, MethodWrapperType, ModuleType, SimpleNamespace
from typing import Any

from torch import Tensor, nn
from torch.utils.data import Dataset, Sampler

from lightning_stability.compat.batch_hooks import TRANSFER_HOOKS
from lightning_stability.compat.pytorch import FORWARD_HOOKS
from lightning_stability.state.attributes import is_users_class
from lightning_stability.tensors.tree import ATOMS, own_attributes
from lightning_stability.util.origin import FRAMEWORKS, is_of_the_loop, is_users_module

# The methods that a replay may call.
IN_VALIDATION = (*TRANSFER_HOOKS, "validation_step")
IN_TRAINING = (
    *TRANSFER_HOOKS,
    *("training_step", "on_before_backward", "backward", "on_after_backward"),
    *("on_before_optimizer_step", "configure_gradient_clipping", "optimizer_step"),
)
_OF_A_STREAM = ("__next__", "get_nowait", "writerow")  # an iterator or a file, a queue, and a CSV writer
_APPENDING = re.compile(r"a[bt+]*")  # a mode of `open`
_MOST_ITEMS = 64  # in a container; more are data
# What a call leads to, though no code names it.
_IMPLIED = ("__call__", "forward", *FORWARD_HOOKS)
_OF_TORCH = vars(nn.Module()).keys() - _IMPLIED  # every layer has these, so passing them by saves most of the time


def stream_used_by(module: Any, methods: Iterable[str]) -> str | None:
    """Words for a stream that these methods of a LightningModule, or of its DataModule, may use."""
    return next(_Search(module, methods).streams(), None)


def beyond(module: Any) -> tuple[list[object], set[str]]:
    """The user's objects that its steps may get at through the Trainer, and all the names that their code uses.

    One more holds the variables of the module's classes, so that a list which is declared there is found too.
    """
    search, trainer = _Search(module, IN_TRAINING + IN_VALIDATION), module.trainer
    deque(search.streams(), maxlen=0)
    own = (kind for kind in reversed(type(module).__mro__) if is_users_class(kind))
    shared = SimpleNamespace(**{name: value for kind in own for name, value in vars(kind).items()})
    data = (getattr(trainer.train_dataloader, part, None) for part in ("dataset", "sampler", "batch_sampler"))
    # A callback that the step does not look up only watches it through a hook, and sees replays as a profiler would.
    callbacks = trainer.callbacks if "callbacks" in search.names else ()
    held = set(map(id, (trainer.datamodule, *callbacks, *data)))
    reached = (each for each in search.visited if id(each) in held or issubclass(type(each), Dataset | Sampler))
    users = (each for each in reached if is_users_class(type(each)) and own_attributes(each) is not None)
    return [shared, *users], search.names


class _Search:
    """It visits each value once, and an attribute only when some code that it has read names it."""

    def __init__(self, module: Any, methods: Iterable[str]) -> None:
        layers, trainer = list(module.modules()), module.trainer
        self._waiting = deque[tuple[str, Any]]()
        self.names = {*methods, *_IMPLIED}
        self.visited = list[Any]()
        self._seen = set(map(id, (*layers, sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)))  # it may print
        self._of_models = set[str]()  # a library's files are read only if they define a layer: a logger's do no harm
        self._unnamed = defaultdict[str, list[tuple[str, Any]]](list)
        self._loader, self._beside_next = trainer.train_dataloader, set[str]()  # the names in code that calls `next`
        for layer in layers:
            self._open(type(layer).__name__, layer)
        self._offer("", {"trainer": trainer, "train_dataloader": self._loader})
        hooks = (getattr(trainer.datamodule, name, None) for name in TRANSFER_HOOKS)
        self._waiting += (("datamodule", hook) for hook in hooks if hook and not is_of_the_loop(hook))

    def streams(self) -> Iterator[str]:
        data = []  # some datasets and loaders are their own iterators, and a step may only ask for their length
        while self._waiting:
            label, value = self._waiting.popleft()
            if (kind := type(value)) in ATOMS or issubclass(kind, Tensor) or id(value) in self._seen:
                continue
            self._seen.add(id(value))
            self.visited.append(value)
            if kind is FunctionType:
                yield from self._read(value)
            elif not any(hasattr(kind, method) for method in _OF_A_STREAM):
                self._open(label, value)
            elif issubclass(kind, Dataset) or value is self._loader:
                data.append(label)
                self._open(label, value)
            else:
                yield f"the {'file' if hasattr(kind, 'write') or hasattr(kind, 'writerow') else 'iterator'} {label}"
        yield from (f"the iterator {label}" for label in data if label.rpartition(".")[2] in self._beside_next)

    def _offer(self, label: str, attributes: Mapping[Any, Any]) -> None:
        for name, value in list(attributes.items()):
            if name not in _OF_TORCH and type(value) not in ATOMS:
                found = (f"{label}.{name}" if label else name, value)
                (self._waiting if name in self.names else self._unnamed[name]).append(found)

    def _open(self, label: str, value: Any) -> None:
        kind = type(value)
        if issubclass(kind, type):
            self._waiting += ((base.__name__, base) for base in value.__bases__)
            source = str(vars(value).get("__module__"))
            if issubclass(value, nn.Module) and source.partition(".")[0] not in FRAMEWORKS:
                self._of_models.add(source)
            if source in self._of_models or is_users_class(value):
                self._offer(value.__name__, vars(value))
        elif not issubclass(kind, ModuleType) or is_users_module(own_attributes(value) or {}):
            self._waiting += ((label, part) for part in _parts(value))
            self._waiting.append((kind.__name__, kind))
            self._offer(label, own_attributes(value) or {})

    def _read(self, function: FunctionType) -> Iterator[str]:
        self._waiting.append(("", vars(function).get("__wrapped__")))
        if not (is_users_module(function.__globals__) or function.__globals__.get("__name__") in self._of_models):
            return
        for code in _with_nested(function.__code__):
            texts = [each for each in code.co_consts if isinstance(each, str)]
            if "open" in code.co_names and any(map(_APPENDING.fullmatch, texts)):
                yield f"the file that {function.__qualname__} appends to"
            if "next" in code.co_names:
                self._beside_next.update(code.co_names)
            for name in (*code.co_names, *(texts if "getattr" in code.co_names else ())):
                self.names.add(name)
                self._waiting += self._unnamed.pop(name, ())
            self._waiting += ((name, function.__globals__.get(name)) for name in _globals_in(code))
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # it is not yet set
                self._waiting.append((name, cell.cell_contents))
        defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        self._waiting += ((f"that {function.__qualname__} has as a default", each) for each in defaults)


def _parts(value: Any) -> Iterable[Any]:
    """What is reached through it without a name: a container's items, or what a callable is made of."""
    kind = type(value)
    if issubclass(kind, dict):
        return list(dict.values(value)) if dict.__len__(value) <= _MOST_ITEMS else ()
    if issubclass(kind, list | tuple | deque):
        return list(value) if len(value) <= _MOST_ITEMS else ()
    if kind is partial:
        return value.func, value.args, value.keywords
    if kind in (MethodType, BuiltinMethodType, MethodWrapperType, staticmethod, classmethod):
        return getattr(value, "__self__", None), getattr(value, "__func__", None)
    return (value.fget,) if kind is property else ()


@lru_cache(maxsize=4096)
def _globals_in(code: CodeType) -> list[str]:
    return [each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"]


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)
