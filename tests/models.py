"""Modules with one weakness each, which the tests of several layers train."""

import torch
from lightning.pytorch import LightningModule
from torch import nn
from torchmetrics import MeanAbsoluteError

from tests.helpers import Net, batches


class Rooted(Net):
    """A target of exactly zero stands for a silent clip: the loss stays finite, and its gradient does not."""

    def loss(self, prediction, target):
        return super().loss(prediction, target) + 0.01 * self.magnitude(prediction * target).mean()

    def magnitude(self, value):
        return (value**2 + (2 * value) ** 2).sqrt()


class Counting(Rooted):
    def __init__(self, count):
        super().__init__()
        self.count = count

    def loss(self, prediction, target):
        self.count()
        return super().loss(prediction, target)


IGNORED = -100


class Tagger(LightningModule):
    """A batch whose labels are all ignored has a NaN loss, and gradients of zero."""

    def __init__(self, lr=0.01, **log_options):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 3))
        self.size = MeanAbsoluteError()
        self.lr, self.log_options, self.losses = lr, log_options, []

    def loss(self, batch):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.losses.append(loss.item())
        self.size.update(loss.detach(), torch.zeros_like(loss))
        self.log("loss", loss, on_step=True, on_epoch=True, **self.log_options)
        self.log("worst", loss, on_step=False, on_epoch=True, reduce_fx="max")
        self.log("index", float(batch_idx), on_step=False, on_epoch=True)
        self.log("size", self.size, on_step=False, on_epoch=True)
        return loss

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.log("in_hook", outputs["loss"], on_step=False, on_epoch=True)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), self.lr)


def labelled(count, ignored=(), seed=1):
    data = [(x, x[:, :3].argmax(1)) for x, _ in batches(count, seed)]
    return [(x, torch.full_like(y, IGNORED) if index in ignored else y) for index, (x, y) in enumerate(data)]


class Quantizing(Net):
    def __init__(self, codes=4, start=0):
        super().__init__(norm=False)
        self.codebook, self.start = nn.Parameter(torch.zeros(codes, 8), requires_grad=False), start

    def training_step(self, batch, batch_idx):
        if self.global_step >= self.start:
            self.codebook.data.lerp_(batch[0].mean(0), 0.1)
        return super().training_step((batch[0] - self.codebook.mean(0), batch[1]), batch_idx)
