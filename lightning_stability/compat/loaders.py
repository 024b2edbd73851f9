"""The inside of torch's DataLoader. Workers import this, so it imports no Lightning."""

import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, _utils
from torch.utils.data.dataloader import _DatasetKind

from lightning_stability.compat.patching import replaced

Fetch = Callable[[Any], Any]
"""From what a sampler has drawn to a batch."""

pin_memory = _utils.pin_memory.pin_memory
WorkerError = _utils.ExceptionWrapper  # carries the exception in hand to the main process, to `reraise` it


class LoaderInternals:
    """The inside of an iterator over a DataLoader."""

    def __init__(self, iterator: Any) -> None:
        self._iterator: Any = weakref.proxy(iterator)  # which must be free to go, and to take its workers with it
        self.batches: bool = iterator._auto_collation
        self.dataset = iterator._dataset
        self.collate_fn = iterator._collate_fn
        self.sampler = iterator._index_sampler
        self.draws = iterator._sampler_iter
        self.in_order: bool = getattr(iterator, "_in_order", True)
        self.already_drawn: int = getattr(iterator, "_send_idx", self.batches_given)  # workers are given some at once
        self.most_ahead: int = getattr(iterator, "_prefetch_factor", 0) * iterator._num_workers

    @classmethod
    def of(cls, iterator: object) -> "LoaderInternals | None":
        """``None`` for anyone else's iterator, or one of a torch release that has changed inside."""
        kind = type(iterator)
        plain = kind.__name__ in ("_SingleProcessDataLoaderIter", "_MultiProcessingDataLoaderIter")
        with suppress(AttributeError):
            return cls(iterator) if plain and kind.__module__.startswith("torch.") else None
        return None

    @property
    def batches_given(self) -> int:
        return self._iterator._num_yielded  # type: ignore[no-any-return]

    def is_of(self, iterator: object) -> bool:
        return bool(self._iterator == iterator)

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

    def intercept(self, receive: Callable[[Callable[[], Any]], Any]) -> None:
        """From now on the iterator gives what ``receive`` returns, when it is handed the way to get the next batch."""
        iterator = self._iterator
        iterator._next_data = partial(receive, partial(iterator.__class__._next_data, iterator))

    def interceptor(self) -> object:
        return getattr(self._iterator._next_data, "func", None)


def fetcher(dataset: Any, batches: bool, collate_fn: Callable[[Any], Any]) -> Fetch:
    return _utils.fetch._MapDatasetFetcher(dataset, batches, collate_fn, False).fetch


Wrap = Callable[[Any, bool, Callable[[Any], Any]], Fetch]
"""Takes the arguments of ``fetcher``, and stands in for it. Spawned workers need it to pickle."""


def wrap_fetcher(
    loader: Any, wrap: Wrap, noted: Callable[[Any, int], Any], made: Callable[[object, LoaderInternals], None]
) -> bool:
    """Have a loader over a map-style dataset fetch through ``wrap``, in its workers too. Return False for any other.

    ``noted`` gets its sampler and how far workers draw ahead, and stands in for it. ``made`` hears of each iterator.
    """
    if not isinstance(loader, DataLoader) or type(loader)._get_iterator is not DataLoader._get_iterator:
        return False
    if isinstance(loader.dataset, IterableDataset) or not getattr(loader, "in_order", True):
        return False
    vars(loader)["_get_iterator"] = _GetIterator(weakref.ref(loader), wrap, noted, made)
    return True


def has_own_iter(loader: Any) -> bool:
    """Whether a subclass's code may come between torch's iterator and whoever iterates over the loader."""
    return type(loader).__iter__ is not DataLoader.__iter__


def stop_wrapping(loader: object) -> None:
    vars(loader).pop("_get_iterator", None)


@dataclass
class _GetIterator:
    """It does not keep the loader alive: one that is replaced each epoch must be free to go, with its dataset."""

    loader: "weakref.ref[Any]"
    wrap: Wrap
    noted: Callable[[Any, int], Any]
    made: Callable[[object, LoaderInternals], None]

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (DataLoader._get_iterator, self.loader())

    def __call__(self) -> Any:
        loader: Any = self.loader()
        sampler = self.noted(loader._index_sampler, (loader.prefetch_factor or 0) * loader.num_workers)
        with (
            replaced(loader, "batch_sampler" if loader._auto_collation else "sampler", sampler),
            replaced(loader, "worker_init_fn", partial(_start_worker, self.wrap, loader.worker_init_fn)),
        ):
            iterator: Any = DataLoader._get_iterator(loader)
        if not loader.num_workers:
            iterator._dataset_fetcher.fetch = self.wrap(loader.dataset, loader._auto_collation, loader.collate_fn)
        self.made(loader, LoaderInternals(iterator))
        return iterator


def _start_worker(wrap: Wrap, users_own: Callable[[int], None] | None, worker: int) -> None:
    """The worker makes its fetcher next, and a persistent one again for each epoch. Only its own process changes."""
    if users_own is not None:
        users_own(worker)
    create = _DatasetKind.create_fetcher

    def create_wrapped(kind: int, dataset: Any, batches: bool, collate_fn: Any, drop_last: bool) -> Any:
        made = create(kind, dataset, batches, collate_fn, drop_last)
        if dataset is getattr(_utils.worker.get_worker_info(), "dataset", None):  # and not that of a loader inside it
            made.fetch = wrap(dataset, batches, collate_fn)
        return made

    _DatasetKind.create_fetcher = staticmethod(create_wrapped)  # type: ignore[method-assign]
