"""Keeping a rollback, and the pause after it, from looking like a plateau.

A rollback takes the best scores and the counts back to the snapshot, and undoes a plateau scheduler's cuts since then,
unless another schedule has changed the learning rate too. Such a scheduler is found if ``configure_optimizers`` returns
it, or it is an attribute of the module. ``ModelCheckpoint`` and a user's own stopping logic are not rewound.
"""

import math
from collections.abc import Container
from contextlib import ExitStack
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from lightning_stability.compat.callbacks import early_stoppers, scores_unchecked, set_last_lrs, skip_next_check
from lightning_stability.distributed.ranks import Ranks
from lightning_stability.state.learning_rates import as_floats, host_float, write_lr

_OF_A_STOPPER = ("best_score", "wait_count")
_OF_A_PLATEAU = ("best", "num_bad_epochs", "cooldown_counter")


class SavedPatience:
    """One watcher's best score and counts."""

    def __init__(self, watcher: Any, names: tuple[str, ...]) -> None:
        self.watcher = watcher
        self.values = {name: getattr(watcher, name) for name in names}

    def moved(self) -> bool:
        """Whether it has checked a score since. A best score may be on the device, so values are not compared."""
        return any(getattr(self.watcher, name) is not value for name, value in self.values.items())

    def restore(self) -> float:
        """Return the factor on the learning rate that this undoes, or 1."""
        for name, value in self.values.items():
            setattr(self.watcher, name, value)
        return 1.0


class _SavedPlateau(SavedPatience):
    """Has the learning rates too. The scheduler's position goes on, like that of any other."""

    def __init__(self, scheduler: ReduceLROnPlateau) -> None:
        super().__init__(scheduler, _OF_A_PLATEAU)
        self._saved_at = self._restored_at = scheduler.last_epoch
        self._saved_lrs = self._scheduled()

    def moved(self) -> bool:
        return self.watcher.last_epoch != self._restored_at or super().moved()

    def restore(self) -> float:
        cut = self._undo_cuts()
        super().restore()
        self._restored_at = self.watcher.last_epoch
        return cut

    def _undo_cuts(self) -> float:
        """Only if they account for the learning rates as they are: what another schedule has done must stay."""
        now = self._scheduled()
        if not self._cuts_lead_to(now):
            return 1.0
        for group, lr in zip(self.watcher.optimizer.param_groups, self._saved_lrs, strict=False):
            write_lr(group, lr)
        set_last_lrs(self.watcher, self._scheduled())
        return min((after / before for after, before in zip(now, self._saved_lrs, strict=False) if before), default=1.0)

    def _scheduled(self) -> list[float]:
        return list(map(host_float, as_floats([group.get("lr") for group in self.watcher.optimizer.param_groups])))

    def _cuts_lead_to(self, now: list[float]) -> bool:
        scheduler, lrs = self.watcher, self._saved_lrs
        # Each cut takes a full run of bad checks.
        spent = self.values["num_bad_epochs"] + scheduler.last_epoch - self._saved_at - scheduler.num_bad_epochs
        while (spent := spent - scheduler.patience - 1) >= 0 and (lower := _after_a_cut(scheduler, lrs)) != lrs:
            lrs = lower
            if all(math.isclose(a, b, rel_tol=1e-5) for a, b in zip(lrs, now, strict=False)):
                return True
        return False


