"""The inside of torch's optimizers, autograd graphs and sharded models."""

from collections import OrderedDict
from collections.abc import Container, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_stability.compat.collectives import collective_counts
from lightning_stability.compat.patching import replaced

PARAMETERS, BUFFERS = "_parameters", "_buffers"
MODULE_TABLES = ("_modules", PARAMETERS, BUFFERS)
"""Where a module keeps the attributes that are not in its ``__dict__``."""

FORWARD_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
MODULE_MODES = frozenset({"training", "_is_full_backward_hook", "_compiled_call_impl", "_current_fx_name"})
"""The plain attributes that torch and Lightning keep on any module, and that say nothing of its weights."""

BATCH_NORMS, DROPOUTS = (nn.modules.batchnorm._BatchNorm,), (nn.modules.dropout._DropoutNd,)


def own_parameters(owner: object) -> list[Tensor]:
    """Those of a module but not of its submodules; none for any other object."""
    return [each for each in vars(owner).get(PARAMETERS, {}).values() if each is not None]


def unsaved_buffers(module: nn.Module) -> Container[str]:
    """The names of a module's own buffers that ``state_dict`` leaves out."""
    return getattr(module, "_non_persistent_buffers_set", ())


# Optimizers and schedulers.


def takes_step_hooks(optimizer: Optimizer) -> bool:
    """False for a wrapper that has left out ``Optimizer.__init__``, as most versions of Lookahead do."""
    return hasattr(optimizer, "_optimizer_step_pre_hooks") and hasattr(optimizer, "_optimizer_step_post_hooks")


@contextmanager
def without_step_hooks(optimizer: Optimizer) -> Iterator[None]:
    with (
        replaced(optimizer, "_optimizer_step_pre_hooks", OrderedDict()),
        replaced(optimizer, "_optimizer_step_post_hooks", OrderedDict()),
    ):
        yield


LAST_LRS = "_last_lr"  # a scheduler's attribute: the rates that it has set last, one for each group


def scheduler_parts(scheduler: Any) -> list[Any]:
    """A scheduler, and all those that it chains or runs in sequence."""
    return [scheduler, *(part for inner in getattr(scheduler, "_schedulers", ()) for part in scheduler_parts(inner))]


# Tensors and their graphs.


fused_norms = torch._foreach_norm
fused_copy = torch._foreach_copy_
fused_multiply = torch._foreach_mul_


def stands_for_parameters(table: object, name: object, value: object) -> bool:
    """Whether torch itself keeps this attribute of a layer, given the layer's ``__dict__``.

    FSDP1 leaves views in place of the parameters that it has flattened. Pruning, weight norm and spectral norm make a
    weight anew in each forward pass, and an RNN then lists its weights anew.
    """
    if isinstance(value, Tensor) and isinstance(value._base, nn.Parameter):
        return True
    parameters = table.get(PARAMETERS, ()) if isinstance(table, dict) else ()
    return name in ("_flat_weights", "_flat_weight_refs") or f"{name}_orig" in parameters or f"{name}_g" in parameters


def version_of(tensor: Tensor) -> int:
    """How often it has been written to in place. Writes through ``.data`` are missed."""
    return 0 if tensor.is_inference() else tensor._version


def without_subclass_code() -> AbstractContextManager[None]:
    """Keep the ``__torch_function__`` of tensor subclasses from running."""
    return torch._C.DisableTorchFunction()


def sparse_values(tensor: Tensor) -> Tensor:
    """The stored values of a COO tensor, coalesced or not."""
    return tensor._values()


def tensor_hooks(tensor: Tensor) -> dict[str, object]:
    """The tables of hooks that are not empty, by attribute. No property of a subclass is run."""
    names = ("_backward_hooks", "_post_accumulate_grad_hooks")
    return {name: table for name in names if (table := getattr(Tensor, name).__get__(tensor))}


def holds_hooks(attribute: str) -> bool:
    """Whether torch would give this name to a table of hooks, on a tensor, a module or an optimizer."""
    return attribute.startswith("_") and attribute.endswith("_hooks")


def node_number(node: Any) -> int:
    """Nodes of autograd graphs are numbered as they are made."""
    return node._sequence_nr()  # type: ignore[no-any-return]


@cache
def saved_tensor_names(node_type: type) -> tuple[str, ...]:
    """The attributes that give what a node has saved for the backward pass, without unpacking it."""
    return tuple(name for name in dir(node_type) if name.startswith("_raw_saved_"))


# Several ranks.


def collectives_made() -> int:
    """How many collectives this rank has issued so far, in all process groups."""
    return sum(collective_counts().values())


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a DTensor, sharing its memory; any other tensor as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def is_jagged(value: object) -> TypeGuard[Tensor]:
    """Whether it is a nested tensor that keeps its rows' values in one plain tensor."""
    return type(value).__module__ == "torch.nested._internal.nested_tensor" and isinstance(value, Tensor)


def is_swapped_by_fsdp(parameter: Tensor | None) -> bool:
    """Whether its layer holds now a shard and now the gathered weights, so that its place is not ours to restore."""
    return parameter is not None and (local(parameter) is not parameter or hasattr(parameter, "_fsdp_flattened"))


def is_freed(tensor: Tensor) -> bool:
    """Whether it has a shape and no memory, as FSDP's gathered weights do between their uses."""
    ordinary = tensor.layout is torch.strided and torch._C._has_storage(tensor)
    return ordinary and tensor.numel() > 0 and not tensor.untyped_storage().nbytes()


def fsdp1_shards(wrapper: nn.Module) -> tuple[dict[Tensor, int], bool]:
    """How many shards each parameter of an FSDP1 unit is cut into, and whether the optimizer sees only the flat one."""
    handle: Any = getattr(wrapper, "_handle", None)
    if handle is None:
        return {}, False
    shards = handle.world_size if handle.uses_sharded_strategy else 1
    return dict.fromkeys((handle.flat_param, *(handle.flat_param._params or ())), shards), not handle._use_orig_params


def fsdp1_shapes(wrapper: nn.Module) -> dict[Tensor, list[torch.Size]]:
    """The shapes that each parameter of an FSDP1 unit stands for. Its own is flat, and differs between ranks."""
    handle: Any = getattr(wrapper, "_handle", None)
    if not hasattr(handle, "flat_param"):
        return {}
    flat = handle.flat_param
    originals = {parameter: [shape] for parameter, shape in zip(flat._params or (), flat._shapes, strict=False)}
    return {flat: list(flat._shapes), **originals}
