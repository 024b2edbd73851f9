"""Where the batches of a fit's loaders arrive in the main process, with or without some of their samples.

Errors still raise from a loader with iterators of its own, and from persistent workers that started before the fit.
"""

import weakref
import zlib
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from multiprocessing.sharedctypes import RawArray
from typing import Any, NamedTuple, NoReturn, cast

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.utils.data import BatchSampler, DistributedSampler, IterableDataset, RandomSampler, SequentialSampler

from lightning_stability.compat.checkpoints import ResumedEpoch
from lightning_stability.compat.evaluation import ValidationLoop
from lightning_stability.compat.fetching import (
    batches_ahead,
    end_epoch_in_full,
    how_epoch_ended,
    validation_reads_ahead,
)
from lightning_stability.compat.loaders import (
    Fetch,
    LoaderInternals,
    Wrap,
    loaders_in,
    may_be_paired,
    split_of,
    stop_wrapping,
    wrap_fetcher,
)
from lightning_stability.compat.loop import takes_a_batch
from lightning_stability.compat.steps import around, around_new_loaders
from lightning_stability.compat.streams import NO_END_MARKER
from lightning_stability.compat.workers import ending
from lightning_stability.distributed.ranks import Ranks
from lightning_stability.distributed.sharers import Sharers
from lightning_stability.incidents.bad_samples import BadSample
from lightning_stability.replay.naming import name_samples, sample_at, samples_at
from lightning_stability.replay.samples import NotedSampler
from lightning_stability.salvage.earlier import KILLS, EarlierList
from lightning_stability.salvage.fetching import (
    NO_KEY,
    PAIRED,
    STRIDE,
    Shortened,
    Tolerance,
    TolerantFetcher,
    type_name,
)
from lightning_stability.salvage.losses import Arrival, Losses
from lightning_stability.salvage.streaming import StreamFetcher, Unended
from lightning_stability.tensors.tree import survey
from lightning_stability.tensors.values import regular_tensor, stored_values
from lightning_stability.util.quoting import add_note

_MOST_DEATHS = 20  # of one loader's workers in a fit
_MOST_WAITING = 10_000  # reports, which nobody takes while the Tuner runs


class Incomplete(NamedTuple):
    """A batch that had unreadable samples, for a loop that deals with that itself."""

    shortened: Shortened
    loader: LoaderInternals


def _draws_on_all(loader: Any) -> bool:
    batched_by_torch = loader.batch_sampler is None or type(loader.batch_sampler) is BatchSampler
    sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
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


def _tolerant(rules: Tolerance, fetcher: Any) -> Fetch:
    """A bound method, as that is called faster than its object."""
    if isinstance(fetcher.dataset, IterableDataset):
        return StreamFetcher(rules, fetcher).__call__
    return TolerantFetcher(rules, fetcher.dataset, fetcher.auto_collation, fetcher.collate_fn).__call__


