"""What was wrong with the finite operands of an operation whose result is not finite."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from lightning_stability.tensors.values import as_floating

ROOTS = ("sqrt", "rsqrt")
LOGS = ("log", "log2", "log10", "xlogy")
DIVISIONS = ("div", "reciprocal")
_SPREADS = ("std", "var", "std_mean", "var_mean")
_CRITICAL = dict.fromkeys((*ROOTS, *LOGS, *DIVISIONS, "pow"), 0) | {"div": 1, "xlogy": 1}
"""The position of the operand that must stay away from zero."""

_ROUNDING = 1e-5  # relative to the largest value, or to 1: what cancellation may leave of a true zero
_LARGE_POWER = 0.25  # of a dtype's largest number: a product of a few such numbers overflows


class Operand(NamedTuple):
    """What an operation was given.

    Attributes:
        kind: ``"rounded"`` is negative by no more than rounding explains; ``"single"`` is one element for each
            result; ``"masked"`` is an infinity that was put there on purpose. Empty if nothing is known.
        extreme: The lowest value of a negative operand, or the size of a large one.
    """

    kind: Literal["", "zero", "tiny", "rounded", "negative", "large", "empty", "single", "masked"] = ""
    extreme: float = 0.0


def classify(name: str, given: Sequence[object], output: Tensor) -> Operand:
    tensors = [operand for operand in given if isinstance(operand, Tensor)]
    if any(not tensor.numel() for tensor in tensors):
        return Operand("empty")
    if name in _SPREADS and tensors[0].numel() == output.numel():
        return Operand("single")
    large = torch.finfo(output.dtype).max ** _LARGE_POWER
    if name in _CRITICAL and output.layout is torch.strided:
        near_zero = _near_zero(name, given[_CRITICAL[name]], output, 1 / large)
        if near_zero.kind:
            return near_zero
    floating = (values for values in map(as_floating, tensors) if values is not None and values.numel())
    largest = max((float(values.abs().max()) for values in floating), default=0.0)
    return Operand("large", largest) if largest >= large else Operand()


def _near_zero(name: str, operand: object, output: Tensor, tiny: float) -> Operand:
    whole = torch.as_tensor(operand).detach().cpu()
    result = output.detach().cpu()
    bad = ~result.isfinite()
    values = whole.expand_as(result)[bad]
    if name not in DIVISIONS and not values.is_complex() and ((values < 0) & result[bad].isnan()).any():
        lowest = float(values.min())
        noise = max(_ROUNDING, torch.finfo(output.dtype).eps) * max(1.0, float(whole.abs().max()))
        return Operand("negative" if lowest < -noise else "rounded", lowest)
    if (values == 0).any():
        return Operand("zero")
    return Operand("tiny" if values.is_floating_point() and (values.abs() < tiny).all() else "")
