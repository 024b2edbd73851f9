"""Getting the streams of webdataset, Hugging Face and lhotse past a bad record, which would end their generators.

Python's tarfile takes a header that is cut or garbled for the end of its archive, so that is noticed in any stream.
It proves no loss, since some writers leave the end marker out.

None of them is imported. Their objects are changed only while a batch is being fetched, and are not looked for inside a
user's own dataset, which may count on two of them staying in step.
"""

import copy
import inspect
import sys
import tarfile
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from types import FrameType, SimpleNamespace
from typing import Any, Protocol

Switch = tuple[Any, str, Any]
"""An object, and the name and value of an attribute to give it."""

LOST = object()
"""What a stream gives in place of a record that was forgiven."""

NO_END_MARKER = "the archive has no end marker, so it may be cut short or garbled"

_END = object()
_ONE_FOR_ONE = ("_map", "_map_dict", "_map_tuple", "_to_tuple", "_decode", "_rename", "_select")  # webdataset's stages
_STAGES = ("MappedExamplesIterable", "FormattedExamplesIterable")  # Hugging Face's that run user code, or decode
_EXPANDER = "tar_file_expander"  # webdataset's, which knows a shard's address
_TAKEN_FOR_THE_END = ("EmptyHeaderError", "TruncatedHeaderError", "InvalidHeaderError")
_FEW_SHARDS, _MANY_SHARDS = 3, 16  # unreadable ones that can be most of a stream: at its end, and at any time
_missing_from_caches = weakref.WeakKeyDictionary[Any, dict[int, list[Any]]]()  # by the place of the next record


class Reader(Protocol):
    lost: deque[Any]  # the records that it has yet to report
    unended: list[object]  # the addresses of shards that have stopped without an end marker

    def count_record(self) -> None:
        """One has been read, though a later stage may hold it back."""

    def forgives(self, error: Exception, record: Any) -> bool:
        """Whether to go on without this record, or without the rest of the shard of this address."""

    def tolerant(self, dataset: Any) -> Any:
        """A stand-in for a dataset that is indexed by whole batches."""


class Switches:
    """On while this is entered."""

    def __init__(self, dataset: Any, reader: Reader) -> None:
        shards = _Shards(reader)
        opening = _shared(tarfile, "open", lambda original: partial(shards.open, original))
        self._on = [opening, *_of_a_library(dataset, reader, shards)]
        self._off = [(owner, name, _unswitched(owner, name)) for owner, name, _ in self._on]

    def __enter__(self) -> None:
        for owner, name, value in self._on:
            setattr(owner, name, value)

    def __exit__(self, *_: object) -> None:
        for owner, name, value in self._off:
            setattr(owner, name, value)


def _shared(owner: Any, name: str, wrap: Callable[[Any], Any]) -> Switch:
    """For a function of a module or class, which another thread's stream may have switched just now."""
    wrapped = wrap(original := _unswitched(owner, name))
    wrapped.stability_original = original
    return owner, name, wrapped


def _unswitched(owner: Any, name: str) -> Any:
    value = getattr(owner, name)
    return getattr(value, "stability_original", value) if callable(value) else value


def _of_a_library(dataset: Any, reader: Reader, shards: "_Shards") -> list[Switch]:
    libraries = {_library(kind) for kind in type(dataset).__mro__}
    if _library(type(dataset)) in ("torch", "webdataset") and type(parts := getattr(dataset, "datasets", 0)) is list:
        return [switch for part in parts for switch in _of_a_library(part, reader, shards)]  # chained or mixed
    if "webdataset" in libraries and hasattr(dataset, "pipeline"):
        stages = shards.stages(dataset.pipeline)
        return [(dataset, "pipeline", stages), *_of_a_library(stages[0], reader, shards)] if stages else []
    if "lhotse" in libraries and hasattr(dataset, "dataset"):
        return [(dataset, "dataset", reader.tolerant(dataset.dataset))]
    if "datasets" in libraries and hasattr(dataset, "_ex_iterable") and not _side_by_side(dataset._ex_iterable):
        module: Any = sys.modules["datasets.iterable_dataset"]
        kinds = [getattr(module, name) for name in _STAGES if hasattr(module, name)]
        formatter = _shared(module, "get_formatter", lambda original: partial(_formatter, original, reader))
        return [formatter, *(_shared(kind, "__iter__", partial(_restarting, reader=reader)) for kind in kinds)]
    return []


