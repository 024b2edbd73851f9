"""An exception is recorded by its wording, without the values in it; and one that is raised stays as it was."""

import datetime
import json
import logging

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from lightning_stability import NaNRollback, StabilityError, Stabilizer
from tests.distributed.launch import on_ranks
from tests.distributed.support import fit_ddp
from tests.helpers import fit
from tests.privacy.support import SENTENCE, VALUE, Reader, Texts, assert_private, left_behind


class Rejected(Exception):
    def __init__(self, text):
        super().__init__(f"cannot align {text}")


def formatted(text):
    raise ValueError(f"cannot parse {text} (from {'a.wav'.upper()!r}), of shape {torch.ones(2).shape}")


def with_a_message(text):
    message = "no label for %r" % (text if text else None)
    raise OSError(message)


def bare(text):
    raise RuntimeError(text)


def of_its_own_class(text):
    raise Rejected(text)


def of_tokens(text):
    raise ValueError(f"too long: {text.split()}, {[47110815, 2]}, {torch.tensor([VALUE])}")


def beside_a_literal(text):
    text = text and "a quagga in the code"
    raise ValueError(f"refused {text}")


RAISERS = {
    "ValueError: cannot parse <hidden> (from 'A.WAV'), of shape torch.Size([2])": formatted,
    "OSError: no label for <hidden>": with_a_message,
    "RuntimeError: <hidden>": bare,
    "Rejected: cannot align <hidden>": of_its_own_class,
    "RuntimeError: cat.png is truncated: <hidden>": lambda text: bare(f"cat.png is truncated: {text}"),
    "ValueError: too long: <hidden>": of_tokens,
    "ValueError: refused <hidden>": beside_a_literal,
    "RuntimeError: unknown: <hidden>": lambda text: torch._check(False, lambda: f"unknown: {text}"),
    "ValueError: could not convert string to float: <hidden>": float,
    "ValueError: invalid literal for": lambda text: int(text * 9),
    "ValueError: could not convert string to": lambda text: np.array([text]).astype(float),
    "KeyError: <hidden>": {}.__getitem__,
    "ValueError: <hidden> is not in list": [].index,
    "JSONDecodeError: Expecting value": json.loads,
    "codec can't decode byte <hidden>": lambda text: (text.encode() + b"\xff").decode(),
    "No such file or directory: <hidden>": open,
    "No such file or directory: 'gone/a.wav'": lambda text: open("gone/a.wav"),  # noqa: SIM115
    "ValueError: time data <hidden> does not match format": lambda text: datetime.datetime.strptime(text, "%Y"),
    "IndexError: Target <hidden> is out of bounds": lambda text: torch.nn.NLLLoss()(
        torch.ones(1, 2), torch.tensor([47110815])
    ),
    "but found invalid values: <hidden>": lambda text: torch.distributions.Normal(0, -torch.tensor([VALUE])),
}
EACH = pytest.mark.parametrize("words", RAISERS, ids=range(len(RAISERS)))


def on_bad_batches(raiser):
    return Reader(lambda batch: batch["x"].isnan().any() and raiser(batch["text"][0]))


@EACH
def test_error_of_a_step(caplog, capsys, words):
    callback = NaNRollback(skip_exceptions=[Exception], max_skips=2, salvage=False)
    with pytest.raises(StabilityError) as raised:
        fit(on_bad_batches(RAISERS[words]), DataLoader(Texts(), 2), callback)
    assert_private(left := left_behind(caplog, capsys) + str(raised.value))
    assert words in left


class Unreadable(Texts):
    def __init__(self, raiser):
        super().__init__()
        self.raiser = raiser

    def __getitem__(self, index):
        if index == 6:
            self.raiser(self.text)
        return super().__getitem__(0)


@EACH
def test_error_of_a_loader(caplog, capsys, words):
    loader = DataLoader(Unreadable(RAISERS[words]), 4, num_workers=RAISERS[words] is formatted)
    fit(Reader(), loader, NaNRollback(skip_exceptions=[Exception]), val=loader)
    assert_private(left := left_behind(caplog, capsys))
    assert words in left and "train, index 6" in left and "val, index 6" in left


def test_running_out_of_memory(caplog, capsys):
    def check(batch):
        if len(batch["x"]) > 2 or "clips/4.wav" in batch["file"]:
            raise torch.OutOfMemoryError(f"Tried to allocate {20:.2f} MiB for {batch['text']}")

    loader = DataLoader(Unreadable(len), 4)
    fit(Reader(check), loader, Stabilizer(), val=loader)
    assert_private(left := left_behind(caplog, capsys))
    assert "OutOfMemoryError: Tried to allocate 20.00 MiB for <hidden>" in left


def test_real_error_is_raised_with_its_own_text():
    with pytest.raises(KeyError) as raised:
        fit(Reader(lambda batch: {}[batch["text"][0]]), DataLoader(Texts(), 4), Stabilizer())
    assert raised.value.args == (SENTENCE,) and "'clips/0.wav'" in raised.value.__notes__[0]
    assert_private(raised.value.__notes__[0])


def fail_on_one_rank(rank):
    said = []
    logging.getLogger("lightning_stability").addFilter(lambda record: said.append(record.getMessage()))

    def check(batch):
        if rank and "clips/2.wav" in batch["file"]:
            formatted(batch["text"][0])
        if rank and "clips/6.wav" in batch["file"]:
            error = KeyError(batch["text"][0])
            error.add_note(batch["text"][0])
            raise error from ValueError(batch["text"][0])

    with pytest.raises(KeyError if rank else StabilityError) as raised:
        fit_ddp(Reader(check), DataLoader(Texts(), 2), NaNRollback(skip_exceptions=[ValueError]))
    return "\n".join(said), "\n".join([str(raised.value), *raised.value.__notes__])


def test_errors_on_one_of_several_ranks(caplog, capsys):
    (said, stop), (said_there, real) = on_ranks(fail_on_one_rank)
    assert_private("\n".join([left_behind(caplog, capsys), said, stop, said_there]))
    assert "in formatted\n" in said_there and "cannot parse <hidden>" in said
    assert "in check\n" in stop and "KeyError: <hidden>" in stop and "'clips/6.wav'" in stop
    assert SENTENCE in real
