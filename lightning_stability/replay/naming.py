"""Telling which samples some rows of a batch are, for the list of bad samples and for messages."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from lightning_stability.compat.loaders import LoaderInternals
from lightning_stability.incidents.bad_samples import MOST_SAMPLES, BadSample
from lightning_stability.replay.samples import Collated, Draw, dataset_indices
from lightning_stability.tensors.batches import name_indices, row_count, row_names
from lightning_stability.tensors.tree import as_container
from lightning_stability.util.names import as_index
from lightning_stability.util.text import first

MOST_NAMED = 8  # things in a message
_LONGEST_NAME = 80  # characters


def samples_at(loader: LoaderInternals, split: str, causes: Sequence[tuple[Any, str]]) -> list[BadSample]:
    """``causes`` has the key that the dataset was asked for, or else the record as it is known, and what went wrong."""
    known = ((sample_at(loader.dataset, key), cause) for key, cause in causes)
    return [replace(sample, split=split, cause=cause) for sample, cause in known if sample is not None]


def sample_at(dataset: object, key: Any) -> BadSample | None:
    if isinstance(key, BadSample):
        return key
    indices = dataset_indices(dataset, [key])
    return BadSample("", as_index(indices[0]), None, "") if indices else None


def identify(record: object) -> BadSample:
    """A stream's record, by its key. webdataset's may recur in other shards, so with its shard it makes the index."""
    fields = record if isinstance(record, Mapping) else {}
    if isinstance(fields.get("__key__"), str):
        key, url = str(as_index(fields["__key__"])), fields.get("__url__")
        return BadSample("", f"{file_name(url)}/{key}" if isinstance(url, str) else None, key, "")
    numbers = (str(fields[name]) for name in ("id", "key", "index", "idx") if type(fields.get(name)) is int)
    return BadSample("", None, row_names([[record]], 1).get(0) or next(numbers, None), "")


def file_name(url: str) -> str:
    return str(as_index(os.path.basename(url.partition("?")[0])))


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
    keys = data.get("__key__") if isinstance(data, Mapping) else None
    if isinstance(keys, list) and len(keys) == count:  # webdataset's; its `__url__` would pass for the name
        names = {row: str(as_index(key)) for row, key in enumerate(keys)}
    if not known:  # a name that rows share is no key
        certain = certain and len(set(names.values())) == len(names)
    found = [BadSample(split, as_index(known[row]) if known else None, names.get(row), cause, certain) for row in rows]
    return [sample for sample in found if sample.index is not None or sample.name is not None]


def some(items: Iterable[object], separator: str = ", ") -> str:
    """The first few, and how many more there are."""
    return separator.join(first(list(map(str, items)), MOST_NAMED))


def name_rows(rows: Sequence[int]) -> str:
    return f"row{'s' * (len(rows) > 1)} {some(rows)}"


def name_samples(samples: Sequence[BadSample]) -> str:
    """Such as ``dataset index 67, 'cat.png'``; empty if nothing tells them."""
    by_key = [sample for sample in samples if sample.name and str(sample.index).endswith(f"/{sample.name}")]
    indices = [sample.index for sample in samples if sample.index is not None and sample not in by_key]
    names = some(repr(sample.name[-_LONGEST_NAME:]) for sample in samples if sample.name is not None)
    return ", ".join(filter(None, [name_indices(indices or None), names]))


def in_brackets(samples: Sequence[BadSample]) -> str:
    """Their names, to follow the words for their rows."""
    return f" ({named})" if (named := name_samples(samples)) else ""
