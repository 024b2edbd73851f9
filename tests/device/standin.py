"""Registers `standin:0`, an accelerator that runs on the CPU. README.md says what it imitates.

The import makes it this process's `torch.accelerator` for good, so only a test's own process may import this.
"""

import ctypes
import multiprocessing
import types
from contextlib import contextmanager, nullcontext
from functools import partial

import torch

from tests.device.build import library_path

NAME = "standin"

if multiprocessing.parent_process() is None:
    raise ImportError("The stand-in would change every later test. Use the `device` of an `@on_devices` test.")


class _State(ctypes.Structure):
    """As `State` in standin.cpp."""

    _fields_ = tuple(
        (name, ctypes.c_int64) for name in ("waits", "memory_cap", "refuse_float64", "device_asserts", "asserted")
    )


def _device_module():
    """`torch.standin`: the part of `torch.cuda` that torch, Lightning and callbacks ask a device for."""
    rng, accelerator = torch.ops.standin.rng_state(), torch.accelerator
    module = types.ModuleType(f"torch.{NAME}")
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        _is_in_bad_fork=lambda: False,
        device_count=lambda: 1,
        current_device=lambda: 0,
        set_device=lambda device: None,
        device=lambda device: nullcontext(),
        synchronize=accelerator.synchronize,
        current_stream=accelerator.current_stream,
        Stream=lambda *_, **__: accelerator.current_stream(),  # FSDP asks for several, and there is one
        Event=partial(torch.Event, NAME),
        stream=lambda stream: nullcontext(),
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        get_rng_state=lambda device=None: rng.clone(),
        set_rng_state=lambda state, device=None: rng.copy_(state),
        manual_seed_all=lambda seed: rng.copy_(torch.Generator().manual_seed(seed ^ 0x5EED).get_state()),
        empty_cache=accelerator.empty_cache,
        mem_get_info=accelerator.get_memory_info,
        memory_stats=accelerator.memory_stats,
        memory_stats_as_nested_dict=lambda device=None: torch._C._accelerator_getDeviceStats(0),
        memory_allocated=accelerator.memory_allocated,
        max_memory_allocated=accelerator.max_memory_allocated,
        memory_reserved=accelerator.memory_reserved,
        max_memory_reserved=accelerator.max_memory_reserved,
        reset_peak_memory_stats=accelerator.reset_peak_memory_stats,
    )
    return module


def _lstm_cell(inputs, hidden, cell, input_bias=None, hidden_bias=None):
    gates = inputs + hidden + (0 if input_bias is None else input_bias + hidden_bias)
    admit, forget, new, output = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * new.tanh()
    return output.sigmoid() * cell.tanh(), cell, cell.new_empty(0)


def _gru_cell(inputs, hidden, state, input_bias=None, hidden_bias=None):
    if input_bias is not None:
        inputs, hidden = inputs + input_bias, hidden + hidden_bias
    (input_reset, input_update, input_new), (reset, update, new) = inputs.chunk(3, 1), hidden.chunk(3, 1)
    new = (input_new + (input_reset + reset).sigmoid() * new).tanh()
    return new + (input_update + update).sigmoid() * (state - new), state.new_empty(0)


_state = _State.in_dll(ctypes.CDLL(str(library_path())), "standin_state")
torch.utils.rename_privateuse1_backend(NAME)
torch._register_device_module(NAME, _device_module())
torch.distributed.Backend.backend_capability["gloo"].append(NAME)

_cells = torch.library.Library("aten", "IMPL")  # torch asks any device for these, and the CPU has none to lend
for _key in ("PrivateUse1", "AutogradPrivateUse1"):
    _cells.impl("_thnn_fused_lstm_cell", _lstm_cell, _key)
    _cells.impl("_thnn_fused_gru_cell", _gru_cell, _key)


def waits():
    """How often so far the host would have waited for the device."""
    return _state.waits


@contextmanager
def _switched(name, value):
    before = getattr(_state, name)
    setattr(_state, name, value)
    try:
        yield
    finally:
        setattr(_state, name, before)


def memory_cap(size):
    """Inside, an allocation that takes the total past `size` bytes raises `torch.OutOfMemoryError`."""
    return _switched("memory_cap", int(size))


def no_float64():
    """Inside, making a float64 tensor on the device raises `TypeError`, as on MPS."""
    return _switched("refuse_float64", True)


@contextmanager
def device_asserts():
    """Inside, bad input to `binary_cross_entropy` or `multinomial` makes every later operation raise, as on CUDA."""
    with _switched("device_asserts", True), _switched("asserted", False):
        yield
