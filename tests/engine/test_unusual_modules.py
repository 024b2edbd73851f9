"""Legitimate modules that do unusual things."""

import gc
import math
import shelve
import weakref

import pytest
import torch
from lightning.pytorch import Callback
from torch import nn
from torch.fx.immutable_collections import immutable_list
from torch.nn.utils import parametrizations, prune
from torchmetrics import MeanSquaredError
from torchmetrics.wrappers import MetricTracker

from lightning_stability.compat.callbacks import callbacks_of
from tests.helpers import (
    After,
    Net,
    actions,
    assert_as_if_unseen,
    assert_identical,
    batches,
    error_on,
    finite,
    fit,
    guard,
    outcome,
    poison_weight,
    spoiled,
)
from tests.models import Rooted


@pytest.mark.parametrize(
    "wrap",
    [parametrizations.weight_norm, parametrizations.spectral_norm, lambda m: prune.l1_unstructured(m, "weight", 0.3)],
    ids=["weight norm", "spectral norm", "pruned"],
)
def test_parametrized_layers(wrap):
    def make():
        module = Net()
        module.net[0] = wrap(module.net[0])
        return module

    assert_as_if_unseen(make, spoiled(batches(10), [0, 6]), [0, 6])


def test_module_that_fixes_its_own_gradients():
    class Mending(Rooted):
        def on_before_optimizer_step(self, optimizer):
            for parameter in self.parameters():
                parameter.grad.nan_to_num_(0, 0, 0)

    data = spoiled(batches(12), range(12), 0.0, part=1)
    callback, incidents = guard()
    assert_identical(outcome(fit(Mending(), data, callback)), outcome(fit(Mending(), data)))
    assert not incidents


@pytest.mark.parametrize("strict", [False, True])
def test_module_that_only_clips_and_logs_its_gradients(strict):
    class Clipping(Rooted):
        def on_before_optimizer_step(self, optimizer):
            self.log("norm", nn.utils.clip_grad_norm_(self.parameters(), 1.0, error_if_nonfinite=strict), on_epoch=True)

    assert_as_if_unseen(Clipping, spoiled(batches(8), [3], 0.0, part=1), [3])


def test_callback_that_raises_on_nan_gradients():
    class Check(Callback):
        def on_after_backward(self, trainer, pl_module):
            assert all(p.grad.isfinite().all() for p in pl_module.parameters())

    callback, incidents = guard()
    fit(Rooted(), spoiled(batches(8), [3], 0.0, part=1), Check(), callback)
    assert actions(incidents) == ["skip"]


def test_infinite_loss_checked_long_after_it_was_read():
    class Checking(Net):
        def training_step(self, batch, batch_idx):
            outputs = super().training_step(batch, batch_idx)
            if not torch.isfinite(outputs["loss"]):
                self.log("spread", batch[0].std() + batch[0].mean() + batch[0].max() + batch[0].min())
                raise ValueError("stopping")
            return outputs

    assert_as_if_unseen(Checking, spoiled(batches(8), [3], 1e30, part=1), [3])


@pytest.mark.parametrize("placeholder", [math.nan, torch.tensor(math.nan)], ids=["float", "tensor"])
def test_label_out_of_range_beside_a_nan_placeholder(placeholder):
    class Buggy(Net):
        def loss(self, prediction, target):
            auxiliary = placeholder
            return nn.functional.cross_entropy(prediction.view(4, 4), torch.full((4,), 9)), auxiliary

    with pytest.raises(IndexError, match="out of bounds"):
        fit(Buggy(), batches(3), guard()[0])


def test_index_made_from_a_nan():
    class Bucketing(Net):
        def loss(self, prediction, target):
            return super().loss(prediction, torch.arange(-50.0, 50)[target.long() + 50])

    assert_as_if_unseen(Bucketing, spoiled(batches(8), [3], part=1), [3])


