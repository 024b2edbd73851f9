"""A bad batch is skipped as if unseen."""

import csv
import math

import pytest
import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, IterableDataset
from torchmetrics import MeanAbsoluteError, MeanMetric, MeanSquaredError, MetricCollection

from tests.helpers import (
    Net,
    TwoPlayers,
    actions,
    adamw,
    assert_as_if_unseen,
    assert_identical,
    batches,
    finite,
    fit,
    fp16,
    guard,
    outcome,
    sgd,
    spoiled,
    without,
)
from tests.models import Rooted
from tests.versions import EMAWeightAveraging


class Compressed(Rooted):
    def magnitude(self, value):
        return value.abs() ** 0.3


@pytest.mark.parametrize("bad", [[0], [5], [11], [0, 1, 2], [2, 7, 8]])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_one_bad_value_in_one_row(bad, value):
    data = spoiled(batches(12), bad, value)
    assert not finite(fit(Net(), data).lightning_module.state_dict())
    incidents = assert_as_if_unseen(Net, data, bad, lambda: {"max_epochs": 2})
    assert [incident.step for incident in incidents] == bad + [12 + index for index in bad]
    assert "batch[0] held non-finite values" in incidents[0].message


@pytest.mark.parametrize(("module", "value", "part"), [(Net, math.nan, 0), (Rooted, 0.0, 1)])
def test_many_in_a_row_cost_no_rollback_or_rate(module, value, part):
    bad = range(60, 210)
    incidents = assert_as_if_unseen(module, spoiled(batches(230), bad, value, part), bad, salvage=False)
    assert len(incidents) == 150


@pytest.mark.parametrize("module", [Rooted, Compressed])
def test_finite_loss_with_nan_gradients(module):
    data = spoiled(batches(10), [4], 0.0, part=1)
    assert not finite(fit(module(), data).lightning_module.state_dict())
    [incident] = assert_as_if_unseen(module, data, [4])
    assert incident.kind == "nonfinite_gradient"


def test_ctc_target_longer_than_its_input():
    class Recognizer(LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.layer = nn.Linear(8, 5)

        def training_step(self, batch):
            frames, labels = batch
            scores = self.layer(frames).log_softmax(-1)
            return nn.functional.ctc_loss(scores, labels, [len(frames)], [len(labels)])

        def configure_optimizers(self):
            return adamw()(self.parameters())

    data = [(x, torch.arange(30 if index == 3 else 4) % 4 + 1) for index, (x, _) in enumerate(batches(8))]
    [incident] = assert_as_if_unseen(Recognizer, data, [3])
    assert "The loss was inf" in incident.message


def test_huge_input_that_only_overflows_batch_norm():
    class Bounded(Net):
        def loss(self, prediction, target):
            return self.net[3].weight.square().sum()

    [incident] = assert_as_if_unseen(Bounded, spoiled(batches(10), [4], 1e25), [4])
    assert incident.kind == "nonfinite_buffer"


@pytest.mark.parametrize(
    "optimizer",
    [sgd(), sgd(fused=True), adamw(fused=True), adamw(foreach=True), lambda p: torch.optim.LBFGS(p, 0.1, max_iter=3)],
    ids=["sgd", "fused sgd", "fused adamw", "foreach adamw", "lbfgs"],
)
def test_optimizers(optimizer):
    assert_as_if_unseen(lambda: Net(optimizer), spoiled(batches(8), [0, 4]), [0, 4])


def test_fault_on_a_later_evaluation_of_lbfgs():
    class Cliff(Net):
        evaluations = 0

        def on_train_batch_start(self, batch, batch_idx):
            self.evaluations = 0

        def loss(self, prediction, target):
            self.evaluations += 1
            return super().loss(prediction, target) * (math.nan if target[3] == 7 and self.evaluations == 3 else 1)

    data = spoiled(batches(8), [4], 7.0, part=1)
    assert_as_if_unseen(lambda: Cliff(lambda p: torch.optim.LBFGS(p, 0.1, max_iter=5)), data, [4])


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "64-true", "fp16"])
@pytest.mark.parametrize(("module", "value", "part"), [(Net, math.nan, 0), (Rooted, 0.0, 1)])
def test_precisions(precision, fused, module, value, part):
    def options():
        return {"plugins": fp16(init_scale=256.0)} if precision == "fp16" else {"precision": precision}

    data = spoiled(batches(10), [3, 6], value, part)
    assert_as_if_unseen(lambda: module(adamw(fused=fused)), data, [3, 6], options)


