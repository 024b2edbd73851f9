"""Where Lightning's loops get their batches, and how they know that an epoch ends."""

import copy
import math
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import Trainer
from torch.utils.data import DataLoader, IterableDataset

from lightning_stability.compat.patching import replaced
from lightning_stability.compat.steps import around

Take = Callable[[], Any]
"""Gives a fetcher's next item, which is a batch, its index and its loader's; or raises ``StopIteration``."""


class _Fetcher:
    """Passes for one of Lightning's, and gives what ``take`` does."""

    def __init__(self, real: Any, take: Take) -> None:
        self._real, self._take = real, take

    def __next__(self) -> Any:
        return self._take()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return copy.copy, (self._real,)


def gives_batches(fetcher: Any) -> bool:
    """As opposed to a ``dataloader_iter``, which the step draws from as it likes."""
    return hasattr(fetcher, "prefetch_batches")


def progress(trainer: Trainer) -> tuple[int, int]:
    """How many batches the running loop has begun in this pass, and how many its loader has given since it started."""
    loop = trainer.fit_loop.epoch_loop
    validating = trainer.validating or trainer.sanity_checking
    counter, source = (loop.val_loop, loop.val_loop) if validating else (loop, trainer.fit_loop)
    return counter.batch_progress.current.ready, getattr(getattr(source._combined_loader, "_iterator", None), "_idx", 0)


def running_hook(trainer: Trainer) -> str | None:
    return trainer.lightning_module._current_fx_name


class TrainingData:
    """The training loop's side of its fetcher."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._progress = trainer, trainer.fit_loop.epoch_loop.batch_progress

    @property
    def fetcher(self) -> Any:
        """It is ``done`` from its last batch on, as far as it knows. Its ``length`` is ``None`` for a stream."""
        return self._trainer.fit_loop._data_fetcher

    @property
    def given(self) -> int:
        return self._progress.current.ready

    def length(self) -> int | None:
        """Of the epoch that is about to begin. A stream has one only if it has been found empty."""
        return self.given if self.fetcher.length is None and self.fetcher.done else self.fetcher.length

    @contextmanager
    def routed(self, take: Take, ended: Callable[[], None]) -> Iterator[None]:
        """``ended`` comes ahead of ``on_train_epoch_end``, where a progress bar syncs logs on one rank alone."""

        def advance(original: Callable[[Any], Any], fetcher: Any) -> Any:
            return original(_Fetcher(fetcher, take) if gives_batches(fetcher) else fetcher)

        def run(original: Callable[[Any], None], fetcher: Any) -> None:
            original(fetcher)
            ended()

        loop = self._trainer.fit_loop.epoch_loop
        with around([(loop, "advance")], advance), around([(loop, "run")], run):
            yield

    def limit(self, length: int, most: float, validate_every: float | None, patches: ExitStack) -> None:
        self.fetcher.length, self.fetcher.done = length, self.given >= length
        patches.enter_context(replaced(self._trainer.fit_loop, "max_batches", most))
        patches.enter_context(replaced(self._trainer, "val_check_batch", validate_every))

    def step_counts(self) -> tuple[int, int]:
        """``global_step``, and the step that loggers are given."""
        loop = self._trainer.fit_loop.epoch_loop
        return loop.global_step, loop._batches_that_stepped

    def count_back(self, global_step: int, logged_step: int) -> None:
        """To earlier ``step_counts``, as if the batches since then had not come."""
        loop: Any = self._trainer.fit_loop.epoch_loop
        steps, surplus = loop.manual_optimization.optim_step_progress, loop.global_step - global_step
        if self._trainer.lightning_module.automatic_optimization:
            steps = loop.automatic_optimization.optim_progress.optimizer.step
        for count in (steps.total, steps.current):
            count.ready, count.completed = count.ready - surplus, count.completed - surplus
        yet_to_count = self._progress.current.completed < self.given
        loop._batches_that_stepped = logged_step - yet_to_count

    def end_epoch(self, trained_on: int, patches: ExitStack) -> None:
        """With the batch in hand. Schedulers follow as after any last batch, and so does a validation due then.

        Only so many batches count. A second validation since then would look to early stopping like no progress.
        """
        trainer, self._progress.is_last_batch = self._trainer, True
        every = trainer.check_val_every_n_epoch and trainer.val_check_batch
        if every and any(batches % every == 0 for batches in range(trained_on, self.given)):
            patches.enter_context(replaced(trainer, "val_check_batch", self.given + 1))
        elif _validates_as_epochs_end(trainer):
            patches.enter_context(replaced(trainer, "val_check_batch", self.given))


def batches_ahead(trainer: Any) -> int:
    """Those that Lightning has fetched beyond the one in hand, as it does from a loader of unknown length."""
    return len(getattr(trainer.fit_loop._data_fetcher, "batches", ()))


def validation_reads_ahead(trainer: Any) -> bool:
    return sized_len(trainer.fit_loop.epoch_loop.val_loop._combined_loader) is None


def keeps_its_place(trainer: Any) -> bool:
    """Whether some training loader has a state of its own, which checkpoints hold."""
    return any(hasattr(each, "state_dict") for each in getattr(trainer.fit_loop._combined_loader, "flattened", ()))


def how_epoch_ended(trainer: Any) -> tuple[bool, bool]:
    """Whether the loader has run out ahead of any length, and whether Lightning has taken a batch for the last."""
    progress, fetcher = trainer.fit_loop.epoch_loop.batch_progress, trainer.fit_loop._data_fetcher
    short = 0 < progress.current.ready < trainer.num_training_batches
    return short and gives_batches(fetcher) and fetcher.done, progress.is_last_batch


def end_epoch_in_full(trainer: Any) -> None:
    """Do what Lightning does after an epoch's last batch alone: step its schedulers, and validate."""
    loop = trainer.fit_loop.epoch_loop
    loop.batch_progress.is_last_batch = True
    loop.update_lr_schedulers("epoch", update_plateau_schedulers=False)
    if (trainer.val_check_batch == math.inf or _validates_as_epochs_end(trainer)) and loop._should_check_val_epoch():
        trainer.validating = True
        loop.val_loop.run()
        trainer.training = True


