"""Norms of many tensors in one pass, read to the host at once. A norm is also a finiteness check."""

import math
import operator
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress, repeat
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_stability.compat.pytorch import fused_norms, local
from lightning_stability.tensors.values import HALF, PLAIN, stored_values, summed

_FULL = (torch.float32, torch.float64)
_KIND = operator.attrgetter("__class__", "layout", "dtype", "device")
_GRADIENT = operator.attrgetter("grad")
_DEVICE = operator.attrgetter("device")


@dataclass(slots=True)
class Reading:
    """What one optimizer step is judged on, as plain numbers.

    Attributes:
        optimizer: The optimizer's index in ``trainer.optimizers``.
        loss: The sum of the losses that went into the gradients, if any did.
        parameters: The parameters that have a gradient.
        norms: The true norm of each one's gradient, with the loss scale divided out.
        norm: The norm of all those gradients together. It is finite exactly when they all are.
        loss_scale: The GradScaler's scale, if there is one.
        buffers_finite: False if some buffer needs a closer look.
        rank: Of several ranks, the first whose own loss was not finite.
    """

    optimizer: int
    loss: float | None
    parameters: Sequence[Tensor]
    norms: Sequence[float]
    norm: float
    loss_scale: float | None
    buffers_finite: bool
    rank: int | None = None

    @property
    def loss_finite(self) -> bool:
        return self.loss is None or math.isfinite(self.loss)

    @property
    def finite(self) -> bool:
        return (self.loss is None or math.isfinite(self.loss)) and math.isfinite(self.norm)


def measure(
    index: int, optimizer: Optimizer | None, loss: Tensor | None, buffers: Sequence[Tensor], scale: Tensor | None
) -> Reading:
    """Measure a step with one pass over the gradients, no write to them, and one read to the host."""
    everyone = [] if optimizer is None else parameters_of(optimizer)
    tensors, present = gradients_of(everyone)
    parameters = list(compress(everyone, present))
    count = len(tensors)
    tensors += buffers
    scalars = device_norms(tensors)
    for scalar in (scale, loss):
        if scalar is not None:
            scalars.append(scalar)
    values = read(scalars)
    loss_value = None if loss is None else values.pop()
    loss_scale = None if scale is None else values.pop()
    norms, buffers_finite = values[:count], True
    if not math.isfinite(sum(values)):
        norms, buffers_finite = _repair_overflow(tensors[:count], norms), math.isfinite(sum(values[count:]))
    if loss_scale:
        norms = [norm / loss_scale for norm in norms]
    return Reading(index, loss_value, parameters, norms, math.hypot(*norms), loss_scale, buffers_finite)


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
        return _repair_overflow(tensors, read(device_norms(tensors)))


def device_norms(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The 2-norm of each tensor, left on its device, and in at least single precision."""
    kinds = list(map(_KIND, tensors))
    if kinds and kinds.count(kinds[0]) == len(kinds):
        return _norms_of_a_kind(list(tensors), *kinds[0])
    groups: defaultdict[tuple[Any, ...], list[int]] = defaultdict(list)
    for index, kind in enumerate(kinds):
        groups[kind].append(index)
    norms = list(tensors)
    for kind, indices in groups.items():
        for index, norm in zip(indices, _norms_of_a_kind([tensors[index] for index in indices], *kind), strict=True):
            norms[index] = norm
    return norms


def _norms_of_a_kind(tensors: list[Tensor], *kind: Any) -> list[Tensor]:
    cls, layout, dtype, _ = kind
    if cls not in PLAIN or layout is not torch.strided:
        tensors = [stored_values(tensor) for tensor in tensors]
    if dtype.itemsize == 1:  # the 8-bit floats have no norm kernel
        return [torch.linalg.vector_norm(tensor.float()) for tensor in tensors]
    return fused_norms(tensors, torch.float32 if dtype in HALF else None)


def read(scalars: Sequence[Tensor]) -> list[float]:
    """Bring scalars of at least single precision to the host, with one transfer for each device they are on."""
    devices = list(map(_DEVICE, scalars))
    if devices and devices.count(devices[0]) == len(devices):
        return torch.stack(tuple(scalars)).tolist()
    values = {device: iter(read([x for x in scalars if x.device == device])) for device in set(devices)}
    return [next(values[device]) for device in devices]


def _repair_overflow(tensors: Sequence[Tensor], norms: list[float]) -> list[float]:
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
