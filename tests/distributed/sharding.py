"""A module that shards itself over the mesh that it is given."""

import torch
from lightning.pytorch import LightningModule
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from tests.helpers import adamw


class Model(LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.up, self.down, self.head = nn.Linear(8, 16), nn.Linear(16, 6), nn.Linear(6, 1)
        self.parallel = False

    def configure_model(self):
        mesh = self.device_mesh
        if mesh is None or self.parallel:
            return
        self.parallel = True
        if mesh["tensor_parallel"].size() > 1:
            parallelize_module(self, mesh["tensor_parallel"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
        if mesh["data_parallel"].size() > 1:
            for layer in (self.up, self.down, self.head):
                fully_shard(layer, mesh=mesh["data_parallel"])

    def training_step(self, batch):
        x, y = batch
        assert y[3] != 7, "bad waveform"
        return (self.head(self.down(self.up(x).relu()).tanh()).squeeze(1) - y).square().mean()

    def validation_step(self, batch):
        self.log("val_loss", self.training_step(batch))

    def configure_optimizers(self):
        return adamw(0.01, foreach=False)(self.trainer.model.parameters())
