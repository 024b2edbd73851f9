"""Following a forward pass into and out of a model's submodules, without a hook on any of them."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

# torch warns that global hooks see a compiled module's wrapper too. That does these no harm.
_HOOKS_FIRE_FOR_THE_WRAPPER = r"Using `torch\.compile\(module\)` when there are global hooks"


class Submodules:
    def __init__(self, root: nn.Module) -> None:
        self._names = {id(module): name for name, module in root.named_modules() if name}
        self._open: list[str] = []

    @property
    def innermost(self) -> str:
        """The one that is running, such as ``encoder.0 (Linear)``; empty outside all of them."""
        return self._open[-1] if self._open else ""

    @contextmanager
    def followed(
        self,
        on_inputs: Callable[[Any], None] = lambda inputs: None,
        on_output: Callable[[nn.Module, Any], None] = lambda module, output: None,
    ) -> Iterator[None]:
        """``on_inputs`` is called just before a submodule is entered, and ``on_output`` just before it is left."""

        def enter(module: nn.Module, inputs: Any) -> None:
            if id(module) in self._names:
                on_inputs(inputs)
                self._open.append(f"{self._names[id(module)]} ({type(module).__name__})")

        def leave(module: nn.Module, inputs: Any, output: Any) -> None:
            if id(module) in self._names and self._open:
                on_output(module, output)
                self._open.pop()

        try:
            with (
                register_module_forward_pre_hook(enter),
                register_module_forward_hook(leave),
                warnings.catch_warnings(),
            ):
                warnings.filterwarnings("ignore", _HOOKS_FIRE_FOR_THE_WRAPPER, UserWarning)
                yield
        finally:
            self._open.clear()
