"""Lightning's making, saving and removing of checkpoints."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from torch.optim import Optimizer

from lightning_stability.compat.callbacks import callbacks_of
from lightning_stability.compat.loop import dump_checkpoint
from lightning_stability.compat.patching import overridden, replaced
from lightning_stability.compat.precision import scaler_on_host

_Act = Callable[[], Any]


def route_checkpoints(
    trainer: Trainer, save: Callable[[_Act, Any, bool], None], remove: Callable[[_Act, Any], None], patches: ExitStack
) -> None:
    """Hand the strategy's saves and removals to these, with the path; and for a save, whether it has the optimizers.

    A ``CheckpointIO`` will not do: only rank 0 calls it, and sharded strategies pass it by.
    """
    strategy = trainer.strategy
    its_save, its_remove = strategy.save_checkpoint, strategy.remove_checkpoint

    def save_checkpoint(checkpoint: dict[str, Any], filepath: Any, *args: Any, **kwargs: Any) -> None:
        save(partial(its_save, checkpoint, filepath, *args, **kwargs), filepath, "optimizer_states" in checkpoint)

    def remove_checkpoint(filepath: Any) -> None:
        remove(partial(its_remove, filepath), filepath)

    patches.enter_context(overridden(strategy, "save_checkpoint", save_checkpoint))
    patches.enter_context(overridden(strategy, "remove_checkpoint", remove_checkpoint))


def stop_linking_last(trainer: Trainer, patches: ExitStack) -> None:
    """Have each ``ModelCheckpoint(save_last="link")`` leave its link as it is."""
    for saver in trainer.checkpoint_callbacks:
        if getattr(saver, "save_last", None) == "link":
            patches.enter_context(replaced(saver, "save_last", False))


def dump_what_is_left(
    module: Any, states: Iterable[tuple[Optimizer, Any]], loss_scale: float, is_known: Callable[[Any], bool]
) -> tuple[dict[str, Any], list[str]]:
    """The checkpoint of a module whose device has failed, with these optimizer states; and words for what it lacks.

    That is what any hook adds which raises, and any callback's state that ``is_known`` rejects.
    """
    trainer, callbacks, lost = module.trainer, callbacks_of(module.trainer), []

    @contextmanager
    def piece(name: str) -> Iterator[None]:
        try:
            yield
        except Exception:  # it has asked the device
            lost.append(name)

    with ExitStack() as stack:
        for optimizer, state in states:
            stack.enter_context(replaced(optimizer, "state", state))
        stack.enter_context(scaler_on_host(trainer, loss_scale))
        stack.enter_context(replaced(trainer, "callbacks", []))
        stack.enter_context(replaced(module, "on_save_checkpoint", lambda checkpoint: None))
        content = dump_checkpoint(trainer)
    for callback in callbacks:
        with piece(name := f"the state of {type(callback).__name__}"):
            if not is_known(state := callback.state_dict()):
                lost.append(name)
            elif state:
                content["callbacks"][callback.state_key] = state
    for callback in callbacks:
        with piece(f"what {type(callback).__name__} adds"):
            callback.on_save_checkpoint(trainer, module, content)
    with piece("what on_save_checkpoint adds"):
        module.on_save_checkpoint(content)
    return content, lost