def is_cut_set(key: object) -> bool:
    """lhotse's samplers give a whole batch as one key."""
    return type(key).__name__ == "CutSet"


def slips_in_litdata(frames: list[FrameType]) -> bool:
    """Whether an error has come from one of the streams that litdata pairs, before it has drawn on the others."""
    return bool(_draws_of("litdata.streaming.parallel", frames))


def count_as_read(frames: list[FrameType]) -> None:
    """The record whose error has these frames. litdata's mix resumes by how many each of its streams has given."""
    for found in _draws_of("litdata.streaming.combined", frames):
        found["self"]._num_samples_yielded[found["dataset_index"]] += 1


def _draws_of(module: str, frames: list[FrameType]) -> list[dict[str, Any]]:
    draws = (frame for frame in frames if frame.f_code.co_name == "_get_sample")
    return [frame.f_locals for frame in draws if frame.f_globals.get("__name__") == module]


def _library(kind: type) -> str:
    return kind.__module__.partition(".")[0]


class _Shards:
    """The tar files of one stream. webdataset's switch is each stage's ``handler``, unless the user has chosen one."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._read: set[str] = set()
        self._broken: dict[Any, Exception] = {}  # both by address
        self._torn: str | None = None  # a shard has just broken off; in this file, unless it is empty

    def open(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        archive = original(*args, **kwargs)
        if archive.mode == "r" and not archive.ignore_zeros:
            name = archive.name or getattr(kwargs.get("fileobj"), "name", None)
            archive.tarinfo = SimpleNamespace(fromtarfile=partial(self._header, archive.tarinfo.fromtarfile, name))
        return archive

    def _header(self, read: Callable[[Any], Any], name: object, archive: Any) -> Any:
        try:
            return read(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ in _TAKEN_FOR_THE_END:
                frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == _EXPANDER)
                url, self._torn = next((frame.f_locals["url"] for frame in frames), name), ""
                if url not in self._broken:
                    self._broken[url] = tarfile.ReadError(NO_END_MARKER)
                    self._reader.unended.append(url)
            raise

    def stages(self, stages: list[Any]) -> list[Any]:
        made = []
        for stage in stages:
            function = getattr(stage, "f", None) if hasattr(stage, "kw") else None
            if getattr(stage, "__name__", "") == "check_empty":
                stage = partial(self._unless_broken, stage)
            elif type(stage).__name__ == "Cached" and _library(type(stage)) == "webdataset":
                stage = partial(self._cached, stage)
            elif _only_raises(getattr(stage, "handler", None)):
                stage = copy.copy(stage)
                stage.handler = self._handle
            elif inspect.isfunction(function) and _only_raises(_handler_of(stage)):
                stage = type(stage)(function, *stage.args, **{**stage.kw, "handler": self._handle})
            made.append(stage)
            if getattr(function, "__name__", "") in ("group_by_keys", "tarfile_samples"):
                made.append(self._whole_records)
        return made

    def _handle(self, error: Exception) -> bool:
        frame: Any = error.__traceback__ and error.__traceback__.tb_frame
        found = frame.f_locals
        record: Any = None
        if "tarinfo" in found:  # the shard's own error comes next
            self._torn = found["fname"]
            if isinstance(error, tarfile.ReadError):
                return True
        elif isinstance(url := found.get("url"), str):
            record, self._broken[url], self._torn = url, error, self._torn or ""
            self._raise_if_most_are_broken(_MANY_SHARDS)
        while record is None and frame is not None and frame.f_code.co_name in _ONE_FOR_ONE:  # back to its key
            sample, earlier = frame.f_locals.get("sample"), frame.f_locals.get("data")
            record = sample if isinstance(sample, dict) and sample.get("__key__") else None
            frame = getattr(earlier, "gi_frame", None)
        cause = error.__cause__ if type(error).__name__ == "DecodingError" else None
        if not self._reader.forgives(cause if isinstance(cause, Exception) else error, record):
            raise error
        return True

    def _whole_records(self, records: Iterator[dict[str, Any]]) -> Iterator[dict[str, Any]]:
        """A shard that breaks off leaves its last record without some of its files, so with fewer than any other."""
        fewest = 0
        for record in records:
            self._read.add(url := record["__url__"])
            if self._torn is not None:
                torn, self._torn = len(record) < fewest or self._torn.startswith(f"{record['__key__']}."), None
                if torn and url in self._broken and self._reader.forgives(self._broken[url], record):
                    continue
            fewest = min(fewest or len(record), len(record))
            self._reader.count_record()
            yield record
        self._raise_if_most_are_broken(_FEW_SHARDS)

    def _cached(self, cache: Any, source: Iterator[Any]) -> Iterator[Any]:
        """What was lost as a cache filled is lost to each later epoch too, in the same place."""
        lost, records = self._reader.lost, cache.run(source)
        if filling := cache.cached is None:
            _missing_from_caches[cache] = {}
        missing = _missing_from_caches.get(cache, {})
        for place in count():
            before, record = len(lost), next(records, _END)
            if not filling:
                lost.extend(missing.get(place, ()))
            elif len(lost) > before:
                missing[place] = list(lost)[before:]
            if record is _END:
                return
            yield record

    def _raise_if_most_are_broken(self, least: int) -> None:
        unread = [error for url, error in self._broken.items() if url not in self._read]
        if len(unread) >= max(least, len(self._read) + 1):
            raise unread[-1]

    def _unless_broken(self, check: Callable[[Any], Any], records: Iterator[Any]) -> Iterator[Any]:
        """A worker whose only shard is unreadable has no records, but that is no mistake in dealing out the shards."""
        for first in records:
            yield first
            yield from records
            return
        if not (self._broken or self._read):
            yield from check(())


def _only_raises(handler: object) -> bool:
    return getattr(handler, "__name__", "") == "reraise_exception"


def _handler_of(stage: Any) -> object:
    """``None`` if it takes none, or was given one by position."""
    signature = inspect.signature(stage.f)
    if "handler" not in signature.parameters or "handler" in signature.bind_partial(None, *stage.args).arguments:
        return None
    return stage.kw.get("handler", signature.parameters["handler"].default)


# Hugging Face has no switch. But a stage that maps or decodes one record at a time can begin anew on the same input.


class _Input:
    """Stands in for the stage before. ``latest`` is the key and record in hand; ``None`` if that stage has raised."""

    def __init__(self, stage: Any) -> None:
        self._stage, self._records = stage, None
        self.latest: Any = None

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._stage, name)
        return partial(self._go_on, found) if found and name in ("iter_arrow", "_iter_arrow") else found

    def __iter__(self) -> Iterator[Any]:
        return self._go_on(self._stage.__iter__)

    def _go_on(self, start: Callable[[], Any]) -> Iterator[Any]:
        self._records = records = self._records or start()
        for self.latest in records:
            yield self.latest
            self.latest = None


def _restarting(iterate: Callable[[Any], Iterator[Any]], reader: Reader) -> Callable[[Any], Iterator[Any]]:
    def records(stage: Any) -> Iterator[Any]:
        stage, troubled = copy.copy(stage), False
        stage.ex_iterable = source = _Input(stage.ex_iterable)
        while True:
            try:
                for each in iterate(stage):
                    if troubled:  # they are then counted here, as a shuffle may hold many back
                        reader.count_record()
                    yield each
                return
            except Exception as error:
                latest, source.latest, troubled = source.latest, None, True
                if latest is None or (row := _only_row(latest[1])) is None or not reader.forgives(error, row):
                    raise
                reader.count_record()

    def one_at_a_time(stage: Any) -> bool:
        return not (getattr(stage, "batched", False) or inspect.iscoroutinefunction(getattr(stage, "function", None)))

    return lambda stage: records(stage) if one_at_a_time(stage) else iterate(stage)


def _formatter(get_formatter: Callable[..., Any], reader: Reader, *args: Any, **kwargs: Any) -> Any:
    """Under ``with_format``, records that are stored as Arrow are decoded after the last stage."""
    formatter = get_formatter(*args, **kwargs)
    format_row = formatter.format_row

    def format_or_lose(table: Any) -> Any:
        try:
            return format_row(table)
        except Exception as error:
            if not reader.forgives(error, _only_row(table)):
                raise
            return LOST

    if hasattr(formatter, "recursive_tensorize"):
        formatter.format_row = format_or_lose
    return formatter


def _only_row(record: Any) -> Any:
    rows = record.to_pylist() if hasattr(record, "to_pylist") else [record]
    return rows[0] if len(rows) == 1 else None


def _side_by_side(stage: Any) -> bool:
    """Whether columns come from different streams, which a lost record would put out of step."""
    inputs = getattr(stage, "ex_iterables", None) or filter(None, [getattr(stage, "ex_iterable", None)])
    return "Horizontally" in type(stage).__name__ or any(map(_side_by_side, inputs))
