"""Noticing a learning rate that no update can be made with."""

import math
import numbers
from typing import Any, TypeGuard

from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer

ROUNDING = 1e-12
"""A schedule that ends at zero may land this far below it."""


def on_device(rate: object) -> TypeGuard[Tensor]:
    """Whether reading or comparing it would make the host wait."""
    return isinstance(rate, Tensor) and not rate.is_cpu and rate.is_floating_point()


def impossible_rate(trainer: Trainer, optimizer: Optimizer, *, may_wait: bool = True) -> str | None:
    """Describe the optimizer's first complex, non-finite or negative learning rate, if it has one."""
    for index, group in enumerate(optimizer.param_groups):
        rate = group.get("lr")
        if type(rate) is float and 0.0 <= rate < math.inf:  # as on nearly every step
            continue
        if isinstance(rate, Tensor) and rate.numel() == 1 and (may_wait or not on_device(rate)):
            rate = rate.item()
        if (problem := _problem(rate)) is None:
            continue
        name = f" ({group['name']!r})" if "name" in group else ""
        schedulers = [
            type(config.scheduler).__name__
            for config in trainer.lr_scheduler_configs
            if getattr(config.scheduler, "optimizer", None) is optimizer
        ]
        source = f"its scheduler is {' and '.join(schedulers)}" if schedulers else "it has no scheduler"
        return (
            f"The learning rate of parameter group {index}{name} of {type(optimizer).__name__} is {problem} "
            f"({rate}); {source}."
        )
    return None


def _problem(rate: Any) -> str | None:
    if not isinstance(rate, numbers.Real):  # some optimizers set their own rate
        return "complex" if isinstance(rate, numbers.Complex) else None
    if -ROUNDING <= float(rate) < math.inf:
        return None
    return "NaN" if math.isnan(rate) else "negative" if rate < 0 else "infinite"
