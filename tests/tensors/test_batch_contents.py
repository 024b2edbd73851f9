"""Looking into a batch runs none of its code, ends soon, and finds its tensors."""

import dataclasses
import enum
from collections import UserDict
from collections.abc import Mapping
from types import MappingProxyType

import numpy as np
import pytest
import torch

from lightning_stability.tensors.batches import describe, leaves, nonfinite_input, row_count, row_labels, sample_lists
from lightning_stability.tensors.values import as_floating
from tests.helpers import NAN

BAD = torch.tensor([1.0, NAN])


def refuse(*args, **kwargs):
    pytest.fail("the batch's own code ran")


def sealed(*bases, **members):
    """A class in which every way to read an instance fails the test."""
    names = (
        "__getitem__",
        "__iter__",
        "__len__",
        "__bool__",
        "__repr__",
        "__getattribute__",
        "items",
        "values",
        "keys",
    )
    return type("Sealed", bases, dict.fromkeys(names, refuse) | members)


def holding(kind, **attributes):
    instance = object.__new__(kind)
    for name, value in attributes.items():
        object.__setattr__(instance, name, value)
    return instance


@dataclasses.dataclass(slots=True)
class Slotted:
    x: object
    unset: object


@dataclasses.dataclass
class Computed:
    x: object
    lazy: object = property(refuse)


class Field(enum.Enum):
    AUDIO = 1


class Watched(torch.Tensor):
    __torch_function__ = classmethod(refuse)
    __getattr__ = detach = refuse
    shape = property(refuse)


class Dispatching(torch.Tensor):
    __torch_dispatch__ = classmethod(refuse)


def cyclic():
    first, second = {}, {}
    first.update(a=second, b=second, c=first)
    second.update(a=first, b=first, x=BAD)
    return first


BATCHES = {
    "dict subclass": (lambda: sealed(dict)(x=BAD), "batch['x']"),
    "list subclass": (lambda: sealed(list)([0, BAD]), "batch[1]"),
    "tuple subclass": (lambda: sealed(tuple)([0, BAD]), "batch[1]"),
    "UserDict": (lambda: holding(sealed(UserDict), other={"a": 1}, data={"x": BAD}), "batch['x']"),
    "mapping over a dict": (lambda: holding(sealed(Mapping), cache={}, store={"x": BAD}), "batch['x']"),
    "mapping over two": (lambda: holding(sealed(Mapping), load={"y": refuse}, got={"x": BAD}), "batch.got['x']"),
    "mapping over slots": (lambda: holding(sealed(Mapping, __slots__=("x",)), x=BAD), "batch.x"),
    "read-only view": (lambda: MappingProxyType({"x": BAD}), "batch['x']"),
    "dataclass with slots": (lambda: holding(sealed(Slotted), x=BAD), "batch.x"),
    "dataclass with a property": (lambda: holding(Computed, x=BAD), "batch.x"),
    "proxy": (lambda: [sealed(__class__=property(refuse))(), BAD], "batch[1]"),
    "keys and strings": (lambda: {sealed()(): sealed(str)("a"), Field.AUDIO: BAD}, "batch[Field.AUDIO]"),
    "tensor subclass": (lambda: [BAD.as_subclass(Watched)], "batch[0]"),
    "dispatching subclass": (lambda: [torch.Tensor._make_subclass(Dispatching, BAD), BAD], "batch[1]"),
    "array subclass": (lambda: [BAD.numpy().view(sealed(np.ndarray))], "batch[0]"),
    "cycle": (cyclic, "batch['a']['x']"),
    "ids in the same list": (lambda: [*range(20_000), BAD], "batch[20000]"),
    "words": (lambda: {"words": [["a"] * 500 for _ in range(16)], "x": [BAD]}, "batch['x'][0]"),
    "collated ids": (lambda: {"ids": [torch.ones(2).long()] * 5000, "x": {"y": BAD}}, "batch['x']['y']"),
    "data set": (lambda: {"all": [{"x": [0.5]}] * 10**6, "x": [{"y": BAD}]}, "batch['x'][0]['y']"),
    "mapped data set": (lambda: [np.broadcast_to(np.float32(0), 2**40), BAD], "batch[1]"),
}


@pytest.mark.parametrize("name", BATCHES)
def test_tensor_is_found_without_running_the_batchs_code(name):
    make, path = BATCHES[name]
    batch = make()
    assert nonfinite_input(batch) == path
    assert describe(batch) and row_count(batch, [4, 5]) in (2, None)
    assert row_labels(batch, [1], 7) == list(sample_lists(batch, 7)) == []
    found = [as_floating(leaf) for _, leaf in leaves(batch)]
    assert len(found) <= 4096 and {type(values) for values in found} <= {torch.Tensor, type(None)}


def test_leaves_come_in_the_order_in_which_they_are_stored():
    batch = {"a": [BAD, [BAD], BAD], "ids": list(range(2000)), "b": BAD}
    assert [path for path, _ in leaves(batch)] == ["batch['a'][0]", "batch['a'][1][0]", "batch['a'][2]", "batch['b']"]


def test_description_says_what_it_leaves_out():
    assert describe({"words": ["a.wav"] * 2000, "x": BAD}).endswith("='a.wav', and 1968 more, batch['x']: (2,)")
    assert "='a.wav', and at least " in describe({"words": ["a.wav"] * 10_000})
    assert describe(["long/" * 40 + "a.wav"]).startswith("batch[0]=...'long/")


def test_values_are_not_widened():
    assert as_floating(BAD.half()).dtype is torch.float16 and as_floating(BAD.numpy()).dtype is torch.float32
