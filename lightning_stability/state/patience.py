"""What ``EarlyStopping`` and plateau schedulers know of the model: its best score, and how long ago that was."""

import math
import numbers
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau

from lightning_stability.compat.callbacks import early_stoppers, set_last_rates
from lightning_stability.state.learning_rates import RateScale

_OF_A_STOPPER = ("best_score", "wait_count")
_OF_A_PLATEAU = ("best", "num_bad_epochs", "cooldown_counter")


class PatienceMark:
    """One watcher's best score and counts."""

    def __init__(self, watcher: Any, names: tuple[str, ...]) -> None:
        self.watcher = watcher
        self.saved = {name: getattr(watcher, name) for name in names}

    def moved(self) -> bool:
        """Whether it has checked a score since. A best score may be on the device, so values are not compared."""
        return any(getattr(self.watcher, name) is not value for name, value in self.saved.items())

    def restore(self) -> float:
        """Return the factor on the learning rate that this undoes, or 1."""
        for name, value in self.saved.items():
            setattr(self.watcher, name, value)
        return 1.0


class _PlateauMark(PatienceMark):
    """Has the rates too. The scheduler's position goes on, like that of any other."""

    def __init__(self, scheduler: ReduceLROnPlateau, rates: RateScale) -> None:
        super().__init__(scheduler, _OF_A_PLATEAU)
        self._scale = rates
        self._marked_at = self._restored_at = scheduler.last_epoch
        self._rates = self._scheduled()

    def moved(self) -> bool:
        return self.watcher.last_epoch != self._restored_at or super().moved()

    def restore(self) -> float:
        cut = self._undo_cuts()
        super().restore()
        self._restored_at = self.watcher.last_epoch
        return cut

    def _undo_cuts(self) -> float:
        """Only if they account for the rates as they are: what another schedule has done must stay."""
        now = self._scheduled()
        if not self._cuts_lead_to(now):
            return 1.0
        with self._scale.lifted():
            for group, rate in zip(self.watcher.optimizer.param_groups, self._rates, strict=False):
                if isinstance(group["lr"], Tensor):
                    group["lr"].detach().fill_(rate)
                else:
                    group["lr"] = rate
        set_last_rates(self.watcher, self._scheduled())
        return min((after / before for after, before in zip(now, self._rates, strict=False) if before), default=1.0)

    def _scheduled(self) -> list[float]:
        with self._scale.lifted():
            return [_as_float(group.get("lr")) for group in self.watcher.optimizer.param_groups]

    def _cuts_lead_to(self, now: list[float]) -> bool:
        scheduler, rates = self.watcher, self._rates
        # Each cut takes a full run of bad checks.
        spent = self.saved["num_bad_epochs"] + scheduler.last_epoch - self._marked_at - scheduler.num_bad_epochs
        while (spent := spent - scheduler.patience - 1) >= 0 and (lower := _after_a_cut(scheduler, rates)) != rates:
            rates = lower
            if all(math.isclose(a, b, rel_tol=1e-5) for a, b in zip(rates, now, strict=False)):
                return True
        return False


def mark_patience(trainer: Trainer, rates: RateScale) -> list[PatienceMark]:
    return [
        *(PatienceMark(stopper, _OF_A_STOPPER) for stopper in early_stoppers(trainer)),
        *(_PlateauMark(scheduler, rates) for scheduler in _plateau_schedulers(trainer)),
    ]


def _as_float(rate: Any) -> float:
    """NaN, which no cut leads to, if the optimizer has no rate or an impossible one."""
    real = isinstance(rate, numbers.Real) or (isinstance(rate, Tensor) and rate.is_floating_point())
    return float(rate) if real else math.nan


def _after_a_cut(scheduler: ReduceLROnPlateau, rates: list[float]) -> list[float]:
    pairs = ((rate, max(rate * scheduler.factor, floor)) for rate, floor in zip(rates, scheduler.min_lrs, strict=False))
    return [lower if rate - lower > scheduler.eps else rate for rate, lower in pairs]


def _plateau_schedulers(trainer: Trainer) -> list[ReduceLROnPlateau]:
    """Those that Lightning was given, and those that the module keeps to itself as attributes."""
    found = [*(config.scheduler for config in trainer.lr_scheduler_configs), *vars(trainer.lightning_module).values()]
    plateaus = {id(value): value for value in found if isinstance(value, ReduceLROnPlateau)}
    return [value for value in plateaus.values() if all(hasattr(value, name) for name in _OF_A_PLATEAU)]
