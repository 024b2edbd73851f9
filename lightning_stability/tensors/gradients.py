"""Writing to gradients."""

import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_stability.compat.pytorch import fused_multiply, local

_NATURE = operator.attrgetter("__class__", "layout", "requires_grad")
_ORDINARY = {(Tensor, torch.strided, False)}


def scale_gradients(parameters: Sequence[Tensor], factors: float | Sequence[float]) -> None:
    """Multiply by one factor, or by one for each parameter. A gradient whose factor is 1 is not written to."""
    if type(factors) is float and factors != 1.0:
        gradients = [gradient for parameter in parameters if (gradient := parameter.grad) is not None]
        if set(map(_NATURE, gradients)) == _ORDINARY:
            fused_multiply(gradients, factors)
            return
    each = factors if isinstance(factors, Sequence) else [factors] * len(parameters)
    dense: list[Tensor] = []
    dense_factors: list[float] = []
    with torch.no_grad():
        for parameter, factor in zip(parameters, each, strict=True):
            gradient = parameter.grad
            if gradient is None or factor == 1.0:
                continue
            if gradient.layout is torch.strided:
                dense.append(local(gradient))
                dense_factors.append(factor)
            else:
                gradient.mul_(factor)
        if dense:
            fused_multiply(dense, dense_factors)
