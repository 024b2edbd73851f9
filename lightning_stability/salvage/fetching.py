"""Loading a batch without the samples that cannot be read. This runs where the dataset does, often in a worker."""

import copy
import csv
import errno
import json
import pickle
import random
import re
import struct
import tarfile
import traceback
import wave
import zipfile
import zlib
from array import array
from collections import deque
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, filterfalse
from numbers import Integral
from operator import setitem
from typing import Any
from xml.etree.ElementTree import ParseError

from torch.utils.data import get_worker_info

from lightning_stability.compat.loaders import WorkerError, fetcher, pin_memory
from lightning_stability.compat.streams import is_cut_set
from lightning_stability.incidents.bad_samples import BadSample
from lightning_stability.replay.naming import name_samples, sample_at
from lightning_stability.salvage.policy import largest_group, repeated
from lightning_stability.tensors.tree import Tree
from lightning_stability.util.names import as_index
from lightning_stability.util.quoting import add_note, in_words

NO_KEY = -1
PAIRED = "Nothing was left out, since another loader's rows may be paired with these."
STRIDE = 16  # between the workers' places in shared memory, so that each writes to a cache line of its own
_PROBES = 40  # samples that tell a few bad files from a data set that is mostly unreadable
_DATA_ERRORS = (
    *(OSError, EOFError, UnicodeError, json.JSONDecodeError, csv.Error, ParseError, pickle.UnpicklingError),
    *(zipfile.BadZipFile, tarfile.TarError, zlib.error, struct.error, wave.Error),
)
_OF_THE_MACHINE = (errno.ENOMEM, errno.EMFILE, errno.ENFILE, errno.ENOSPC)
_BUGS = (AttributeError, ImportError, LookupError, MemoryError, NameError, NotImplementedError, TypeError)
_DECODERS = re.compile(  # the code whose other errors, often ValueError or RuntimeError, are about a file's contents
    r"(PIL\.(ImageFile|\w+Plugin|Image\.(open|DecompressionBomb\w+))|soundfile|audioread|librosa\.core\.audio\.load"
    r"|av|cv2|decord|imageio|tifffile|skimage\.io|h5py|nibabel|pydicom|rasterio|safetensors|pyarrow|lzma|torchcodec"
    r"|torchaudio(?!\.(transforms|functional|compliance))|torchvision\.io|torch\.serialization|scipy\.io"
    r"|webdataset\.autodecode|litdata\.streaming\.serializers|lilcom|lhotse\.audio\.utils\.\w+Error"
    r"|numpy\.lib\._?(format|npyio)\w*)(\.|$)"
)


def is_data_error(error: Exception, listed: Container[str] = ()) -> bool:
    """Whether a file is to blame, and not the code or the machine. ``listed`` names more such types."""
    if any(type_name(kind) in listed for kind in type(error).__mro__):
        return True
    if isinstance(error, _DATA_ERRORS):
        return getattr(error, "errno", None) not in _OF_THE_MACHINE
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    places = [
        type_name(type(error)),
        *(f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}" for frame in frames),
    ]
    return not isinstance(error, _BUGS) and any(map(_DECODERS.match, places))


def type_name(kind: type) -> str:
    """A class need not pickle, and its name does."""
    return f"{kind.__module__}.{kind.__qualname__}"


def advice_on(error: Exception) -> str:
    return f"If such samples are to be left out, add {type(error).__name__} to NaNRollback's skip_exceptions."


class CarriedError(WorkerError):
    """The exception in hand, with a note that it gets once it is raised again in the main process."""

    def __init__(self, worker: int, note: str | None) -> None:
        super().__init__(where=f"in DataLoader worker process {worker}")
        self._note = note

    def reraise(self) -> None:
        try:
            super().reraise()
        except Exception as error:
            if self._note:
                add_note(error, self._note)
            raise


def portable(error: Exception) -> Exception | CarriedError:
    """While it is being handled. An exception need not pickle."""
    return error if (worker := get_worker_info()) is None else CarriedError(worker.id, None)


def failed(error: Exception, note: str | None) -> CarriedError:
    """While it is being handled: raise it with the note; or, in a worker, return what the loader will raise."""
    if (worker := get_worker_info()) is not None:
        return CarriedError(worker.id, note)
    if note:
        add_note(error, note)
    raise error


@dataclass(frozen=True)
class Tolerance:
    """What a fetcher is told.

    Attributes:
        listed: The names of further errors that mean a bad sample.
        lethal: By dataset index, the samples that kill a worker, with words for that.
        reading: Shared with the main process: the key of the sample that each worker is reading.
        paired: A stream must lose no record, since the later ones would meet the wrong rows of another loader.
    """

    listed: frozenset[str]
    lethal: Mapping[Any, str] = field(default_factory=dict)
    reading: Any = None
    paired: bool = False


