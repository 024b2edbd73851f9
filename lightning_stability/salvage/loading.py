"""Where the batches of a fit's loaders arrive in the main process, with or without some of their samples.

Errors still raise from an iterable dataset, a loader of another class or with ``in_order=False``, and persistent
workers that started before the fit. In training they also do, with a note that gives the index, from a combined loader,
one whose batch sampler has no ``__len__``, and a subclass whose ``__iter__`` wraps torch's iterator.
"""

import weakref
import zlib
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, SequentialSampler

from lightning_stability.compat.loaders import LoaderInternals, has_own_iter, stop_wrapping, wrap_fetcher
from lightning_stability.compat.steps import around_new_loaders
from lightning_stability.distributed.ranks import Ranks
from lightning_stability.distributed.sharers import Sharers
from lightning_stability.replay.samples import NotedSampler, dataset_indices
from lightning_stability.salvage.fetching import Shortened, TolerantFetcher, type_name
from lightning_stability.tensors.batches import name_indices
from lightning_stability.tensors.tree import survey
from lightning_stability.tensors.values import regular_tensor, stored_values
from lightning_stability.util.quoting import add_note

_ENOUGH_TO_JUDGE = 40, 4  # unreadable samples, and batches that are mostly of them


class Incomplete(NamedTuple):
    """A batch that had unreadable samples, for a loop that deals with that itself."""

    shortened: Shortened
    loader: LoaderInternals


class Reader(Protocol):
    @property
    def takes_batches_as_given(self) -> bool: ...

    def iterator(self) -> object: ...


@dataclass
class Losses:
    """Of one loader in this fit. A sampler may draw on only a part of the dataset, of which a probe tells nothing.

    Attributes:
        whole: The sampler is known to draw on all of it.
        batches: Of those ``given``, the ones that were mostly unreadable; and the ``samples`` that they lost.
    """

    whole: bool
    given: int = 0
    batches: int = 0
    samples: int = 0

    def are_too_many(self, shortened: Shortened, loader: LoaderInternals) -> bool:
        if len(shortened.unreadable) <= len(shortened.keys) or (self.whole and shortened.probed):
            return False
        self.batches, self.samples = self.batches + 1, self.samples + len(shortened.unreadable)
        enough = self.samples >= _ENOUGH_TO_JUDGE[0] and self.batches >= _ENOUGH_TO_JUDGE[1]
        with suppress(TypeError):  # the sampler has no length
            enough = enough or self.given >= len(loader.sampler)
        return enough and 2 * self.batches > self.given


def _draws_on_all(loader: Any) -> bool:
    sampler = loader.batch_sampler.sampler if type(loader.batch_sampler) is BatchSampler else loader.sampler
    batched_by_torch = loader.batch_sampler is None or type(loader.batch_sampler) is BatchSampler
    return batched_by_torch and type(sampler) in (SequentialSampler, RandomSampler, DistributedSampler)


def _checksums(data: Any) -> list[int]:
    """Of a batch's tensors and arrays."""
    found = [value for _, value in survey(data, "", lambda kind: issubclass(kind, (Tensor, np.ndarray))).found]
    arrays = [value for value in found if isinstance(value, np.ndarray) and not value.dtype.hasobject]
    parts = (
        part
        for value in found
        if isinstance(value, Tensor)
        for part in (value.unbind() if value.is_nested else [value])
    )
    for tensor in map(regular_tensor, parts):
        if tensor is not None and not tensor.is_quantized:
            dense = stored_values(tensor).detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
            arrays.append(dense.view(torch.uint8).numpy())
    return [zlib.crc32(array.tobytes()) for array in arrays]


class Feed:
    """One iterator of a loader. Until somebody sets ``receive``, an unreadable sample raises as it always would.

    Attributes:
        receive: Takes each batch, or its ``Shortened``, and returns the one to give.
        shared: Other ranks work on the same batches.
    """

    def __init__(
        self, loader: LoaderInternals, losses: Losses, hands_over: Callable[[], bool], sharers: Sharers
    ) -> None:
        self._loader, self._losses, self._hands_over, self._sharers = loader, losses, hands_over, sharers
        self.receive: Callable[[Any], Any] | None = None
        self.shared = bool(sharers.others)
        loader.intercept(self)

    @classmethod
    def of(cls, iterator: object) -> "Feed | None":
        found = None if (loader := LoaderInternals.of(iterator)) is None else loader.interceptor()
        return found if isinstance(found, cls) else None

    def __call__(self, next_batch: Callable[[], Any]) -> Any:
        data = next_batch()
        self._losses.given += 1
        if type(data) is not Shortened:
            return data if self.receive is None else self.receive(data)
        take = partial(Incomplete, loader=self._loader) if self._hands_over() else self.receive
        alike = True
        if not self._losses.are_too_many(data, self._loader) and take and (alike := self._alike_where_shared(data)):
            return take(replace(data, shared=self.shared))
        try:
            raise data.error if isinstance(data.error, Exception) else data.error.reraise()
        except Exception as error:
            if indices := dataset_indices(self._loader.dataset, [key for key, _ in data.unreadable]):
                add_note(error, f"Raised while loading {name_indices(indices)}.")
            if not alike:
                add_note(
                    error, "Nothing was left out, since the ranks that share this batch might then get different ones."
                )
            raise

    def _alike_where_shared(self, shortened: Shortened) -> bool:
        """Otherwise their rows or their padding would differ, and their random augmentations for the rest of the run.

        A batch that has loaded at the second try does not tell how many random numbers the first has used.
        """
        if not self.shared:
            return True
        lost = [key for key, _ in shortened.unreadable]
        return bool(lost) and self._sharers.all_say(repr((shortened.keys, lost, _checksums(shortened.data))))


class Loaders:
    """Has each loader of a fit fetch tolerantly. It must be in place before they are set up, since workers start then.

    Attributes:
        reader: While it is set, a batch with unreadable samples goes to it as an ``Incomplete``, if it goes straight.
    """

    def __init__(self, trainer: Trainer, listed: Iterable[type[Exception]]) -> None:
        self._wrap = partial(TolerantFetcher, frozenset(map(type_name, listed)))
        self._patches = ExitStack()
        self._seen: weakref.WeakKeyDictionary[Any, Losses] = weakref.WeakKeyDictionary()
        self._feeds: weakref.WeakSet[Feed] = weakref.WeakSet()
        self.reader: Reader | None = None
        self._sharers = Sharers(Ranks.of(trainer))
        self._patches.enter_context(self._sharers.connected())
        self._patches.enter_context(around_new_loaders(trainer, self._process))

    def close(self) -> None:
        self._patches.close()
        for loader in self._seen:
            stop_wrapping(loader)
        for feed in self._feeds:  # persistent workers outlive the fit
            feed.receive = None

    def _process(self, original: Callable[[object], object], loader: object) -> object:
        loader = original(loader)
        if wrap_fetcher(loader, self._wrap, NotedSampler, self._made):
            self._seen.setdefault(loader, Losses(_draws_on_all(loader)))
        return loader

    def _made(self, loader: object, internals: LoaderInternals) -> None:
        hands_over = partial(self._hands_over, internals, has_own_iter(loader))
        self._feeds.add(Feed(internals, self._seen[loader], hands_over, self._sharers))

    def _hands_over(self, internals: LoaderInternals, may_be_wrapped: bool) -> bool:
        if self.reader is None or not self.reader.takes_batches_as_given:
            return False
        return not may_be_wrapped or internals.is_of(self.reader.iterator())
