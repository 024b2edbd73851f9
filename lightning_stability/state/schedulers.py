"""Taking back the scheduler steps that a module makes by itself, under manual optimization."""

from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor

from lightning_stability.compat.pytorch import scheduler_parts
from lightning_stability.tensors.values import overwrite

_SCHEDULED = ("lr", "momentum", "betas")


class SchedulerMark:
    """One scheduler's position, and the settings that it has given its optimizer."""

    def __init__(self, scheduler: Any) -> None:
        self.scheduler = scheduler
        self._attributes = [(part, vars(part).copy()) for part in scheduler_parts(scheduler)]
        groups = getattr(getattr(scheduler, "optimizer", None), "param_groups", [])
        self._settings = [
            (group, key, group[key].clone() if isinstance(group[key], Tensor) else group[key])
            for group in groups
            for key in _SCHEDULED
            if key in group
        ]

    def moved(self) -> bool:
        return any(vars(part).get("last_epoch") != saved.get("last_epoch") for part, saved in self._attributes)

    def restore(self) -> None:
        for part, saved in self._attributes:
            vars(part).update(saved)
        for group, key, value in self._settings:
            if not (isinstance(value, Tensor) and overwrite(group[key], value)):
                group[key] = value


def mark_schedulers(trainer: Trainer) -> list[SchedulerMark]:
    """None under automatic optimization, where Lightning steps the schedulers and can simply be held back."""
    if trainer.lightning_module.automatic_optimization:
        return []
    return [SchedulerMark(config.scheduler) for config in trainer.lr_scheduler_configs]