@dataclass
class Shortened:
    """What a loader gives in place of a batch that had unreadable samples.

    Attributes:
        data: The batch of the others; if there are none, of some other sample as a stand-in, or ``None`` in a stream.
        filled: The same with repeats after them, up to the ``size`` that was drawn; ``None`` if that has failed.
        keys: Those of the others; each is ``None`` if the batch cannot be loaded again by them.
        unreadable: The key of each, or the record as it is known, with its error in words. If there are none,
            the batch has loaded whole at the second try.
        error: The first, for a reader that cannot go on without them; and its ``cause``, in words.
        probed: If most of it is lost, other samples have shown that the dataset is mostly readable.
    """

    data: Any
    filled: Any
    size: int
    keys: list[Any]
    unreadable: list[tuple[Any, str]]
    error: Exception | CarriedError | None
    cause: str
    probed: bool = False

    def at_full_size(self) -> tuple[Any, list[Any]]:
        """The batch and its keys."""
        if self.filled is None:
            raise RuntimeError(f"A batch must keep its size, and its samples cannot be repeated: {self.cause}")
        return self.filled, repeated(self.keys, self.size)

    def pin_memory(self) -> "Shortened":
        return replace(self, data=pin_memory(self.data), filled=pin_memory(self.filled))


class _Marking(list[Any]):
    """Keys that leave word of which is being read, in case that kills the worker. No Python code runs for one."""

    mark: Callable[[int], None]

    def __iter__(self) -> Iterator[Any]:
        return chain(filterfalse(self.mark, super().__iter__()), filter(self.mark, [NO_KEY]))

    def __reduce__(self) -> tuple[Any, ...]:
        """A dataset may put them into its batch."""
        return list, (self[:],)


