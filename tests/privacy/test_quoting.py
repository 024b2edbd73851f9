"""An ordinary error keeps what a person needs from it, and loses what a sample put into it."""

import json
import runpy
import sqlite3

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import yaml
from torch._utils import ExceptionWrapper
from torch.utils.data import DataLoader, default_collate

from lightning_stability.util.quoting import quote
from tests.privacy.support import TEXTS, VALUE, assert_private

TOO_QUIET = "the clip is too quiet to use"
OUT_OF_MEMORY = (
    "CUDA out of memory. Tried to allocate 20.00 MiB. GPU 0 has a total capacity of 79.18 GiB of which 75.96 GiB is "
    "free. Process 1735 has 808.00 MiB memory in use. Process 4194301 has 1.50 GiB memory in use"
)


def caught(function, *arguments):
    try:
        function(*arguments)
    except Exception as error:
        return error
    raise AssertionError("nothing was raised")


def from_a_worker(function, *arguments):
    try:
        function(*arguments)
    except Exception:
        wrapper = ExceptionWrapper(where="in DataLoader worker process 0")
    return caught(wrapper.reraise)


def refuse(value):
    raise ValueError(f"cannot use {value} in this batch")


def channels(count=3):
    raise AssertionError(f"expected 4 channels, got {count}")


def constant():
    raise ValueError(TOO_QUIET)


def wrapping():
    try:
        torch.ones(10).view(3, 4)
    except RuntimeError as error:
        raise ValueError(f"cannot frame {'a.wav'.upper()}: {error}") from error


ANYWHERE = [
    lambda: torch.ones(2, 3) @ torch.ones(4, 5),
    lambda: torch.ones(2, 3) + torch.ones(2, 5),
    lambda: torch.empty(12_582_912, device="meta").view(5, 7),
    lambda: torch.nn.Conv2d(3, 4, 3)(torch.ones(1, 1, 8, 8)),
    lambda: F.cross_entropy(torch.ones(2, 3), torch.tensor([0, 1, 1])),
    lambda: default_collate([torch.ones(3, 20), torch.ones(3, 4_800_000)]),
    lambda: np.ones((2, 3)) + np.ones((4, 5)),
    lambda: {"x": 1}["input_ids"],
    lambda: constant(1),
    lambda: refuse(),
    lambda: None + 1,
    lambda: open("/data/train/n01440764/img"),  # noqa: SIM115
    lambda: open("/data/none/take 1 (left).wav"),  # noqa: SIM115
    lambda: refuse((3, 16000)),
    lambda: refuse(torch.device("cuda", 1)),
    channels,
]
HERE = [constant, wrapping, lambda: None.shape, lambda: json.loads('{"a": ')]


@pytest.mark.parametrize("function", ANYWHERE + HERE)
def test_ordinary_error_is_quoted_whole(function):
    error = caught(function)
    assert quote(error) == f"{type(error).__name__}: {error}".rstrip(". ")


@pytest.mark.parametrize("function", ANYWHERE)
def test_ordinary_error_of_a_worker(function):
    assert quote(from_a_worker(function)) == quote(caught(function))


def test_real_worker():
    error = caught(list, DataLoader([torch.ones(2), torch.ones(3)], 2, num_workers=1))
    assert quote(error).endswith("but got [2] at entry 0 and [3] at entry 1")


@pytest.mark.parametrize("text", [OUT_OF_MEMORY, "Expected a 'cuda' device type for generator but found 'cpu'"])
def test_what_cuda_says(text):
    """In an error that compiled code raised, as CUDA's are."""
    error = caught(lambda: torch.ones(2) @ torch.ones(3))
    error.args = (text,)
    assert quote(error) == f"RuntimeError: {text}"


def thrown(text):
    (each for each in "ab").throw(RuntimeError(text))


def thrown_later(text):
    next(generator := (each for each in "ab"))
    generator.throw(RuntimeError(text))


def with_a_note(text):
    try:
        torch.ones(2) @ torch.ones(3)
    except RuntimeError as error:
        error.add_note(text)
        raise


def repeating(text):
    try:
        refuse(text)
    except ValueError as error:
        raise RuntimeError(f"giving up: {error}") from error


LEAKS = [
    refuse,
    thrown,
    thrown_later,
    with_a_note,
    repeating,
    open,
    lambda text: {}[text],
    lambda text: getattr(torch, text),
    lambda text: getattr(1, text),
    lambda text: torch.device(text),
    lambda text: "a".encode(text),
    lambda text: torch._assert_async(torch.tensor(False), text),
    lambda text: torch.ops.aten._assert_async.msg(torch.tensor(False), text),
    lambda text: yaml.safe_load(f"{text}: [{text}: {text}: c"),
    lambda text: sqlite3.connect(":memory:").execute(f"select from {text!r}"),
]


@pytest.mark.parametrize("catch", [caught, from_a_worker])
@pytest.mark.parametrize("function", LEAKS)
def test_text_stays_out(function, catch):
    for text in TEXTS:
        if isinstance(text, str):
            assert_private(quote(catch(function, text)))


@pytest.mark.parametrize(
    "value",
    [
        "4111 1111 1111 1111",
        "(555) 010 4711",
        "5550104711",
        "SSN-123-45-6789",
        "covid-19",
        "no it is not valid",
        b"12",
        VALUE,
        [101, 2023, 102],
        tuple(range(7)),
        [(1, 2), (3, 4)],
        np.arange(3),
        torch.arange(3),
        torch.tensor([3]),
    ],
    ids=str,
)
def test_value_stays_out(value):
    assert quote(caught(refuse, value)) == "ValueError: cannot use <hidden> in this batch"


def test_earlier_error_does_not_cut_a_number_into_counts():
    error = caught(refuse, "4111 2111 3111 5111")
    error.__context__ = KeyError(111)
    assert quote(error) == "ValueError: cannot use <hidden> in this batch"


def test_file_that_was_edited_while_a_worker_ran(tmp_path):
    path = tmp_path / "loading.py"
    path.write_text("def load(text):\n    raise RuntimeError(text)\n")
    load = runpy.run_path(str(path))["load"]
    path.write_text("def load(text):\n    text = text.strip()\n    raise RuntimeError(text)\n")
    assert quote(from_a_worker(load, "a quagga")) == quote(caught(load, "a quagga")) == "RuntimeError: <hidden>"
