"""The inside of torch's dispatcher: watching operators, their names, and the autograd nodes that they make."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

__all__ = ["OperatorWatch", "WeakIdKeyDictionary"]

CAST = "_to_copy"
_ITEM = "_local_scalar_dense"

READS = frozenset({_ITEM, CAST, "is_nonzero", "equal", "allclose", "detach", "alias"})
"""How values reach Python or NumPy."""

CHECKS = frozenset({_ITEM, "isnan", "isinf", "eq", "ne"})
"""How values are tested for finiteness. ``isfinite`` is made of ``abs``, ``eq`` and ``ne``."""

INSPECTIONS = CHECKS.union(
    {"isposinf", "isneginf", "isfinite", "lt", "le", "gt", "ge"},
    {"linalg_cholesky_ex", "linalg_inv_ex", "_linalg_solve_ex"},
)
"""All whose result may lead to an exception later."""

_OVERWRITES = frozenset({"copy_", "fill_", "zero_", "bernoulli_", "normal_", "uniform_", "exponential_"})


class OperatorWatch(TorchDispatchMode):
    """Sees each operator. One that runs functions of its own, as ``torch.cond`` does, is seen as a single one."""

    supports_higher_order_operators = True


def operator_name(operator: Any) -> str:
    return str(getattr(operator, "overloadpacket", operator).__name__)


def operands(name: str, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """The arguments that are read. One that is only written may be fresh memory, with anything in it."""
    return args[1:] if name in _OVERWRITES else args


def is_collective(operator: Any) -> bool:
    """Its tensors may be written to by another thread until it is waited for."""
    return "c10d" in operator.namespace


def written_arguments(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """Those that it writes to. FSDP's copies return nothing."""
    formal = operator._schema.arguments if hasattr(operator, "overloadpacket") else ()
    values = dict(zip((each.name for each in formal), args, strict=False)) | kwargs
    return [values.get(each.name) for each in formal if each.alias_info is not None and each.alias_info.is_write]


def running_node() -> Any:
    """The autograd node whose backward pass is running; ``None`` in a forward pass."""
    return torch._C._current_autograd_node()


def newest_node_number() -> int:
    """The ``node_number`` of the node that was made last. An operator's node is made just before it runs."""
    return torch._C._autograd._get_sequence_nr() - 1


def leaf_of(node: Any) -> Tensor | None:
    """The tensor whose gradient this node accumulates, if that is its job."""
    return node.variable if type(node).__name__ == "AccumulateGrad" else None
