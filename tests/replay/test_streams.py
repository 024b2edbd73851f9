"""A step that draws from an iterator or writes to a file does so once for each batch, whatever happens to the run."""

import csv
import functools
import itertools
import logging
import math
import os
import queue
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader, IterableDataset
from tqdm import tqdm

from lightning_stability import MemoryGrowthMonitor
from lightning_stability.state.reach import IN_TRAINING, stream_used_by
from lightning_stability.util import origin
from tests.helpers import Net, actions, adamw, batches, by_sample, fit, guard, make_trainer, sgd, spoiled
from tests.salvage.support import Rows, Touchy, in_batches, salvaging

SHARED = itertools.cycle(range(9))


class Drawing(Touchy):
    def __init__(self, optimizer):
        super().__init__(optimizer)
        self.more = iter(DataLoader(range(1000), batch_size=None))

    def training_step(self, batch, batch_idx):
        next(self.more)
        if len(batch[0]) > 16:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return super().training_step(batch, batch_idx)


@pytest.mark.parametrize("salvage", [True, False])
def test_bad_sample(salvage, caplog):
    callback, incidents = guard(salvage=salvage)
    fit(module := Drawing(sgd()), in_batches(Rows(32, {11: "gradient", 19: "gradient"})), callback)
    assert next(module.more) == 4 and actions(incidents) == ["skip"] * 2
    assert caplog.text.count("the iterator Drawing.more could not be rewound") == 1


def test_batch_that_does_not_fit():
    callback = MemoryGrowthMonitor()
    fit(module := Drawing(sgd()), batches(3) + batches(1, size=32), callback)
    assert next(module.more) == 4 and callback.summary.counts == {"skip": 1}


@pytest.mark.parametrize("in_the_step", [True, False])
def test_trials(in_the_step):
    def note():
        with open("losses.txt", "a") as file:
            file.write(".")

    class InTheStep(Net):
        def loss(self, prediction, target):
            note()
            return super().loss(prediction, target)

    class InAHook(Net):
        def on_train_batch_end(self, *_):
            note()

    callback, incidents = guard()
    fit((InTheStep if in_the_step else InAHook)(adamw(30.0), norm=False), batches(40), callback)
    assert incidents and any(each.details.get("trial_steps") for each in incidents) != in_the_step
    assert len(Path("losses.txt").read_text()) == 40


def test_iterator_that_only_a_hook_draws_from_is_no_obstacle():
    class Ahead(Touchy):
        def on_train_batch_start(self, *_):
            self.drawn = next(self.more)

    (module := Ahead(sgd())).more, (callback, incidents) = itertools.count(), salvaging()
    fit(module, in_batches(Rows(32, {11: "gradient"})), callback)
    assert actions(incidents) == ["salvage"] and module.drawn == 3


class Feeder:
    def __init__(self):
        self._source = (each for each in range(9))

    @property
    def source(self):
        return self._source

    @torch.no_grad()
    def __call__(self):
        return next(self.source)


class Streaming(IterableDataset):
    """As litdata's."""

    def __iter__(self):
        return self

    def __next__(self):
        return 0


def found(step, held=None):
    module = type("Mine", (Net,), {"training_step": step})()
    module.held, module.trainer = held, make_trainer()
    module.trainer.datamodule = LightningDataModule()
    module.trainer.datamodule.unlabelled = iter([])
    return stream_used_by(module, ["training_step"])


def enclosing(more):
    return lambda self: next(more)


@pytest.mark.parametrize(
    ("step", "held", "words"),
    [
        (lambda self: next(self.held["a"][0].it), {"a": [SimpleNamespace(it=iter([]))]}, "iterator Mine.held.it"),
        (lambda self: self.held(), Feeder(), "iterator Mine.held._source"),
        (lambda self: self.held(), iter([]).__next__, "iterator Mine.held"),
        (lambda self: self.held(), functools.partial(next, iter([])), "iterator Mine.held"),
        (lambda self: self.held.get(), queue.Queue(), "iterator Mine.held"),
        (lambda self: self.held.writerow([]), csv.writer(SimpleNamespace(write=len)), "file Mine.held"),
        (lambda self: [next(SHARED) for _ in "ab"], None, "iterator SHARED"),
        (enclosing(iter([])), None, "iterator more"),
        (lambda self: next(self.trainer.datamodule.unlabelled), None, "iterator trainer.datamodule.unlabelled"),
        (lambda self: next(getattr(self, "held", None)), iter([]), "iterator Mine.held"),
        (lambda self: next(self.held), Streaming(), "iterator Mine.held"),
    ],
)
def test_way_to_a_stream(step, held, words):
    assert found(step, held) == f"the {words}"


def test_open_file():
    with open("log.txt", "w") as file:
        assert found(lambda self: print(1, file=self.held), file) == "the file Mine.held"


@pytest.mark.parametrize(
    ("step", "make"),
    [
        (lambda self: next(self.parameters()).SHARED, lambda: iter([])),
        (lambda self: self.log("held", 1), lambda: iter([])),
        (lambda self: self.batch.unlabelled, dict),
        (lambda self: self.held.classes, Streaming),
        (lambda self: print(1, file=self.held), lambda: sys.stderr),
        (lambda self: self.held.info("loss"), logging.getLogger),
        (lambda self: self.held.update(), lambda: tqdm(disable=True)),
    ],
)
def test_no_obstacle(step, make):
    assert found(step, make()) is None


def test_torch_that_runs_from_its_source_is_not_searched(monkeypatch):
    monkeypatch.setattr(origin, "_LIBRARIES", (os.__file__,))
    assert found(lambda self: self.log("loss", self.net(torch.ones(1)))) is None


def test_transfer_hook_of_a_data_module():
    class Mixing(LightningDataModule):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch, next(self.more)

    (module := Net()).trainer = make_trainer()
    module.trainer.datamodule = data = Mixing()
    data.more = iter([])
    assert stream_used_by(module, IN_TRAINING) == "the iterator datamodule.more"


class Writing(Net):
    most = 16

    def validation_step(self, batch, batch_idx):
        with open("predictions.txt", "a") as file:
            file.write(".")
        if len(batch[0]) > self.most:
            raise torch.OutOfMemoryError("CUDA out of memory")
        super().validation_step(batch, batch_idx)


@pytest.mark.parametrize("value", [math.nan, 3e38])
def test_bad_validation_sample(value):
    fit(Writing(), batches(2), guard()[0], val=by_sample(spoiled(batches(3), [1], value)))
    assert Path("predictions.txt").read_text() == "..."


def test_validation_batch_that_does_not_fit():
    with pytest.raises(torch.OutOfMemoryError, match=r"the file that Writing\.validation_step appends to"):
        fit(Writing(), batches(2), MemoryGrowthMonitor(), val=by_sample(batches(1, size=32)))
    assert Path("predictions.txt").read_text() == "."