def test_survived_exception_frees_its_activations_at_once():
    class Raising(Net):
        def loss(self, prediction, target):
            if callbacks_of(self.trainer):  # a replay is a part of dealing with the exception
                alive.append(sum(reference() is not None for reference in references))
            if prediction.isnan().any():
                references.append(weakref.ref(hidden := prediction * 2))
                raise ValueError(f"bad {hidden.shape}")
            return super().loss(prediction, target)

    references, alive = [], []
    gc.disable()
    try:
        fit(Raising(), spoiled(batches(10), [2, 3, 4]), guard()[0])
    finally:
        gc.enable()
    assert len(references) == 3 and not any(alive)


def test_hidden_state_that_starts_as_none():
    class Recurrent(Net):
        def __init__(self):
            super().__init__()
            self.register_buffer("hidden", None)

        def loss(self, prediction, target):
            prediction = prediction if self.hidden is None else prediction + 0.1 * self.hidden
            self.hidden = prediction.detach()
            return super().loss(prediction, target)

    assert_as_if_unseen(Recurrent, spoiled(batches(8), [0, 4]), [0, 4])


def test_cache_that_grew_since_the_snapshot():
    class Rotary(Net):
        def __init__(self):
            super().__init__()
            self.build(16)

        def build(self, length):
            self.length = length
            self.register_buffer("cosines", torch.arange(length).cos(), persistent=False)

        def loss(self, prediction, target):
            if len(target) > self.length:
                self.build(len(target))
            return super().loss(prediction + 0.01 * self.cosines[: len(target)], target)

    callback, incidents = guard()
    fit(Rotary(), batches(5) + batches(10, size=24), callback, After([10], poison_weight))
    assert actions(incidents) == ["rollback"]


def test_statistic_that_is_nan_in_every_epoch_costs_one_rollback():
    class Scoring(Net):
        def __init__(self):
            super().__init__()
            self.register_buffer("accuracy", torch.zeros(2))

        def on_train_epoch_end(self):
            self.accuracy.copy_(torch.tensor([1.0, 0.0]) / torch.tensor([2.0, 0.0]))

    callback, incidents = guard()
    module = Scoring()
    fit(module, batches(30), callback, max_epochs=6)
    assert actions(incidents) == ["rollback", "alert"] and error_on(module) < 0.3


def test_metric_made_anew_for_each_epoch():
    class Tracking(Net):
        def __init__(self):
            super().__init__()
            self.tracker = MetricTracker(MeanSquaredError(), maximize=False)

        def on_train_epoch_start(self):
            self.tracker.increment()

        def loss(self, prediction, target):
            self.tracker.update(prediction.detach(), target)
            return super().loss(prediction, target)

    module = Tracking()
    fit(module, spoiled(batches(8), [3]), guard()[0], max_epochs=3)
    assert finite(module.tracker.compute_all())


def test_fisher_matrix_is_not_taken_for_an_average():
    class Consolidating(Net):
        def on_train_epoch_end(self):
            if self.current_epoch == 0:
                self.fisher = {name: torch.full_like(p, 5.0) for name, p in self.named_parameters()}

    module = Consolidating(norm=False)
    fit(module, batches(10), guard()[0], After([15], poison_weight), max_epochs=2)
    assert all((value == 5).all() for value in module.fisher.values())


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_nested_tensor_in_the_batch():
    class Ragged(Net):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return [*batch, torch.nested.nested_tensor([torch.ones(2), torch.ones(3)])]

        def training_step(self, batch, batch_idx):
            return self.loss(self.net(batch[0]).squeeze(1), batch[1])

    assert_as_if_unseen(Ragged, spoiled(batches(5), [2]), [2])


class Settings:
    def __init__(self, values):
        vars(self).update(values)


class SlottedSettings:
    __slots__ = ("values",)

    def __init__(self, values):
        self.values = values

    def __getattr__(self, name):
        return self.values[name]


def test_attributes_that_object_to_being_looked_into():
    def make():
        module = Rooted()
        module.classes, module.settings = Settings({0: "cat", 1: "dog"}), SlottedSettings({"width": 16})
        module.widths = immutable_list([8, 16])
        with shelve.Shelf({}) as module.closed_cache:
            return module

    (incident,) = assert_as_if_unseen(make, spoiled(batches(4), [2], 0.0, part=1), [2])
    assert "sqrt" in incident.message