class Feed:
    """One iterator of a loader. Outside the fit's own loops, an unreadable sample raises as it always would.

    Attributes:
        receive: Takes each batch, and returns the one to give. A short one comes with its arrival and its keys.
        shared: Other ranks work on the same batches.
        calls: How often it was asked for a batch.
    """

    def __init__(self, loaders: "Loaders", loader: Any, internals: LoaderInternals, losses: Losses) -> None:
        self._loaders, self._loader, self._internals, self._losses = loaders, weakref.ref(loader), internals, losses
        self._latest: Shortened | None = None  # without its data
        self.receive: Callable[..., Any] | None = None
        self.shared, self.calls = bool(loaders.sharers.others), 0
        internals.intercept(self._next)

    @classmethod
    def of(cls, iterator: object) -> "Feed | None":
        found = None if (loader := LoaderInternals.of(iterator)) is None else loader.interceptor()
        return found if isinstance(found, cls) else None

    def _next(self) -> Any:
        self.calls, internals = self.calls + 1, self._internals
        while True:
            try:
                data = internals.next_of(internals.reference())
            except StopIteration:
                if self._latest is not None and self._losses.were_most_of_a_stream:
                    self._raise(self._latest, "Most of the stream was unreadable.")
                raise
            if type(data) is Unended:
                self._note_unended(data.shards)
                if data.over:
                    internals.count_as_given(self._loader())
                    continue
                data = data.data
            self._losses.given += 1
            if type(data) is not Shortened:
                return data if self.receive is None else self.receive(data)
            if (data := self._take(data)) is not None:
                return data
            internals.count_as_given(self._loader())

    def _note_unended(self, shards: list[BadSample]) -> None:
        self._losses.unended = True
        if split := self._loaders.split_reading(self._loader()):
            named = samples_at(self._internals, split, [(shard, NO_END_MARKER) for shard in shards])
            self._loaders.note(Arrival(unended=named, split=split), None)

    def _take(self, shortened: Shortened) -> Any:
        """What to give for it; ``None`` to go on to the next."""
        loaders, internals = self._loaders, self._internals
        split = "train" if self.receive is not None else loaders.split_reading(self._loader())
        if shortened.error is not None:
            self._latest = replace(shortened, data=None, filled=None) if shortened.unreadable else self._latest
            if self._losses.are_too_many(shortened, internals) or split is None:
                self._raise(shortened)
        if internals.streams and loaders.several_ranks and not loaders.step_takes_a_batch:
            self._raise(shortened, "Nothing was left out, since a shorter stream could hang the ranks.")
        if not self._alike_where_shared(shortened):
            self._raise(
                shortened, "Nothing was left out, since the ranks that share this batch might then get different ones."
            )
        if shortened.data is not None and loaders.hands_over(internals):
            return Incomplete(shortened, internals)
        arrival = Arrival.of(shortened, internals, split or "train")
        if split is not None and shortened.unreadable and may_be_paired(loaders.trainer, self._loader()):
            return self._blank(shortened, arrival)
        return self._mend(shortened, arrival)

    def _blank(self, shortened: Shortened, arrival: Arrival) -> Any:
        """No row may move or be replaced, so the whole batch counts for nothing. Hooks get it at its usual size."""
        loaders = self._loaders
        if self._internals.streams or not loaders.can_blank(self._internals, arrival.drawn):
            self._raise(shortened, PAIRED)
        arrival.blank = True
        if loaders.trainer.training:
            loaders.note(arrival, self)
        else:
            loaders.unpaired += arrival.unreadable
        return shortened.at_full_size()[0]

    def _mend(self, shortened: Shortened, arrival: Arrival) -> Any:
        """Without ``receive``, the batch may be combined, changed or read ahead before the step gets it."""
        data, keys, training = shortened.data, shortened.keys, arrival.split.startswith("train")
        if not keys and data is not None:  # a stand-in keeps loaders and ranks in step, but must not be scored
            if not training and self._loaders.several_ranks:
                self._raise(shortened)
            data, arrival.filled, arrival.blank = data if training else None, training, self.receive is not None
        elif arrival.short and self._internals.batches and not self._loaders.may_shorten(len(keys), training):
            (data, keys), arrival.kept, arrival.filled = shortened.at_full_size(), arrival.drawn, True
        if self.receive is not None:
            return self.receive(data, arrival, keys)
        self._loaders.note(arrival, self if training else None)
        self._loaders.lost_on_the_way += len(shortened.unreadable)
        return data

    def _raise(self, shortened: Shortened, why: str | None = None) -> NoReturn:
        error = shortened.error or RuntimeError("A batch had samples that are known to be bad.")
        try:
            if not isinstance(error, Exception):
                error.reraise()
            raise cast(Exception, error)
        except Exception as raised:
            if named := name_samples(samples_at(self._internals, "", shortened.unreadable)):
                add_note(raised, f"Raised while loading {named}.")
            if why:
                add_note(raised, why)
            raise

    def _alike_where_shared(self, shortened: Shortened) -> bool:
        """Otherwise their rows or their padding would differ, and their random augmentations for the rest of the run.

        A batch that has loaded at the second try does not tell how many random numbers the first has used.
        """
        if not self.shared:
            return True
        lost = [key for key, _ in shortened.unreadable]
        return bool(lost) and self._loaders.sharers.all_say(repr((shortened.keys, lost, _checksums(shortened.data))))


