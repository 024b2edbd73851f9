"""Writing to gradients."""

import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_stability.compat.pytorch import fused_multiply, local
from lightning_stability.tensors.norms import gradients_of

_NATURE = operator.attrgetter("__class__", "layout", "requires_grad")
_ORDINARY = {(Tensor, torch.strided, False)}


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
            if gradient.layout is not torch.strided:
                gradient.mul_(factor)
        if dense := [(local(gradient), factor) for gradient, factor in pairs if gradient.layout is torch.strided]:
            fused_multiply(*zip(*dense, strict=True))
