"""Trains on several ranks through every kind of fault, each on a random rank. Start it with torchrun.

The faults are in inputs, gradients, weights and Adam's state, with exceptions, outliers and lack of memory. The set-ups
are FSDP2, DDP with a gathered loss and reentrant checkpointing, and that loss on two replicas of FSDP2. A run is
consistent if it ends with finite shards, identical replicas, and the same learning rate and number of updates on all
ranks.
"""

import argparse
import math
import os
import random
import tempfile
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from benchmarks.relay import QUIET
from benchmarks.tables import table
from benchmarks.tasks import quieten
from lightning_stability import Incident, NaNRollback, Stabilizer

SET_UPS = ("fsdp2", "gathered", "hybrid")
"""FSDP2; DDP with a gathered loss and reentrant checkpointing; and a gathered loss on two replicas of FSDP2."""

TARGETS = {"infinity": math.inf, "gradient": 0.0, "raises": math.nan, "listed": 77.0, "memory": 88.0, "outlier": 1e3}
IN_BATCHES, IN_STATE = ("input", *TARGETS), ("moment", "weight", "growth")
_ROWS, _BAD_SHARE, _BROKEN_EVERY, _CALM = 16, 0.25, 60, 8


class Unreadable(Exception):
    """Listed in ``skip_exceptions``."""


def plan(steps: int, ranks: int, seed: int) -> dict[int, list[tuple[str, int]]]:
    """By step, its faults and their ranks. Kinds take turns, so that a short run has them all."""
    chance, faults, every = random.Random(seed), dict[int, list[tuple[str, int]]](), min(_BROKEN_EVERY, steps // 5)
    bad = sorted(chance.sample(range(_CALM, steps - _CALM), round(_BAD_SHARE * steps)))
    for number, step in enumerate(bad):
        kinds = [IN_BATCHES[number % len(IN_BATCHES)], *chance.choices(IN_BATCHES, k=chance.random() < 0.2)]
        faults[step] = list(zip(kinds, chance.sample(range(ranks), len(kinds)), strict=True))
    for number, step in enumerate(range(every, steps - 2 * _CALM, every)):
        faults.setdefault(step, []).append((IN_STATE[number % len(IN_STATE)], chance.randrange(ranks)))
    return faults


def draw(rows: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    x = torch.randn(rows, 8, generator=generator)
    return x, x @ torch.linspace(-1, 1, 8) + 0.1 * torch.randn(rows, generator=generator)


def _own(tensor: Any) -> Any:
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


class Regression(LightningModule):
    def __init__(self, set_up: str, faults: dict[int, list[str]]) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 4))
        self.set_up, self.faults = set_up, faults

    def configure_model(self) -> None:
        if self.set_up != "gathered":
            shape, names = (2, self.trainer.world_size // 2), ("replicate", "shard")
            hybrid = (
                init_device_mesh(self.device.type, shape, mesh_dim_names=names) if self.set_up == "hybrid" else None
            )
            for unit in (self.net[0], self.net):
                fully_shard(unit, mesh=hybrid)

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        x, target = batch
        if self.set_up == "gathered":
            output = checkpoint(self.net[1:], self.net[0](x), use_reentrant=True)
        else:
            output = self.net(x)
        others: Any = output if self.set_up == "fsdp2" else self.all_gather(output, sync_grads=True)
        loss = self.loss(output.mean(1), target) + 1e-3 * (output - others.flatten(0, -2).mean(0)).square().mean()
        self.log("loss", loss, on_step=True, on_epoch=True, sync_dist=True)
        return loss  # type: ignore[no-any-return]

    def loss(self, prediction: Tensor, target: Tensor) -> Tensor:
        if target.isnan().any():
            raise ValueError("a target is missing")
        if (target == TARGETS["listed"]).any():
            raise Unreadable
        if (marked := target == TARGETS["memory"]).any() and len(target) > _ROWS // 2:
            torch.empty(2**46)
        target = torch.where(marked, 1.0, target)
        return (prediction - target).square().mean() + 0.01 * (prediction * target).square().sqrt().mean()

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        weight, kinds = next(self.parameters()), self.faults.get(batch_idx, [])
        if "weight" in kinds:
            _own(weight.data)[0, 0] = math.nan
        if "growth" in kinds:
            _own(weight.data).mul_(1e4)
        if "moment" in kinds and (state := self.trainer.optimizers[0].state[weight]):
            _own(state["exp_avg_sq"])[0, 0] = math.inf

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=0.02, foreach=False)