class Loaders:
    """Has each loader of a fit fetch tolerantly. It must be in place before they are set up, since workers start then.

    Attributes:
        reader: While it is set, a batch with unreadable samples goes to it as an ``Incomplete``, if it goes straight.
        unpaired: The unreadable samples that the combined validation batch in hand must go with.
        lost_on_the_way: How many samples a validation has lost without its ``reader`` being told.
        may_shorten: Whether a batch may have only so many rows, in training or else in validation.
    """

    def __init__(
        self, trainer: Trainer, listed: Iterable[type[Exception]], earlier: EarlierList | None, resumed: ResumedEpoch
    ) -> None:
        self.trainer, self._listed, self.earlier = trainer, frozenset(map(type_name, listed)), earlier
        self._patches, self._resumed = ExitStack(), resumed
        self._seen: weakref.WeakKeyDictionary[Any, Losses] = weakref.WeakKeyDictionary()
        self._feeds: weakref.WeakSet[Feed] = weakref.WeakSet()
        self.waiting: deque[tuple[Arrival, Feed | None, int]] = deque(maxlen=_MOST_WAITING)  # with the feed's call
        self.reader: ValidationLoop | None = None
        self.unpaired: list[BadSample] = []
        self.lost_on_the_way = 0.0
        self.has_streams = self._trains_on_streams = False
        self.several_ranks = trainer.world_size > 1
        self.may_shorten: Callable[[int, bool], bool] = lambda rows, training: trainer.world_size == 1
        self._ranks = Ranks.of(trainer)
        self.sharers = Sharers(self._ranks)
        self._patches.enter_context(self.sharers.connected())
        self._patches.enter_context(around_new_loaders(trainer, self._process))
        self._patches.enter_context(around([(trainer.fit_loop.epoch_loop, "run")], self._run_epoch))

    def close(self) -> None:
        self._patches.close()
        for loader in self._seen:
            stop_wrapping(loader)
        self._seen.clear()
        for feed in self._feeds:  # persistent workers outlive the fit
            feed.receive = None

    def note(self, arrival: Arrival, feed: Feed | None) -> None:
        """With a feed, it is of the batch that this is about to give."""
        if not self.trainer.sanity_checking or arrival.death:
            self.waiting.append((arrival, feed, 0 if feed is None else feed.calls))

    def arrivals(self, *, all_of_them: bool) -> list[Arrival]:
        """Those that no ``receive`` and no reader has dealt with, up to the training batch in hand."""
        ahead, waiting = 0 if all_of_them else batches_ahead(self.trainer), list(self.waiting)
        due = [feed is None or call <= feed.calls - ahead for _, feed, call in waiting]
        self.waiting.clear()
        self.waiting.extend(entry for entry, now in zip(waiting, due, strict=True) if not now)
        return [entry[0] for entry, now in zip(waiting, due, strict=True) if now]

    def split_reading(self, loader: Any) -> str | None:
        """That of a loader which the fit is reading. A hook may read a validation loader too."""
        reading = loader is not None and loader in self._seen and (self.trainer.training or self.reader is not None)
        return split_of(self.trainer, loader) if reading else None

    def may_cut_epochs(self) -> bool:
        """Whether lost records may end some epoch early. This is settled once the first training loaders are made."""
        return self._trains_on_streams or bool(self.trainer.reload_dataloaders_every_n_epochs)  # type: ignore[attr-defined]

    @property
    def step_takes_a_batch(self) -> bool:
        module = self.trainer.lightning_module
        return takes_a_batch(module.training_step if self.trainer.training else module.validation_step)

    def hands_over(self, internals: LoaderInternals) -> bool:
        return self.reader is not None and self.reader.takes_batches_as_given and internals.is_read_by(self.trainer)

    def can_blank(self, internals: LoaderInternals, rows: int) -> bool:
        """It must be known which step gets the batch. Only in training is it followed while Lightning reads ahead."""
        trainer = self.trainer
        in_step = trainer.training or (self.reader is not None and not validation_reads_ahead(trainer))
        allowed = trainer.sanity_checking or self.may_shorten(rows, trainer.training)
        return in_step and allowed and self.step_takes_a_batch and internals.is_read_by(trainer)

    def _run_epoch(self, original: Callable[[Any], None], fetcher: Any) -> None:
        """A stream that has lost a shard, or records of its ready-made batches, has fewer batches than it says.

        So has a loader that resumes from the place where it raised, since it has passed that batch, and any
        that Lightning had fetched ahead.
        """
        resumed = self._resumed.was_cut_short
        original(fetcher)
        if self._trains_on_streams or resumed:
            lost = resumed or any(losses.batches or losses.unended for losses in self._seen.values())
            ran_out, had_last = zip(*self._ranks.gather(how_epoch_ended(self.trainer)), strict=True)
            if any(ran_out) and not any(had_last) and self._ranks.any(lost):
                end_epoch_in_full(self.trainer)

    def _process(self, original: Callable[[object], object], loader: object) -> object:
        loader = original(loader)
        for each in loaders_in(loader):
            if wrap_fetcher(each, self):
                self._seen.setdefault(each, Losses(_draws_on_all(each), each.batch_size or 1))
                if isinstance(each.dataset, IterableDataset):
                    self.has_streams, self._trains_on_streams = True, self._trains_on_streams or self.trainer.training
        return loader

    # What a wrapped loader asks.

    noted = NotedSampler

    def wrap(self, loader: Any) -> Wrap:
        losses, streams = self._seen[loader], isinstance(loader.dataset, IterableDataset)
        split = split_of(self.trainer, loader)
        paired = streams and split is not None and may_be_paired(self.trainer, loader)
        if losses.lethal is None:
            losses.lethal = self.earlier.still_lethal(loader, split) if self.earlier and split and not streams else {}
        if loader.num_workers and not streams:
            losses.reading = RawArray("q", [NO_KEY] * STRIDE * loader.num_workers)
        return partial(_tolerant, Tolerance(self._listed, losses.lethal, losses.reading, paired))

    def made(self, loader: Any, internals: LoaderInternals) -> None:
        self._feeds.add(Feed(self, loader, internals, self._seen[loader]))

    def replaces(self, loader: Any, exit_codes: dict[int, int]) -> bool:
        """Not where ranks share batches: new workers would draw other random numbers than theirs."""
        if (losses := self._seen.get(loader)) is None or self.sharers.others or losses.deaths.total() >= _MOST_DEATHS:
            return False
        for worker, code in exit_codes.items():
            key, how = losses.reading[STRIDE * worker], ending(code)
            losses.deaths[key] += 1
            sample = None if key == NO_KEY else sample_at(loader.dataset, key)
            doing = "not reading any one sample" if sample is None else f"reading {name_samples([sample])}"
            if sample is not None and sample.index is not None and losses.deaths[key] > 1:
                losses.lethal = {**(losses.lethal or {}), sample.index: f"A DataLoader worker {how} {KILLS}"}
            self.note(Arrival(death=(how, f"Worker {worker} {how}, while {doing}")), None)
        return True
