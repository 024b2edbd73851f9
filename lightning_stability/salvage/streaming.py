"""Making a batch from a stream without the records that cannot be read. This runs where the dataset does.

A lost record keeps its place in a batch, which is one shorter. So the epoch has as many batches as its loader says, and
as other ranks have, and a saved position that is counted in batches stays right.
"""

import inspect
import os
import traceback
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from numbers import Integral
from types import FrameType
from typing import Any, NamedTuple

from lightning_stability.compat.streams import LOST, Switches, count_as_read, slips_in_litdata
from lightning_stability.incidents.bad_samples import BadSample
from lightning_stability.replay.naming import file_name, identify, name_samples
from lightning_stability.salvage.fetching import (
    PAIRED,
    CarriedError,
    Shortened,
    Tolerance,
    TolerantFetcher,
    advice_on,
    as_it_is,
    failed,
    fill,
    is_data_error,
    own_copy,
    portable,
)
from lightning_stability.tensors.batches import row_count
from lightning_stability.tensors.tree import as_container, own_attributes
from lightning_stability.util.origin import is_users
from lightning_stability.util.quoting import in_words

# By how many records the bad may outnumber the good: from the start, and in a stretch after a healthy one.
_FIRST_CREDIT, _MOST_CREDIT = 256, 2048
_MOST_ITERATORS = 16
_PRESUMED_ROWS = 64  # of a ready-made batch whose rows cannot be counted


class Unended(NamedTuple):
    """Shards that have stopped without an end marker. They come with the next batch, unless the stream is ``over``."""

    shards: list[BadSample]
    data: Any
    over: bool = False


