"""The one way in which another library's objects are changed.

Only instances are patched, and no class outside a loader's worker but as the last paragraph says. A scheduler never is,
since its ``__dict__`` goes into checkpoints.
The LightningModule is patched only for one call or one replay, since one that stays patched no longer
pickles. Use ``overridden`` for any patch of a method that outlasts a batch. The callers of these two functions show
what is patched; these are the ones that last:

- From ``setup`` on: the strategy's ``process_dataloader`` and its loaders' iterators, to leave out unreadable samples;
  the training loop's ``run``, to end a stream's short epoch; the fit loop's ``on_load_checkpoint`` and
  ``on_advance_end``, to finish a resumed one; the strategy's ``load_checkpoint``, to name a broken file; and the
  validation loop's ``run``, to tell a fit's validation from ``trainer.validate``. Persistent workers keep their patch,
  and raise as usual after the fit.
- Until weights are loaded: the strategy's ``load_checkpoint`` and ``setup``, to see which buffers are non-finite by
  design.
- From ``on_train_start`` on: the places in ``compat.loop.install``, and step hooks on each optimizer, for the guarded
  step.
- With ``NaNRollback``: the strategy's ``save_checkpoint`` and ``remove_checkpoint``, to leave a snapshot beside a
  checkpoint.
- With ``split_batches``: the strategy's ``training_step`` and the precision plugin's ``backward``, to catch a pass that
  runs out of memory.
- With ``HangWatchdog``: each loader's ``worker_init_fn``; and on several ranks, the loops' fetchers.
- In a spawned rank, from the fit's end: the launcher's ``get_extra_results``, to send the callbacks' state back.
- On several ranks: the strategy's ``all_gather``, FSDP's outermost units, the results' ``log`` and the context of a
  precision plugin that is not Lightning's, to survive one rank's exception.

Three patches reach the whole process, and only while a fault is dealt with: the kernel ahead of each collective in
``compat.collectives``, ``torch.compile`` in ``compat.steps``, and torchmetrics' test for logits in ``compat.metrics``.
Three more do for loaders: torch's maker of fetchers, while an iterator is made; ``tarfile.open`` and Hugging Face's
stages in ``compat.streams``, while a stream's batch is fetched; and the handler of ``SIGCHLD`` in ``compat.workers``,
until Lightning puts its own back.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import lru_cache, partial
from typing import Any

_ABSENT = object()
_signature_of = lru_cache(maxsize=16)(inspect.signature)  # Lightning asks for a step's with each batch


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Set an attribute on one instance for a while, and leave no trace of it."""
    previous = vars(owner).get(name, _ABSENT)
    vars(owner)[name] = value
    try:
        yield
    finally:
        if previous is _ABSENT:
            vars(owner).pop(name, None)
        else:
            vars(owner)[name] = previous


class _Override(partial[Any]):
    original: Callable[..., Any]

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (self.original,)

    @property
    def __signature__(self) -> inspect.Signature:
        """Lightning passes ``batch_idx`` only to a step that takes it, and takes the first parameter for ``self``."""
        original = getattr(self.original, "__wrapped__", self.original)  # as Lightning does
        return _signature_of(original.__func__) if inspect.ismethod(original) else inspect.signature(original)

    def __getattr__(self, name: str) -> Any:
        """The original may be a wrapper of the user's, with attributes such as a count of calls."""
        if name == "original" or name.startswith("_"):  # `__wrapped__` and torch's marks would lead past the override
            raise AttributeError(name)
        return getattr(self.original, name)


def overridden(owner: object, name: str, function: Callable[..., Any]) -> AbstractContextManager[None]:
    """Replace a method of one instance for a while. A copy or a pickle of the owner has the original.

    A Trainer is pickled in the middle of a fit whenever a loader spawns workers for a method of a data module.
    """
    override = _Override(function)
    override.original = getattr(owner, name)
    return replaced(owner, name, override)
