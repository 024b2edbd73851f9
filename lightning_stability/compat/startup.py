"""A moment at the start of a fit that Lightning has no hook for."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from lightning.pytorch import Trainer

from lightning_stability.compat.patching import overridden


def call_before_weights_load(trainer: Trainer, action: Callable[[], object], patches: ExitStack) -> None:
    """Call ``action`` once, after ``configure_model`` and ahead of any checkpoint, unless ``patches`` is closed first.

    One of two methods of the strategy comes next, if it does not ``restore_checkpoint_after_setup``.
    """
    waiting = patches.enter_context(ExitStack())

    def first(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        waiting.close()
        action()
        return original(*args, **kwargs)

    for name in ("load_checkpoint", "setup"):
        waiting.enter_context(overridden(trainer.strategy, name, partial(first, getattr(trainer.strategy, name))))
