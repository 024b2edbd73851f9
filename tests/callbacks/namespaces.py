"""A module and a Trainer from either `lightning.pytorch` or `pytorch_lightning`, which is passed as `pl`."""

import torch
from torch import nn

from tests.helpers import loader

PACKAGES = ["lightning.pytorch", "pytorch_lightning"]


def regression(pl, poisoned_at=None):
    class Regression(pl.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.net = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 1))

        def training_step(self, batch, batch_idx):
            loss = (self.net(batch[0]).squeeze(1) - batch[1]).square().mean()
            self.log("loss", loss, on_step=False, on_epoch=True)
            return loss

        def on_train_batch_end(self, *_):
            if self.global_step == poisoned_at:
                self.net[0].weight.data[0, 0] = torch.nan

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), 0.01)
            schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    return Regression()


def make_trainer(pl, callbacks=None, **options):
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    return pl.Trainer(accelerator="cpu", callbacks=callbacks, **{"max_epochs": 1, **quiet, **options})


def fit(pl, data, callbacks=None, *, module=None, ckpt_path=None, **options):
    trainer = make_trainer(pl, callbacks, **options)
    trainer.fit(module or regression(pl), loader(data), ckpt_path=ckpt_path)
    return trainer


def fp16(pl, scale):
    return [pl.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=scale))]
