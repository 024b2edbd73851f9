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
from dataclasses import dataclass, replace
from typing import Any
from xml.etree.ElementTree import ParseError

from torch.utils.data import get_worker_info

from lightning_stability.compat.loaders import WorkerError, fetcher, pin_memory
from lightning_stability.tensors.tree import Tree

_PROBES = 40  # samples that tell a few bad files from a data set that is mostly unreadable
_DATA_ERRORS = (
    *(OSError, EOFError, UnicodeError, json.JSONDecodeError, csv.Error, ParseError, pickle.UnpicklingError),
    *(zipfile.BadZipFile, tarfile.TarError, zlib.error, struct.error, wave.Error),
)
_OF_THE_MACHINE = (errno.ENOMEM, errno.EMFILE, errno.ENFILE, errno.ENOSPC)
_BUGS = (AttributeError, ImportError, LookupError, MemoryError, NameError, NotImplementedError, TypeError)
_DECODERS = re.compile(  # the modules whose other errors, often ValueError or RuntimeError, are about a file's contents
    r"(PIL|soundfile|audioread|librosa\.core\.audio|av|cv2|decord|imageio|tifffile|skimage\.io|h5py|nibabel|pydicom"
    r"|rasterio|safetensors|pyarrow|lzma|torchaudio|torchcodec|torchvision\.io|torch\.serialization|scipy\.io"
    r"|numpy\.lib\._?(format|npyio)\w*)(\.|$)"
)


def is_data_error(error: Exception, listed: Container[str] = ()) -> bool:
    """Whether a file is to blame, and not the code or the machine. ``listed`` names more such types."""
    if any(type_name(kind) in listed for kind in type(error).__mro__):
        return True
    if isinstance(error, _DATA_ERRORS):
        return getattr(error, "errno", None) not in _OF_THE_MACHINE
    modules = [str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_tb(error.__traceback__)]
    return not isinstance(error, _BUGS) and any(map(_DECODERS.match, [type(error).__module__, *modules]))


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
        error: The first, for a reader that cannot go on without them.
    """

    data: Any
    keys: list[Any]
    unreadable: list[tuple[Any, str]]
    error: Exception | WorkerError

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
            if (result := self._without_the_unreadable(draw, first)) is None:
                raise
            return result

    def _without_the_unreadable(self, draw: Any, error: Exception | WorkerError) -> Shortened | None:
        keys = self._keys(draw)
        loaded = list(map(self._load, keys))
        unreadable = [(key, failure) for key, (_, failure) in zip(keys, loaded, strict=True) if failure]
        good = [(key, sample) for key, (sample, failure) in zip(keys, loaded, strict=True) if not failure]
        if len(unreadable) > len(good) and not self._probe():
            return None
        if good:
            keys = [key for key, _ in good]
            return Shortened(self._collated(keys, [sample for _, sample in good]), keys, unreadable, error)
        for key in self._others():
            sample, failure = self._load(key)
            if not failure:
                return Shortened(self._collated([key], [sample]), [], unreadable, error)
        return None

    def _load(self, key: Any) -> tuple[Any, str | None]:
        """The sample, or else its error. It is collated too, since a lazy one is read only then."""
        try:
            sample = fetcher(self._dataset, self._batches, _as_it_is)([key] if self._batches else key)
            self._collate(Tree(sample).build(own_classes=True))
        except Exception as error:
            if not is_data_error(error, self._listed):
                raise
            return None, " ".join(f"{type(error).__name__}: {error}".split())
        return sample, None

    def _collated(self, keys: list[Any], samples: list[Any]) -> Any:
        if not self._batches:
            return self._collate(samples[0])
        if all(type(sample) is list and len(sample) == 1 for sample in samples):
            return self._collate([sample for [sample] in samples])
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
