"""``EarlyStopping`` and plateau schedulers, which act once a score has stopped improving."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from lightning.pytorch import Trainer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from lightning_stability.step.seam.patching import overridden, replaced
from lightning_stability.step.seam.trainer import callbacks

_CHECK = "_run_early_stopping_check"


def early_stoppers(trainer: Trainer) -> list[Any]:
    """Of either namespace."""
    names = (_CHECK, "best_score", "wait_count")
    return [callback for callback in callbacks(trainer) if all(hasattr(callback, name) for name in names)]


@contextmanager
def scores_unchecked(trainer: Trainer) -> Iterator[None]:
    """Have Lightning show no score to either. Nothing changes that goes into a checkpoint."""
    with ExitStack() as stack:
        for stopper in early_stoppers(trainer):
            stack.enter_context(overridden(stopper, _CHECK, lambda trainer: None))
        for config in trainer.lr_scheduler_configs:
            if config.reduce_on_plateau:
                stack.enter_context(replaced(config, "frequency", sys.maxsize))
        yield


def skip_next_check(stopper: Any, patches: ExitStack, skipped: Callable[[], object]) -> None:
    """Have Lightning show the next score to all but this ``EarlyStopping``, unless ``patches`` is closed first."""
    patch = patches.enter_context(ExitStack())

    def skip(trainer: Trainer) -> None:
        patch.close()
        skipped()

    patch.enter_context(overridden(stopper, _CHECK, skip))


def set_last_rates(scheduler: ReduceLROnPlateau, rates: list[float]) -> None:
    """Set what ``get_last_lr`` returns."""
    scheduler._last_lr = list(rates)
