"""A step may read and write its DataModule, its dataset, a callback or its class, and run again all the same."""

from dataclasses import dataclass

import pytest
import torch
from lightning.pytorch import Callback, LightningDataModule
from torch.utils.data import DataLoader, Subset

from lightning_stability import MemoryGrowthMonitor, NaNRollback
from tests.helpers import Net, adamw, make_trainer, sgd
from tests.salvage.support import Rows, assert_close


class Tracker:
    """The difficulty of the samples so far, which weighs the next loss."""

    def __init__(self):
        self.seen, self.total = 0, torch.zeros(())

    def note(self, errors):
        self.seen += len(errors)
        self.total += errors.detach().sum()


class Tracking(Callback):
    def __init__(self):
        self.tracker, self.backward_passes = Tracker(), 0

    def on_before_backward(self, *_):
        self.backward_passes += 1


class Tracked(Rows):
    def __init__(self, *args):
        super().__init__(*args)
        self.tracker = Tracker()


class Data(LightningDataModule):
    def __init__(self, rows, batches):
        super().__init__()
        self.tracker, self.rows, self.batches = Tracker(), rows, batches

    def train_dataloader(self):
        return DataLoader(self.rows, batch_sampler=self.batches)


class Weighing(Net):
    room = 8

    def training_step(self, batch, batch_idx):
        weight = 1 / (1 + self.find().total.clone() / 100)
        errors = (self.net(batch[0]).squeeze(1) - batch[1]).square()
        self.find().note(errors)
        if len(errors) > self.room:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return weight * errors.mean()


class InTheDataModule(Weighing):
    def find(self):
        return self.trainer.datamodule.tracker


class InTheDataset(Weighing):
    def find(self):
        return self.trainer.train_dataloader.dataset.tracker


class InACallback(Weighing):
    def find(self):
        return next((each.tracker for each in self.trainer.callbacks if isinstance(each, Tracking)), Tracker())


class InTheClass(Weighing):
    def setup(self, stage):
        InTheClass.tracker = Tracker()

    def find(self):
        return self.tracker


def run(module, rows, *callbacks, without=()):
    batches = [[i for i in range(start, start + 8) if i not in without] for start in range(0, len(rows), 8)]
    make_trainer(*callbacks, tracking := Tracking()).fit(module, Data(rows, batches))
    return (module.state_dict(), vars(module.find())), tracking.backward_passes


KINDS = pytest.mark.parametrize("kind", [InTheDataModule, InTheDataset, InACallback, InTheClass])


@KINDS
def test_salvage(kind):
    bad = {11: "nan", 19: "nan"}
    guarded, passes = run(kind(sgd(), norm=False), Tracked(40, bad), NaNRollback(salvage=True))
    assert_close(guarded, run(kind(sgd(), norm=False), Tracked(40, bad), without=bad)[0])
    assert passes <= 5 + 2  # the search for the bad rows calls no callback


@KINDS
def test_micro_batches(kind):
    (module := kind(sgd(), norm=False)).room = 3
    assert_close(run(module, Tracked(40), MemoryGrowthMonitor()), run(kind(sgd(), norm=False), Tracked(40)))


@KINDS
def test_trials_leave_no_count(kind):
    (_, tracker), _ = run(kind(adamw(5.0)), Tracked(480), callback := NaNRollback())
    assert callback.summary.lr_scale < 1 and tracker["seen"] == 480


def test_dataset_behind_a_random_split():
    class InASubset(Weighing):
        room = 3

        def find(self):
            return self.trainer.train_dataloader.dataset.dataset.tracker

    loader = DataLoader(Subset(rows := Tracked(40), range(32)), 8)
    make_trainer(MemoryGrowthMonitor(), limit_val_batches=0).fit(InASubset(sgd(), norm=False), loader)
    assert rows.tracker.seen == 32


def test_healthy_step_that_asks_a_sampler_with_slots():
    @dataclass(slots=True)
    class Order:
        count: int

        def __iter__(self):
            return iter(range(self.count))

    class Asking(Net):
        def loss(self, prediction, target):
            return super().loss(prediction, target) / self.trainer.train_dataloader.sampler.count

    trainer = make_trainer(MemoryGrowthMonitor(), limit_val_batches=0)
    trainer.fit(Asking(), DataLoader(Rows(16), 8, sampler=Order(16)))
    assert trainer.global_step == 2


def test_transfer_hook_of_the_data_module_counts_each_batch_once():
    class Counting(Data):
        transfers = 0

        def on_after_batch_transfer(self, batch, dataloader_idx):
            self.transfers += 1
            return batch

    data = Counting(Rows(32, {11: "nan"}), [list(range(start, start + 8)) for start in range(0, 32, 8)])
    make_trainer(callback := NaNRollback(salvage=True), limit_val_batches=0).fit(Net(), data)
    assert data.transfers == 4 and callback.summary.counts == {"salvage": 1}


def test_callback_that_only_watches_costs_no_batch():
    class Watching(Callback):
        calls = 0

        def on_fit_start(self, trainer, module):
            module.net.register_forward_hook(self.note)

        def note(self, layer, inputs, output):
            self.calls += 1
            if self.calls == 3:  # at a size that has fitted, as when another process takes memory
                raise torch.OutOfMemoryError("CUDA out of memory")

    make_trainer(Watching(), callback := MemoryGrowthMonitor(), limit_val_batches=0).fit(
        Net(norm=False), DataLoader(Rows(40), 8)
    )
    assert callback.summary.counts == {"split": 1}
