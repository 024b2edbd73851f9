"""A batch with only some of its rows: cut from it, or else collated anew from their samples."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from lightning.pytorch import Trainer
from torch.utils.data import default_collate

from lightning_stability.compat.loaders import LoaderInternals
from lightning_stability.compat.loop import to_device
from lightning_stability.incidents.bad_samples import MOST_SAMPLES, BadSample
from lightning_stability.replay.samples import Collated, Draw, dataset_indices
from lightning_stability.state.saved import save_random_streams
from lightning_stability.tensors.batches import row_count, row_names
from lightning_stability.tensors.rows import CannotCut, Cutter, tell_the_same
from lightning_stability.tensors.tree import Tree, as_container
from lightning_stability.util.names import as_index


class Subsets:
    """Made of the batch as ``training_step`` gets it. It raises ``CannotCut`` if there is no way.

    Attributes:
        count: The batch's rows.
        collated: They are collated anew, and so are numbered as their samples were drawn.
    """

    def __init__(self, trainer: Trainer, cutter: Cutter, data: Any, draw: Draw | None, loader_index: int = 0) -> None:
        self._trainer, self._cutter, self._data, self._draw, self._loader_index = (
            trainer,
            cutter,
            data,
            draw,
            loader_index,
        )
        self._keys: Any = draw.keys() if draw is not None and draw.loader.batches else None
        self._samples: list[Any] = []
        self.count = row_count(data, self._keys) or 0
        try:
            self.collated = False
            if not self.count:
                raise CannotCut
            check_cutter(trainer, cutter, draw)
            cutter.cut(data, self.count, [0])
        except CannotCut:
            if draw is None or not self._keys:
                raise
            self.count, self.collated = len(self._keys), True
            self._samples = self._load(draw.loader)

    def of(self, rows: Sequence[int]) -> Any:
        if not self.collated or self._draw is None:
            return self._cutter.cut(self._data, self.count, rows)
        samples = [Tree(self._samples[row]).build(own_classes=True) for row in rows]  # `collate_fn` may take them apart
        with _random_streams_kept(self._trainer):
            return to_device(self._trainer, self._draw.loader.collate_fn(samples), self._loader_index)

    def samples(self, rows: Sequence[int], split: str, cause: str) -> list[BadSample]:
        """Those that can be told by an index or a name."""
        if not self.collated:
            return samples_of(self._data, self._draw, rows, split, cause)
        names = [row_names([[self._samples[row]]], 1).get(0) for row in rows]
        indices = self._draw and dataset_indices(self._draw.loader.dataset, [self._keys[row] for row in rows])
        return [
            BadSample(split, as_index(index), name, cause) for index, name in zip(indices or (), names, strict=False)
        ]

    def _load(self, loader: LoaderInternals) -> list[Any]:
        try:
            with _random_streams_kept(self._trainer):
                return [loader.dataset[key] for key in self._keys]
        except Exception:  # as a dataset may that only its workers can read
            raise CannotCut from None


def check_cutter(trainer: Trainer, cutter: Cutter, draw: Draw | None) -> None:
    """Once for each ``collate_fn``, see whether a cut is what it makes of the same samples.

    No look at one batch tells a label from a pointer to another row, or a setting from a number of tokens.
    """
    if draw is None or not draw.loader.batches or cutter.collate_fn is (collate := draw.loader.collate_fn):
        return
    cutter.collate_fn, cutter.agree = (collate, True) if collate is default_collate else (None, None)
    if cutter.agree or (count := len(keys := draw.keys() or ())) < 2:
        return
    with _random_streams_kept(trainer), suppress(Exception):  # it is tried again with the next batch
        samples, trial = [draw.loader.dataset[key] for key in keys], Cutter()

        def collated(rows: Sequence[int]) -> Any:
            return collate([Tree(samples[row]).build(own_classes=True) for row in rows])

        whole, halves = collated(range(count)), (range(count // 2), range(count // 2, count))
        if row_count(whole, keys) is None:
            return
        trial.agree = True
        with suppress(CannotCut):  # its own rules refuse this batch
            cutter.agree = all(
                tell_the_same(trial.cut(whole, count, rows), collated(rows), count, len(rows)) for rows in halves
            )
        cutter.collate_fn = collate


def whole_batch(data: object, draw: Draw | None, split: str, cause: str) -> list[BadSample]:
    """All its samples, for a fault that cannot be put down to some of them."""
    indices, cause = None if draw is None else draw.indices(), f"its batch was left out whole: {cause}"
    count = row_count(as_container(data), indices) or 0
    if named := samples_of(data, draw, range(min(count, MOST_SAMPLES)), split, cause):  # the list holds no more
        return named
    if indices is not None and not isinstance(indices, list):  # a ready-made batch's index is that of no sample
        return [BadSample(split, as_index(indices), None, cause)] * (count < 2)
    return [BadSample(split, as_index(index), None, cause) for index in indices or ()]


def samples_of(data: object, draw: Draw | None, rows: Iterable[int], split: str, cause: str) -> list[BadSample]:
    """The samples in these rows of a batch, as far as an index or a name tells them."""
    data, indices = as_container(data), None if draw is None else draw.indices()
    count = row_count(data, indices)
    names, certain = row_names(data, count), not isinstance(indices, Collated)
    known = indices if isinstance(indices, list) and count is not None else ()
    found = [BadSample(split, as_index(known[row]) if known else None, names.get(row), cause, certain) for row in rows]
    return [sample for sample in found if sample.index is not None or sample.name is not None]


@contextmanager
def _random_streams_kept(trainer: Trainer) -> Iterator[None]:
    saved = save_random_streams(trainer.strategy.root_device)
    try:
        yield
    finally:
        saved.restore()
