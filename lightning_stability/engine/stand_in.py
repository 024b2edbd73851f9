"""The zero loss with which a rank goes through the backward pass, when its own forward pass has given none.

The others exchange gradients in theirs, so this one must make the same collectives. DDP's need only the parameters.
Those of FSDP and of a gathered loss sit in the model's graph, so there the loss is tied to what the model has put out.

There is no such loss after a differentiable collective, other than ``self.all_gather``, whose result no variable holds;
nor on the very first step under ``static_graph=True`` with unused parameters. The run then ends.
"""

import traceback
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn

from lightning_stability.compat.dispatch import newest_node_number
from lightning_stability.compat.fsdp import finish_forward, forget_gradients, forget_pass
from lightning_stability.compat.patching import overridden
from lightning_stability.compat.pytorch import node_number
from lightning_stability.diagnosis.sites import chain
from lightning_stability.distributed.outline import Outlines
from lightning_stability.distributed.passes import LeftWaiting, Others
from lightning_stability.distributed.sharding import Sharding
from lightning_stability.tensors.tree import survey


class StandIn:
    def __init__(self, trainer: Trainer, sharding: Sharding) -> None:
        self._trainer, self._sharding, self._module = trainer, sharding, trainer.lightning_module
        self._units = [unit for unit in sharding.units if unit is not trainer.strategy.model or not sharding.fsdp1]
        named = {} if sharding.sharded or trainer.world_size == 1 else dict(self._module.named_parameters())
        self.outlines = Outlines({parameter: name for name, parameter in named.items()})
        self._used: list[Tensor] = []  # of a static graph, the parameters that get gradients
        self._outputs: dict[int, object] | None = None  # of the forward pass that is running
        self._first_node = 0

    def watch_outputs(self, patches: ExitStack) -> None:
        """One that no variable holds is gone by the time that an exception is caught."""

        @torch.compiler.disable  # type: ignore[untyped-decorator]
        def note(module: object, inputs: object, output: object) -> None:
            # Of those without a graph only the last is kept: reentrant checkpointing may yet give it one.
            if self._outputs is not None:
                self._outputs[id(output) if _may_have_graph(output) else 0] = output

        def all_gather(original: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
            note(None, None, output := original(*args, **kwargs))
            return output

        inner = {id(part) for unit in self._units for part in unit.modules() if part is not unit}
        for unit in self._units:
            if id(unit) not in inner:
                patches.enter_context(unit.register_forward_hook(note))
        strategy = self._trainer.strategy
        patches.enter_context(overridden(strategy, "all_gather", partial(all_gather, strategy.all_gather)))

    def begin(self) -> None:
        self._outputs, self._first_node = {}, newest_node_number()

    def end(self) -> None:
        self._outputs = None

    def note_gradients(self) -> None:
        if not self._used and getattr(self._trainer.strategy.model, "static_graph", False):
            self._used = [p for p in self._module.parameters() if p.grad is not None]

    def of_parameters(self) -> Tensor:
        """A static graph must be walked exactly as before. Otherwise DDP is content with all parameters."""
        return self._zero([], self._used or self._module.parameters())

    def prepare(self, error: Exception, others: Others, *, communicated: bool) -> Callable[[], Tensor]:
        """Choose what the loss is tied to, while the error's frames still hold it. The result then makes the loss."""
        if self._sharding.sharded and not others.finished:
            return self._for_no_backward_pass
        if not (others.finished and (communicated or self._sharding.sharded)):
            return self.of_parameters
        found = self.outlines.matching(others.outline or Counter(), self._results(error), self._module.parameters())
        if found is None or others.outline is None:
            raise LeftWaiting("the other ranks' backward passes communicate for results that are lost on this one")
        return lambda: finish_forward(self._units, self._zero(*found))

    def _for_no_backward_pass(self) -> Tensor:
        forget_pass(self._units, self._trainer.strategy.root_device)
        if self._sharding.fsdp1:  # its root is still running
            forget_gradients(self._sharding.units[0])
        return self._zero([], [])

    def _results(self, error: Exception) -> list[Tensor]:
        """The tensors with a graph that this forward pass has made."""
        frames = [frame for link in chain(error) for frame, _ in traceback.walk_tb(link.__traceback__)]
        frames = [frame for frame in frames if frame is not frames[0]]  # ours, which holds the error
        found: list[Any] = []
        for value in (
            *(self._outputs or {}).values(),
            *(value for frame in frames for value in frame.f_locals.values()),
        ):
            with suppress(Exception):  # looking into a container may run the user's code
                found += [tensor for _, tensor in survey(value, "", lambda kind: issubclass(kind, Tensor)).found]
        found += self._module.parameters()  # FSDP1's are views of its flat one
        return [each for each in found if each.grad_fn is not None and node_number(each.grad_fn) > self._first_node]

    def _zero(self, results: Sequence[Tensor], parameters: Iterable[Tensor]) -> Tensor:
        tables = (m for m in self._module.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
        sparse = {id(table.weight) for table in tables if table.sparse}
        device = self._trainer.strategy.root_device
        total = torch.zeros((), device=device, requires_grad=True)
        for part in (*results, *parameters):
            if id(part) in sparse and part.requires_grad:
                part = nn.functional.embedding(torch.zeros(1, dtype=torch.long, device=part.device), part, sparse=True)
            if part.requires_grad:
                total = total + (part.to_local() if hasattr(part, "to_local") else part).sum().real.to(device)
        return torch.where(torch.zeros((), dtype=torch.bool, device=device), total, 0.0)  # zero even if they are NaN


def _may_have_graph(output: Any) -> bool:
    if type(output) in (tuple, list):
        return any(map(_may_have_graph, output))
    return torch.is_grad_enabled() and output is not None and (not isinstance(output, Tensor) or output.requires_grad)