def soak(set_up: str, steps: int, seed: int, rank: int, ranks: int) -> dict[str, Any]:
    """On each rank. Only the first has the incidents' ``actions``."""
    planned, generator = plan(steps, ranks, seed), torch.Generator().manual_seed(seed * ranks + rank)
    faults = {step: [kind for kind, target in struck if target == rank] for step, struck in planned.items()}
    data: Any = [draw(_ROWS, generator) for _ in range(steps)]
    for step, kind in ((step, kind) for step, kinds in faults.items() for kind in kinds if kind in IN_BATCHES):
        data[step][kind != "input"][step % _ROWS] = TARGETS.get(kind, math.nan)
    incidents, module = list[Incident](), Regression(set_up, faults)
    guard = Stabilizer(rollback=NaNRollback(skip_exceptions=[Unreadable]), on_incident=incidents.append)
    strategy = DDPStrategy() if set_up == "gathered" else ModelParallelStrategy(ranks, tensor_parallel_size=1)
    with tempfile.TemporaryDirectory() as folder:
        options = {**QUIET, "devices": ranks, "use_distributed_sampler": False, "default_root_dir": folder}
        trainer = Trainer(**options, strategy=strategy, callbacks=[guard], max_epochs=1)
        samples: Any = [sample for batch in data for sample in zip(*batch, strict=True)]
        trainer.fit(module, DataLoader(samples, batch_size=_ROWS))
    x, target = draw(512, torch.Generator().manual_seed(99))
    consistent = _is_consistent(trainer.optimizers[0], {"fsdp2": ranks, "gathered": 1, "hybrid": ranks // 2}[set_up])
    with torch.no_grad():
        error = float((module.net(x).mean(1) - target).square().mean() / target.var())
    actions = Counter(incident.action for incident in incidents)
    return {"faults": sum(map(len, planned.values())), "actions": actions, "consistent": consistent, "error": error}


def _is_consistent(optimizer: torch.optim.Optimizer, shards: int) -> bool:
    """All is finite; all ranks have made as many updates, at one learning rate; and replicas agree bit for bit."""
    parameters = optimizer.param_groups[0]["params"]
    tensors = [*parameters, *(optimizer.state[each][key] for each in parameters for key in ("exp_avg", "exp_avg_sq"))]
    progress = optimizer.param_groups[0]["lr"], [float(optimizer.state[each]["step"]) for each in parameters]
    found: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(found, (progress, torch.cat([_own(each.detach()).flatten() for each in tensors])))
    return all(
        made == progress and values.isfinite().all() and torch.equal(values, found[rank % shards][1])
        for rank, (made, values) in enumerate(found)
    )


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="torchrun --nproc-per-node 4 -m benchmarks.rank_soak",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--set-ups", nargs="+", choices=SET_UPS, default=SET_UPS)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(arguments)
    actions, rows = ("skip", "salvage", "rollback"), []
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    for set_up in args.set_ups:
        found = soak(set_up, args.steps, args.seed, rank, ranks)
        counts = found["faults"], *(found["actions"][action] for action in actions), found["consistent"]
        rows.append([set_up, *map(str, counts), f"{found['error']:.3f}"])
    if rank == 0:
        print(table(["Set-up", "Faults", *actions, "Consistent", "Unexplained variance"], rows))


if __name__ == "__main__":
    quieten()
    main()
