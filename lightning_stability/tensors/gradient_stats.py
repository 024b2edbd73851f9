"""The plain numbers that an optimizer step is judged on."""

import math
from collections.abc import Sequence
from itertools import compress

from torch import Tensor
from torch.optim import Optimizer

from lightning_stability.tensors.norms import (
    device_norms,
    gradients_of,
    parameters_of,
    read,
    repair_overflow,
    scale_gradients,
)


class GradientStats:
    """One optimizer's gradients and loss, measured just before its update.

    Attributes:
        optimizer: The optimizer's index in ``trainer.optimizers``.
        loss: The sum of the losses that went into the gradients, if any did.
        parameters: The parameters that have a gradient.
        norms: The true norm of each one's gradient, with the loss scale divided out.
        norm: The norm of all those gradients together. It is finite exactly when they all are.
        loss_scale: The GradScaler's scale, if there is one.
        buffers_finite: False if some buffer needs a closer look.
        rank: Of several ranks, the first whose own loss was not finite.
        finite: Whether the loss and the norm both are.
        lr: What the first parameter group then had, if that is on the host.
        threshold: What the norm was held to, if anything clips.
        clipped_norm: The norm after that.
    """

    lr = threshold = clipped_norm = math.nan

    def __init__(
        self,
        optimizer: int,
        loss: float | None,
        parameters: Sequence[Tensor],
        scaled_norms: Sequence[float],
        loss_scale: float | None,
        buffers_finite: bool,
        rank: int | None = None,
    ) -> None:
        self.optimizer, self.loss, self.parameters = optimizer, loss, parameters
        self.loss_scale, self.buffers_finite, self.rank = loss_scale, buffers_finite, rank
        self.norms = list(map(loss_scale.__rtruediv__, scaled_norms)) if loss_scale else scaled_norms
        self.norm = math.hypot(*self.norms)
        self.finite = math.isfinite(self.norm) and (loss is None or math.isfinite(loss))

    def scale(self, factor: float) -> None:
        """Multiply the gradients, and all that is known of them."""
        scale_gradients(self.parameters, factor)
        self.norms, self.norm = [factor * norm for norm in self.norms], factor * self.norm
        self.replace_loss(self.loss and factor * self.loss)

    def replace_loss(self, loss: float | None) -> None:
        self.loss, self.finite = loss, math.isfinite(self.norm) and (loss is None or math.isfinite(loss))


def measure(
    index: int, optimizer: Optimizer | None, loss: Tensor | None, buffers: Sequence[Tensor], scale: Tensor | None
) -> GradientStats:
    """Measure a step with one pass over the gradients, no write to them, and one read to the host."""
    everyone = [] if optimizer is None else parameters_of(optimizer)
    gradients, present = gradients_of(everyone)
    scalars = device_norms([*gradients, *buffers])
    for scalar in (scale, loss):
        if scalar is not None:
            scalars.append(scalar)
    values, count = read(scalars), len(gradients)
    loss_value = None if loss is None else values.pop()
    loss_scale = None if scale is None else values.pop()
    norms, buffers_finite = values[:count], True
    if not math.isfinite(sum(values)):
        norms, buffers_finite = repair_overflow(gradients, norms), math.isfinite(sum(values[count:]))
    return GradientStats(index, loss_value, list(compress(everyone, present)), norms, loss_scale, buffers_finite)
