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
from lightning_stability.compat.steps import around

_Act = Callable[[], Any]
_CUT_SHORT = "stability_epoch_cut_short"  # in the fit loop's state, where Lightning passes over what it does not know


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


def dump_last_checkpoint(trainer: Trainer) -> dict[str, Any]:
    """That of a run which ends before its time. It says so if an epoch is under way."""
    content = dump_checkpoint(trainer)
    epochs: Any = trainer.fit_loop.epoch_progress.total
    if epochs.started > epochs.completed and (state := content.get("loops", {}).get("fit_loop")):
        state["state_dict"][_CUT_SHORT] = True
    return content


class ResumedEpoch:
    """Lightning steps no plateau scheduler as a resumed epoch ends. After ``dump_last_checkpoint`` it is made to.

    Any other checkpoint resumes as it would unguarded.

    Attributes:
        was_cut_short: The epoch in progress has resumed from such a checkpoint.
    """

    def __init__(self, trainer: Trainer, patches: ExitStack) -> None:
        self._trainer, self.was_cut_short = trainer, False
        patches.enter_context(around([(trainer.fit_loop, "on_load_checkpoint")], self._load))
        patches.enter_context(around([(trainer.fit_loop, "on_advance_end")], self._end))

    def _load(self, original: Callable[[Any], None], state: dict[str, Any]) -> None:
        self.was_cut_short = state.get(_CUT_SHORT, False)
        original(state)

    def _end(self, original: Callable[[], None]) -> None:
        with ExitStack() as stack:
            if self.was_cut_short:
                self.was_cut_short = False
                stack.enter_context(replaced(self._trainer.fit_loop, "_restarting", False))
                for config in self._trainer.lr_scheduler_configs:  # its metric may have gone with the earlier process
                    stack.enter_context(replaced(config, "strict", False))
            original()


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
        content = dump_last_checkpoint(trainer)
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