class Patience:
    """Looks after the best scores and the counts of the watchers: ``EarlyStopping`` and plateau schedulers.

    ``most_repeats`` bounds the rollbacks in a row that may undo every check since the one before. Without it,
    a fault just after each validation would keep a run from ever stopping early, well within its budget.
    """

    def __init__(self, trainer: Trainer, ranks: Ranks, most_repeats: int) -> None:
        self._trainer, self._ranks = trainer, ranks
        self._most_repeats = most_repeats
        self._repeats = 0
        self._last_restored: list[SavedPatience] = []
        self.awaiting_a_check: dict[int, SavedPatience] = {}  # by their place among the watchers
        self.paused_at: list[SavedPatience] = []
        self._patches = ExitStack()

    def rewind(self, watchers: list[SavedPatience]) -> tuple[str | None, float]:
        """Go back to where these were saved. Return a sentence on that, and the cut of the learning rate it undoes."""
        by_rank = self._ranks.gather([saved.moved() for saved in watchers])  # a check is a collective
        moved = [saved for saved, *flags in zip(watchers, *by_rank, strict=False) if any(flags)]
        if self._repeats > self._most_repeats or not moved:
            return None, 1.0
        repeated = [saved.values for saved in watchers] == [saved.values for saved in self._last_restored]
        self._repeats = self._repeats + 1 if self._ranks.all(repeated) else 1
        self._last_restored = watchers
        cut = min((saved.restore() for saved in moved), default=1.0)
        self.awaiting_a_check = {index: saved for index, saved in enumerate(watchers) if saved in moved}
        self.pause(bool(self.paused_at))
        names = " and ".join(dict.fromkeys(type(saved.watcher).__name__ for saved in moved))
        also = f", and so is a cut of the learning rate to {cut:.3g}x" if cut < 1 else ""
        return f"What {names} saw since the snapshot is forgotten{also}.", cut

    def state_dict(self) -> list[int]:
        """The watchers whose next check does not count."""
        return list(self.awaiting_a_check)

    def load_state_dict(self, state: Container[int]) -> None:
        self.awaiting_a_check = {index: saved for index, saved in enumerate(self.save()) if index in state}
        self.pause(False)

    def pause(self, paused: bool) -> None:
        """In a pause no check counts. Outside one, only those that are awaited do not."""
        self.close()
        if paused:
            self._patches.enter_context(scores_unchecked(self._trainer))
            self.paused_at = self.save()
            return
        # A stop cannot be undone, so a stopper is not shown the score. A scheduler is put back afterwards.
        for index, saved in self.awaiting_a_check.items():
            if not isinstance(saved, _SavedPlateau):
                skip_next_check(saved.watcher, self._patches, partial(self.awaiting_a_check.pop, index, None))

    def close(self) -> None:
        self._patches.close()
        self.paused_at = []

    def put_back(self) -> None:
        """Undo the checks that do not count.

        Those are a scheduler's first after a rewind, whose score may be an epoch's mean over the abandoned weights too,
        and any that the module makes by hand in a pause.
        """
        for index, saved in tuple(self.awaiting_a_check.items()):
            if saved.moved():
                saved.restore()
                del self.awaiting_a_check[index]
        if self.paused_at:
            for saved in self.paused_at:
                saved.restore()
            self.paused_at = self.save()

    def save(self) -> list[SavedPatience]:
        stoppers = [SavedPatience(stopper, _OF_A_STOPPER) for stopper in early_stoppers(self._trainer)]
        return stoppers + [_SavedPlateau(scheduler) for scheduler in _plateau_schedulers(self._trainer)]


def _after_a_cut(scheduler: ReduceLROnPlateau, lrs: list[float]) -> list[float]:
    pairs = ((lr, max(lr * scheduler.factor, floor)) for lr, floor in zip(lrs, scheduler.min_lrs, strict=False))
    return [lower if lr - lower > scheduler.eps else lr for lr, lower in pairs]


def _plateau_schedulers(trainer: Trainer) -> list[ReduceLROnPlateau]:
    """Those that Lightning was given, and those that the module keeps to itself as attributes."""
    found = [*(config.scheduler for config in trainer.lr_scheduler_configs), *vars(trainer.lightning_module).values()]
    plateaus = {id(value): value for value in found if isinstance(value, ReduceLROnPlateau)}
    return [value for value in plateaus.values() if all(hasattr(value, name) for name in _OF_A_PLATEAU)]
