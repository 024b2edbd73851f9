"""What a backward pass will exchange with the other ranks, as far as its graph shows; and making one that matches."""

import inspect
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from lightning_stability.compat.dispatch import leaf_of
from lightning_stability.compat.fsdp import leaf_label
from lightning_stability.compat.graphs import function_of, nodes_behind
from lightning_stability.compat.pytorch import node_number

_COMMUNICATES = re.compile(
    r"c10d|all_?gather|all_?reduce|reduce_?scatter|all_?to_?all|^torch\.(distributed|utils\.checkpoint)", re.IGNORECASE
)


class Outlines:
    """An outline counts the parameters that a graph reaches, and the operations in it that may communicate."""

    def __init__(self, names: Mapping[Tensor, str]) -> None:
        self._names = names

    def of(self, loss: Tensor | None) -> Counter[str]:
        return self._count([] if loss is None else nodes_behind(loss.grad_fn, set()))

    def matching(
        self, wanted: Counter[str], results: Sequence[Tensor], parameters: Iterable[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]] | None:
        """Those of the ``results`` and ``parameters`` whose graphs together have that outline, if any do."""
        seen, found, chosen = set[Any](), Counter[str](), list[Tensor]()
        for result in sorted(results, key=lambda tensor: -node_number(tensor.grad_fn)):
            if (nodes := nodes_behind(result.grad_fn, seen)) and (more := found + self._count(nodes)) <= wanted:
                found = more
                seen.update(nodes)
                chosen.append(result)
        reached, rest = {id(leaf_of(node)) for node in seen}, list[Tensor]()
        for parameter in parameters:
            free = parameter.is_leaf and parameter.requires_grad and id(parameter) not in reached
            if free and found[label := self._name(parameter)] < wanted[label]:
                found[label] += 1
                rest.append(parameter)
        return (chosen, rest) if found == wanted else None

    def _count(self, nodes: Iterable[Any]) -> Counter[str]:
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