def test_bad_batches_leave_the_loss_scale_alone():
    trainer = fit(Net(), spoiled(batches(40), range(0, 40, 5)), guard()[0], plugins=fp16(init_scale=256.0))
    assert trainer.precision_plugin.scaler.get_scale() == 256


@pytest.mark.parametrize(("bad", "window"), [(3, [3, 4, 5]), (4, [3, 4, 5]), (5, [3, 4, 5]), (10, [9, 10])])
def test_accumulation_drops_the_step(bad, window):
    data = spoiled(batches(11), [bad])
    [incident] = assert_as_if_unseen(Net, data, window, lambda: {"accumulate_grad_batches": 3})
    assert f"batches {window[0]} to {window[-1]} of epoch 0" in incident.message


def test_validation_inside_a_bad_step_sees_clean_buffers():
    class Watch(Callback):
        def on_validation_end(self, trainer, pl_module):
            seen.append(float(trainer.callback_metrics["val_loss"]))

    seen = []
    callback, incidents = guard()
    data = spoiled(batches(12), [4])
    fit(Net(), data, callback, Watch(), val=batches(2), accumulate_grad_batches=4, val_check_interval=1)
    assert len(seen) == 12 and all(map(math.isfinite, seen))
    assert actions(incidents) == ["skip"]


@pytest.mark.parametrize("raw", [False, True], ids=["wrapped", "raw"])
@pytest.mark.parametrize("part", [0, 1], ids=["first fails", "second fails after the first has stepped"])
def test_manual_optimization_with_two_optimizers(part, raw):
    bad = [0, 4, 9]
    assert_as_if_unseen(lambda: TwoPlayers(raw=raw), spoiled(batches(10), bad, part=part), bad)


def test_manual_accumulation_and_a_scheduler_stepped_on_the_last_batch():
    class ByHand(Net):
        def __init__(self):
            super().__init__(scheduler=lambda optimizer: lr_scheduler.StepLR(optimizer, 1, 0.5))
            self.automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.manual_backward(super().training_step(batch, batch_idx)["loss"])
            if batch_idx % 2:
                self.optimizers().step()
                self.optimizers().zero_grad()
            if self.trainer.is_last_batch:
                self.lr_schedulers().step()

    assert_as_if_unseen(ByHand, spoiled(batches(10), [2, 9]), [2, 3, 8, 9], lambda: {"max_epochs": 2})


@pytest.mark.parametrize(
    ("scheduler", "config"),
    [
        (lambda o: lr_scheduler.OneCycleLR(o, 0.02, total_steps=40), {}),
        (lambda o: lr_scheduler.StepLR(o, 1, 0.8), {"frequency": 3}),
        (lambda o: lr_scheduler.StepLR(o, 1, 0.8), {"interval": "epoch"}),
        (lambda o: lr_scheduler.ReduceLROnPlateau(o, patience=0, factor=0.9), {"monitor": "loss_step"}),
    ],
    ids=["one cycle", "every third step", "each epoch", "plateau on steps"],
)
def test_schedulers(scheduler, config):
    bad = [0, 2, 13]
    data = spoiled(batches(14), bad)
    assert_as_if_unseen(lambda: Net(scheduler=scheduler, **config), data, bad, lambda: {"max_epochs": 2})


def test_early_stopping_reads_means_without_the_batch():
    data = spoiled(batches(10), [4])
    assert fit(Net(), data, EarlyStopping("loss_epoch"), max_epochs=3).current_epoch == 1
    assert fit(Net(), data, EarlyStopping("loss_epoch"), guard()[0], max_epochs=3).current_epoch == 3


