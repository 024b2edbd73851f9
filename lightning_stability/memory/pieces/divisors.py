"""Seeing what a step's means divide by, such as the number of tokens that are not padding."""

import inspect
from collections import Counter
from collections.abc import Callable
from numbers import Real
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

Site = tuple[CodeType, int, int]
"""The code and the instruction that made a reduction, and how often it had done so before in that step."""

_MEANS, _SUMS = {torch.mean, Tensor.mean}, {torch.sum, Tensor.sum}
_DIVISIONS = {torch.div, torch.divide, torch.true_divide, Tensor.div, Tensor.divide, Tensor.__truediv__}
_BY_TARGETS = {functional.cross_entropy, functional.nll_loss}


class Reduction(NamedTuple):
    """One operation that gave a single number.

    Attributes:
        divisor: ``None`` for a sum.
        trained: Gradients flow through the divisor too.
    """

    result: Tensor
    divisor: float | None
    trained: bool = False


class Divisors(TorchFunctionMode):
    """A mean of nothing is made 0 in place of NaN: a piece may have no targets though its batch has some.

    Compiled code is passed by.
    """

    def __init__(self) -> None:
        super().__init__()
        self.found: dict[Site, Reduction] = {}
        self._visits: Counter[tuple[CodeType, int]] = Counter()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or not args or not isinstance(args[0], Tensor):
            return func(*args, **kwargs)
        return self._follow(func, args, kwargs)

    def _follow(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        result, first, reduction = func(*args, **kwargs), args[0], kwargs.get("reduction")
        if not isinstance(result, Tensor) or result.ndim:
            return result
        if func in _SUMS or reduction == "sum":
            self._note(result, None)
        elif func in _MEANS:
            result = result if first.numel() else first.sum()
            self._note(result, first.numel())
        elif reduction == "mean":
            divisor = _targets(args[1], kwargs) if func in _BY_TARGETS else first.numel()
            result = result if divisor else func(*args, **{**kwargs, "reduction": "sum"})
            self._note(result, divisor)
        elif func in _DIVISIONS and len(args) == 2 and (divisor := _number(args[1])) is not None:
            result = result if divisor or first.any() else first * 1.0
            self._note(result, divisor, trained=getattr(args[1], "requires_grad", False))
        return result

    def _note(self, result: Tensor, divisor: float | None, *, trained: bool = False) -> None:
        frame = inspect.currentframe()
        while frame and frame.f_back and (frame.f_globals is globals() or _is_torch(frame.f_globals)):
            frame = frame.f_back
        assert frame is not None
        place = frame.f_code, frame.f_lasti
        self.found[*place, self._visits[place]] = Reduction(result.detach(), divisor, trained)
        self._visits[place] += 1


def _is_torch(names: dict[str, Any]) -> bool:
    return str(names.get("__name__")).partition(".")[0] == "torch"


def _number(value: object) -> float | None:
    if isinstance(value, Tensor):
        return None if value.is_complex() else float(value.detach())
    return float(value) if isinstance(value, Real) else None


def _targets(target: Tensor, options: dict[str, Any]) -> float:
    """What a cross-entropy divides by."""
    if target.is_floating_point():
        return target.numel()
    counted, weight = target != options.get("ignore_index", -100), options.get("weight")
    return float(counted.sum() if weight is None else (weight.detach()[target.long() * counted] * counted).sum())
