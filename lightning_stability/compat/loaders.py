"""The inside of torch's DataLoader. Workers import this, so it imports no Lightning."""

import os
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
from torch.utils.data import DataLoader, IterableDataset, RandomSampler, _utils
from torch.utils.data.dataloader import _DatasetKind

from lightning_stability.compat.patching import replaced
from lightning_stability.compat.workers import Workers

Fetch = Callable[[Any], Any]
"""From what a sampler has drawn to a batch."""

pin_memory = _utils.pin_memory.pin_memory
WorkerError = _utils.ExceptionWrapper  # carries the exception in hand to the main process, to `reraise` it

_KNOWN = ("torch.", "torchdata.", "litdata.")  # their iterators hand on what a fetcher gives, as it is


class LoaderInternals:
    """The inside of an iterator over a DataLoader."""

    def __init__(self, iterator: Any) -> None:
        self._iterator: Any = weakref.proxy(iterator)  # which must be free to go, and to take its workers with it
        self.reference, self.next_of = weakref.ref(iterator), type(iterator)._next_data  # faster than through a proxy
        self.batches: bool = iterator._auto_collation
        self.dataset = iterator._dataset
        self.collate_fn = iterator._collate_fn
        self.sampler = iterator._index_sampler
        self.draws = iterator._sampler_iter
        self.in_order: bool = getattr(iterator, "_in_order", True)
        self.streams = isinstance(self.dataset, IterableDataset)
        with_workers = getattr(iterator, "_send_idx", 0) - getattr(iterator, "_rcvd_idx", 0)
        self.already_drawn: int = self.batches_given + with_workers
        self.most_ahead: int = getattr(iterator, "_prefetch_factor", 0) * iterator._num_workers

    @classmethod
    def of(cls, iterator: object) -> "LoaderInternals | None":
        """``None`` for anyone else's iterator, or one of a torch release that has changed inside."""
        kind = type(iterator)
        plain = kind.__name__.endswith(("SingleProcessDataLoaderIter", "MultiProcessingDataLoaderIter"))
        with suppress(AttributeError):
            return cls(iterator) if plain and kind.__module__.startswith(_KNOWN) else None
        return None

    @property
    def batches_given(self) -> int:
        return self._iterator._num_yielded  # type: ignore[no-any-return]

    def count_as_given(self, loader: Any) -> None:
        """A batch that is passed by, since a saved state counts those that were fetched."""
        self._iterator._num_yielded += 1
        if hasattr(loader, "_num_samples_yielded_streaming"):  # litdata's counts for itself, and takes workers in turn
            loader._num_samples_yielded_streaming += loader.batch_size
            loader._latest_worker_idx = next(loader._worker_idx_iter)

    def is_read_by(self, trainer: Any) -> bool:
        """Whether the running loop takes these batches itself, so that no other code changes them or holds any back."""
        return self._iterator in getattr(_loaders_in_use(trainer)._iterator, "iterators", ())

    def swap_draws(self, old: object, new: object) -> None:
        """Take indices from ``new``, unless the loader has been reset and no longer takes them from ``old``."""
        with suppress(ReferenceError):
            if self._iterator._sampler_iter is old:
                self._iterator._sampler_iter = new

    def fetch(self, draw: Any) -> Any:
        """Load a batch in this process."""
        return fetcher(self.dataset, self.batches, self.collate_fn)(draw)

    def samples(self, keys: list[Any]) -> list[Any]:
        """Load them in this process."""
        found = fetcher(self.dataset, True, lambda samples: samples)(keys)
        if type(found) is not list or len(found) != len(keys):
            raise TypeError("the dataset's __getitems__ makes whole batches")
        return found

    def intercept(self, next_batch: Callable[[], Any]) -> None:
        """From now on the iterator gives what this method returns. Its own next is ``next_of(reference())``."""
        self._iterator._next_data = next_batch

    def interceptor(self) -> object:
        return self._iterator._next_data.__self__


def fetcher(dataset: Any, batches: bool, collate_fn: Callable[[Any], Any]) -> Fetch:
    return _utils.fetch._MapDatasetFetcher(dataset, batches, collate_fn, False).fetch


Wrap = Callable[[Any], Fetch]
"""Takes one of torch's fetchers, and stands in for its ``fetch``. Spawned workers need it to pickle."""


class Watcher(Protocol):
    """What ``wrap_fetcher`` asks, about the loader that it passes."""

    def wrap(self, loader: Any) -> Wrap: ...

    def noted(self, sampler: Any, most_ahead: int) -> Any:
        """A stand-in for the sampler, whose iterators keep the ``recent`` draws."""

    def made(self, loader: Any, internals: LoaderInternals) -> None: ...

    def replaces(self, loader: Any, exit_codes: dict[int, int]) -> bool:
        """These workers have died. Return whether to go on with new ones."""


def wrap_fetcher(loader: Any, watcher: Watcher) -> bool:
    """Have a loader fetch through the watcher, in its workers too. Return False if its iterators are unknown."""
    if not isinstance(loader, DataLoader) or not type(loader)._get_iterator.__module__.startswith(_KNOWN):
        return False
    vars(loader)["_get_iterator"] = _GetIterator(weakref.ref(loader), watcher)
    return True


