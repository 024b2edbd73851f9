"""Cutting a batch gives what collating the same samples gives, or refuses."""

import dataclasses
from collections import OrderedDict, UserDict, namedtuple
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import default_collate

from lightning_stability.tensors.batches import row_count
from lightning_stability.tensors.rows import CannotCut, TrialCut, cut_stacked

Pair = namedtuple("Pair", "x y")


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    x: torch.Tensor
    names: list


class Encoding(UserDict):
    """Stores as Hugging Face's `BatchEncoding` does."""

    def __init__(self, data, encodings=None):
        super().__init__(data)
        self._encodings = encodings


def x(rows):
    return torch.tensor(rows, dtype=torch.float)[:, None].expand(-1, 7).clone()


def names(rows):
    return [f"{row}.wav" for row in rows]


def detection(rows):
    images = tuple(torch.full((3, 4 + row, 5), row) for row in rows)
    return images, tuple({"boxes": torch.ones(row, 4), "labels": torch.arange(row)} for row in rows)


BATCHES = {
    "tensor": x,
    "pair": lambda rows: [x(rows), torch.tensor(rows) + 10],
    "nested": lambda rows: default_collate([{"a": {"x": x([r])[0], "id": r + 10}, "name": f"{r}.wav"} for r in rows]),
    "ordered": lambda rows: OrderedDict(x=x(rows), array=np.array(rows) + 10),
    "named tuple": lambda rows: Pair(x(rows), names(rows)),
    "dataclass": lambda rows: Record(x(rows), names(rows)),
    "encoding": lambda rows: Encoding({"input_ids": x(rows).long()}, names(rows)),
    "detection": detection,
    "combined": lambda rows: {"a": [x(rows), x(rows)[:, 0]], "b": [x(rows), x(rows)[:, 0]]},
    "shared": lambda rows: {"x": x(rows), "grid": torch.ones(9), "rate": 8000, "task": "asr", "t": torch.tensor(6)},
}


def plain(value):
    if isinstance(value, Encoding):
        return Encoding, plain(value.data), value._encodings
    if isinstance(value, dict):
        return type(value), [(key, plain(item)) for key, item in value.items()]
    if dataclasses.is_dataclass(value):
        return type(value), plain(dataclasses.astuple(value))
    if isinstance(value, list | tuple):
        return type(value), list(map(plain, value))
    return value.tolist() if hasattr(value, "tolist") else value


@pytest.mark.parametrize(("count", "rows"), [(5, [0, 1, 4]), (2, [1]), (3, [0, 2]), (4, [3, 3, 0, 1])])
@pytest.mark.parametrize("name", BATCHES)
def test_cut_is_the_batch_of_those_rows(name, count, rows):
    batch = BATCHES[name](list(range(count)))
    assert plain(TrialCut(batch, count)(rows)) == plain(BATCHES[name](rows))
    assert plain(batch) == plain(BATCHES[name](list(range(count))))


@pytest.mark.parametrize(
    "field",
    [
        torch.tensor([[0, 1, 2], [1, 2, 4]]),
        np.array([0, 2, 5]),
        [0, 2, 5, 9, 11, 12],
        pack_sequence([torch.ones(5), torch.ones(2)]),
        torch.tensor([3, 0, 4, 1, 2]),
        torch.tensor([0, 2, 5, 9, 11]),
        torch.ones(9, 5, 2),
        torch.eye(5).to_sparse(),
        SimpleNamespace(x=torch.ones(5)),
    ],
    ids=[
        *("edges", "array of offsets", "list of offsets", "packed", "order", "starts"),
        *("time first", "sparse", "object"),
    ],
)
def test_never_cuts_blindly(field):
    with pytest.raises(CannotCut):
        TrialCut({"x": x(list(range(5))), "other": field}, 5)([0, 1])


@pytest.mark.parametrize("other", [5, torch.tensor(40), torch.ones(8, 6)], ids=["rows", "tokens", "boxes"])
def test_no_row_is_dropped_beside_what_may_have_been_made_from_it(other):
    whole, beside = TrialCut([x(list(range(5)))], 5), TrialCut([x(list(range(5))), other], 5)
    assert beside.shares and not whole.shares


@pytest.mark.parametrize("count", [2, 3, 5])
def test_what_the_default_collate_function_made_is_cut_exactly(count):
    def collated(rows):
        views = [[torch.full((2,), row), torch.full((2,), -row)] for row in range(count)]
        samples = [{"views": views[row], "at": row, "words": ["a", str(row)], "pair": Pair(1.0, "b")} for row in rows]
        return default_collate(samples)

    assert plain(cut_stacked(collated(range(count)), count, [1, 0, 1])) == plain(collated([1, 0, 1]))


def images(count, channels=3):
    return [torch.ones(channels, 6, 6) for _ in range(count)]


NESTED = {
    "views": lambda n: [[torch.ones(n, 7)] * 2, torch.ones(n).long()],
    "crops": lambda n: [[torch.ones(n, 9)] * 2 + [torch.ones(n, 4)] * 4, torch.ones(n).long()],
    "views alone": lambda n: {"views": [torch.ones(n, 7)] * 2},
    "sentences": lambda n: [[{"ids": torch.ones(n, 7).long()}] * 2, torch.ones(n)],
    "combined pairs": lambda n: [[torch.ones(n, 7)] * 2] * 2,
    "combined views": lambda n: {"a": [[torch.ones(n, 7)] * 2, torch.ones(n)], "b": torch.ones(n, 3)},
    "images and labels": lambda n: [images(n), torch.ones(n)],
    "images and boxes": lambda n: [images(n), [{"boxes": torch.ones(1, 4)}] * n],
    "images and names": lambda n: {"images": images(n), "names": names(range(n))},
    "texts": lambda n: [names(range(n)), torch.ones(n)],
    **{name: lambda n, make=make: make(list(range(n))) for name, make in BATCHES.items()},
}


@pytest.mark.parametrize("count", [1, 2, 3, 8])
@pytest.mark.parametrize("name", NESTED)
def test_rows_are_counted_with_or_without_indices(name, count):
    batch = NESTED[name](count)
    assert row_count(batch, None) == row_count(batch, list(range(count))) == count


def test_rows_that_could_be_either_are_not_counted():
    assert row_count([[torch.ones(8, 7)] * 2, [torch.ones(4, 7)] * 2], None) is None
