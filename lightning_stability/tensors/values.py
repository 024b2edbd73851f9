"""Reading and writing the values of tensors of any class and layout."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_stability.compat.pytorch import is_freed, is_jagged, local, without_subclass_code

PLAIN = (Tensor, nn.Parameter)
"""The classes of tensors that are no more than they seem."""

HALF = (torch.float16, torch.bfloat16)
_LARGEST_ARRAY = 2**26  # elements. An array must be copied to be looked at, and a larger one is a data set


def overwrite(target: object, saved: Tensor) -> bool:
    """Copy ``saved`` into ``target``, and return whether that could be done."""
    if not isinstance(target, Tensor):
        return False
    target, saved = local(target), local(saved)
    if target.shape != saved.shape or target.layout != saved.layout:
        return False
    try:
        with torch.no_grad(), without_subclass_code():
            target.copy_(saved)
    except RuntimeError:  # an expanded or inference tensor takes no writes
        return False
    return True


def differ(tensor: Tensor, saved: Tensor) -> bool:
    """Whether it no longer holds what was saved. NaN equals NaN."""
    if (tensor.shape, tensor.dtype, tensor.device) != (saved.shape, saved.dtype, saved.device):
        return True
    return bool(((tensor != saved) & ((tensor == tensor) | (saved == saved))).any())


def is_floating(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def nonfinite_kinds(tensor: Tensor) -> frozenset[str]:
    """Which of ``"NaN"``, ``"inf"`` and ``"-inf"`` the tensor holds."""
    values = stored_values(tensor.detach())
    if values.dtype.itemsize == 1:
        values = values.float()
    infinite = values.isinf()
    minus = infinite & (values.real < 0)
    tests = {"NaN": values.isnan(), "inf": infinite & ~minus, "-inf": minus}
    return frozenset(kind for kind, found in tests.items() if found.any())


def stored_values(tensor: Tensor) -> Tensor:
    """This rank's values as a plain tensor; of a sparse or nested one, those that it stores."""
    tensor = tensor if type(tensor) in PLAIN else without_subclass(tensor)
    if tensor.layout is torch.strided and not tensor.is_nested:
        return tensor
    return (tensor.coalesce() if tensor.is_sparse else tensor).values()


def summed(gradient: Any) -> Tensor:
    """A gradient whose parts are still to be added up, as under sequence parallelism, has no norm until they are."""
    placements = getattr(gradient, "placements", ())
    if any(placement.is_partial() for placement in placements):
        from torch.distributed.tensor import Replicate

        gradient = gradient.redistribute(placements=[Replicate() if p.is_partial() else p for p in placements])
    return gradient  # type: ignore[no-any-return]


def plain_tensor(value: Any) -> Tensor | None:
    """A tensor out of its graph and its subclass; ``None`` for anything else, or if only its own code can read it."""
    kind = type(value)
    if kind is Tensor:
        return Tensor.detach(value)
    if not issubclass(kind, Tensor):
        return None
    if kind.__torch_dispatch__ is not Tensor.__torch_dispatch__:
        part = local(value) if kind.__module__.startswith("torch.") else value
        return None if part is value else plain_tensor(part)
    with without_subclass_code():
        return Tensor.detach(value)


def without_subclass(tensor: Tensor) -> Tensor:
    """This rank's part, as a plain tensor unless only its own code can read it."""
    return plain if (plain := plain_tensor(tensor := local(tensor))) is not None else tensor


def as_floating(value: object) -> Tensor | None:
    """The values of a floating tensor or array, as a plain tensor on the same device; ``None`` for anything else."""
    if issubclass(type(value), np.ndarray | np.generic):
        array = np.asarray(value)
        if array.dtype.kind not in "fc" or array.size > _LARGEST_ARRAY:
            return None
        single = np.float32 if array.dtype.itemsize <= 4 else np.float64
        return torch.from_numpy(np.array(array, dtype=np.complex128 if array.dtype.kind == "c" else single))
    is_nested = is_jagged(value) or (type(value) is Tensor and value.is_nested)
    tensor = regular_tensor(value.values() if is_nested else value)  # type: ignore[attr-defined]
    return stored_values(tensor) if tensor is not None and is_floating(tensor) and tensor.dtype.itemsize > 1 else None


def regular_tensor(value: object) -> Tensor | None:
    tensor = plain_tensor(value)
    if tensor is None or tensor.is_meta or tensor.is_nested or tensor.is_mkldnn:
        return None
    return None if is_freed(tensor) else tensor


def is_ordinary(tensor: Tensor) -> bool:
    """Whether its values are simply its bits, one after another."""
    return type(tensor) in PLAIN and tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested)


def nonfinite_in(value: object) -> frozenset[str]:
    """Which of ``"NaN"``, ``"inf"`` and ``"-inf"`` a float, a tensor or an array holds."""
    if type(value) is float:
        return frozenset() if math.isfinite(value) else frozenset({"NaN" if math.isnan(value) else str(value)})
    values = as_floating(value)
    # A finite sum settles it, at a fraction of the cost of `isfinite`.
    return frozenset() if values is None or values.sum().isfinite() else nonfinite_kinds(values)