def _validates_as_epochs_end(trainer: Trainer) -> bool:
    every = trainer.val_check_batch
    return bool(every and trainer.check_val_every_n_epoch and trainer.num_training_batches % every == 0)


def route_validation(trainer: Trainer, take: Callable[[Take], Any]) -> list[float] | None:
    """Have the validation that is starting fetch through ``take``. Return its lengths, unless it has a stream."""
    loop: Any = trainer.fit_loop.epoch_loop.val_loop
    if gives_batches(fetcher := loop._data_fetcher):
        loop._data_fetcher = _Fetcher(fetcher, partial(take, fetcher.__next__))
    datasets = [getattr(loader, "dataset", None) for loader in loop._combined_loader.flattened]
    return None if any(each is None or isinstance(each, IterableDataset) for each in datasets) else loop.max_batches


class _OurInit(partial[None]):
    """Its one argument is the loader's own."""


def own_worker_init(loader: DataLoader[Any]) -> Any:
    """The ``worker_init_fn`` that it has from the user or from Lightning."""
    return init.args[0] if isinstance(init := loader.worker_init_fn, _OurInit) else init


@contextmanager
def starting_workers(trainer: Trainer, start: Callable[[Any, int], None]) -> Iterator[None]:
    """Have the workers of the Trainer's loaders call ``start``, with the loader's ``worker_init_fn`` and their id."""
    connector, own = trainer._data_connector, weakref.WeakKeyDictionary[Any, Any]()

    def prepare(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        loader = original(*args, **kwargs)
        if isinstance(loader, DataLoader) and loader.num_workers and loader not in own:
            # Lightning is about to seed the workers, but would not once the loader has a function.
            sys.modules[type(connector).__module__]._auto_add_worker_init_fn(loader, trainer.global_rank)
            own[loader], loader.worker_init_fn = loader.worker_init_fn, _OurInit(start, loader.worker_init_fn)
        return loader

    try:
        with around([(connector, "_prepare_dataloader")], prepare):
            yield
    finally:
        for loader, function in own.items():
            loader.worker_init_fn = function
