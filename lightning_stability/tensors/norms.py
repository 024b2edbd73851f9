"""One pass over many tensors: to scale them, or for their norms, which are also a finiteness check."""

import math
import operator
from collections import defaultdict
from collections.abc import Sequence
from itertools import compress, repeat

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_stability.compat.pytorch import fused_multiply, fused_norms, local
from lightning_stability.tensors.values import HALF, PLAIN, stored_values, summed

_FULL = (torch.float32, torch.float64)
_NATURE = operator.attrgetter("__class__", "layout", "is_nested", "requires_grad")
_ORDINARY = {(Tensor, torch.strided, False, False)}
_KIND = operator.attrgetter("__class__", "layout", "is_nested", "dtype", "device")
_GRADIENT = operator.attrgetter("grad")
_DEVICE = operator.attrgetter("device")


def gradients_of(parameters: Sequence[Tensor]) -> tuple[list[Tensor], list[bool]]:
    """The gradients that there are, and whether each parameter has one. No loop runs in Python."""
    gradients = list(map(_GRADIENT, parameters))
    present = list(map(operator.is_not, gradients, repeat(None)))
    return list(compress(gradients, present)), present


def add_loss(total: Tensor | None, loss: Tensor, *, constant: bool = False) -> Tensor:
    """Add a loss to a running sum, on the device. The sum is non-finite if any part was.

    A ``constant`` loss is one that nobody will write to, so that it need not be copied.
    """
    value = loss.detach()
    if not (constant and type(value) is Tensor and value.dtype in _FULL and not value.ndim):
        value = local(summed(value)).real.sum(dtype=torch.float32 if loss.dtype in HALF else None)
    return value if total is None else total + value.to(total.device)


def host_norms(tensors: Sequence[Tensor]) -> list[float]:
    """The 2-norm of each floating or complex tensor; finite exactly when the tensor is."""
    with torch.no_grad():
        return repair_overflow(tensors, read(device_norms(tensors)))


def device_norms(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The 2-norm of each tensor, left on its device, and in at least single precision."""
    kinds = list(map(_KIND, tensors))
    if not kinds or kinds.count(kinds[0]) < len(kinds):
        groups: defaultdict[object, list[Tensor]] = defaultdict(list)
        for kind, tensor in zip(kinds, tensors, strict=True):
            groups[kind].append(tensor)
        norms = {kind: iter(device_norms(group)) for kind, group in groups.items()}
        return list(map(next, map(norms.__getitem__, kinds)))
    cls, layout, nested, dtype, _ = kinds[0]
    if cls not in PLAIN or layout is not torch.strided or nested:
        tensors = list(map(stored_values, tensors))
    if dtype.itemsize == 1:  # the 8-bit floats have no norm kernel
        return [torch.linalg.vector_norm(tensor.float()) for tensor in tensors]
    return list(fused_norms(list(tensors), 2, torch.float32 if dtype in HALF else None))


def read(scalars: Sequence[Tensor]) -> list[float]:
    """Bring scalars of at least single precision to the host, with one transfer for each device they are on."""
    devices = list(map(_DEVICE, scalars))
    if devices and devices.count(devices[0]) == len(devices):
        return torch.stack(tuple(scalars)).tolist()
    values = {device: iter(read([x for x in scalars if x.device == device])) for device in set(devices)}
    return [next(values[device]) for device in devices]


def all_on(device: torch.device, dtype: torch.dtype, scalars: Sequence[Tensor]) -> list[Tensor]:
    """Bring scalars to that device, with one transfer for each device they are on, as under CPU offloading."""
    groups = {each: [x for x in scalars if x.device == each] for each in set(map(_DEVICE, scalars))}
    moved = {each: iter(torch.stack(group).to(dtype).to(device)) for each, group in groups.items()}
    return [next(moved[x.device]) for x in scalars]


def repair_overflow(tensors: Sequence[Tensor], norms: list[float]) -> list[float]:
    """Squares of finite values can overflow (from 2e19 in single precision), so measure those tensors again."""
    if math.isfinite(sum(norms)):
        return norms
    return [_careful_norm(t) if math.isinf(norm) else norm for t, norm in zip(tensors, norms, strict=True)]


def _careful_norm(tensor: Tensor) -> float:
    magnitudes = stored_values(tensor.detach()).abs()
    largest = float(magnitudes.max())
    if not math.isfinite(largest):
        return largest
    return largest * float(torch.linalg.vector_norm(magnitudes.div_(largest).float()))


def parameters_of(*optimizers: Optimizer) -> list[Tensor]:
    parameters = []
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            parameters += group["params"]
    return parameters


def gradient_norm(*optimizers: Optimizer) -> float:
    """The sum of the norms of this rank's gradients, as they stand."""
    return sum(host_norms(gradients_of(parameters_of(*optimizers))[0]))


def scale_gradients(parameters: Sequence[Tensor], factors: float | Sequence[float]) -> None:
    """Multiply by one factor, or by one for each parameter. A gradient whose factor is 1 is not written to."""
    if not isinstance(factors, Sequence) and factors != 1.0:
        gradients, _ = gradients_of(parameters)
        if set(map(_NATURE, gradients)) == _ORDINARY:
            fused_multiply(gradients, factors)
            return
    each = factors if isinstance(factors, Sequence) else [factors] * len(parameters)
    pairs = [(p.grad, factor) for p, factor in zip(parameters, each, strict=True) if p.grad is not None and factor != 1]
    with torch.no_grad():
        for gradient, factor in pairs:
            if gradient.layout is not torch.strided or gradient.is_nested:
                gradient.mul_(factor)
        if dense := [(local(g), factor) for g, factor in pairs if g.layout is torch.strided and not g.is_nested]:
            fused_multiply(*zip(*dense, strict=True))
