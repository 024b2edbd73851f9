"""Measures the host memory that ``Stabilizer`` adds to a run, beside what the formula gives.

The figure is the process's memory with the callback, less that without, for a perceptron with 40 MiB of weights over 22
steps. A snapshot follows every second step, so those bound for the disk are counted while they wait to be written. On a
CPU the device is the host, so the peak of a divergence holds both a copy of the weights and a second set of gradients.

Needs Linux. Each run has a process of its own. The results replace the CSV file.
"""

import argparse
import ctypes
import logging
import tempfile
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch
import torch._dynamo  # or each process would import it with its first optimizer
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from benchmarks.relay import QUIET
from benchmarks.tables import Row, append, read, table
from benchmarks.workloads import regression
from lightning_stability import NaNRollback, Stabilizer
from lightning_stability.memory.host import read_process
from lightning_stability.state.storage import Place

_STEPS, _SNAPSHOT_EVERY = 22, 2  # the size of a snapshot does not depend on how often one is taken
_DEPTH = 10
M_MMAP_THRESHOLD = -3
_MIB = 2**20


@dataclass(frozen=True)
class Case:
    """``frozen`` counts layers. With a ``fault``, a weight grows so much that earlier ones are tried and restored."""

    adam: bool = True
    frozen: int = 0
    snapshots: int = 3
    storage: Place = "auto"
    rollback: bool = True
    fault: bool = False


CASES = {
    "AdamW": Case(),
    "AdamW, `max_snapshots=4`": Case(snapshots=4),
    "AdamW, 8 of 10 layers frozen": Case(frozen=8),
    "SGD without momentum": Case(adam=False),
    "AdamW, with a divergence": Case(fault=True),
    'AdamW, `snapshot_storage="disk"`': Case(storage="disk"),
    "AdamW, `rollback=False`": Case(rollback=False),
}


class _Gauge(Callback):
    def __init__(self, *, fault: bool) -> None:
        self._fault = fault
        self.between = 0

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        self.between = max(self.between, read_process().own)
        if self._fault and trainer.global_step == _STEPS // 2:
            next(pl_module.parameters()).data.mul_(1e5)


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def formula(case: Case, trainer: Trainer) -> int:
    """What is held between steps. This model has no buffers and no averaged copy."""
    weights = list(trainer.lightning_module.parameters())
    trainable = _bytes(weight for weight in weights if weight.requires_grad)
    state = _bytes(tensor for entry in trainer.optimizers[0].state.values() for tensor in entry.values())
    in_memory = case.rollback and case.storage != "disk"
    return in_memory * (case.snapshots * (trainable + state) + _bytes(weights) - trainable)


def _train(case: Case, width: int, guarded: bool) -> tuple[int, int, int]:
    """The most bytes in use between steps, their peak within one, and what the formula gives."""
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**16)  # so that a tensor's memory goes back as soon as it is freed
    torch.manual_seed(0)
    module, data = regression(4, *[width] * (_DEPTH + 1))
    for weight in list(module.parameters())[: 2 * case.frozen]:
        weight.requires_grad_(False)
    if not case.adam:
        vars(module)["configure_optimizers"] = lambda: torch.optim.SGD(module.parameters(), lr=1e-3)
    gauge, incidents = _Gauge(fault=case.fault and guarded), list[Any]()
    rollback = NaNRollback(snapshot_every=_SNAPSHOT_EVERY, max_snapshots=case.snapshots, snapshot_storage=case.storage)
    guards = [Stabilizer(rollback=case.rollback and rollback, on_incident=incidents.append)] if guarded else []
    with tempfile.TemporaryDirectory() as folder:
        trainer = Trainer(**QUIET, callbacks=[*guards, gauge], max_steps=_STEPS, default_root_dir=folder)
        trainer.fit(module, datamodule=data)
    if guarded and case.fault != any(incident.action == "rollback" for incident in incidents):
        raise RuntimeError(f"{case} did not go as planned: {incidents}")
    return gauge.between, read_process().peak, formula(case, trainer)


def measure(name: str, width: int) -> Row:
    with get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        bare, guarded = (pool.apply(_train, (CASES[name], width, guarded)) for guarded in (False, True))
    sizes = {"formula": guarded[2], "between_steps": guarded[0] - bare[0], "peak": guarded[1] - bare[1]}
    return {"case": name, **{f"{key}_mib": f"{size / _MIB:.1f}" for key, size in sizes.items()}}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--results", type=Path, default=Path(__file__).parent / "results" / "footprint.csv")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--width", type=int, default=1024, help=f"of the model's {_DEPTH} layers")
    args = parser.parse_args(arguments)
    torch.set_num_threads(1)
    args.results.unlink(missing_ok=True)
    for name in args.cases:
        append(args.results, measure(name, args.width))
    header = ["Run", "Formula, MiB", "Measured between steps", "Measured at the peak"]
    print(table(header, (list(row.values()) for row in read(args.results))))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    main()
