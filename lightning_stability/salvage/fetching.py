"""Loading a batch without the samples that cannot be read. This runs where the dataset does, often in a worker."""

import csv
import errno
import json
import numbers
import pickle
import random
import re
import struct
import tarfile
import traceback
import wave
import zipfile
import zlib
from collections import deque
from collections.abc import Callable, Container
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any
from xml.etree.ElementTree import ParseError

from torch.utils.data import get_worker_info

from lightning_stability.compat.loaders import LoaderInternals, WorkerError, fetcher, pin_memory
from lightning_stability.salvage.policy import largest_group
from lightning_stability.tensors.tree import Tree
from lightning_stability.util.quoting import in_words

_PROBES = 40  # samples that tell a few bad files from a data set that is mostly unreadable
_TRIES = 5  # to read again a sample that has just been read, from a drive that fails now and then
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


def fetch_again(loader: LoaderInternals, keys: list[Any], *, shared: bool) -> Any:
    """In this process, a batch of samples that could be read a moment ago.

    A ``shared`` one gets no second try, which would use random numbers that the other ranks do not.
    """

    def read(key: Any) -> Any:
        for _ in range(_TRIES - 1):
            with suppress(Exception):
                return loader.dataset[key]
        return loader.dataset[key]

    try:
        return loader.fetch(keys)
    except Exception as error:
        if shared or not is_data_error(error):
            raise
    return loader.collate_fn(list(map(read, keys)))


def type_name(kind: type) -> str:
    """A class need not pickle, and its name does."""
    return f"{kind.__module__}.{kind.__qualname__}"


@dataclass
class Shortened:
    """What a loader gives in place of a batch that had unreadable samples.

    Attributes:
        data: The batch of the others; if there are none, of some other sample, as a stand-in.
        keys: Those of the others.
        unreadable: The key of each, with its error in words.
        error: The first, for a reader that cannot go on without them; and its ``cause``, in words.
        probed: If most of it is lost, other samples have shown that the dataset is mostly readable.
        shared: Other ranks work on the same batch.
    """

    data: Any
    keys: list[Any]
    unreadable: list[tuple[Any, str]]
    error: Exception | WorkerError
    cause: str
    probed: bool
    shared: bool = False

    def pin_memory(self) -> "Shortened":
        return replace(self, data=pin_memory(self.data))


class TolerantFetcher:
    """As torch's own, until that raises."""

    def __init__(self, listed: Container[str], dataset: Any, batches: bool, collate_fn: Callable[[Any], Any]) -> None:
        self._listed, self._dataset, self._batches, self._collate = listed, dataset, batches, collate_fn
        self._fetch = fetcher(dataset, batches, collate_fn)
        self._recent: deque[Any] = deque(maxlen=_PROBES)  # draws
        self._mostly_readable = False

    def __call__(self, draw: Any) -> Any:
        self._recent.append(draw)
        try:
            return self._fetch(draw)
        except Exception as error:
            if not is_data_error(error, self._listed):
                raise
            first = error if get_worker_info() is None else WorkerError(where="in a DataLoader worker")
            if (result := self._without_the_unreadable(draw, first, in_words(error))) is None:
                raise
            return result

    def _without_the_unreadable(self, draw: Any, error: Exception | WorkerError, cause: str) -> Shortened | None:
        keys = self._keys(draw)
        samples, failures = map(list, zip(*map(self._load, keys), strict=True))
        good = [row for row, failure in enumerate(failures) if not failure]
        if 2 * len(good) < len(keys) and not self._probe():
            return None

        def together(rows: list[int]) -> tuple[Any, str | None]:
            return self._tried(lambda: self._collated([keys[row] for row in rows], [samples[row] for row in rows]))

        data, clash = together(good) if good else (None, None)
        if clash:
            good = largest_group(good, lambda rows: not together(rows)[1])
            data, again = together(good) if good else (None, None)
            good = [] if again else good
        unreadable = [(key, failures[row] or str(clash)) for row, key in enumerate(keys) if row not in good]
        if good:
            return Shortened(data, [keys[row] for row in good], unreadable, error, cause, probed=not clash)
        for key in self._others():
            sample, failure = self._load(key)
            if not failure:
                stand_in = self._collated([key] * len(keys), [sample] * len(keys))  # as large as other ranks' batches
                return Shortened(stand_in, [], unreadable, error, cause, probed=not clash)
        return None

    def _load(self, key: Any) -> tuple[Any, str | None]:
        """The sample, or else its error. It is collated too, since a lazy one is read only then."""

        def load() -> Any:
            sample = fetcher(self._dataset, self._batches, _as_it_is)([key] if self._batches else key)
            self._collate(Tree(sample).build(own_classes=True))
            return sample

        return self._tried(load)

    def _tried(self, make: Callable[[], Any]) -> tuple[Any, str | None]:
        try:
            return make(), None
        except Exception as error:
            if not is_data_error(error, self._listed):
                raise
            return None, in_words(error)

    def _collated(self, keys: list[Any], samples: list[Any]) -> Any:
        if not self._batches:
            return self._collate(samples[0])
        if all(type(sample) is list and len(sample) == 1 for sample in samples):
            return self._collate([Tree(sample).build(own_classes=True) for [sample] in samples])
        return self._fetch(keys)  # the dataset's `__getitems__` makes whole batches

    def _keys(self, draw: Any) -> list[Any]:
        return list(draw) if self._batches else [draw]

    def _others(self) -> list[Any]:
        """Keys from all over the dataset; or, if there is no telling which it has, the latest."""
        latest = [key for draw in self._recent for key in self._keys(draw)][-_PROBES:]
        if not hasattr(self._dataset, "__len__") or not isinstance(latest[-1], numbers.Integral):
            return latest
        size = len(self._dataset)
        return random.Random(0).sample(range(size), min(size, _PROBES))

    def _probe(self) -> bool:
        if not self._mostly_readable:
            others = self._others()
            self._mostly_readable = 2 * sum(not self._load(key)[1] for key in others) >= len(others)
        return self._mostly_readable


def _as_it_is(samples: Any) -> Any:
    return samples
