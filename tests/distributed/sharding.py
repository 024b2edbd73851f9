"""A module that shards itself over the mesh that it is given."""

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import DDPStrategy, FSDPStrategy, ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from tests.distributed import launch as ranks
from tests.helpers import adamw, batches, fit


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


class Rooted(Model):
    """Its loss has a root, which a target of 0 breaks in the backward pass, and it raises on NaN if it ``checks``.

    With ``gathers`` it also compares each row with those of all ranks, as a contrastive loss does.
    """

    def __init__(self, *, gathers=False, checks=False, lr=0.01):
        super().__init__()
        self.gathers, self.checks, self.lr = gathers, checks, lr

    def training_step(self, batch):
        x, y = batch
        hidden = self.down(self.up(x).relu()).tanh()
        spread = 0.0
        if self.gathers:
            spread = (hidden @ self.all_gather(hidden, sync_grads=True).flatten(0, -2).T).square().mean()
        loss = self.loss(self.head(hidden).squeeze(1), y) + 0.01 * spread
        self.log("synced", loss, sync_dist=True, on_step=True, on_epoch=True)
        return loss

    def loss(self, prediction, target):
        error = (prediction - target).float()
        if self.checks and error.isnan().any():
            raise ValueError("bad waveform")
        return error.square().mean() + 0.01 * (prediction.float() * target).square().sqrt().mean()

    def configure_optimizers(self):
        return adamw(self.lr, foreach=False)(self.trainer.model.parameters())


class FSDPOnCPU(FSDPStrategy):
    def _setup_model(self, model):
        return FullyShardedDataParallel(
            model,
            device_id=torch.device("cpu"),
            sharding_strategy=self.sharding_strategy,
            mixed_precision=self.mixed_precision_config,
            **self.kwargs,
        )


STRATEGIES = {
    "ddp": DDPStrategy,
    "fsdp1": lambda: FSDPOnCPU(auto_wrap_policy={nn.Linear}),
    "fsdp1 flat": lambda: FSDPOnCPU(use_orig_params=False, state_dict_type="sharded"),
    "fsdp1 no shard": lambda: FSDPOnCPU(sharding_strategy="NO_SHARD"),
    "fsdp2": lambda: ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1),
    "tensor parallel": lambda: ModelParallelStrategy(data_parallel_size=1, tensor_parallel_size=2),
    "both": lambda: ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=2),
}


def size_of(name):
    return 4 if name == "both" else 2


def fit_on(name, data, *callbacks, module=None, **options):
    devices = ranks.world_size
    strategy = STRATEGIES[name]()
    return fit(
        module or Model(),
        data,
        *callbacks,
        strategy=strategy,
        devices=devices,
        use_distributed_sampler=False,
        **options,
    )


def shards(trainer):
    tensors = [p for group in trainer.optimizers[0].param_groups for p in group["params"]]
    tensors += [value for state in trainer.optimizers[0].state.values() for value in state.values()]
    return [getattr(tensor, "_local_tensor", tensor).detach().clone() for tensor in tensors]


def own_batches(name, count, rank, **options):
    return batches(count, seed=0 if name == "tensor parallel" else rank, **options)


def in_each(rank, scenario, set_ups):
    """One launch for them all, since it takes longer than most of them."""
    for name, gathers in set_ups:
        try:
            scenario(rank, name, gathers)
        except Exception as error:
            error.add_note(f"Under {name}, with gathers={gathers}.")
            raise


class ShardsItsRows(Model):
    """Its collectives fail on a batch that the ranks cannot share evenly."""

    def __init__(self):
        super().__init__()
        self.head = torch.nn.Linear(6, 2)

    def configure_model(self):
        head = ColwiseParallel(input_layouts=Shard(0), output_layouts=Replicate())
        plan = {"up": ColwiseParallel(), "down": RowwiseParallel(output_layouts=Shard(0)), "head": head}
        parallelize_module(self, self.device_mesh["tensor_parallel"], plan)

    def training_step(self, batch):
        x, y = batch
        return (self.head(self.down(self.up(x).relu())).sum(1) - y).square().mean()
