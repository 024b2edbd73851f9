"""What people keep by hand and in metrics comes out of micro-batches as it does out of the whole batch."""

from collections import Counter, defaultdict
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.nn.utils.parametrizations import spectral_norm
from torch.utils.data import DataLoader, default_collate
from torchmetrics import MaxMetric, MeanMetric, MetricCollection, MinMetric, PearsonCorrCoef, R2Score, RunningMean
from torchmetrics.classification import MulticlassAccuracy, MulticlassAUROC
from torchmetrics.image import StructuralSimilarityIndexMeasure

from lightning_stability import Stabilizer
from lightning_stability.callbacks.nan_rollback import NaNRollback
from tests.helpers import actions, fit
from tests.memory.micro_batches.support import Plain, assert_near, data
from tests.memory.support import monitor


class Metrics(Plain):
    def prepare(self):
        self.scores = MetricCollection([MulticlassAccuracy(3), MulticlassAUROC(3)])
        self.mean, self.pearson = MeanMetric(), PearsonCorrCoef()

    def keep(self, logits, labels, loss):
        self.scores(logits.softmax(1), labels)
        self.mean(loss)
        self.pearson.update(logits[:, 0], logits[:, 1])

    def kept(self):
        return self.scores.compute(), self.mean.compute(), self.pearson.compute()


class ByClass(Plain):
    def prepare(self):
        self.lists, self.counts, self.sums = defaultdict(list), Counter(), defaultdict(float)

    def keep(self, logits, labels, loss):
        for label, logit in zip(labels.tolist(), logits[:, 0].tolist(), strict=True):
            self.lists[label].append(logit)
            self.counts[label] += 1
            self.sums[label] += logit

    def kept(self):
        return dict(self.lists), dict(self.counts), dict(self.sums)


class Meter:
    def __init__(self):
        self.total = self.count = self.average = 0


class Metered(Plain):
    def prepare(self):
        self.meter = Meter()

    def keep(self, logits, labels, loss):
        self.meter.total += loss.item() * len(labels)
        self.meter.count += len(labels)
        self.meter.average = self.meter.total / self.meter.count

    def kept(self):
        return vars(self.meter)


class Cached(Plain):
    def prepare(self):
        self.mask = None
        spectral_norm(self.net[0])

    def keep(self, logits, labels, loss):
        self.mask = nn.Transformer.generate_square_subsequent_mask(3) if self.mask is None else self.mask


class Clearing(Plain):
    def training_step(self, batch, batch_idx):
        self.zero_grad()
        return super().training_step(batch, batch_idx)


class LookingAhead(Plain):
    """Lightning clears the gradients that it makes itself."""

    def training_step(self, batch, batch_idx):
        if self.training:
            super().training_step(batch, batch_idx).backward()
        return super().training_step(batch, batch_idx)


class LoggingByClass(Plain):
    def keep(self, logits, labels, loss):
        for label in () if self.training else labels.unique():
            self.log(f"class {label}", logits[labels == label, 0].mean(), batch_size=int((labels == label).sum()))


class Annealing(Plain):
    def prepare(self):
        self.net.append(nn.LeakyReLU(0.9))

    def keep(self, logits, labels, loss):
        self.net[-1].negative_slope *= 0.9

    def kept(self):
        return self.net[-1].negative_slope


class AnnealingALayerWithWeights(Plain):
    def keep(self, logits, labels, loss):
        self.net[0].gain = 0.9 * self.kept()

    def kept(self):
        return getattr(self.net[0], "gain", 1.0)


class Pruned(Plain):
    def prepare(self):
        prune.l1_unstructured(self.net[0], "weight", 0.5)


class DecayingItsRate(Plain):
    def keep(self, logits, labels, loss):
        if self.training:
            self.trainer.optimizers[0].param_groups[0]["lr"] *= 0.8


class SteppingItsScheduler(Plain):
    def keep(self, logits, labels, loss):
        if self.training:
            self.lr_schedulers().step()

    def configure_optimizers(self):
        return [optimizer := super().configure_optimizers()], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)]


class KeepingItsScheduler(Plain):
    def keep(self, logits, labels, loss):
        if self.training:
            self.schedule.step()

    def configure_optimizers(self):
        self.schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer := super().configure_optimizers(), 0.2, 6)
        return optimizer


class Clamping(Plain):
    def training_step(self, batch, batch_idx):
        if self.global_step:
            self.net[0].weight.data.clamp_(-0.3, 0.3)
        return super().training_step(batch, batch_idx)


class ClearingSome(Plain):
    def keep(self, logits, labels, loss):
        self.net[0].weight.grad = None


class ReadingItsLastGradients(Plain):
    def keep(self, logits, labels, loss):
        self.had_gradients = self.net[0].weight.grad is not None


class KeepingItsGradients(LookingAhead):
    def optimizer_zero_grad(self, *_):
        pass

    def on_train_batch_end(self, *_):
        self.zero_grad()


