"""Telling which samples some rows of a batch are, for the list of bad samples and for messages."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from lightning_stability.compat.loaders import LoaderInternals
from lightning_stability.incidents.bad_samples import MOST_SAMPLES, BadSample
from lightning_stability.replay.samples import Collated, Draw, dataset_indices
from lightning_stability.tensors.batches import name_indices, row_count, row_names
from lightning_stability.tensors.tree import as_container
from lightning_stability.util.names import as_index
from lightning_stability.util.text import first

_MOST_NAMED = 8  # things in a message
_LONGEST_NAME = 80  # characters


def samples_at(loader: LoaderInternals, split: str, causes: Sequence[tuple[Any, str]]) -> list[BadSample]:
    """``causes`` has the key that the dataset was asked for, and what went wrong with it."""
    indices = dataset_indices(loader.dataset, [key for key, _ in causes]) or ()
    return [BadSample(split, as_index(index), None, cause) for index, (_, cause) in zip(indices, causes, strict=False)]


def whole_batch(data: object, draw: Draw | None, split: str, cause: str) -> list[BadSample]:
    """All its samples, for a fault that cannot be put down to some of them."""
    indices, cause = None if draw is None else draw.indices(), f"its batch was left out whole: {cause}"
    count = row_count(as_container(data), indices) or 0
    if named := samples_of(data, draw, range(min(count, MOST_SAMPLES)), split, cause):  # the list holds no more
        return named if count == 1 else [replace(sample, certain=False) for sample in named]
    if indices is not None and not isinstance(indices, list):  # a ready-made batch's index is that of no sample
        return [BadSample(split, as_index(indices), None, cause)] * (count < 2)
    return [BadSample(split, as_index(index), None, cause, len(indices or ()) == 1) for index in indices or ()]


def samples_of(data: object, draw: Draw | None, rows: Iterable[int], split: str, cause: str) -> list[BadSample]:
    """The samples in these rows of a batch, as far as an index or a name tells them."""
    data, indices = as_container(data), None if draw is None else draw.indices()
    count = row_count(data, indices)
    names, certain = row_names(data, count), count == 1 or not isinstance(indices, Collated)
    known = indices if isinstance(indices, list) and count is not None else ()
    found = [BadSample(split, as_index(known[row]) if known else None, names.get(row), cause, certain) for row in rows]
    return [sample for sample in found if sample.index is not None or sample.name is not None]


def some(items: Iterable[object], separator: str = ", ") -> str:
    """The first few, and how many more there are."""
    return separator.join(first(list(map(str, items)), _MOST_NAMED))


def name_rows(rows: Sequence[int]) -> str:
    return f"row{'s' * (len(rows) > 1)} {some(rows)}"


def name_samples(samples: Sequence[BadSample]) -> str:
    """Such as ``dataset index 67, 'cat.png'``; empty if nothing tells them."""
    indices = [sample.index for sample in samples if sample.index is not None]
    names = some(repr(sample.name[-_LONGEST_NAME:]) for sample in samples if sample.name is not None)
    return ", ".join(filter(None, [name_indices(indices or None), names]))


def in_brackets(samples: Sequence[BadSample]) -> str:
    """Their names, to follow the words for their rows."""
    return f" ({named})" if (named := name_samples(samples)) else ""