def test_validation_nans_stay_visible():
    callback, incidents = guard(salvage=False)
    trainer = fit(Net(), batches(5), callback, val=spoiled(batches(2), [1]))
    assert trainer.callback_metrics["val_loss"].isnan()
    assert actions(incidents) == ["alert"]


def test_loggers_get_no_value_for_the_skipped_step():
    logger = CSVLogger(".")
    fit(Net(), spoiled(batches(5), [2]), guard()[0], logger=logger, log_every_n_steps=1)
    with open(logger.experiment.metrics_file_path) as file:
        assert [row["step"] for row in csv.DictReader(file) if row["loss_step"]] == ["0", "1", "3", "4"]


def test_what_hooks_record_is_taken_back_too():
    class Hooked(Net):
        def __init__(self):
            super().__init__()
            self.collection = MetricCollection([MeanSquaredError(), MeanAbsoluteError()])
            self.unregistered = {"mean": MeanMetric(nan_strategy="error")}

        def on_train_batch_start(self, batch, batch_idx):
            self.log("input", batch[0].mean(), on_step=False, on_epoch=True)

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.log("late", outputs["loss"], on_step=False, on_epoch=True)
            self.collection.update(outputs["prediction"], batch[1])
            self.unregistered["mean"].update(outputs["prediction"])

        def on_train_epoch_end(self):
            self.log_dict({**self.collection.compute(), "mean": self.unregistered["mean"].compute()})

    assert_as_if_unseen(Hooked, spoiled(batches(8), [0, 5]), [0, 5])


@pytest.mark.parametrize("size", [8, 100_000])
def test_buffers_that_are_replaced_or_written_behind_autograds_back(size):
    class Remembering(Net):
        def __init__(self):
            super().__init__()
            self.register_buffer("replaced", torch.zeros(size))
            self.register_buffer("written", torch.zeros(size))

        def loss(self, prediction, target):
            self.replaced = 0.9 * self.replaced + prediction.detach().mean()
            self.written.data.mul_(0.9).add_(prediction.detach().mean())
            return super().loss(prediction, target)

    assert_as_if_unseen(Remembering, spoiled(batches(110), [0, 6, 105]), [0, 6, 105])


def test_weight_averaging_does_not_count_the_skipped_step():
    data = spoiled(batches(10), [4])
    guarded = fit(Net(), data, EMAWeightAveraging(decay=0.7), guard()[0])
    assert_identical(outcome(guarded), outcome(fit(Net(), without(data, [4]), EMAWeightAveraging(decay=0.7))))


def test_iterable_dataset():
    class Stream(IterableDataset):
        def __init__(self, data):
            self.data = data

        def __iter__(self):
            return iter(self.data)

    data = spoiled(batches(8), [3, 7])
    guarded = fit(Net(), DataLoader(Stream(data), batch_size=None), guard()[0], max_epochs=2)
    assert_identical(outcome(guarded), outcome(fit(Net(), without(data, [3, 7]), max_epochs=2)))


def test_step_that_draws_its_own_batches():
    class Drawing(Net):
        def training_step(self, dataloader_iter):
            (x, y), _, _ = next(dataloader_iter)
            return self.loss(self.net(x).squeeze(1), y)

    assert_as_if_unseen(Drawing, spoiled(batches(8), [3]), [3])


def test_compiled_submodule(recwarn):
    def compiled():
        module = Rooted()
        module.net = torch.compile(module.net, backend="aot_eager")
        return module

    bad = [2, *range(5, 15)]
    assert_as_if_unseen(compiled, spoiled(spoiled(batches(18), bad[:1]), bad[1:], 0.0, part=1), bad, salvage=False)
    assert not [warning for warning in recwarn if "global hooks" in str(warning.message)]


def test_sparse_gradients():
    class Lookup(LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.table = nn.Embedding(4, 1, sparse=True)

        def training_step(self, batch):
            return (self.table(torch.arange(16) % 4).squeeze(1) * batch[1]).abs().sqrt().mean()

        def configure_optimizers(self):
            return torch.optim.SparseAdam(self.parameters())

    assert_as_if_unseen(Lookup, spoiled(batches(8), [3], 0.0, part=1), [3])