@pytest.mark.filterwarnings("ignore:No positive samples", "ignore:No negative samples", "ignore:Detected call of")
@pytest.mark.parametrize("room", [2, 4])
@pytest.mark.parametrize(
    "kind",
    [
        *(Plain, Metrics, ByClass, Metered, Cached, Clearing, LookingAhead, LoggingByClass, Pruned, Clamping),
        *(Annealing, AnnealingALayerWithWeights, DecayingItsRate, SteppingItsScheduler, KeepingItsScheduler),
    ],
)
def test_as_with_room(kind, room):
    def run(room, *callbacks):
        trainer = fit(module := kind(room), data(33), *callbacks, val=data(19))
        return module.state_dict(), module.kept(), trainer.callback_metrics

    callback, incidents = monitor()
    assert_near(run(room, callback), run(7))
    assert actions(incidents) == ["split", "split"]


def test_a_side_value_that_does_not_add_up_is_nan_and_the_run_goes_on():
    class Perplexed(Plain):
        def keep(self, logits, labels, loss):
            if not self.training:
                self.log("perplexity", loss.exp())

    incidents = []
    guarded = fit(Perplexed(4), data(4), Stabilizer(clipping=False, on_incident=incidents.append), val=data(14))
    assert_near(guarded.callback_metrics["val_loss"], fit(Plain(7), data(4), val=data(14)).callback_metrics["val_loss"])
    assert guarded.callback_metrics["perplexity"].isnan()
    assert sorted(incident.kind for incident in incidents) == ["inexact_pieces", "out_of_memory"]


def test_a_step_with_gradients_of_its_own_is_salvaged_exactly_and_not_split_under_accumulation():
    samples, (callback, incidents) = list(data(14).dataset), monitor()
    bad = [*samples[:9], (samples[9][0] * torch.nan, samples[9][1]), *samples[10:]]
    fit(guarded := LookingAhead(7), DataLoader(bad, 7), NaNRollback(salvage="always"))
    fit(plain := LookingAhead(7), DataLoader(samples[:9] + samples[10:], 7))
    assert_near(guarded.state_dict(), plain.state_dict())
    fit(LookingAhead(4), data(18), callback, accumulate_grad_batches=2)
    assert actions(incidents) == ["skip"] and "gradients itself" in incidents[0].message


def test_the_first_rows_of_a_batch_are_not_kept_for_each_micro_batch():
    class Showing(Plain):
        def keep(self, logits, labels, loss):
            self.shown = logits[:2]

    with pytest.raises(RuntimeError, match=r"Showing\.shown could not be shown to add up"):
        fit(Showing(3), data(3), monitor()[0], val=DataLoader(data(8).dataset, 8))


@pytest.mark.parametrize("kind", [MaxMetric, MinMetric, RunningMean])
def test_a_metric_that_goes_by_batches_is_not_given_micro_batches_in_silence(kind):
    class Tracking(Plain):
        def prepare(self):
            self.metric = kind()

        def keep(self, logits, labels, loss):
            self.metric.update(loss)

    callback, incidents = monitor()
    fit(Tracking(4), data(14), callback)
    assert actions(incidents) == ["split", "alert"] and kind.__name__ in incidents[1].message
    with pytest.raises(RuntimeError, match=f"{kind.__name__} could not be shown to add up"):
        fit(Tracking(4), data(4), monitor()[0], val=data(14))


def test_a_metric_that_scales_by_its_batch_is_split_only_if_it_is_given_the_scale():
    def score(room, data_range, *callbacks):
        class Comparing(Plain):
            def prepare(self):
                self.ssim = StructuralSimilarityIndexMeasure(False, kernel_size=3, data_range=data_range)

            def keep(self, logits, labels, loss):
                images = logits.repeat(1, 12).view(-1, 1, 6, 6) * (1 + 3 * labels.view(-1, 1, 1, 1))
                self.ssim.update(images, images.flip(-1) / 2)

        fit(module := Comparing(room), data(2), *callbacks, val=data(21))
        return module.ssim.compute()

    assert_near(score(2, 5.0, monitor()[0]), score(7, 5.0))
    with pytest.raises(RuntimeError, match="StructuralSimilarityIndexMeasure could not be shown to add up"):
        score(2, None, monitor()[0])


def test_rounding_that_one_measurement_allowed_is_not_held_against_a_total_in_the_next():
    class Explaining(Plain):
        def prepare(self):
            self.r2 = R2Score()

        def keep(self, logits, labels, loss):
            if not self.training:
                self.r2.update(logits[:, 0], logits[:, 1])

    fit(split := Explaining(2), data(2), monitor()[0], val=data(21))
    fit(whole := Explaining(7), data(2), val=data(21))
    assert_near(split.r2.compute(), whole.r2.compute())


def test_a_large_total_does_not_hide_that_what_is_added_to_it_goes_by_batches():
    class Totalling(Plain):
        def prepare(self):
            self.total = 1e6

        def keep(self, logits, labels, loss):
            self.total += logits.std().item()

    callback, incidents = monitor()
    fit(Totalling(4), data(7), callback)
    assert actions(incidents) == ["split", "alert"] and "Totalling.total" in incidents[1].message