class StreamFetcher:
    """As torch's own for an iterable dataset, whose iterator it uses."""

    def __init__(self, rules: Tolerance, fetcher: Any) -> None:
        self._rules, self._torch, self._collate = rules, fetcher, fetcher.collate_fn
        self.lost: deque[tuple[BadSample, str]] = deque()  # not yet reported, with their causes
        self._error: Exception | CarriedError | None = None
        self._refused: Any = None  # the record whose error is on its way out
        self._places = self._counted = 0  # read so far, as counted here and by a library's switch
        self._credit, self._credited = _FIRST_CREDIT, 0  # and for how many of those
        self._batches = fetcher.auto_collation
        self.unended: list[object] = []
        self._switches = Switches(fetcher.dataset, self)

    def __call__(self, draw: Any) -> Any:
        try:
            with self._switches:
                data = self._batch(len(draw) if self._batches else 1)
            return Unended(self._take_unended(), data) if self.unended else data
        except StopIteration:
            if not self.unended:
                raise
            return Unended(self._take_unended(), None, over=True)
        except Exception as error:
            return failed(error, self._explain(error))

    def _batch(self, size: int) -> Any:
        samples, gaps = self._read(size)
        if len(samples) < size and (not samples or (len(samples) + gaps < size and self._torch.drop_last)):
            return self._shortened(None, None, 0, 0, len(self.lost))
        if not self._batches:
            return self._ready_made(samples[0])
        try:
            return self._with_gaps(samples, gaps) if self.lost else self._collate(samples)
        except Exception as error:
            return self._sorted_out(samples, gaps, error)

    def _take_unended(self) -> list[BadSample]:
        shards, self.unended = self.unended, []
        return list(map(self._identify, shards))

    def _read(self, size: int) -> tuple[list[Any], int]:
        """The records of so many places, and how many places were lost. Those lost in a burst are spread out."""
        records, lost, gaps = self._torch.dataset_iter, self.lost, 0
        samples: list[Any] = []
        self._places += size
        for _ in range(0 if self._torch.ended else size):
            if lost and gaps < min(len(lost), size // 2):
                gaps += 1
                continue
            try:
                record = next(records)
            except StopIteration:
                self._torch.ended = True
                return samples, min(len(lost), size - len(samples))
            except Exception as error:
                if _what_ended(records, error) or not self.forgives(error, _record_in(error, self._torch.dataset)):
                    raise
                count_as_read(_frames(error))
                record = LOST
            if record is LOST:
                gaps += 1
            else:
                samples.append(record)
        return samples, gaps

    def _due(self, size: int, gaps: int) -> int:
        """How many losses a batch reports: those whose places it has, or all if no later batch will have any."""
        return len(self.lost) if self._torch.ended or size == 1 else gaps

    def _with_gaps(self, samples: list[Any], gaps: int) -> Any:
        def collated(some: list[Any]) -> Any:
            return self._collate(list(map(own_copy, some)))

        data, size = collated(samples), len(samples) + gaps
        if not (due := self._due(size, gaps)):
            return data
        return self._shortened(data, fill(collated, samples, size) if gaps else data, len(samples), size, due)

    def _sorted_out(self, samples: list[Any], gaps: int, error: Exception) -> Shortened:
        """For an error in collating, while it is being handled."""
        collator = TolerantFetcher(Tolerance(self._rules.listed), samples, True, self._collate)
        rows, size = list(range(len(samples))), len(samples) + gaps
        if not self._may_lose(error):
            self._refused = next((samples[row] for row in collator.culprits(rows, error)), None)
            raise error
        self._error, (found, _) = self._error or portable(error), collator.sort_out(rows, size)
        due = self._due(size, gaps) + len(found.unreadable)
        self.lost.extendleft((self._identify(samples[row]), cause) for row, cause in reversed(found.unreadable))
        self._credit -= 2 * len(found.unreadable)
        return replace(self._shortened(found.data, found.filled, len(found.keys), size, due), cause=in_words(error))

    def _ready_made(self, item: Any) -> Any:
        data = self._collate(item)
        if not self.lost:
            return data
        rows = row_count(as_container(data), None) or _PRESUMED_ROWS
        return self._shortened(data, data, rows, rows + len(self.lost), len(self.lost))

    def _shortened(self, data: Any, filled: Any, kept: int, size: int, reported: int) -> Shortened:
        if not (kept or reported):
            raise StopIteration
        lost = [self.lost.popleft() for _ in range(min(reported, len(self.lost)))]
        return Shortened(data, filled, size or reported, [None] * kept, lost, self._error, "")

    def _has_credit(self) -> bool:
        """Each record that is read earns one, and each that is lost costs two."""
        read = self._counted or self._places
        self._credit, self._credited = min(self._credit + max(0, read - self._credited), _MOST_CREDIT), read
        return self._credit >= 2

    def _may_lose(self, error: Exception) -> bool:
        return not self._rules.paired and self._has_credit() and is_data_error(error, self._rules.listed)

    # What a library's switch asks.

    def count_record(self) -> None:
        self._counted += 1

    def forgives(self, error: Exception, record: Any) -> bool:
        if not self._may_lose(error):
            self._refused = record
            return False
        self._credit, self._error = self._credit - 2, self._error or portable(error)
        self.lost.append((self._identify(record), in_words(error)))
        return True

    def tolerant(self, dataset: Any) -> Any:
        fetch, stream = TolerantFetcher(self._rules, dataset, False, as_it_is).fetch, self

        class Tolerant:
            def __getitem__(self, key: Any) -> Any:
                if type(batch := fetch(key)) is not Shortened:
                    return batch
                stream.lost.extend(batch.unreadable)
                stream._error = stream._error or batch.error
                return batch.data if batch.keys else LOST

        return Tolerant()

    def _identify(self, record: Any) -> BadSample:
        """One that holds no key is known only by about where it came, in its worker's share of the epoch."""
        if isinstance(record, str):  # a shard, of which any part may be good
            return BadSample("", None, file_name(record), "", certain=False)
        sample = record if isinstance(record, BadSample) else identify(record)
        nameless = sample.index is None and sample.name is None
        return BadSample("", f"near-{self._places}.{len(self.lost)}", None, "", certain=False) if nameless else sample

    def _explain(self, error: Exception) -> str | None:
        ended, record = _what_ended(self._torch.dataset_iter, error), self._refused
        advice = PAIRED * self._rules.paired if is_data_error(error, self._rules.listed) else advice_on(error)
        if not self._has_credit():
            advice = "Too many records are unreadable to go on."
        if record is None and ended:
            advice = (
                f"The stream cannot go on, since the error has ended {ended}. To leave such records out, put a `try` "
                "there; in webdataset, pass handler=warn_and_continue; in a Hugging Face dataset, decode in a `map` "
                "that is not batched. skip_exceptions cannot reach into a generator."
            )
        sample = self._identify(_record_in(error, self._torch.dataset) if record is None else record)
        named = None if str(sample.index).startswith("near-") else f"Raised while loading {name_samples([sample])}."
        return " ".join(filter(None, [named, advice])) or None


def _frames(error: Exception) -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_tb(error.__traceback__) if frame.f_globals is not globals()]


