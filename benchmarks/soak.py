"""Trains a small model under ``Stabilizer`` through frequent faults, and watches our memory, time and files.

Salvage and splitting are off. Of the batches, 30% hold a NaN, 10% give NaN gradients, 2% raise, 1% are outliers and
0.05% run out of memory. Every 170 steps a weight turns NaN, a weight grows 10,000 times, or Adam's state turns
infinite. A machine's speed wanders, so a step's time is also given in units of the module's own training_step. File
sizes are read every 20 steps.

Needs Linux, and takes about 15 minutes. The results replace the CSV file.
"""

import argparse
import gc
import logging
import math
import random
import statistics
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer, seed_everything
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from benchmarks.relay import QUIET
from benchmarks.tables import Row, append, read, table
from lightning_stability import Incident, MemoryGrowthMonitor, NaNRollback, Stabilizer
from lightning_stability.diagnosis.reproduction import MAX_BYTES as FAULTS_CAP
from lightning_stability.incidents import sample_file
from lightning_stability.incidents.sinks import IncidentFile
from lightning_stability.incidents.trace import FILE_NAME, TraceFile
from lightning_stability.memory.host import read_process

EPOCH = 1000
BAD_BATCHES = {"input": 0.3, "gradient": 0.1, "exception": 0.02, "outlier": 0.01, "memory": 0.0005}  # shares
BROKEN_EVERY = 170  # steps; a weight turns NaN, a weight grows, or Adam's state turns infinite, by turns
CAPS = {
    IncidentFile.NAME: IncidentFile.MAX_BYTES,
    IncidentFile.OLD_NAME: IncidentFile.MAX_BYTES,
    FILE_NAME: TraceFile.MAX_BYTES,
    "faults": FAULTS_CAP,
}

KNOWN = {*CAPS, sample_file.FILE_NAME}  # the list of bad samples is capped in lines, not in bytes

_MIB = 2**20


class FaultyBatches(Dataset[dict[str, Any]]):
    def __init__(self) -> None:
        self._random = random.Random(0)

    def __len__(self) -> int:
        return EPOCH

    def __getitem__(self, index: int) -> dict[str, Any]:
        [fault] = self._random.choices([*BAD_BATCHES, ""], [*BAD_BATCHES.values(), 1 - sum(BAD_BATCHES.values())])
        x = torch.randn(16, 8)
        y = x.sum(1) + 0.5 * torch.randn(16)
        row = self._random.randrange(16)
        if fault in ("input", "exception"):
            x[row, 0] = math.nan
        elif fault:
            y[row] *= {"gradient": 0, "outlier": 1e3, "memory": 1}[fault]
        return {"x": x, "y": y, "fault": fault, "file": [f"{self._random.getrandbits(128):x}.wav" for _ in y]}


class Regression(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 1))
        self.seconds = 0.0  # in the last forward pass

    def training_step(self, batch: dict[str, Any], batch_idx: int) -> Tensor:
        began = time.thread_time()
        prediction: Tensor = self.net(batch["x"]).squeeze(1)
        if batch["fault"] == "exception":
            torch.distributions.Normal(prediction, 1.0)
        elif batch["fault"] == "memory":
            torch.empty(2**46)
        target: Tensor = batch["y"]
        loss = (prediction - target).square().mean() + 0.01 * (prediction * target).square().sqrt().mean()
        self.log("loss", loss, batch_size=len(prediction))
        self.seconds = time.thread_time() - began
        return loss

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        turn, rest = divmod(self.global_step, BROKEN_EVERY)
        if rest:
            return
        weight = next(self.parameters())
        if turn % 3 == 0:
            weight.data[0, 0] = math.nan
        elif turn % 3 == 1:
            weight.data.mul_(1e4)
        else:
            self.trainer.optimizers[0].state[weight]["exp_avg_sq"][0, 0] = math.inf

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-3)


class Observer(Callback):
    """Writes a row for each stretch of steps. The forward pass is a yardstick for how fast the machine was then."""

    def __init__(self, results: Path, folder: Path, stretch: int) -> None:
        self._results, self._folder, self._stretch = results, folder, stretch
        self._actions: Counter[str] = Counter()
        self._largest = dict.fromkeys(CAPS, 0)
        self._forward: list[float] = []
        self._began = time.thread_time()

    def count(self, incident: Incident) -> None:
        self._actions[incident.action] += 1

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if not batch["fault"] and batch_idx % 8 == 0:
            self._forward.append(pl_module.seconds)
        if trainer.global_step % 20 == 0:
            for name, largest in self._largest.items():
                self._largest[name] = max(largest, _size(self._folder / name))
        if trainer.global_step % self._stretch == 0:
            append(self._results, self._row(trainer.global_step))
            self._largest, self._forward, self._began = dict.fromkeys(CAPS, 0), [], time.thread_time()

    def _row(self, step: int) -> Row:
        seconds = (time.thread_time() - self._began) / self._stretch
        gc.collect()
        return {
            "step": str(step),
            "skips": str(self._actions["skip"]),
            "rollbacks": str(self._actions["rollback"]),
            "ms": f"{seconds * 1e3:.3f}",
            "forward_ms": f"{statistics.fmean(self._forward) * 1e3:.4f}",
            "memory_mib": f"{read_process().own / _MIB:.1f}",
            "objects": str(len(gc.get_objects())),
            **{name: str(size) for name, size in self._largest.items()},
            "others": " ".join(sorted(path.name for path in self._folder.iterdir() if path.name not in KNOWN)),
        }


def _size(path: Path) -> int:
    return sum(map(_size, path.iterdir())) if path.is_dir() else path.stat().st_size if path.exists() else 0


def soak(results: Path, steps: int, stretches: int) -> None:
    results.unlink(missing_ok=True)
    seed_everything(0, verbose=False)
    with tempfile.TemporaryDirectory() as folder:
        observer = Observer(results, Path(folder, "stability"), steps // stretches)
        rollback, memory = NaNRollback(salvage=False), MemoryGrowthMonitor(split_batches=False)
        callbacks = [Stabilizer(rollback=rollback, memory=memory, on_incident=observer.count), observer]
        trainer = Trainer(**QUIET, callbacks=callbacks, max_steps=steps, default_root_dir=folder)
        trainer.fit(Regression(), DataLoader(FaultyBatches(), batch_size=None))


def report(rows: Sequence[Row]) -> str:
    counts = ("step", "skips", "rollbacks", "objects")
    header = ["Step", "Skips", "Rollbacks", "Python objects", "Process, MiB", "ms a step", "In forward passes"]
    body = (
        [
            *(f"{int(row[name]):,}" for name in counts),
            row["memory_mib"],
            f"{float(row['ms']):.2f}",
            f"{float(row['ms']) / float(row['forward_ms']):.1f}",
        ]
        for row in rows
    )
    files = [
        [f"`{name}`", f"{max(int(row[name]) for row in rows) / _MIB:.3f}", f"{cap / _MIB:g}"]
        for name, cap in CAPS.items()
    ]
    return f"{table(header, body)}\n\n{table(['File', 'Largest seen, MiB', 'Cap, MiB'], files)}"


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--results", type=Path, default=Path(__file__).parent / "results" / "soak.csv")
    parser.add_argument("--steps", type=int, default=120_000, help="0 only prints")
    parser.add_argument("--stretches", type=int, default=8)
    args = parser.parse_args(arguments)
    torch.set_num_threads(1)
    if args.steps:
        soak(args.results, args.steps, args.stretches)
    print(report(read(args.results)))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    main()
