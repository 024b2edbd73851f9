"""Norms of many tensors in one pass, read to the host at once. A norm is also a finiteness check."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_stability.step.sharding import local, summed

_HALF = (torch.float16, torch.bfloat16)


@dataclass(frozen=True, slots=True)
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
        return self.loss_finite and math.isfinite(self.norm)


def measure(
    index: int, optimizer: Optimizer | None, loss: Tensor | None, buffers: Sequence[Tensor], scale: Tensor | None
) -> Reading:
    """Measure a step with one pass over the gradients, no write to them, and one read to the host."""
    groups = optimizer.param_groups if optimizer is not None else []
    parameters = [p for group in groups for p in group["params"] if p.grad is not None]
    gradients = [p.grad for p in parameters]
    values = read([*device_norms([*gradients, *buffers]), *(t for t in (loss, scale) if t is not None)])
    loss_scale = values.pop() if scale is not None else None
    loss_value = values.pop() if loss is not None else None
    norms = _repair_overflow(gradients, values[: len(gradients)])
    if loss_scale:
        norms = [norm / loss_scale for norm in norms]
    buffers_finite = math.isfinite(sum(values[len(gradients) :]))
    return Reading(index, loss_value, parameters, norms, math.hypot(*norms), loss_scale, buffers_finite)


def add_loss(total: Tensor | None, loss: Tensor) -> Tensor:
    """Add a loss to a running sum, on the device. The sum is non-finite if any part was."""
    value = local(summed(loss.detach())).real.sum(dtype=torch.float32 if loss.dtype in _HALF else None)
    return value if total is None else total + value.to(total.device)


def host_norms(tensors: Sequence[Tensor]) -> list[float]:
    """The 2-norm of each floating or complex tensor; finite exactly when the tensor is."""
    return _repair_overflow(tensors, read(device_norms(tensors)))


def device_norms(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The 2-norm of each tensor, left on its device, and in at least single precision."""
    groups: defaultdict[tuple[torch.device, torch.dtype], list[int]] = defaultdict(list)
    for index, tensor in enumerate(tensors):
        groups[tensor.device, tensor.dtype].append(index)
    norms = list(tensors)
    with torch.no_grad():
        for (_, dtype), indices in groups.items():
            members = [stored_values(tensors[index]) for index in indices]
            if dtype.itemsize == 1:  # the 8-bit floats have no norm kernel
                found = [torch.linalg.vector_norm(member.float()) for member in members]
            else:
                found = list(torch._foreach_norm(members, 2, dtype=torch.float32 if dtype in _HALF else None))
            for index, norm in zip(indices, found, strict=True):
                norms[index] = norm
    return norms


def read(scalars: Sequence[Tensor]) -> list[float]:
    """Bring scalars to the host, with one transfer for each device they are on."""
    groups: defaultdict[torch.device, list[int]] = defaultdict(list)
    for index, scalar in enumerate(scalars):
        groups[scalar.device].append(index)
    values = [0.0] * len(scalars)
    for device, indices in groups.items():
        with torch.autocast(device.type, enabled=False):  # autocast refuses to stack the other half type
            stacked = torch.stack([scalars[index] for index in indices])
        for index, value in zip(indices, stacked.tolist(), strict=True):
            values[index] = value
    return values


def stored_values(tensor: Tensor) -> Tensor:
    """The tensor itself, this rank's part of a distributed one, or the values of a sparse one."""
    tensor = local(tensor)
    if tensor.layout is torch.strided:
        return tensor
    return (tensor.coalesce() if tensor.is_sparse else tensor).values()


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
