"""Trains a post-norm transformer at too high a learning rate under FSDP2, and in one process.

Start it with torchrun. The ranks share each batch, so that both runs see the same data. Scores are shares of the tuned
run's gain: the mean, and then each seed's.
"""

import argparse
import os
import statistics
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard

from benchmarks.small_tasks import SMALL_TASKS
from benchmarks.small_tasks.learners import Batch, Classifier
from benchmarks.tables import table
from benchmarks.tasks import quieten, train
from lightning_stability import Stabilizer

TASK = SMALL_TASKS["post-norm"]


class Sharded(Classifier):
    def configure_model(self) -> None:
        net: Any = self.net
        if not hasattr(net, "reshard"):  # it is called again for the test
            for unit in (*net.layers, net):
                fully_shard(unit)

    def on_before_batch_transfer(self, batch: Batch, dataloader_idx: int) -> Any:
        trainer: Trainer = self.trainer
        return [part[trainer.global_rank :: trainer.world_size] for part in batch] if trainer.training else batch


def _sharded(data: Any, lr: float) -> Sharded:
    plain: Any = TASK.build(data, lr)
    return Sharded(plain.net, plain.recipe, lr)


def gain(data: Path, seed: int, factor: int, *, guarded: bool = True, ranks: int = 1) -> float:
    task, options = TASK, dict[str, Any]()
    if ranks > 1:
        task = replace(TASK, build=_sharded)
        options = {"devices": ranks, "use_distributed_sampler": False, "inference_mode": False}
        options["strategy"] = ModelParallelStrategy(ranks, tensor_parallel_size=1)
    with tempfile.TemporaryDirectory() as folder:
        callbacks = [Stabilizer()] if guarded else []
        return train(task, data, seed, lr_factor=factor, callbacks=callbacks, default_root_dir=folder, **options).score


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="torchrun --nproc-per-node 2 -m benchmarks.sharded",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--data", type=Path, required=True, help="holds cmudict/")
    parser.add_argument("--factors", nargs="+", type=int, default=[10, 100])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    args = parser.parse_args(arguments)
    ranks = int(os.environ["WORLD_SIZE"])
    sharded = {factor: [gain(args.data, seed, factor, ranks=ranks) for seed in args.seeds] for factor in args.factors}
    if int(os.environ["RANK"]):
        return
    _leave_the_ranks()
    tuned = statistics.fmean(gain(args.data, seed, 1, guarded=False) for seed in args.seeds)

    def shares(gains: list[float]) -> str:
        return f"{statistics.fmean(gains) / tuned:.2f} ({', '.join(f'{each / tuned:.2f}' for each in gains)})"

    rows = []
    for factor in args.factors:
        alone = ([gain(args.data, seed, factor, guarded=guarded) for seed in args.seeds] for guarded in (False, True))
        rows.append([f"{factor}x", *map(shares, (*alone, sharded[factor]))])
    print(table(["Learning rate", "Unguarded", "One process", f"FSDP2 on {ranks} ranks"], rows))


def _leave_the_ranks() -> None:
    torch.distributed.destroy_process_group()
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "TORCHELASTIC_RUN_ID"):
        os.environ.pop(name, None)


if __name__ == "__main__":
    quieten()
    torch.set_flush_denormal(True)  # diverged runs are full of such numbers, and would take many times as long
    main()