class TolerantFetcher:
    """As torch's own for a map-style dataset, until that raises."""

    def __init__(self, rules: Tolerance, dataset: Any, batches: bool, collate_fn: Callable[[Any], Any]) -> None:
        self._rules, self._dataset, self._batches, self._collate = rules, dataset, batches, collate_fn
        self._fetch, self._uncollated = (fetcher(dataset, batches, each) for each in (collate_fn, as_it_is))
        if rules.reading is not None and (worker := get_worker_info()) is not None:
            self._mark = partial(setitem, memoryview(rules.reading).cast("B").cast("q"), STRIDE * worker.id)
            self._fetch, self._uncollated = (partial(self._marked, each) for each in (self._fetch, self._uncollated))
        self._avoids, self._mostly_readable = bool(rules.lethal), False
        self._keys, self._recent = list[Any](), deque[Any](maxlen=_PROBES)  # of the batch in hand; the first of each
        self._cut_set: Any = None  # the class that makes one key of lhotse's cuts
        self._first: tuple[Exception | CarriedError | None, str] = None, ""  # error of this batch, and its words

    def __call__(self, draw: Any) -> Any:
        try:
            return self.fetch(draw)
        except Exception as error:
            return failed(error, self._blame(self._keys, error))

    def fetch(self, draw: Any) -> Any:
        keys = draw
        if not self._batches:
            self._cut_set = type(draw) if is_cut_set(draw) else None
            keys = list(draw) if self._cut_set else [draw]
        elif type(draw) is not list:
            keys = list(draw)
            draw = draw if hasattr(draw, "__len__") else keys  # an iterator is now used up
        self._keys = keys
        self._recent += keys[:1]
        if self._avoids and any(map(self._why_avoided, keys)) and (found := self._shortened(keys, None)):
            return found
        try:
            return self._fetch(draw)
        except Exception as error:
            if is_data_error(error, self._rules.listed) and (found := self._shortened(keys, error)):
                return found
            raise

    def _marked(self, fetch: Callable[[Any], Any], draw: Any) -> Any:
        with suppress(TypeError, ValueError, OverflowError):  # only integers can be marked
            if type(draw) is list and self._batches:
                array("q", draw)
                draw = _Marking(draw)
                draw.mark = self._mark
            else:
                self._mark(draw)
        try:
            return fetch(draw)
        finally:
            self._mark(NO_KEY)

    def _blame(self, keys: list[Any], error: Exception) -> str | None:
        if is_data_error(error, self._rules.listed):
            return "Nothing was left out, since most of the samples that were tried are unreadable."
        named = name_samples([sample for key in self.culprits(keys, error) if (sample := self._sample(key))])
        return f"Raised while loading {named}. {advice_on(error)}" if named else None

    def culprits(self, keys: list[Any], error: Exception) -> list[Any]:
        """Those that would be left out if the error's type were listed. Another error must not take its place."""
        trial = copy.copy(self)
        trial._rules = replace(self._rules, listed=self._rules.listed | {type_name(type(error))})
        trial._mostly_readable = False
        with suppress(Exception):
            if found := trial._shortened(keys, None):
                return [key for key, cause in found.unreadable if cause.startswith(type(error).__name__)] or keys
        return []

    def _sample(self, key: Any) -> BadSample | None:
        is_a_cut = self._cut_set is not None and not isinstance(key, BadSample)
        return BadSample("", None, str(as_index(key.id)), "") if is_a_cut else sample_at(self._dataset, key)

    def _why_avoided(self, key: Any) -> str | None:
        sample = self._sample(key) if self._avoids else None
        return None if sample is None else self._rules.lethal.get(sample.index)

    def _shortened(self, keys: list[Any], error: Exception | None) -> Shortened | None:
        """``None`` if most of the dataset is unreadable."""
        self._first = (None, "") if error is None else (portable(error), in_words(error))
        found, alone = self.sort_out(keys, len(keys))
        if 2 * alone > len(keys) and not self._probe(keys):
            return None
        if not found.keys:
            found.data = found.filled = self._stand_in(keys)
        self._first = None, ""
        return None if found.data is None else found

    def sort_out(self, keys: list[Any], size: int) -> tuple[Shortened, int]:
        """The batch without the samples that fail, and how many of those fail by themselves."""
        samples, failures = map(list, zip(*map(self._load, keys), strict=True))
        good = [row for row, failure in enumerate(failures) if not failure]

        def collated(rows: list[int]) -> Any:
            return self._collated([keys[row] for row in rows], [samples[row] for row in rows])

        data, clash = self._tried(collated, good) if good else (None, None)
        if clash:
            good = largest_group(good, lambda rows: not self._tried(collated, rows)[1])
            data, again = self._tried(collated, good) if good else (None, None)
            good = [] if again else good
        filled = fill(collated, good, size) if self._batches and 0 < len(good) < size else data
        lost = [(key, failures[row] or str(clash)) for row, key in enumerate(keys) if row not in good]
        unreadable = [(self._sample(key) if self._cut_set else key, why) for key, why in lost]
        kept = [None if self._cut_set else keys[row] for row in good]
        found = Shortened(data, filled, size, kept, unreadable, *self._first, probed=not clash)
        return found, sum(map(bool, failures))

    def _stand_in(self, keys: list[Any]) -> Any:
        """As large as other ranks' batches. The cuts of one batch must all differ."""
        count = 1 if self._cut_set else len(keys)
        for key in self._others(keys):
            sample, failure = self._load(key)
            if not failure:
                return self._collated([key] * count, [sample] * count)
        return None

    def _load(self, key: Any) -> tuple[Any, str | None]:
        """The sample, or else its error. It is collated too, since a lazy one is read only then."""

        def load(draw: Any) -> Any:
            sample = self._uncollated(draw)
            self._collate(own_copy(sample))
            return sample

        draw = [key] if self._batches else self._cut_set([key]) if self._cut_set else key
        return (None, why) if (why := self._why_avoided(key)) else self._tried(load, draw)

    def _tried(self, make: Callable[[Any], Any], argument: Any) -> tuple[Any, str | None]:
        try:
            return make(argument), None
        except Exception as error:
            if not is_data_error(error, self._rules.listed):
                raise
            if self._first[0] is None:
                self._first = portable(error), in_words(error)
            return None, in_words(error)

    def _collated(self, keys: list[Any], samples: list[Any]) -> Any:
        if self._cut_set is not None:
            return self._fetch(self._cut_set(keys))
        if not self._batches:
            return self._collate(samples[0])
        if all(type(sample) is list and len(sample) == 1 for sample in samples):
            return self._collate([own_copy(sample) for [sample] in samples])
        return self._fetch(keys)  # the dataset's `__getitems__` makes whole batches

    def _is_numbered(self, keys: list[Any]) -> bool:
        return hasattr(self._dataset, "__len__") and isinstance(keys[-1], Integral)

    def _others(self, keys: list[Any]) -> list[Any]:
        """Keys from all over the dataset; or, if there is no telling which it has, the latest."""
        if not self._is_numbered(keys):
            return [*self._recent, *keys[1:]][:_PROBES]
        size = len(self._dataset)
        return random.Random(0).sample(range(size), min(size, _PROBES))

    def _probe(self, keys: list[Any]) -> bool:
        """Whether to go on. As an epoch begins, the latest keys may be too few to show that most are unreadable."""
        if self._mostly_readable:
            return True
        others = self._others(keys)
        readable = sum(not self._load(key)[1] for key in others)
        self._mostly_readable = 2 * readable >= len(others)
        too_few = len(others) < _PROBES and not self._is_numbered(keys)
        return self._mostly_readable or (too_few and readable > 0)


def fill(collate: Callable[[list[Any]], Any], rows: list[Any], size: int) -> Any:
    """The batch of these rows with repeats. Nobody knows yet whether it is needed, so a failure gives ``None``."""
    with suppress(Exception):
        return collate(repeated(rows, size))
    return None


def own_copy(sample: Any) -> Any:
    """A collate function may take its samples apart."""
    return Tree(sample).build(own_classes=True)


def as_it_is(samples: Any) -> Any:
    return samples
