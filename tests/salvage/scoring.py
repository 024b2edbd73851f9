"""A module that scores its validation in every usual way, and what to compare that with."""

import torch
from torch.utils.data import DataLoader
from torchmetrics import MeanSquaredError, SpearmanCorrCoef

from lightning_stability import NaNRollback
from tests.helpers import Net, batches, loader, make_trainer
from tests.salvage.support import Rows

TRUNCATED = OSError("image file is truncated")


class Scored(Net):
    def __init__(self, raises=False, **log_options):
        super().__init__()
        self.val_mse, self.val_ranks = MeanSquaredError(), SpearmanCorrCoef()
        self.raises, self.log_options, self.outputs = raises, log_options, []

    def errors(self, prediction, target):
        return (prediction - target).square()

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        x, y = batch
        prediction = self.net(x).squeeze(1)
        self.outputs.append(errors := self.errors(prediction, y))
        if self.raises and prediction.isnan().any():
            raise ValueError("NaN in the prediction")
        self.log("val_loss", errors.mean(), **self.log_options)
        self.log("val_worst", errors.max(), reduce_fx="max", **self.log_options)
        self.val_mse.update(errors.sqrt(), torch.zeros_like(errors))
        self.val_ranks.update(errors, errors.cos())
        return {"prediction": prediction}

    def on_validation_epoch_end(self):
        self.log("val_kept", torch.cat(self.outputs).mean() if self.outputs else 0.0)
        self.log("val_mse", self.val_mse.compute())
        if self.trainer.world_size == 1:
            self.log("val_ranks", self.val_ranks.compute())
        for record in (self.val_mse.reset, self.val_ranks.reset, self.outputs.clear):
            record()


class Masked(Scored):
    """Copes with missing labels."""

    def errors(self, prediction, target):
        return super().errors(prediction, target)[~target.isnan()]


def rows(count, bad=None, unlabelled=()):
    data = Rows(count, bad, seed=5)
    data.y[list(unlabelled)] = torch.nan
    return data


def only_the_good(data, size=8):
    drawn = [[i for i in range(at, min(at + size, len(data))) if i not in data.bad] for at in range(0, len(data), size)]
    return DataLoader(data, batch_sampler=list(filter(None, drawn)))


def scores(module, val, *callbacks, **options):
    trainer = make_trainer(*callbacks, **options)
    trainer.fit(module, loader(batches(3)), val)
    return {name: value for name, value in trainer.callback_metrics.items() if name.startswith("val")}


def guarded(module, val, *callbacks, guard=None, **options):
    incidents = []
    return scores(
        module, val, NaNRollback(on_incident=incidents.append, **guard or {}), *callbacks, **options
    ), incidents