def loaders_in(loader: Any) -> list[Any]:
    """Itself; or, for webdataset's ``WebLoader``, the ``DataLoader`` that its pipeline begins with."""
    return loader.pipeline[:1] if type(loader).__module__.startswith("webdataset.") else [loader]


def _loaders_in_use(trainer: Any) -> Any:
    """Lightning's ``CombinedLoader`` of the fit's running loop, or ``None``."""
    loop = trainer.fit_loop if trainer.training else trainer.fit_loop.epoch_loop.val_loop
    return loop._combined_loader if trainer.state.fn == "fit" else None


def split_of(trainer: Any, loader: Any) -> str | None:
    """As the list of bad samples has it, such as ``train`` or ``val/1``; ``None`` if the fit has no such loader now."""
    name, loaders = "train" if trainer.training else "val", getattr(_loaders_in_use(trainer), "flattened", [])
    for number, outer in enumerate(loaders):
        if any(inner is loader for inner in loaders_in(outer)):
            return name if len(loaders) == 1 else f"{name}/{number}"
    return None


def may_be_paired(trainer: Any, loader: Any) -> bool:
    """Whether a step may match this loader's rows with another's. Not if either draws an order that no other can.

    A sampler's own generator may have another's seed, and so may the global one if a subclass's code comes first.
    """

    def shuffles(each: Any) -> bool:
        plain = isinstance(each, DataLoader) and not has_own_iter(each)
        return plain and type(each.sampler) is RandomSampler and each.sampler.generator is None

    combined = _loaders_in_use(trainer)
    in_order = [each for each in combined.flattened if not shuffles(each)]
    return combined._mode != "sequential" and len(in_order) > 1 and not shuffles(loader)


def has_own_iter(loader: Any) -> bool:
    """Whether a subclass's code may come between torch's iterator and whoever iterates over the loader."""
    return type(loader).__iter__ is not DataLoader.__iter__


def stop_wrapping(loader: object) -> None:
    vars(loader).pop("_get_iterator", None)


@dataclass
class _GetIterator:
    """It does not keep the loader alive: one that is replaced each epoch must be free to go, with its dataset."""

    loader: "weakref.ref[Any]"
    watcher: Watcher

    def __reduce__(self) -> tuple[Any, ...]:
        loader: Any = self.loader()
        return partial, (type(loader)._get_iterator, loader)

    def __call__(self) -> Any:
        loader: Any = self.loader()
        sampler, by_index = loader._index_sampler, not isinstance(loader.dataset, IterableDataset)
        if by_index:
            sampler = self.watcher.noted(sampler, (loader.prefetch_factor or 0) * loader.num_workers)
        iterator = self._start(loader, sampler)
        if (internals := LoaderInternals.of(iterator)) is not None:
            self.watcher.made(loader, internals)
            if loader.num_workers:
                Workers(iterator, partial(self._successor, torch.Generator().manual_seed(iterator._base_seed)))
        return iterator

    def _start(self, loader: Any, sampler: Any) -> Any:
        wrap, create = self.watcher.wrap(loader), _DatasetKind.create_fetcher
        with (
            replaced(loader, "batch_sampler" if loader._auto_collation else "sampler", sampler),
            replaced(loader, "worker_init_fn", partial(_start_worker, wrap, loader.worker_init_fn, os.getpid())),
        ):
            try:
                if not loader.num_workers:  # an iterator that resumes may fetch while it is being made
                    _wrap_new_fetchers(wrap, loader.dataset)
                return type(loader)._get_iterator(loader)
            finally:
                _DatasetKind.create_fetcher = staticmethod(create)  # type: ignore[method-assign]

    def _successor(self, seeds: torch.Generator, exit_codes: dict[int, int]) -> Any:
        """With new seeds, or the augmentations would repeat; and not from the run's own generator."""
        loader = self.loader()
        if loader is None or isinstance(loader.dataset, IterableDataset) or hasattr(loader.dataset, "state_dict"):
            return None  # its position has died with the worker
        if not self.watcher.replaces(loader, exit_codes):
            return None
        with replaced(loader, "generator", seeds):
            return self._start(loader, [])


def _start_worker(wrap: Wrap, users_own: Callable[[int], None] | None, parent: int, worker: int) -> None:
    """The worker makes its fetcher next, and a persistent one again for each epoch. Only its own process changes."""
    if users_own is not None:
        users_own(worker)
    if os.getpid() != parent:  # litdata's workers may be threads
        _wrap_new_fetchers(wrap, getattr(_utils.worker.get_worker_info(), "dataset", None))


def _wrap_new_fetchers(wrap: Wrap, own: object) -> None:
    create = _DatasetKind.create_fetcher

    def create_wrapped(kind: int, dataset: Any, batches: bool, collate_fn: Any, drop_last: bool) -> Any:
        made = create(kind, dataset, batches, collate_fn, drop_last)
        if dataset is own:  # and not that of a loader inside it
            made.fetch = wrap(weakref.proxy(made))
        return made

    _DatasetKind.create_fetcher = staticmethod(create_wrapped)  # type: ignore[method-assign]
