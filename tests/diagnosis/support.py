"""Modules and datasets to plant a fault in, and the incident that it causes."""

import math
from pathlib import Path

import torch
from lightning.pytorch import LightningModule
from torch import nn
from torch.utils.data import Dataset

from tests.helpers import Net, adamw, fit, guard

RECIPE = (Path(__file__).parents[2] / "docs/nan-loss.md").read_text().split("```python\n")[1].split("```")[0]
MASK = torch.ones(4, 4).triu(1).bool()


class Term(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, prediction, gate):
        return self.function(prediction, gate)


def with_term(function):
    class Module(Net):
        def __init__(self):
            super().__init__()
            self.term = Term(function)

        def loss(self, prediction, target):
            # Infinities that are meant, and one NaN that goes nowhere, come first and must not be blamed.
            attention = prediction.view(4, 4).masked_fill(MASK, -math.inf).softmax(1)
            (-target.abs()).sqrt()
            extra = self.term(prediction, (target != 0).float()).mean()
            return super().loss(prediction, target) + 0.01 * (extra + attention.square().mean())

    return Module()


def only_incident(module, data, *, save_batches=None, **options):
    callback, incidents = guard(save_batches=save_batches)
    fit(module, data, callback, **options)
    [incident] = incidents
    return incident


class Samples(Dataset):
    def __init__(self, bad):
        self.bad = bad

    def __len__(self):
        return 64

    def __getitem__(self, index):
        return {"features": torch.full((8,), math.nan if index in self.bad else 0.1), "names": f"clip{index}.wav"}


class AnyBatch(LightningModule):
    def __init__(self, features):
        super().__init__()
        self.layer, self.features = nn.Linear(8, 1), features

    def training_step(self, batch):
        return self.layer(self.features(batch)).square().mean()

    def configure_optimizers(self):
        return adamw()(self.parameters())
