"""The zero loss with which a rank goes through the backward pass, when its own forward pass has given none.

The others exchange gradients in theirs, so this one must make the same collectives. DDP's need only the parameters.
Those of FSDP and of a gathered loss sit in the model's graph, so there the loss is tied to what the model has put out,
until its graph has the same *outline* as the others': the parameters that it reaches, and the operations in it that may
communicate.

There is no such loss after a differentiable collective, other than ``self.all_gather``, whose result no variable holds;
nor on the very first step under ``static_graph=True`` with unused parameters. The run then ends.
"""

import inspect
import re
import traceback
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_stability.compat.dispatch import leaf_of, newest_node_number
from lightning_stability.compat.fsdp import finish_forward, forget_gradients, forget_pass, leaf_label
from lightning_stability.compat.graphs import function_of, nodes_behind
from lightning_stability.compat.pytorch import node_number
from lightning_stability.compat.shielding import reporting_gathered_tensors
from lightning_stability.diagnosis.sites import chain
from lightning_stability.distributed.passes import LeftWaiting
from lightning_stability.distributed.sharding import Sharding
from lightning_stability.tensors.tree import survey

_COMMUNICATES = re.compile(
    r"c10d|all_?gather|all_?reduce|reduce_?scatter|all_?to_?all|^torch\.(distributed|utils\.checkpoint)", re.IGNORECASE
)


