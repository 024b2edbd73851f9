"""The Trainer's callbacks and their hooks: early stopping, weight averaging, and plateau schedulers with them."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau

from lightning_stability.compat.patching import overridden, replaced

_CHECK = "_run_early_stopping_check"
_HOOK_CALLERS = ("lightning.pytorch.trainer.call", "pytorch_lightning.trainer.call")


def early_stoppers(trainer: Trainer) -> list[Any]:
    """The ``EarlyStopping`` callbacks, of either namespace."""
    names = (_CHECK, "best_score", "wait_count")
    return [callback for callback in callbacks_of(trainer) if all(hasattr(callback, name) for name in names)]


@contextmanager
def scores_unchecked(trainer: Trainer) -> Iterator[None]:
    """Have Lightning show no score to early stoppers and plateau schedulers. Checkpoints are not affected."""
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


def set_last_lrs(scheduler: ReduceLROnPlateau, lrs: list[float]) -> None:
    """Set what ``get_last_lr`` returns."""
    scheduler._last_lr = list(lrs)


class Muted(list[Any]):
    """Callbacks in which Lightning finds none to call. A step may still look one up, say for a term of its loss."""

    def __iter__(self) -> Iterator[Any]:
        calls_hooks = sys._getframe(1).f_globals.get("__name__") in _HOOK_CALLERS
        return iter(()) if calls_hooks else super().__iter__()


def callbacks_of(trainer: Any) -> list[Any]:
    """Those that are called, which in a replay are none."""
    return [] if type(callbacks := trainer.callbacks) is Muted else callbacks


def note_no_update(trainer: Trainer) -> None:
    """``global_step`` has advanced without an update. ``WeightAveraging`` would average the same weights twice."""
    for callback in callbacks_of(trainer):
        if hasattr(callback, "_average_model") and hasattr(callback, "_latest_update_step"):
            callback._latest_update_step = trainer.global_step


def swa_counters(trainer: object) -> list[Tensor]:
    """How many models each ``StochasticWeightAveraging`` has averaged; a counter appears when averaging starts."""
    counters = (getattr(callback, "n_averaged", None) for callback in callbacks_of(trainer))
    return [counter for counter in counters if isinstance(counter, Tensor)]


def has_hook(owner: object, hook: str) -> bool:
    """A module or a callback turns an inherited hook off by making it ``None``."""
    return callable(getattr(owner, hook, None))


def without_hook(callback: object, hook: str) -> AbstractContextManager[None]:
    """Have Lightning pass this hook by. It does for one that is not callable, and spends 13 calls on any other."""
    return replaced(callback, hook, None)


def wrap_batch_end_hooks(trainer: Trainer, around: Callable[[Callable[[], Any]], None], patches: ExitStack) -> None:
    """Call each ``on_train_batch_end`` of this one batch through ``around``.

    Each wrapper removes itself on entry and sets the next on exit, so no hook ever meets a patched module.
    """
    everyone = (*callbacks_of(trainer), trainer.lightning_module)
    owners = (owner for owner in everyone if has_hook(owner, "on_train_batch_end"))

    def wrap_next() -> None:
        owner = next(owners, None)
        if owner is None:
            return
        hook = owner.on_train_batch_end

        def once(*args: Any, **kwargs: Any) -> None:
            patches.close()
            around(partial(hook, *args, **kwargs))
            wrap_next()

        patches.enter_context(replaced(owner, "on_train_batch_end", once))

    wrap_next()


def tolerate_broken_collectives(trainer: Trainer, tell: Callable[[object, Exception], None]) -> None:
    """In the ``on_exception`` hooks that are still to come, where such a failure would hide the real error."""
    patches = ExitStack()

    def tolerant(owner: object, hook: Callable[..., Any], *args: Any) -> None:
        try:
            hook(*args)
        except (RuntimeError, ValueError) as error:  # the second once NCCL's process groups have been aborted
            tell(owner, error)

    def teardown() -> None:
        patches.close()
        trainer._teardown()

    for owner in (*callbacks_of(trainer), trainer.datamodule):  # type: ignore[attr-defined]
        if callable(hook := getattr(owner, "on_exception", None)):
            patches.enter_context(overridden(owner, "on_exception", partial(tolerant, owner, hook)))
    patches.enter_context(overridden(trainer, "_teardown", teardown))


def restore_for_evaluation(trainer: Trainer, callback: Any, patches: ExitStack) -> None:
    """Give ``callback`` its state from the checkpoint that is about to be loaded. Lightning 2.4 does only in a fit."""
    connector = trainer._checkpoint_connector

    def once() -> None:
        patches.close()
        callback.on_load_checkpoint(trainer, trainer.lightning_module, connector._loaded_checkpoint)
        connector.resume_end()

    patches.enter_context(overridden(connector, "resume_end", once))
