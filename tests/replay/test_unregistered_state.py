"""State that torch knows nothing of: a teacher in a helper, a table by class or by weight, a transfer hook's count."""

from collections import Counter
from copy import deepcopy
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import DataLoader

from lightning_stability import MemoryGrowthMonitor, NaNRollback
from tests.helpers import Net, adamw, fit, sgd
from tests.salvage.support import Rows, assert_close, without_the_bad

BAD = {11: "nan", 19: "nan"}
CLASSES = 80


class Keeping(Net):
    room, kept = 8, ()

    def __init__(self, optimizer=None):
        super().__init__(optimizer or sgd(), norm=False)

    def errors(self, x, y):
        return (self.net(x).squeeze(1) - y).square()

    def training_step(self, batch, batch_idx):
        errors = self.errors(*batch)
        if len(errors) > self.room:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return errors.mean()


class TeacherInAHelper(Keeping):
    def setup(self, stage):
        self.average = SimpleNamespace(net=deepcopy(self.net).requires_grad_(False))

    def on_train_end(self):
        self.kept = self.average.net.state_dict()

    def errors(self, x, y):
        for slow, fast in zip(self.average.net.parameters(), self.net.parameters(), strict=True):
            slow.data.lerp_(fast.data, 0.1)
        return super().errors(x, y + self.average.net(x).squeeze(1))


class ByWeight(Keeping):
    def setup(self, stage):
        self.offsets = torch.nn.ParameterList(torch.zeros(()) for _ in range(70))
        self.kept = {name: torch.zeros_like(weight) for name, weight in self.named_parameters()}

    def errors(self, x, y):
        return super().errors(x, y + sum(self.offsets) / 70)

    def on_after_backward(self):
        for name, weight in self.named_parameters():
            self.kept[name] += weight.grad.square()


class ByClass(Keeping):
    def setup(self, stage):
        self.kept = {label: Counter() for label in range(CLASSES)}

    def errors(self, x, y):
        for label in (100 * y).long() % CLASSES:
            self.kept[int(label)]["seen"] += 1
        return super().errors(x, y)


class CountsTransfers(Keeping):
    def setup(self, stage):
        self.transfers, self.generator = 0, torch.Generator()

    def on_after_batch_transfer(self, batch, dataloader_idx):
        self.transfers += 1
        self.weights = batch[1].abs()
        torch.rand((), generator=self.generator)
        return batch

    def errors(self, x, y):
        return self.weights * super().errors(x, y)

    def on_train_end(self):
        self.kept = self.transfers, self.generator.get_state()


def left(module, data, *callbacks):
    fit(module, data, *callbacks)
    return module.state_dict(), module.kept


KINDS = pytest.mark.parametrize("kind", [TeacherInAHelper, ByWeight, ByClass, CountsTransfers])


@KINDS
def test_salvage(kind):
    rows = Rows(40, BAD)
    assert_close(left(kind(), DataLoader(rows, 8), NaNRollback(salvage=True)), left(kind(), without_the_bad(rows)))


@KINDS
def test_micro_batches(kind):
    (module := kind()).room = 3
    data = DataLoader(Rows(40), 8)
    assert_close(left(module, data, MemoryGrowthMonitor()), left(kind(), data))


def test_skip_leaves_no_nan_in_a_table_by_weight():
    rows = Rows(40, dict.fromkeys(range(24, 32), "nan"))
    assert_close(left(ByWeight(), DataLoader(rows, 8), NaNRollback()), left(ByWeight(), without_the_bad(rows)))


def test_trials_leave_no_count_in_a_table_by_class():
    _, kept = left(ByClass(adamw(5.0)), DataLoader(Rows(480), 8), callback := NaNRollback())
    assert callback.summary.lr_scale < 1 and sum(each["seen"] for each in kept.values()) == 480


class WeighsAtTheStart(Keeping):
    def on_train_batch_start(self, batch, batch_idx):
        self.weight = 0.5 + batch_idx % 3

    def errors(self, x, y):
        return self.weight * super().errors(x, y)


@pytest.mark.parametrize("kind", [WeighsAtTheStart, CountsTransfers])
@pytest.mark.parametrize("bad", [{3: "nan"}, BAD, {35: "nan"}])
def test_accumulated_batches_run_again_with_what_hooks_set_for_each(kind, bad):
    rows, module, reference = Rows(48, bad), kind(), kind()
    fit(module, DataLoader(rows, 8), NaNRollback(salvage=True), accumulate_grad_batches=3)
    fit(reference, without_the_bad(rows), accumulate_grad_batches=3)
    assert_close(module.state_dict(), reference.state_dict())