class StandIn:
    def __init__(self, trainer: Trainer, sharding: Sharding) -> None:
        self._strategy, self._sharding, self._module = trainer.strategy, sharding, trainer.lightning_module
        self._units = [unit for unit in sharding.units if unit is not trainer.strategy.model or not sharding.fsdp1]
        named = () if sharding.sharded or trainer.world_size == 1 else self._module.named_parameters()
        self._names: dict[Tensor, str] = {parameter: name for name, parameter in named}
        self._used: list[Tensor] = []  # of a static graph, the parameters that get gradients
        self._outputs: dict[int, object] | None = None  # of the forward pass that is running
        self._first_node = 0

    def watch_outputs(self, patches: ExitStack) -> None:
        """Keep those of FSDP's outermost units and of ``all_gather``. One that no variable holds is soon gone."""

        @torch.compiler.disable  # type: ignore[untyped-decorator]
        def note(output: object) -> None:
            # Of those without a graph only the last is kept: reentrant checkpointing may yet give it one.
            if self._outputs is not None:
                self._outputs[id(output) if _may_have_graph(output) else 0] = output

        inner = {id(part) for unit in self._units for part in unit.modules() if part is not unit}
        for unit in self._units:
            if id(unit) not in inner:
                patches.enter_context(unit.register_forward_hook(lambda module, inputs, output: note(output)))
        patches.enter_context(reporting_gathered_tensors(self._strategy, note))

    def begin(self) -> None:
        self._outputs, self._first_node = {}, newest_node_number()

    def end(self) -> None:
        self._outputs = None

    def note_gradients(self) -> None:
        if not self._used and getattr(self._strategy.model, "static_graph", False):
            self._used = [p for p in self._module.parameters() if p.grad is not None]

    def outline_of(self, loss: Tensor | None) -> Counter[str]:
        return self._outline([] if loss is None else nodes_behind(loss.grad_fn, set()))

    def of_parameters(self) -> Tensor:
        """A static graph must be walked exactly as before. Otherwise DDP is content with all parameters."""
        return self._zero(self._used or self._module.parameters())

    def prepare(
        self, error: Exception, others: Sequence[Counter[str] | None], *, communicated: bool
    ) -> Callable[[], Tensor]:
        """Choose what the loss is tied to, while the error's frames still hold it. The result then makes the loss.

        ``others`` has the outlines of the ranks that go on to a backward pass.
        """
        if self._sharding.sharded and not others:
            return self._for_no_backward_pass
        if not (others and (communicated or self._sharding.sharded)):
            return self.of_parameters
        if others[0] is None or (parts := self._matching(others[0], self._results(error))) is None:
            raise LeftWaiting("the other ranks' backward passes communicate for results that are lost on this one")
        return lambda: finish_forward(self._units, self._zero(parts))

    def _for_no_backward_pass(self) -> Tensor:
        forget_pass(self._units, self._strategy.root_device)
        if self._sharding.fsdp1:  # its root is still running
            forget_gradients(self._sharding.units[0])
        return self._zero([])

    def _results(self, error: Exception) -> list[Tensor]:
        """The tensors with a graph that this forward pass has made, newest first."""
        frames = [frame for link in chain(error) for frame, _ in traceback.walk_tb(link.__traceback__)]
        frames = [frame for frame in frames if frame is not frames[0]]  # ours, which holds the error
        variables = [value for frame in frames for value in frame.f_locals.values()]
        found: list[Any] = []
        for value in (*(self._outputs or {}).values(), *variables):
            with suppress(Exception):  # looking into a container may run the user's code
                found += [tensor for _, tensor in survey(value, "", lambda kind: issubclass(kind, Tensor)).found]
        found += self._module.parameters()  # FSDP1's are views of its flat one
        made = [each for each in found if each.grad_fn is not None and node_number(each.grad_fn) > self._first_node]
        return sorted(made, key=lambda tensor: -node_number(tensor.grad_fn))

    def _matching(self, wanted: Counter[str], results: Sequence[Tensor]) -> list[Tensor] | None:
        """Those of the ``results`` and of the parameters whose graphs together have that outline, if any do."""
        seen, found, chosen = set[Any](), Counter[str](), list[Tensor]()
        for result in results:
            if (nodes := nodes_behind(result.grad_fn, seen)) and (more := found + self._outline(nodes)) <= wanted:
                found = more
                seen.update(nodes)
                chosen.append(result)
        reached = {id(leaf_of(node)) for node in seen}
        for parameter in self._module.parameters():
            free = parameter.is_leaf and parameter.requires_grad and id(parameter) not in reached
            if free and found[label := self._name(parameter)] < wanted[label]:
                found[label] += 1
                chosen.append(parameter)
        return chosen if found == wanted else None

    def _outline(self, nodes: Iterable[Any]) -> Counter[str]:
        return Counter(filter(None, map(self._label, nodes)))

    def _label(self, node: Any) -> str | None:
        if (leaf := leaf_of(node)) is not None:
            return self._name(leaf) if isinstance(leaf, nn.Parameter) else None
        words = [node.name()]
        if (function := function_of(node)) is not None:
            code = getattr(inspect.unwrap(function.backward), "__code__", None)
            words += [function.__module__, *(code.co_names if code else ())]
        return words[0] if any(map(_COMMUNICATES.search, words)) else None

    def _name(self, parameter: Tensor) -> str:
        return self._names.get(parameter) or leaf_label(parameter)

    def _zero(self, parts: Iterable[Tensor]) -> Tensor:
        """A zero whose graph leads to all of these."""
        tables = (m for m in self._module.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
        sparse = {id(table.weight) for table in tables if table.sparse}
        device = self._strategy.root_device
        total = torch.zeros((), device=device, requires_grad=True)
        for part in (part for part in parts if part.requires_grad and not is_lazy(part)):
            if id(part) in sparse:
                part = nn.functional.embedding(torch.zeros(1, dtype=torch.long, device=part.device), part, sparse=True)
            total = total + (part.to_local() if hasattr(part, "to_local") else part).sum().real.to(device)
        return torch.where(torch.zeros((), dtype=torch.bool, device=device), total, 0.0)  # zero even if they are NaN


def _may_have_graph(output: Any) -> bool:
    if type(output) in (tuple, list):
        return any(map(_may_have_graph, output))
    return torch.is_grad_enabled() and output is not None and (not isinstance(output, Tensor) or output.requires_grad)
