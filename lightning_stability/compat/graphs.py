"""Autograd graphs whose backward pass has failed, or that stand in for another."""

import operator
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain, compress, repeat
from typing import Any, NoReturn

import torch
from torch import Tensor

from lightning_stability.compat.pytorch import saved_tensor_names, tensor_hooks

_GRADIENT, _VERSION = operator.attrgetter("grad"), operator.attrgetter("_version")
_PARAMETERS = operator.itemgetter("params")

Marks = tuple[list[Tensor], list[Tensor], list[int]]


def sizes_and_versions(tensors: Sequence[Tensor]) -> tuple[tuple[int, ...], list[int]]:
    """The elements of each, and how often each has been written to. No code of a subclass runs."""
    with torch._C.DisableTorchFunction():
        counted = compress(tensors, map(operator.not_, map(Tensor.is_inference, tensors)))
        return tuple(map(Tensor.numel, tensors)), list(map(_VERSION, counted))


def mark_gradients(groups: Iterable[dict[str, Any]]) -> Marks:
    """Of these parameter groups, the parameters that have a gradient, those gradients, and their versions."""
    parameters = list(chain.from_iterable(map(_PARAMETERS, groups)))
    gradients = list(map(_GRADIENT, parameters))
    present = list(map(operator.is_not, gradients, repeat(None)))
    gradients = list(compress(gradients, present))
    return list(compress(parameters, present)), gradients, list(map(_VERSION, gradients))


def written_since(marks: Marks, parameters: Iterable[Tensor]) -> set[Tensor] | None:
    """Those whose gradient a backward pass has added to; ``None`` if views of one buffer make that unknowable."""
    before = {parameter: (gradient, version) for parameter, gradient, version in zip(*marks, strict=True)}
    if any(gradient._is_view() and gradient._version != version for gradient, version in before.values()):
        return None

    def written(parameter: Tensor) -> bool:
        gradient, version = before.get(parameter, (None, 0))
        return parameter.grad is not gradient or (gradient is not None and gradient._version != version)

    return set(filter(written, parameters))


def free_graphs(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Drop all that their graphs have saved, whoever holds on to them. Return the leaves that the graphs reach."""
    waiting: list[Any] = [tensor.grad_fn for tensor in tensors]
    seen, leaves = {None}, []
    while waiting:
        if (node := waiting.pop()) in seen:
            continue
        seen.add(node)
        waiting += [following for following, _ in node.next_functions]
        kind: type = type(node)
        leaves += [node.variable] if kind.__name__ == "AccumulateGrad" else []
        for name in saved_tensor_names(kind):
            with suppress(RuntimeError):  # the backward pass has got this far
                held = getattr(node, name)
                for saved in held if isinstance(held, tuple | list) else [held]:
                    with suppress(RuntimeError, AttributeError):  # it is undefined, or has hooks already
                        saved.register_hooks(_forget, _forgotten)
    return leaves


def nodes_behind(node: Any, seen: set[Any]) -> list[Any]:
    """This node of a graph and all that it leads to, but for those already ``seen``."""
    waiting, found = [node], dict[Any, None]()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen and node not in found:
            found[node] = None
            waiting += [following for following, _ in node.next_functions]
    return list(found)


def function_of(node: Any) -> Any:
    """The ``autograd.Function`` that has made this node, if one has."""
    return getattr(type(node), "_forward_cls", None)


@contextmanager
def versions_kept(tensors: Iterable[Tensor]) -> Iterator[None]:
    """A graph that has saved these takes no notice of what is written to them inside."""
    with ExitStack() as stack:
        for tensor in tensors:
            if not tensor.is_inference():
                stack.enter_context(torch.autograd._unsafe_preserve_version_counter(tensor))
        yield


def backward_past_ddp(loss: Tensor, parameters: Sequence[Tensor], *, retain_graph: bool = False) -> None:
    """DDP hooks the accumulation of gradients, which ``autograd.grad`` never reaches."""
    found = list(torch.autograd.grad(loss, parameters, retain_graph=retain_graph, allow_unused=True))
    for parameter in reversed(parameters):
        if (gradient := found.pop()) is not None:  # each is let go once it is copied: two may share their memory
            parameter.grad = gradient.clone() if parameter.grad is None else parameter.grad + gradient


def is_reentrant(loss: Tensor) -> bool:
    """Whether it comes through the kind of activation checkpointing that refuses ``autograd.grad``."""
    return any("CheckpointFunction" in type(node).__name__ for node in nodes_behind(loss.grad_fn, set()))


def _forget(tensor: Tensor) -> None:
    return None


def _forgotten(packed: None) -> NoReturn:
    raise RuntimeError("This graph was freed, since the batch that it belongs to ran out of memory.")


def graph_is_kept() -> bool:
    """Inside a backward pass, whether it was asked to ``retain_graph``."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


@contextmanager
def without_tensor_hooks(tensors: Iterable[Tensor]) -> Iterator[None]:
    tables: list[Any] = [table for tensor in tensors for table in tensor_hooks(tensor).values()]
    hooks = [dict(table) for table in tables]
    for table in tables:
        table.clear()
    try:
        yield
    finally:
        for table, own in zip(tables, hooks, strict=True):
            table.update(own)