def _what_ended(records: object, error: Exception) -> str | None:
    """The generator that the error has passed through, if any: it would now pass for the end of the stream."""
    generators: list[tuple[bool, int, str, int]] = []  # the user's innermost sorts last
    for frame, line in traceback.walk_tb(error.__traceback__):
        if frame.f_code.co_name == "__getitem__":  # what is made for one sample is made anew for the next
            break
        if frame.f_code.co_flags & inspect.CO_GENERATOR:
            generators.append((is_users(frame.f_code.co_filename), len(generators), frame.f_code.co_filename, line))
    if generators:
        *_, path, line = max(generators)
        return f"the generator at {os.path.basename(path)}:{line}"
    if slips_in_litdata(frames := _frames(error)):
        return "its ParallelStreamingDataset, which reads several streams side by side"
    return _out_of_step(records, frames)


def _out_of_step(records: Any, frames: list[FrameType]) -> str | None:
    """Words for an iterator that an error with these frames may have ended, or left pairing the wrong records.

    ``islice`` and ``chain`` can end at an error, ``zip`` has drawn on only some inputs, and a count falls behind.
    """
    kind, first = type(records), frames[0].f_code if frames else None
    if kind in (map, filter):
        function, *inputs = records.__reduce__()[1]
        if first is not None and first is getattr(function, "__code__", None):
            return None
    elif kind.__module__ == "itertools" or kind in (zip, enumerate):
        return f"its `{kind.__name__}`"
    elif first is not None and first.co_name == "__next__" and is_users(first.co_filename):
        inputs = [each for held in (own_attributes(records) or {}).values() for each in _iterators_in(held)]
        frames = frames[1:]
    else:
        return None
    if len(inputs) > 1:
        return f"its `{kind.__name__}`, which reads several iterators side by side"
    return _out_of_step(inputs[0], frames) if inputs else None


def _iterators_in(held: object) -> list[object]:
    """Itself, or some of its items. A long list is one of records."""
    items = held.values() if isinstance(held, dict) else held if isinstance(held, list | tuple) else [held]
    return [each for each in islice(items, _MOST_ITERATORS) if isinstance(each, Iterator)]


def _record_in(error: Exception, dataset: object) -> BadSample | None:
    """By what the failing code had in hand: an index, or else a key or a path. Only the dataset's own is certain."""
    frames = _frames(error)
    for code, found in ((frame.f_code, frame.f_locals) for frame in frames if frame.f_code.co_name == "__getitem__"):
        owner, key, *_ = [*map(found.get, code.co_varnames[: code.co_argcount]), None, None]
        index = key if isinstance(key, Integral) else getattr(key, "index", None)  # litdata's has its chunk too
        if isinstance(index, Integral):
            return BadSample("", int(index), None, "", certain=owner is dataset)
    held = [value for frame in frames if is_users(frame.f_code.co_filename) for value in frame.f_locals.values()]
    candidates = [getattr(error, "filename", None), *reversed(held)]
    records = (os.fspath(each) if isinstance(each, os.PathLike) else each for each in candidates)
    named = (identify(record) for record in records if isinstance(record, str | dict))
    return next((replace(sample, certain=False) for sample in named if sample.name), None)
