"""Which dataset indices the batch in hand was drawn from."""

from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any

from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    IterableDataset,
    SequentialSampler,
    Subset,
    default_collate,
    default_convert,
)

from lightning_stability.compat.pytorch import LoaderInternals


class Collated(list[Any]):
    """Indices that went through the user's own ``collate_fn``, which may have sorted or dropped samples."""


class Draw:
    """What a sampler gave for one batch. It is made sense of only when there is something to report."""

    __slots__ = ("_loader", "_position", "_value")

    def __init__(self, loader: LoaderInternals, position: int, value: Any) -> None:
        self._loader, self._position, self._value = loader, position, value

    def indices(self) -> object:
        """A list, or one index where the loader does no batching; ``None`` if they are not known."""
        draw, dataset = _plain(self._asked_again() if self._value is None else self._value), self._loader.dataset
        if not isinstance(draw, list):
            return draw
        try:
            while type(dataset) is Subset:  # as `random_split` makes; its own positions would mean nothing to the user
                draw, dataset = [dataset.indices[index] for index in draw], dataset.dataset
        except (LookupError, TypeError):  # the subset has changed since
            return None
        draw = list(map(_plain, draw))
        return draw if self._loader.collate_fn in (default_collate, default_convert) else Collated(draw)

    def _asked_again(self) -> Any:
        """It was drawn before the log began. A sampler that gives the same order each time can be asked again."""
        sampler = self._loader.sampler
        inner = sampler.sampler if type(sampler) is BatchSampler else sampler
        repeatable = type(inner) is SequentialSampler or (type(inner) is DistributedSampler and not inner.shuffle)
        return next(islice(sampler, self._position, None), None) if repeatable and self._position >= 0 else None


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


class SampleLog(Iterator[Any]):
    """Stands between a DataLoader's iterator and its sampler, and remembers the latest draws."""

    def __init__(self, loader: LoaderInternals) -> None:
        self._loader = loader
        self._source = loader.draws
        self._drawn = loader.already_drawn
        self._recent: deque[Any] = deque(maxlen=loader.most_ahead + 2)
        loader.swap_draws(self._source, self)

    @classmethod
    def attach(cls, iterator: object) -> "SampleLog | None":
        """``None`` where the draws do not tell a batch's samples, or someone else's code may need the sampler."""
        loader = LoaderInternals.of(iterator)
        if loader is None or isinstance(loader.dataset, IterableDataset) or not loader.in_order:
            return None
        return cls(loader)

    def __next__(self) -> Any:
        draw = next(self._source)
        self._drawn += 1
        self._recent.append(draw)
        return draw

    def current(self) -> Draw:
        """That of the batch that the loader gave last."""
        position = self._loader.batches_given - 1
        noted = 0 < self._drawn - position <= len(self._recent)
        return Draw(self._loader, position, self._recent[position - self._drawn] if noted else None)

    def detach(self) -> None:
        self._loader.swap_draws(self, self._source)
