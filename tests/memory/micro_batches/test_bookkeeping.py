"""What people keep by hand and in metrics comes out of micro-batches as it does out of the whole batch."""

from collections import Counter, defaultdict

import pytest
import torch
from lightning.pytorch import LightningModule
from torch import nn
from torch.nn import functional
from torch.nn.utils.parametrizations import spectral_norm
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric, MetricCollection, PearsonCorrCoef
from torchmetrics.classification import MulticlassAccuracy, MulticlassAUROC

from lightning_stability import Stabilizer
from tests.helpers import actions, fit
from tests.memory.micro_batches.support import assert_near, exhaust
from tests.memory.support import monitor


class Plain(LightningModule):
    def __init__(self, room):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.room = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3)), room
        self.prepare()

    def prepare(self):
        pass

    def keep(self, logits, labels, loss):
        pass

    def kept(self):
        return []

    def training_step(self, batch, batch_idx):
        if len(batch[0]) > self.room:
            exhaust()
        logits = self.net(batch[0])
        loss = (functional.cross_entropy(logits, batch[1]) + logits.square().mean()) / 2
        self.keep(logits.detach(), batch[1], loss.detach())
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.training_step(batch, batch_idx))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.2)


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


def data(count):
    generator = torch.Generator().manual_seed(0)
    inputs, labels = torch.randn(count, 4, generator=generator), torch.randint(3, (count,), generator=generator)
    return DataLoader(list(zip(inputs, labels, strict=True)), 7)


@pytest.mark.filterwarnings("ignore:No positive samples", "ignore:No negative samples")
@pytest.mark.parametrize("room", [2, 4])
@pytest.mark.parametrize("kind", [Plain, Metrics, ByClass, Metered, Cached])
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
