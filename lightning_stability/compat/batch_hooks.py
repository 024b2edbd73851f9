"""The user's code that a batch meets on its way to the step, and its gradients on their way to the optimizer."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import Trainer
from torch.utils.data import DataLoader, default_collate

from lightning_stability.compat.callbacks import callbacks_of, without_hook
from lightning_stability.compat.loaders import has_own_iter
from lightning_stability.compat.patching import replaced
from lightning_stability.util.origin import is_of_the_loop

TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


def with_own_hook(owners: Iterable[object], name: str) -> list[Any]:
    """Those whose hook of that name is neither Lightning's nor ours."""

    def is_own(hook: object) -> bool:
        return callable(hook) and not is_of_the_loop(hook)

    return [owner for owner in owners if is_own(getattr(owner, name, None))]


def has_transfer_hooks(trainer: Trainer) -> bool:
    owners = trainer.lightning_module, trainer.datamodule  # type: ignore[attr-defined]
    return any(with_own_hook(owners, name) for name in TRANSFER_HOOKS)


def has_start_hooks(trainer: Trainer, stage: str) -> bool:
    """Such as ``on_train_batch_start``, which may write into the batch."""
    return bool(with_own_hook([*callbacks_of(trainer), trainer.lightning_module], f"on_{stage}_batch_start"))


def has_batch_hooks(trainer: Trainer) -> bool:
    """Whether the user's code runs at the start or the end of each training batch."""
    owners = [*callbacks_of(trainer), trainer.lightning_module]
    return has_start_hooks(trainer, "train") or bool(with_own_hook(owners, "on_train_batch_end"))


def stacks_by_default(trainer: Trainer, validation_loader: int | None) -> bool:
    """Whether the batches of that loader, or else of training, come straight from torch's default collate function."""
    loader: Any = trainer.train_dataloader
    if validation_loader is not None:
        loop: Any = trainer.fit_loop.epoch_loop.val_loop
        loader = loop._combined_loader.flattened[validation_loader] if loop._is_sequential else None
    plain = isinstance(loader, DataLoader) and not has_own_iter(loader)
    return plain and loader.batch_sampler is not None and loader.collate_fn is default_collate


def call_hook(trainer: Trainer, callbacks: Iterable[object], name: str, *args: Any) -> None:
    """That of these callbacks and then the module's, as Lightning would."""
    module = trainer.lightning_module
    with replaced(module, "_current_fx_name", name):
        for callback in with_own_hook(callbacks, name):
            getattr(callback, name)(trainer, module, *args)
        for owner in with_own_hook([module], name):
            getattr(owner, name)(*args)


@contextmanager
def without_backward_hooks(trainer: Trainer) -> Iterator[None]:
    """Have the precision plugin pass the module's by."""
    module = trainer.lightning_module
    with without_hook(module, "on_before_backward"), without_hook(module, "on_after_backward"):
        yield