def test_a_logged_value_that_is_all_rounding_is_not_made_nan():
    class Centring(Plain):
        def keep(self, logits, labels, loss):
            self.log("centre", (logits - logits.mean()).mean())

    callback, incidents = monitor()
    centre = fit(Centring(4), data(4), callback, val=data(14)).callback_metrics["centre"]
    assert abs(centre) < 1e-6 and actions(incidents) == ["split"]


def test_a_logged_total_is_said_to_be_approximate():
    class Counting(Plain):
        seen = 0

        def keep(self, logits, labels, loss):
            self.seen += len(labels)
            self.log("seen", float(self.seen + 10))

    callback, incidents = monitor()
    fit(Counting(4), data(7), callback)
    assert "What is logged as seen is then only a mean" in incidents[0].message


def test_a_lazy_layer_that_no_batch_has_reached():
    (module := Plain(4)).net[0], (callback, incidents) = nn.LazyLinear(8), monitor()
    fit(module, data(11), callback, NaNRollback(salvage="always"))
    assert actions(incidents) == ["skip"] and "lazy layer" in incidents[0].message


@pytest.mark.parametrize(
    ("kind", "accumulate"), [(Clearing, 2), (ClearingSome, 2), (KeepingItsGradients, 1), (ReadingItsLastGradients, 1)]
)
def test_a_step_is_not_split_where_what_it_does_to_gradients_counts(kind, accumulate):
    callback, incidents = monitor()
    fit(kind(4), data(7 * accumulate + 4), callback, accumulate_grad_batches=accumulate)
    assert actions(incidents) == ["skip"] and "gradients itself" in incidents[0].message


def test_nor_salvaged_if_the_module_clears_them_in_its_own_way():
    samples, incidents = list(data(14).dataset), []
    samples[9] = samples[9][0] * torch.nan, samples[9][1]
    fit(KeepingItsGradients(7), DataLoader(samples, 7), NaNRollback(salvage="always", on_incident=incidents.append))
    assert actions(incidents) == ["skip"]


HALVINGS = {
    "in place": lambda weight: weight.data.mul_(0.5),
    "by an operator": lambda weight: weight.data.__itruediv__(2),
    "replaced": lambda weight: setattr(weight, "data", weight.data / 2),
    "foreach": lambda weight: torch._foreach_mul_([weight.detach()], 0.5),
}


class Decaying(Plain):
    """It decays by hand a weight that gets only zero gradients, which thus counts the steps."""

    def prepare(self):
        self.count = nn.Parameter(torch.ones(()))

    def training_step(self, batch, batch_idx):
        self.halve(self.count)
        return super().training_step(batch, batch_idx) + 0 * self.count + (50 - batch[0].max()).sqrt()


@pytest.mark.parametrize("how", HALVINGS)
@pytest.mark.parametrize(("room", "added", "action"), [(4, 0, "split"), (7, 99, "salvage")])
def test_a_step_that_moves_trained_weights_does_so_once(how, room, added, action):
    samples = [(x + added * (index % 7 == 3), y) for index, (x, y) in enumerate(data(42).dataset)]
    (module := Decaying(room)).halve, incidents = HALVINGS[how], []
    callback = Stabilizer(rollback=NaNRollback(salvage="always"), clipping=False, on_incident=incidents.append)
    fit(module, DataLoader(samples, 7), callback)
    assert module.count == 0.5**6 and actions(incidents).count("skip") <= 2 and action in actions(incidents)


@pytest.mark.parametrize("room", [2, 4])
def test_a_setting_moves_once_beside_what_does_not_add_up(room):
    class Noting(Plain):
        def prepare(self):
            self.net.insert(1, nn.BatchNorm1d(8))

        def keep(self, logits, labels, loss):
            self.net[1].momentum /= 2
            self.net[1].spread = logits.std().item()

    fit(module := Noting(room), data(28), monitor()[0])
    assert module.net[1].momentum == 0.1 / 16


@dataclass
class Record:
    inputs: torch.Tensor
    labels: torch.Tensor
    gain: float = 1.0


class Rescaling(Plain):
    def training_step(self, batch, batch_idx):
        batch.inputs = 2 * batch.inputs
        return super().training_step((batch.inputs, batch.labels), batch_idx)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.training_step(batch, batch_idx), batch_size=len(batch.labels))


class Amplifying(Rescaling):
    def training_step(self, batch, batch_idx):
        batch.gain *= 2
        return Plain.training_step(self, (batch.gain * batch.inputs, batch.labels), batch_idx)


@pytest.mark.parametrize("kind", [Rescaling, Amplifying])
def test_what_a_step_assigns_to_a_field_of_its_batch_is_not_applied_twice(kind):
    def run(room, *callbacks):
        records = DataLoader(data(14).dataset, 7, collate_fn=lambda samples: Record(*default_collate(samples)))
        trainer = fit(module := kind(room), records, *callbacks, val=records)
        return module.state_dict(), trainer.callback_metrics

    assert_near(run(4, monitor()[0]), run(7))
