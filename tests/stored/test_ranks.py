"""The snapshots of several ranks open in every later release. If this fails, fix the reader, not the files.

So that they stay small, they were written with the least size of a tensor that replicas share out lowered to 8 bytes.
"""

from pathlib import Path

import pytest
import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard

from lightning_stability import NaNRollback
from tests.distributed.launch import on_ranks
from tests.distributed.sharding import shards
from tests.distributed.support import fit_ddp
from tests.helpers import After, assert_identical, fit
from tests.stored.support import read
from tests.stored.write import Model, data

STORED = Path(__file__).parent / "ranks-1"
STEPS = 70


class Shardable(Model):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(4, 2), torch.nn.Linear(2, 1))

    def configure_model(self):
        if self.device_mesh is not None:
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=self.lr, foreach=False)


def run(name, batches, *callbacks, **options):
    if name == "ddp":
        return fit_ddp(Shardable(), batches, *callbacks, **options)
    strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1, save_distributed_checkpoint=False)
    return fit(Shardable(), batches, *callbacks, strategy=strategy, devices=2, use_distributed_sampler=False, **options)


def save_ruined(rank, name, *callbacks):
    def ruin_and_save(trainer, module):
        module.net[1].weight.mul_(1000)
        trainer.save_checkpoint("last.ckpt")
        trainer.should_stop = True

    run(name, data(STEPS, inputs=1.0 + rank), *callbacks, After([STEPS], ruin_and_save))


def resume(rank, name):
    callback = NaNRollback(lower_lr=False, on_incident=(incidents := []).append)
    options = {"ckpt_path": "last.ckpt", "max_steps": STEPS + 1, "max_epochs": -1}
    trainer = run(name, data(1), callback, **options) if name else fit(Shardable(), data(1), callback, **options)
    names = [key for key, _ in trainer.lightning_module.named_parameters()] + [f"#{index}" for index in range(12)]
    return dict(zip(names, shards(trainer), strict=True)), [each.details.get("restored_step") for each in incidents]


def thaw(name):
    """Lay the stored state over a checkpoint of the same run, and return each rank's snapshot."""
    on_ranks(save_ruined, name)
    checkpoint = torch.load("last.ckpt", weights_only=True)
    torch.save(checkpoint | {"callbacks": read(STORED / name / "callbacks.yaml")}, "last.ckpt")
    Path("stability").mkdir()
    snapshots = {file.stem: read(file) for file in sorted((STORED / name).glob("snapshot-*"))}
    for stem, snapshot in snapshots.items():
        torch.save(snapshot, f"stability/{stem}.pt")
    return list(snapshots.values())


@pytest.mark.parametrize("alone", [False, True])
def test_replicas_put_their_parts_together(alone):
    first, second = thaw("ddp")
    assert set(first["owners"].values()) == {0, 1}
    results = [resume(0, None)] if alone else on_ranks(resume, "ddp")
    assert results[0][1][-1] == first["global_step"] > 0
    for tensors, _ in results:
        assert_identical(tensors, {key: (first["tensors"] | second["tensors"])[key] for key in tensors})


def test_each_rank_takes_its_shards():
    snapshots, results = thaw("fsdp2"), on_ranks(resume, "fsdp2")
    assert results[0][1][-1] == snapshots[0]["global_step"] > 0
    for snapshot, (tensors, _) in zip(snapshots, results, strict=True):
        assert_identical(tensors, {key: snapshot["tensors"][key] for key in tensors})
