"""The inside of FSDP1 and FSDP2: passes that were left unfinished, and FSDP1's own mixed precision."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn


def is_fsdp1(module: nn.Module) -> bool:
    return any(cls.__name__ == "FullyShardedDataParallel" for cls in type(module).__mro__)


def is_fsdp2(module: nn.Module) -> bool:
    return any(cls.__name__ == "FSDPModule" for cls in type(module).__mro__)


def finish_forward(units: Sequence[Any], output: Tensor) -> Tensor:
    """Leave the units that an exception has cut short, innermost first, as if each had returned ``output``."""
    for unit in reversed(units):
        if is_fsdp2(unit):
            if (state := unit._get_fsdp_state())._training_state.name == "FORWARD":
                output = state._post_forward(unit, (), output)
        elif not unit._is_root and unit.training_state.name != "IDLE":  # the root is around the whole step
            from torch.distributed.fsdp._runtime_utils import _post_forward, _post_forward_reshard

            output = _post_forward(unit, unit._handle, _post_forward_reshard, unit, (), output)
    return output


def forget_pass(units: Sequence[Any], device: torch.device) -> None:
    """Be between two passes again, after one that was cut short or had no backward pass. It makes no collective."""
    if units and device.type != "cpu":
        torch.get_device_module(device).synchronize(device)  # what was prefetched is about to be freed
    for unit in units:
        if is_fsdp2(unit):
            _forget_fsdp2(unit._get_fsdp_state())
        elif unit._is_root is not None:  # or else it has never run
            _forget_fsdp1(unit)


def _forget_fsdp2(state: Any) -> None:
    idle, shared, streams = type(state._training_state).IDLE, state._state_ctx, state._comm_ctx
    state._training_state = idle
    state._modules_to_run_forward.clear()
    shared.iter_forward_root, shared.post_backward_final_callback_queued = None, False
    streams.all_gather_state, streams.post_forward_order = None, []
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    for group in filter(None, groups):
        if (work := getattr(group._all_gather_result, "all_gather_work", None)) is not None:
            work.wait()
        group._training_state, group._all_gather_result, group._partial_reduce_output = idle, None, None
        group._post_forward_indices.clear()
        for parameter in group.fsdp_params:
            parameter.unsharded_accumulated_grad = None
            if hasattr(parameter, "_unsharded_param"):
                parameter._unsharded_param.grad = None
        group.reshard()


def _forget_fsdp1(unit: Any) -> None:
    unit.training_state, unit._post_backward_callback_queued = type(unit.training_state).IDLE, False
    if unit._is_root:
        unit._exec_order_data.next_iter()
    if (handle := unit._handle) is None:
        return
    flat = handle.flat_param
    if hook := vars(flat).pop("_post_backward_hook_state", None):
        hook[-1].remove()
    forget_gradients(unit)
    handle._training_state, handle._post_forward_index = type(handle._training_state).IDLE, None
    handle._ran_pre_backward_hook = handle._needs_pre_backward_unshard = handle._prefetched = False
    handle.reshard(handle.uses_sharded_strategy)
    if hasattr(flat, "_mp_shard"):
        flat._mp_shard.untyped_storage().resize_(0)


def forget_gradients(unit: Any) -> None:
    """Those that an FSDP1 unit has accumulated. It holds them whole until the step's last pass reduces them."""
    if (handle := unit._handle) is None:
        return
    flat = handle.flat_param
    vars(flat).pop("_saved_grad_shard", None)
    flat.grad, flat._post_backward_called = None, False
    for parameter in flat._params or ():
        parameter.grad = None


def leaf_label(parameter: Tensor) -> str:
    """Tells a sharded model's parameters apart as well as can be, and alike on all ranks."""
    return str(getattr(parameter, "_fqns", None) or (type(parameter).__name__, *parameter.shape))


@contextmanager
def casting_to(model: nn.Module, dtype: torch.dtype) -> Iterator[None]:
    """Have the FSDP1 units that cast their weights and gradients cast them to ``dtype`` instead."""
    wrappers: list[Any] = list(filter(is_fsdp1, model.modules()))
    before = [(unit, unit.mixed_precision) for unit in wrappers if unit.mixed_precision.param_dtype is not None]
    for unit, policy in before:
        reduce_dtype = dtype if policy.reduce_dtype == policy.param_dtype else policy.reduce_dtype
        _set_policy(unit, replace(policy, param_dtype=dtype, reduce_dtype=reduce_dtype))
    try:
        yield
    finally:
        for unit, policy in before:
            _set_policy(unit, policy)


def _set_policy(unit: Any, policy: Any) -> None:
    unit.mixed_precision = policy
    if (handle := unit._handle) is None:
        return
    handle._fwd_bwd_param_dtype, handle._reduce_dtype = policy.param_dtype, policy.reduce_dtype or policy.param_dtype
    for name in ("_mp_shard", "_full_param_padded"):  # between passes, these have a size and no memory
        if (old := getattr(handle.flat_param, name, None)) is not None:
            new = torch.empty(old.shape, dtype=policy.param_dtype, device=old.device)
            new.untyped_storage().resize_(0)
            setattr(handle.flat_param, name, new)
