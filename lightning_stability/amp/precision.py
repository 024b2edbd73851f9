"""What goes wrong in 16 bits: the module that overflows, gradients that vanish, and settings that cannot work."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import nn

from lightning_stability.diagnosis.submodules import Submodules
from lightning_stability.tensors.batches import leaves
from lightning_stability.tensors.gradient_stats import GradientStats
from lightning_stability.tensors.values import as_floating

_SMALLEST_HALF = 2.0**-24
_FAINT = 16 * _SMALLEST_HALF  # a gradient this small has four bits left
_FLUSHED = 0.3  # of its size in fp32; a gradient that is smaller in fp16 has mostly been rounded to zero
_SMALLEST_SAFE_EPS = 1e-6  # below it, eps no longer makes up for squares that underflow
_EPS_ADVICE = 'use precision="16-mixed" or "bf16-mixed", or an eps of 1e-4.'


class FirstOverflow(ExitStack):
    """Watches a replay for the innermost module in which a value first became non-finite."""

    def __init__(self, root: nn.Module) -> None:
        super().__init__()
        self._submodules = Submodules(root)
        self.place: str | None = None

    def __enter__(self) -> "FirstOverflow":
        self.enter_context(self._submodules.followed(self._look, self._look_at_output))
        return self

    def _look_at_output(self, module: nn.Module, output: Any) -> None:
        self._look(output, masks_possible=next(module.parameters(recurse=False), None) is None)

    def _look(self, values: Any, *, masks_possible: bool = True) -> None:
        for _, leaf in leaves(values) if self.place is None else ():
            tensor = as_floating(leaf)
            if tensor is not None and (~tensor.isfinite() & ~(masks_possible & (tensor == -math.inf))).any():
                self.place = self._submodules.innermost or "training_step, outside any submodule"


def faint_share(stats: GradientStats) -> float:
    """The share of gradient elements in tensors that are near the bottom of fp16's range, even when scaled."""
    scale = stats.loss_scale or 1.0
    return _share(stats, [size * scale < _FAINT for size in _sizes(stats)])


def lost_share(narrow: GradientStats, wide: GradientStats) -> float:
    """The share of gradient elements in tensors that a wider precision shows to have mostly been flushed to zero."""
    true = dict(zip(wide.parameters, _sizes(wide), strict=True))
    scale = narrow.loss_scale or 1.0
    pairs = ((size, true.get(p, 0.0)) for p, size in zip(narrow.parameters, _sizes(narrow), strict=True))
    return _share(narrow, [size < _FLUSHED * real or 0 < real * scale < _SMALLEST_HALF for size, real in pairs])


def _sizes(stats: GradientStats) -> list[float]:
    return [norm / math.sqrt(max(1, p.numel())) for p, norm in zip(stats.parameters, stats.norms, strict=True)]


def _share(stats: GradientStats, flags: Sequence[bool]) -> float:
    counts = [parameter.numel() for parameter in stats.parameters]
    return sum(count for count, flag in zip(counts, flags, strict=True) if flag) / max(1, sum(counts))


def impossible_setting(trainer: Trainer, *, scaled: bool) -> tuple[str, str] | None:
    """A setting that cannot work with the trainable fp16 weights that the optimizers hold, and what to try."""
    for where, eps in _half_groups(trainer):
        if scaled:
            advice = "keep trainable weights in fp32 under 16-mixed: drop the .half(), or the fp16 dtype on loading."
            return f"The weights in {where} are fp16, and a GradScaler cannot unscale their gradients.", advice
        if 0 < eps <= _SMALLEST_HALF / 2:
            return f"eps={eps:g} in {where} is zero in fp16, so a small gradient would be divided by zero.", _EPS_ADVICE
    return None


def doubtful_setting(trainer: Trainer) -> tuple[str, str] | None:
    for where, eps in _half_groups(trainer):
        if 0 < eps < _SMALLEST_SAFE_EPS:
            why = f"eps={eps:g} in {where} is too small for fp16, where the squares of small gradients are zero."
            return f"{why} Their updates may be huge.", _EPS_ADVICE
    return None


def _half_groups(trainer: Trainer) -> Iterator[tuple[str, float]]:
    """Each parameter group with trainable fp16 weights, in words, and its ``eps`` or else 0."""
    for optimizer in trainer.optimizers:
        for index, group in enumerate(optimizer.param_groups):
            if any(p.dtype is torch.float16 and p.requires_grad for p in group["params"]):
                eps = group.get("eps")
                yield f"parameter group {index} of {type(optimizer).__name__}", eps if isinstance(eps, float) else 0.0
